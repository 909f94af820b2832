"""The host mover's thresholds. They were measured on a 16-core Xeon and a 2-core EPYC."""

from ..native import Struct, static

KiB, MiB = 1 << 10, 1 << 20


class _HostTuning(Struct):
    # Threads. "Work" is a copy's time, given as the size of a flat copy that takes as long.
    work_per_thread: int = 48 * KiB
    cached_work: int = 384 * KiB  # a smaller copy is quicker on one thread, whose cache may hold it
    pieces_per_thread: int = 4  # so that the others can make up for a thread that is late
    page_gap: int = 24  # the work of finding a listed row, which may or may not be cached
    contended_span: int = 2 * MiB  # short rows that are scattered within it are left to one thread
    largest_piece: int = 1 * MiB  # a transposing piece must fit in the second-level cache
    smallest_transposed_piece: int = 64 * KiB  # less has too few rows for a tile
    # After a job. Dozing takes 3% of a core, and KVM deschedules a core that has been idle for 200 us.
    doze_ns: int = 10_000_000
    nap_ns: int = 100_000

    # Stores that bypass the cache double the speed of large blocks, and slow down those that would fit.
    streaming_bytes: int = 24 * MiB
    streaming_width: int = 256
    streaming_fill: int = 1 * KiB  # of adjacent bytes
    streaming_near: int = 1 * KiB  # how far ahead the source is prefetched into the innermost cache
    streaming_far: int = 8 * KiB  # and into the second
    streaming_items: int = 512  # in a row that is converted

    small_bytes: int = 4 * KiB  # the order of the axes hardly matters to so few
    libc_width: int = 1024  # for rows this wide, memcpy is as quick as our prefetching loop
    prefetch_bytes: int = 2048
    prefetch_rows: int = 16
    prefetch_pages: int = 32
    sparse_rows: int = 64  # a loop over fewer rows ends before prefetching pays
    # An inner loop over fewer than `few_rows` rows, of up to `short_width` bytes, spends its time starting
    # and ending. A longer axis then becomes the inner one.
    few_rows: int = 8
    short_width: int = 32
    cached_span: int = 16 * MiB  # listed rows that lie farther apart are worth prefetching
    rows_in_a_small_page: int = 16
    tile_side: int = 64  # items
    smallest_tile: int = 256  # items; a smaller plane is copied whole
    gathered_piece: int = 128 * KiB  # of short rows that are about to be converted

    # Page faults.
    advised_bytes: int = 256 * KiB  # fewer adjacent bytes come from a disk in one or two reads anyway
    disk_nanoseconds: int = 30_000  # mapping pages that are cached takes less
    advised_gap: int = 16 * KiB  # reading it costs less than another request
    most_advised: int = 2048 * MiB  # more might push its own start out of the cache
    faulted_pages: int = 16  # the huge pages that a download touches at a time, while the bus fills its slots


HOST_TUNING = static(_HostTuning)
