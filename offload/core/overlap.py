"""Whether strided blocks share a byte, decided exactly within a work limit.

Byte spans are not enough: the two halo columns of one array interleave, yet never touch. Row i of one
block meets row j of another when

    low <= (one's first byte - other's first byte) + sum(i[k] * stride[k]) - sum(j[k] * stride'[k]) <= high

where low and high come from the rows' widths. We search for such i and j from the largest stride down,
which for slices of one array leaves one or two candidates on each axis.

Some meetings are harmless: a row meets itself, or two copies write the same source byte. So each
step also adds to a *drift*, and only a meeting with a drift other than zero counts.
"""

import math
from typing import Annotated

from ..native import Struct, compiled, helper, local
from .boxes import ceil_div
from .transfer import MAX_AXES, Side, Span, Transfer, find_span, first_byte, is_paged, regular_rank

_WORK_LIMIT = 1 << 22  # some tens of milliseconds; past it the answer is "they may"


class _Term(Struct):
    """One unknown: a number of steps between `fewest` and `most`."""

    stride: int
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
def _set_term(term: _Term, stride: int, drift: int, fewest: int, most: int) -> None:
    term.stride, term.drift, term.fewest, term.most = stride, drift, fewest, most


@helper
def _add_term(search: _Search, stride: int, drift: int, extent: int) -> None:
    fewest, most = 0, extent - 1
    if stride == 0:
        return
    if stride < 0:
        stride, drift, fewest, most = -stride, -drift, -most, 0
    for position in range(search.count):
        twin = search.terms[position]
        if twin.stride == stride and twin.drift == drift:
            _set_term(twin, stride, drift, twin.fewest + fewest, twin.most + most)
            return
    position = search.count
    while position > 0 and search.terms[position - 1].stride < stride:
        smaller = search.terms[position - 1]
        _set_term(search.terms[position], smaller.stride, smaller.drift, smaller.fewest, smaller.most)
        position -= 1
    _set_term(search.terms[position], stride, drift, fewest, most)
    search.count += 1


@helper
def _start(search: _Search, one: Transfer, other: Transfer) -> None:
    search.count = 0
    search.low = 1 - one.extent[0]
    search.high = other.extent[0] - 1


@helper
def _enter(search: _Search, level: int, total: int, drift: int) -> None:
    """List the step counts of one term from which the later terms could still reach a meeting."""
    term, rest = search.terms[level], search.terms[level + 1]
    low, high = search.low - total, search.high - total
    term.sum_before, term.drift_before = total, drift
    term.candidate = max(term.fewest, ceil_div(low - rest.highest_sum, term.stride))
    term.last_candidate = min(term.most, (high - rest.lowest_sum) // term.stride)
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
        term.lowest_sum = rest.lowest_sum + term.fewest * term.stride
        term.highest_sum = rest.highest_sum + term.most * term.stride
        term.common_divisor = math.gcd(rest.common_divisor, term.stride)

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
            _enter(search, level, term.sum_before + term.candidate * term.stride, drift)
        elif drift != 0:
            return True
        term.candidate += 1
    return True


@compiled
def may_overlap(one: Transfer, one_side: Side, other: Transfer, other_side: Side) -> bool:
    """Whether a side of one checked Transfer shares a byte with a side of another. Pages count by span."""
    span, other_span = local(Span), local(Span)
    find_span(span, one, one_side)
    find_span(other_span, other, other_side)
    if one_side.space != other_side.space or span.last < other_span.first or other_span.last < span.first:
        return False
    if is_paged(one) or is_paged(other):
        return True
    search = local(_Search)
    _start(search, one, other)
    for axis in range(1, one.rank):
        _add_term(search, one_side.stride[axis], 0, one.extent[axis])
    for axis in range(1, other.rank):
        _add_term(search, -other_side.stride[axis], 0, other.extent[axis])
    return _may_meet(search, first_byte(one_side) - first_byte(other_side), 1)


@compiled
def may_write_twice(transfer: Transfer) -> bool:
    """Whether two rows of a normalised destination share a byte."""
    stride, reach, is_nested = transfer.dst.stride, transfer.extent[0], True
    for axis in range(1, regular_rank(transfer)):
        if stride[axis] == 0:
            return True
        is_nested = is_nested and stride[axis] >= reach
        reach += (transfer.extent[axis] - 1) * stride[axis]
    if is_nested:
        return False
    search = local(_Search)
    _start(search, transfer, transfer)
    rows_per_step = 1  # so that the drift is the difference of the two rows' numbers
    for axis in range(1, regular_rank(transfer)):
        _add_term(search, stride[axis], rows_per_step, transfer.extent[axis])
        _add_term(search, -stride[axis], -rows_per_step, transfer.extent[axis])
        rows_per_step *= transfer.extent[axis]
    return _may_meet(search, 0, 0)


@compiled
def may_disagree(one: Transfer, other: Transfer) -> bool:
    """Whether two checked, unpaged Transfers write different source bytes to the same address."""
    if one.src.space != other.src.space or one.dst.space != other.dst.space:
        return may_overlap(one, one.dst, other, other.dst)
    search = local(_Search)
    _start(search, one, other)
    for axis in range(1, one.rank):
        _add_term(search, one.dst.stride[axis], one.src.stride[axis] - one.dst.stride[axis], one.extent[axis])
    for axis in range(1, other.rank):
        stride = other.dst.stride[axis]
        _add_term(search, -stride, stride - other.src.stride[axis], other.extent[axis])
    distance = first_byte(one.dst) - first_byte(other.dst)
    return _may_meet(search, distance, first_byte(one.src) - first_byte(other.src) - distance)
