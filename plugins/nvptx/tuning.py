"""The thresholds by which routes, chunks and kernels are chosen."""

from offload.native import Struct, static


class _Tuning(Struct):
    preferred_route: int
    small_pageable_bytes: int
    driver_upload_width: int
    driver_download_width: int
    narrow_upload_width: int
    narrow_download_width: int
    narrow_bytes: int
    smallest_chunk: int
    largest_chunk: int
    chunks: int
    engine_bytes: int
    scratch_bytes: int
    scratch_below_unit: int
    stream_into_slots: int
    streaming_bytes: int
    two_streams: int
    skewed_below_unit: int
    skewed_width: int
    tile_bytes: int
    brief_bytes: int


TUNING = static(_Tuning)
TUNING.small_pageable_bytes = 128 << 10
TUNING.driver_upload_width = 4096
TUNING.driver_download_width = 2048
TUNING.narrow_upload_width = 32
TUNING.narrow_download_width = 64
TUNING.narrow_bytes = 32 << 10
TUNING.smallest_chunk = 512 << 10
TUNING.largest_chunk = 4 << 20
TUNING.chunks = 8
TUNING.engine_bytes = 256 << 10
TUNING.scratch_bytes = 32 << 10
TUNING.scratch_below_unit = 4
TUNING.stream_into_slots = 0
TUNING.streaming_bytes = 24 << 20
TUNING.two_streams = 0
TUNING.skewed_below_unit = 4
TUNING.skewed_width = 64
TUNING.tile_bytes = 16 << 10
TUNING.brief_bytes = 512
