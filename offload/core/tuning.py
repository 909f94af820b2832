"""The host mover's thresholds."""

from ..native import Struct, static


class _HostTuning(Struct):
    work_per_thread: int
    largest_piece: int
    pieces_per_thread: int
    streaming_bytes: int
    streaming_width: int
    prefetch_rows: int
    prefetch_bytes: int
    libc_width: int
    tile_side: int
    sparse_rows: int
    cached_work: int


HOST_TUNING = static(_HostTuning)
HOST_TUNING.work_per_thread = 48 << 10
HOST_TUNING.largest_piece = 1 << 20
HOST_TUNING.pieces_per_thread = 4
HOST_TUNING.streaming_bytes = 24 << 20
HOST_TUNING.streaming_width = 256
HOST_TUNING.prefetch_rows = 16
HOST_TUNING.prefetch_bytes = 2048
HOST_TUNING.libc_width = 1024
HOST_TUNING.tile_side = 64
HOST_TUNING.sparse_rows = 64
HOST_TUNING.cached_work = 384 << 10
