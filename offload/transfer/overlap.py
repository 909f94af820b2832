"""Whether strided blocks share a byte, decided exactly within a work limit.

Byte spans are not enough: the two halo columns of one array interleave, yet never touch. Row i of one
block meets row j of another when

    low <= (one's first byte - other's first byte) + sum(i[k] * stride[k]) - sum(j[k] * stride'[k]) <= high

where low and high come from the rows' widths. We search for such i and j from the largest stride down,
which for slices of one array leaves one or two candidates on each axis.

Some meetings are harmless: a row meets itself, or two copies write the same source byte. So each
step also adds to a *drift*, and only a meeting with a drift other than zero counts.
"""

from typing import Annotated

from ..native import Struct, compiled, helper, local
from .blocks import Block, Span, find_span, highest_step, is_paged, lowest_step, regular_rank, side_of
from .layouts import (
    DST,
    MAX_AXES,
    SRC,
    Layout,
    ceil_div,
    greatest_common_divisor,
    item_size,
    row_bytes,
    stride,
)

_WORK_LIMIT = 1 << 22  # some tens of milliseconds; past it the answer is "they may"


class _Term(Struct):
    """One unknown: a number of steps of `size` bytes, between `fewest` and `most`."""

    size: int
    drift: int
    fewest: int
    most: int
    # What this term and the later ones can add up to.
    lowest_sum: int
    highest_sum: int
    common_divisor: int
    # Where the search stands.
    sum_before: int
    drift_before: int
    candidate: int
    last_candidate: int


class _Search(Struct):
    count: int
    low: int
    high: int
    terms: Annotated[list[_Term], 2 * MAX_AXES + 1]


@helper
def _set_term(term: _Term, size: int, drift: int, fewest: int, most: int) -> None:
    term.size, term.drift, term.fewest, term.most = size, drift, fewest, most


@helper
def _add_term(search: _Search, size: int, drift: int, extent: int) -> None:
    fewest, most = 0, extent - 1
    if size == 0:
        return
    if size < 0:
        size, drift, fewest, most = -size, -drift, -most, 0
    for position in range(search.count):
        equal = search.terms[position]
        if equal.size == size and equal.drift == drift:
            _set_term(equal, size, drift, equal.fewest + fewest, equal.most + most)
            return
    position = search.count
    while position > 0 and search.terms[position - 1].size < size:
        smaller = search.terms[position - 1]
        _set_term(search.terms[position], smaller.size, smaller.drift, smaller.fewest, smaller.most)
        position -= 1
    _set_term(search.terms[position], size, drift, fewest, most)
    search.count += 1


@helper
def _start(search: _Search, one: Block, one_side: int, other: Block, other_side: int) -> None:
    search.count = 0
    search.low = 1 - row_bytes(one.layout, one_side)
    search.high = row_bytes(other.layout, other_side) - 1


