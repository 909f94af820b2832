"""Sparing a copy its page faults, where it reads a mapped file or writes memory that is new."""

import mmap

from ..native import Word, address_of, atomic_load, compiled, helper, libc, local
from ..transfer.blocks import ORDINARY, Block, Span, find_span, is_ordinary, regular_rank
from ..transfer.builder import BlockBuilder, begin_from, normalise
from ..transfer.layouts import DST, SRC, byte_count, ceil_div, row_bytes
from ..transfer.walk import Walk, advance, start_walk
from .pool import POOL, share_out
from .tuning import HOST_TUNING

_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 << 20
_MADV_WILLNEED, _MADV_POPULATE_WRITE = mmap.MADV_WILLNEED, 23
_LONGEST_ADVICE = 128 << 10  # the system cuts each one short at the disk's read-ahead, which may be just this


@helper
def _is_slow_to_read(address: int) -> bool:
    """Whether its page had to come from a disk. A wrong yes costs only some needless advice.

    `mincore` cannot tell, since it calls a file cached unless the caller could write to it.
    """
    start = libc.clock_ns(libc.CLOCK_MONOTONIC)
    atomic_load(address & -8)
    return libc.clock_ns(libc.CLOCK_MONOTONIC) - start > HOST_TUNING.disk_nanoseconds


@helper
def _advise(first: int, end: int) -> None:
    for start in range(first & -_PAGE, end, _LONGEST_ADVICE):
        libc.madvise(start, min(end - start, _LONGEST_ADVICE), _MADV_WILLNEED)


@helper
def _advise_rows(block: Block, budget: int) -> int:
    """Ask for the source's rows, and the small gaps between them. Returns what is left of the budget."""
    ordered, walk = local(BlockBuilder), local(Walk)
    begin_from(ordered, block)
    normalise(ordered, SRC)
    axes, inner, run = ordered.layout.axes, 1, row_bytes(ordered.layout, SRC)
    while inner < regular_rank(ordered.block) and axes[inner].src_stride <= run + HOST_TUNING.advised_gap:
        inner, run = inner + 1, run + (axes[inner].extent - 1) * axes[inner].src_stride
    start_walk(walk, ordered.block, inner)
    while budget > 0:
        _advise(walk.src, walk.src + min(run, budget))
        budget -= max(run, _PAGE)
        if not advance(walk, ordered.block):
            break
    return budget


@helper
def may_repay_advice(blocks: Block, count: int) -> bool:
    """Whether the source is so large, or spread so wide, that the 0.1 us of a look does not count."""
    source, least = blocks.src.region, HOST_TUNING.advised_bytes
    spread = source.span.last - source.span.first
    if spread < least or not is_ordinary(source):
        return False
    return count * byte_count(blocks.layout) * min(spread // least, 256) >= least


@compiled
def advise_if_uncached(blocks: Block, count: int) -> None:
    """Have the system start reading these sources, if they lie in a file that it has not cached.

    Left to page faults, it would wait for each row in turn, and read much that lies around it.
    """
    first, last, final = local(Span), local(Span), blocks[count - 1]
    find_span(first, blocks, SRC)
    find_span(last, final if is_ordinary(final.src.region) else blocks, SRC)
    if _is_slow_to_read(last.last) or _is_slow_to_read(first.first):
        budget = HOST_TUNING.most_advised
        for number in range(count):
            if is_ordinary(blocks[number].src.region):
                budget = _advise_rows(blocks[number], budget)


@compiled
def find_new_memory(span: Span, block: Block) -> bool:
    """Whether the destination is large, has no gaps, and has no pages behind it yet.

    If so, `span` is its whole huge pages, which the system is asked to use: PyTorch's allocator does not ask.
    """
    if byte_count(block.layout) < 2 * _HUGE_PAGE:
        return False
    find_span(span, block, DST)
    if span.last + 1 - span.first != byte_count(block.layout) or block.dst.region.kind != ORDINARY:
        return False
    span.first, span.last = span.first + _HUGE_PAGE - 1 & -_HUGE_PAGE, (span.last + 1 & -_HUGE_PAGE) - 1
    is_resident = local(Word)
    is_resident.value = 0
    if libc.mincore(span.last + 1 - _PAGE, _PAGE, is_resident) != 0 or is_resident.value:
        return False
    libc.madvise(span.first, span.last + 1 - span.first, libc.MADV_HUGEPAGE)
    return True


@compiled
def _populate_huge_page(first: int, number: int) -> None:
    """It changes no byte. A system before Linux 5.14 refuses, and leaves the faults to the copy."""
    libc.madvise(first + number * _HUGE_PAGE, _HUGE_PAGE, _MADV_POPULATE_WRITE)


@helper
def fault_in_next(span: Span) -> None:
    """Take a huge page for each thread off the front of a result of `find_new_memory`, and fault them in.

    Threads that all write one slot's worth would wait for each other to fault in the same few pages.
    """
    pages = min(ceil_div(span.last - span.first, _HUGE_PAGE), min(POOL.size, HOST_TUNING.faulted_pages))
    share_out(address_of(_populate_huge_page), span.first, pages, pages)
    span.first += pages * _HUGE_PAGE
