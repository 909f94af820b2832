"""The thresholds by which routes, chunks and kernels are chosen."""

from offload.native import Struct, static


class _Tuning(Struct):
    preferred_route: int
    small_bytes: int
    small_flat_bytes: int
    few_rows: int
    few_pageable_rows: int
    many_threads: int
    narrow_upload: int
    narrow_download: int
    narrow_download_alone: int
    driver_upload_bytes: int
    driver_upload_width: int
    driver_download_pitch: int
    smallest_chunk: int
    largest_chunk: int
    chunks: int
    engine_bytes: int
    bus_unit: int
    streaming_bytes: int
    two_streams: int
    skewed_below_unit: int
    skewed_width: int
    tile_bytes: int
    busy_threads: int
    narrow_rows: int
    stream_into_slots: int
    skewed_is_bad: int


TUNING = static(_Tuning)
TUNING.small_bytes = 32 << 10
TUNING.small_flat_bytes = 64 << 10
TUNING.few_rows = 128
TUNING.few_pageable_rows = 24
TUNING.many_threads = 8
TUNING.narrow_upload = 32
TUNING.narrow_download = 256
TUNING.narrow_download_alone = 8
TUNING.driver_upload_bytes = 48 << 20
TUNING.driver_upload_width = 1024
TUNING.driver_download_pitch = 1 << 20
TUNING.smallest_chunk = 512 << 10
TUNING.largest_chunk = 4 << 20
TUNING.chunks = 8
TUNING.engine_bytes = 1 << 20
TUNING.bus_unit = 4
TUNING.streaming_bytes = 24 << 20
TUNING.two_streams = 0
TUNING.skewed_below_unit = 4
TUNING.skewed_width = 192
TUNING.busy_threads = 64 << 10
TUNING.narrow_rows = 8192
TUNING.tile_bytes = 16 << 10