@helper
def _enter(search: _Search, level: int, total: int, drift: int) -> None:
    """List the step counts of one term from which the later terms could still reach a meeting."""
    term, rest = search.terms[level], search.terms[level + 1]
    low, high = search.low - total, search.high - total
    term.sum_before, term.drift_before = total, drift
    term.candidate = max(term.fewest, ceil_div(low - rest.highest_sum, term.size))
    term.last_candidate = min(term.most, (high - rest.lowest_sum) // term.size)
    if ceil_div(low, term.common_divisor) > high // term.common_divisor:
        term.last_candidate = term.candidate - 1


@compiled
def _may_meet(search: _Search, distance: int, drift: int) -> bool:
    if search.count == 0:
        return search.low <= distance <= search.high and drift != 0
    end = search.terms[search.count]
    end.lowest_sum = end.highest_sum = end.common_divisor = 0
    for level in range(search.count - 1, -1, -1):
        term, rest = search.terms[level], search.terms[level + 1]
        term.lowest_sum = rest.lowest_sum + term.fewest * term.size
        term.highest_sum = rest.highest_sum + term.most * term.size
        term.common_divisor = greatest_common_divisor(rest.common_divisor, term.size)

    level = 0
    _enter(search, level, distance, drift)
    for _ in range(_WORK_LIMIT):
        term = search.terms[level]
        if term.candidate > term.last_candidate:
            if level == 0:
                return False
            level -= 1
            continue
        drift = term.drift_before + term.candidate * term.drift
        if level + 1 < search.count:
            level += 1
            _enter(search, level, term.sum_before + term.candidate * term.size, drift)
        elif drift != 0:
            return True
        term.candidate += 1
    return True


@helper
def are_apart(span: Span, other: Span) -> bool:
    return span.last < other.first or other.last < span.first


@helper
def _add_side(search: _Search, block: Block, side: int, sign: int) -> int:
    """Add a term for each axis. Returns the address from which they count."""
    address = side_of(block, side).address
    for number in range(1, block.layout.rank):
        step, lowest = stride(block.layout.axes[number], side), lowest_step(block, side, number)
        _add_term(search, sign * step, 0, highest_step(block, side, number) + 1 - lowest)
        address += lowest * step
    return address


@compiled
def may_overlap(one: Block, one_side: int, other: Block, other_side: int) -> bool:
    """Whether a side of one resolved Block shares a byte with a side of another.

    A list of pages counts as all the positions from its lowest to its highest.
    """
    here, there = side_of(one, one_side), side_of(other, other_side)
    if here.region.space != there.region.space or are_apart(here.region.span, there.region.span):
        return False
    span, other_span = local(Span), local(Span)
    find_span(span, one, one_side)
    find_span(other_span, other, other_side)
    if are_apart(span, other_span):
        return False
    search = local(_Search)
    _start(search, one, one_side, other, other_side)
    return _may_meet(
        search, _add_side(search, one, one_side, 1) - _add_side(search, other, other_side, -1), 1
    )


@helper
def has_equal_sides(block: Block) -> bool:
    """Whether both sides have the same address and strides, though perhaps on different devices."""
    for number in range(block.layout.rank):
        if block.layout.axes[number].dst_stride != block.layout.axes[number].src_stride:
            return False
    return block.dst.address == block.src.address


@helper
def may_overlap_itself(block: Block) -> bool:
    if block.dst.pages and block.src.pages and block.paging.are_disjoint and has_equal_sides(block):
        return False
    return may_overlap(block, DST, block, SRC)


@compiled
def may_write_twice(block: Block) -> bool:
    """Whether two rows of a normalised destination share a byte."""
    axes, reach, is_nested = block.layout.axes, row_bytes(block.layout), True
    for number in range(1, regular_rank(block)):
        if axes[number].dst_stride == 0:
            return True
        is_nested = is_nested and axes[number].dst_stride >= reach
        reach += (axes[number].extent - 1) * axes[number].dst_stride
    if is_nested:
        return False
    search = local(_Search)
    _start(search, block, DST, block, DST)
    rows_per_step = 1  # so that the drift is the difference of the two rows' numbers
    for number in range(1, regular_rank(block)):
        axis = axes[number]
        _add_term(search, axis.dst_stride, rows_per_step, axis.extent)
        _add_term(search, -axis.dst_stride, -rows_per_step, axis.extent)
        rows_per_step *= axis.extent
    return _may_meet(search, 0, 0)


@helper
def _have_items_in_step(one: Block, other: Block) -> bool:
    """Whether they convert alike, and any two of their destinations' items are the same or apart."""
    bits = one.dst.address - other.dst.address
    for block in (one, other):
        for number in range(1, block.layout.rank):
            bits |= block.layout.axes[number].dst_stride
    return one.layout.conversion == other.layout.conversion and bits % item_size(one.layout, DST) == 0


@helper
def _drift(layout: Layout, dst_distance: int, src_distance: int) -> int:
    """It is 0 along a row."""
    return src_distance * item_size(layout, DST) - dst_distance * item_size(layout, SRC)


@compiled
def may_disagree(one: Block, other: Block) -> bool:
    """Whether two resolved Blocks write different source bytes to the same address."""
    is_elsewhere = (
        one.src.region.space != other.src.region.space or one.dst.region.space != other.dst.region.space
    )
    if is_elsewhere or is_paged(one) or is_paged(other) or not _have_items_in_step(one, other):
        return may_overlap(one, DST, other, DST)
    search = local(_Search)
    _start(search, one, DST, other, DST)
    for layout, sign in ((one.layout, 1), (other.layout, -1)):
        for number in range(1, layout.rank):
            axis = layout.axes[number]
            _add_term(
                search,
                sign * axis.dst_stride,
                sign * _drift(layout, axis.dst_stride, axis.src_stride),
                axis.extent,
            )
    distance = one.dst.address - other.dst.address
    return _may_meet(search, distance, _drift(one.layout, distance, one.src.address - other.src.address))
