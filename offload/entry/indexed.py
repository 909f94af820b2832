"""`copy_indexed`: scattered pages along one axis, as a single paged Block."""

from errno import EINVAL, ENOMEM

from ..core.errors import fail
from ..device.contract import ExecutionPolicy
from ..dispatch.submission import execute_block
from ..native import Text, compiled, helper, libc, local, words
from ..transfer.blocks import side_of
from ..transfer.builder import BlockBuilder, add_axis, list_pages, normalise
from ..transfer.layouts import DST, SRC, stride
from ..transfer.views import View, is_empty, pair_views


@helper
def _adopt_index(builder: BlockBuilder, side: int, index: View, length: int, name: Text) -> bool:
    """Make negative positions count from the end, and refuse those out of range."""
    positions, count = words(index.address), index.shape[0]
    lowest, highest, is_consecutive = length, -1, True
    for number in range(count):
        position = positions[number]
        positions[number] = position = position + length if position < 0 else position
        lowest, highest = min(lowest, position), max(highest, position)
        is_consecutive &= position == positions[0] + number
    if lowest < 0 or highest >= length:
        culprit = lowest - length if lowest < 0 else highest
        return fail(EINVAL, "%s holds %ld, but the axis has length %ld", name, culprit, length)
    if count and is_consecutive:  # a plain slice, which has quicker routes than a list of pages
        last = builder.layout.axes[builder.layout.rank - 1]
        side_of(builder.block, side).address += lowest * stride(last, side)
    elif count:
        list_pages(builder, side, index.address, lowest, highest)
    return True


@helper
def _has_no_repeat(positions: list[int], count: int, length: int) -> bool:
    bitmap = libc.calloc(length // 64 + 1, 8)
    if not bitmap:
        return fail(ENOMEM, "cannot allocate host memory to check dst_index")
    seen, checked = words(bitmap), 0
    while checked < count and not seen[positions[checked] // 64] & (1 << positions[checked] % 64):
        seen[positions[checked] // 64] |= 1 << positions[checked] % 64
        checked += 1
    libc.free(bitmap)
    return checked == count or fail(EINVAL, "dst_index names position %ld twice", positions[checked])


@compiled
def copy_pages(
    dst: View, src: View, dst_index: View, src_index: View, axis: int, pages: int, policy: ExecutionPolicy
) -> bool:
    """Copy `pages` positions along `axis`. It changes the views' shapes, and the indices' values.

    An index is `pages` adjacent int64 in host memory, or is empty to take the positions in order. It must
    stay as it is until the copy is complete, since it is checked only once.
    """
    builder, dst_length, src_length = local(BlockBuilder), dst.shape[axis], src.shape[axis]
    if not pair_views(builder, dst, dst):  # this refuses a dst in which two pages overlap
        return False
    dst.shape[axis], src.shape[axis] = min(pages, 1), min(pages, 1)
    if not pair_views(builder, dst, src):
        return False
    add_axis(builder, pages, dst.strides[axis], src.strides[axis] if src_length > 1 else 0)
    if not (
        _adopt_index(builder, DST, dst_index, dst_length, "dst_index")
        and _adopt_index(builder, SRC, src_index, src_length, "src_index")
        and (dst_index.shape[0] == 0 or _has_no_repeat(words(dst_index.address), pages, dst_length))
    ):
        return False
    if is_empty(builder):
        return True
    normalise(builder, DST)  # with no index on either side, the new axis is like any other
    return execute_block(builder, dst.stream, src.stream, policy)
