"""The thresholds by which routes, chunks and kernels are chosen, as measured on an H100 over PCIe 5."""

from offload.hostcopy.tuning import KiB, MiB
from offload.native import Struct, static


class _Tuning(Struct):
    preferred_route: int = 0  # from OFFLOAD_NVPTX_ROUTE

    # Across the bus, the driver starts a small copy 4 us sooner than a kernel, but pays for each row.
    small_bytes: int = 32 * KiB
    small_flat_bytes: int = 128 * KiB
    few_rows: int = 1024
    few_pageable_rows: int = 16  # each takes 0.35 us at most pitches

    # Pinned memory with narrow rows: a kernel pays 1.5-2 ns a row, which enough threads beat.
    many_threads: int = 8
    narrow_rows: int = 8192
    narrow_download_rows: int = 32768
    narrow_row: int = 64
    narrow_download_alone: int = 8  # with fewer than `many_threads`

    # The copy engine. Each of these times is given as the bytes that the bus could carry meanwhile.
    call_cost: int = 128 * KiB
    listed_row_cost: int = 28 * KiB  # for each flat copy in one of the driver's batches
    row_cost: int = 96  # for each row of a pitched copy; a kernel pays as much for each run of host memory
    far_pitch: int = 2 * KiB  # the engine pays twice as much for rows that are so far apart on the host
    narrowest_engine_row: int = 32  # a kernel's threads merge narrower rows that lie close together
    first_list_rows: int = 16  # the engine starts only once the driver has been through a whole batch

    # Scratch memory on the GPU. Each piece takes one kernel, which may have to wait for one of the caller's.
    scratch_bytes: int = 128 * MiB
    least_for_scratch: int = 4 * MiB  # one kernel takes less than this across the bus in under 0.1 ms

    # Queued copies across the bus. A kernel that reads or writes host memory occupies the multiprocessors
    # while it waits for PCIe, and so delays the caller's kernels. Where the engine cannot serve, a `trickle`
    # kernel has only a dozen or two thread blocks. With this many bytes in flight it is as quick as a
    # full grid.
    trickle_bytes: int = 512 * KiB  # a smaller launch is soon over
    upload_in_flight: int = 192 * KiB
    download_in_flight: int = 128 * KiB
    tight_pitch: int = 16  # so many rows so close together go to threads even from a caller's stream
    tight_rows: int = 1 * MiB

    # Staging. Each chunk costs 10 us of calls, and the first or the last has no other to overlap with.
    chunks: int = 8
    smallest_chunk: int = 1 * MiB  # less leaves too few threads reading memory that is not cached
    # A download's destination is seldom cached. Writing it without reading it first is then twice as quick.
    streamed_download: int = 256 * KiB
    strand_bytes: int = 8 * KiB  # at 32 KiB the engine loses a quarter, and at 4 KiB the threads do
    cached_share: int = 384 * KiB  # with more of each slot, a thread's part of the ring overflows its cache
    bus_unit: int = 4  # narrower accesses get half of the bus's speed
    smallest_read: int = 32  # what each item of a transposing upload costs, at least
    bus_tile_item: int = 8  # but tiles of items this wide read the bus well
    wasteful_bytes: int = 512 * KiB  # from here on, scratch memory repays the 11 us that it adds

    # Kernels.
    busy_threads: int = 64 * KiB  # a thread moves several units only once this many have work
    widest_unit_factor: int = 32  # with loads of 16 bytes, so many more threads are better still
    skewed_below_unit: int = 4
    skewed_width: int = 192  # narrower rows are mostly edge
    many_pages: int = (
        256  # more are looked up in a table, rather than each being a block of the `rows` kernel
    )
    pages_per_launch: int = 64 * KiB
    tiny_page_bytes: int = 256  # the list of larger pages is uploaded, rather than read across the bus
    many_scattered_pages: int = (
        8192  # from here on, a kernel looks for repeats in an index that is on the GPU
    )
    tile_bytes: int = 16 * KiB
    tile_percent: int = 50  # how full tiles must be to beat the row kernel


TUNING = static(_Tuning)
