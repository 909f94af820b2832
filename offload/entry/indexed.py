"""`copy_indexed` and `copy_rects`: the pages that a Selection picks, as one paged Block for each layer.

The steps are `begin_selection`, `take_index` for each index that is given, `add_layer` for each pair of
arrays, and `copy_selected`. An index in host memory is checked when the first layer has given the lengths.
"""

from errno import EINVAL
from typing import Annotated

from ..core.errors import fail
from ..device.contract import ExecutionPolicy
from ..dispatch.batching import collect, prepare
from ..dispatch.ordering import follow_stream
from ..dispatch.unread import run_unread
from ..dispatch.validation import validate_source
from ..native import Pointer, Struct, Text, address_of, at, compiled, copy_struct, helper, local, size_of
from ..transfer.batches import Batch, add_annex, add_region, begin_batch, is_batch_unread
from ..transfer.blocks import HOST, Span
from ..transfer.builder import BlockBuilder, add_axis
from ..transfer.checking import CHECKED, check_selection, widen
from ..transfer.dependences import writes_into
from ..transfer.layouts import DST, SRC
from ..transfer.overlap import are_apart
from ..transfer.repeats import are_lists_disjoint
from ..transfer.selections import Index, Selection, bound_by_limits, is_on_device, select_pages
from ..transfer.views import View, copy_view, find_view_span, have_same_form, is_empty, pair_views
from .awaiting import await_writers
from .batches import execute_once

RECTANGLES = -(1 << 63)  # in place of an axis


class IndexedCopy(Struct):
    batch: Batch  # the caller clears it in the end
    policy: Pointer[ExecutionPolicy]
    selection: Pointer[Selection]
    axis: int
    has_padding: bool
    rows: Annotated[list[int], 2]  # of each side's table
    is_lone: bool  # the caller may say that there will be only one layer
    has_layer: bool
    # The latest layer, and its Block. Most layers differ from the one before only in their addresses.
    dst: View
    src: View
    latest: BlockBuilder


@helper
def _begin_index(index: Index, array_name: Text) -> None:
    index.is_given = index.is_signed = index.has_padding = False
    index.array_name, index.region.device = array_name, HOST


@compiled
def begin_selection(
    copy: IndexedCopy, axis: int, has_padding: bool, padding: int, policy: ExecutionPolicy
) -> bool:
    """For RECTANGLES, the caller goes on to set the Selection's `columns` and `volume`."""
    begin_batch(copy.batch)
    annex = add_annex(copy.batch, size_of(Selection))
    if not annex:
        return False
    copy.selection = selection = at(Selection, annex)
    copy.policy, copy.axis, copy.has_padding = policy, axis, has_padding
    copy.is_lone = copy.has_layer = False
    selection.columns, selection.padding, selection.report = 1, padding, 0
    selection.paging.are_offsets, selection.paging.is_unread = axis == RECTANGLES, False
    _begin_index(selection.indices[DST], "dst")
    _begin_index(selection.indices[SRC], "src")
    return True


@compiled
def take_index(copy: IndexedCopy, side: int, table: View, is_signed: bool, name: Text) -> bool:
    """`table` has a second axis only for RECTANGLES. If it is on a device, it must outlast the copy."""
    selection, index = copy.selection, copy.selection.indices[side]
    if table.rank == 2 and table.shape[1] != selection.columns:
        template = "%s has %ld columns, but volume has %ld lengths"
        return fail(EINVAL, template, name, table.shape[1], selection.columns)
    index.is_given, index.name, index.address, copy.rows[side] = True, name, table.address, table.shape[0]
    index.entry_bytes, index.is_signed = table.itemsize, is_signed
    index.page_stride = table.strides[0] if table.shape[0] > 1 else 0
    index.column_stride = table.strides[1] if table.rank == 2 else 0
    index.has_padding = copy.has_padding and (is_signed or selection.padding >= 0)
    find_view_span(index.region.span, table)
    if table.shape[0] == 0 or selection.columns == 0:
        return True
    if table.device == HOST:
        return copy.policy.is_deferred != 0 or await_writers(table)
    index.region.device, index.region.is_bare, index.region.is_value = table.device, False, False
    selection.paging.is_unread = True
    return validate_source(index.region, name) and follow_stream(copy.policy, table.device, table.stream)


@helper
def _set_limits(copy: IndexedCopy, side: int, view: View) -> bool:
    selection, index = copy.selection, copy.selection.indices[side]
    if copy.axis != RECTANGLES:
        length = view.shape[copy.axis % view.rank]
        index.limits[0], index.steps[0], index.wrap = length, 1, length if index.is_signed else 0
        copy.rows[side] = copy.rows[side] if index.is_given else length
        return True
    index.wrap = 0
    for axis in range(view.rank):
        size, length = selection.volume[axis], view.shape[axis]
        index.limits[axis], index.steps[axis] = length - size + 1, view.strides[axis]
        if not 0 <= size <= length:
            template = "volume is %ld on axis %ld, where %s has length %ld"
            return fail(EINVAL, template, size, axis, index.array_name, length)
    return True


@helper
def _count_pages(copy: IndexedCopy) -> bool:
    copy.selection.count, src_rows = copy.rows[DST], copy.rows[SRC]
    if copy.axis == RECTANGLES:
        template = "dst_offsets has %ld rows, but src_offsets has %ld"
        return src_rows == copy.rows[DST] or fail(EINVAL, template, copy.rows[DST], src_rows)
    template = "%ld positions of src cannot fill %ld of dst"
    return src_rows in (copy.rows[DST], 1) or fail(EINVAL, template, src_rows, copy.rows[DST])


@helper
def _check_hosts_side(copy: IndexedCopy, side: int) -> bool:
    """Beside an index on a device, the host's is still refused at once, and read at once.

    But with padding, only the other can tell which of its entries count.
    """
    selection, alone = copy.selection, local(Selection)
    if not widen(selection.indices[side], selection, copy.batch):
        return False
    copy_struct(alone, selection)
    alone.indices[1 - side].is_given = False
    return copy.has_padding != 0 or check_selection(alone, copy.batch, True, True) == CHECKED


@helper
def _may_borrow(copy: IndexedCopy, dst: View) -> bool:
    """Whether the caller's tables will stay as they are for as long as they are needed."""
    written = local(Span)
    find_view_span(written, dst)
    for side in range(2):
        index = copy.selection.indices[side]
        if index.is_given and not are_apart(written, index.region.span):
            return False
    return copy.is_lone != 0 and not copy.policy.is_deferred


@helper
def _bound_unread(selection: Selection) -> bool:
    bound_by_limits(selection)
    has_positions = selection.indices[DST].limits[0] != 0 and selection.indices[SRC].limits[0] != 0
    return has_positions or fail(EINVAL, "an index has entries, but its axis has length 0")


@helper
def _take_first_layer(copy: IndexedCopy, dst: View, src: View) -> bool:
    selection = copy.selection
    if not (_set_limits(copy, DST, dst) and _set_limits(copy, SRC, src) and _count_pages(copy)):
        return False
    if selection.paging.is_unread and selection.count:
        for side in range(2):
            index = selection.indices[side]
            if index.is_given and not is_on_device(index) and not _check_hosts_side(copy, side):
                return False
        selection.paging.are_disjoint = False
        return _bound_unread(selection)
    if check_selection(selection, copy.batch, _may_borrow(copy, dst), True) != CHECKED:
        return False
    if dst.address == src.address and selection.count and copy.axis != RECTANGLES:
        selection.paging.are_disjoint = are_lists_disjoint(selection)
    return True


@helper
def _suits_index(selection: Selection, side: int, length: int) -> bool:
    """For a later layer. Its axis may have another length than the first one's."""
    index, listing = selection.indices[side], selection.paging.listings[side]
    if length == index.limits[0] or (not index.is_given and side == SRC and length == 1):
        return True
    selection.paging.are_disjoint = False  # that was decided for the first layer's lengths
    if not index.is_given:
        template = "%s has length %ld on the axis, but in the first layer %ld"
        return fail(EINVAL, template, index.array_name, length, index.limits[0])
    if selection.paging.is_unread:  # the shortest sets the limit, and there is no one end to count from
        index.limits[0], index.wrap = min(index.limits[0], length), 0
        return _bound_unread(selection)
    if index.has_wrapped:
        return fail(EINVAL, "%s counts from the end of the axis, but that differs between layers", index.name)
    template = "%s holds %ld, but the axis has length %ld"
    return (
        selection.count == 0
        or listing.highest < length
        or fail(EINVAL, template, index.name, listing.highest, length)
    )


@helper
def _has_fitting_ranks(copy: IndexedCopy, dst: View, src: View) -> bool:
    if dst.rank != src.rank:
        return fail(EINVAL, "dst has %ld axes and src %ld; they need equally many axes", dst.rank, src.rank)
    if copy.axis == RECTANGLES:
        template = "volume has %ld lengths, but the arrays have %ld axes"
        return dst.rank == copy.selection.columns or fail(EINVAL, template, copy.selection.columns, dst.rank)
    template = "axis %ld is out of bounds for arrays of %ld axes"
    return -dst.rank <= copy.axis < dst.rank or fail(EINVAL, template, copy.axis, dst.rank)


@helper
def _build_first_page(
    builder: BlockBuilder, copy: IndexedCopy, dst: View, src: View, conversion: int
) -> bool:
    """The page at position 0, and then the axis that leads to the others."""
    page_dst, page_src, dst_stride, src_stride = local(View), local(View), 1, 1
    copy_view(page_dst, dst)
    copy_view(page_src, src)
    if copy.axis == RECTANGLES:
        for axis in range(dst.rank):
            page_dst.shape[axis] = page_src.shape[axis] = copy.selection.volume[axis]
    else:
        axis = copy.axis % dst.rank
        page_dst.shape[axis] = page_src.shape[axis] = min(copy.selection.count, 1)
        dst_stride, src_stride = dst.strides[axis], src.strides[axis] if src.shape[axis] > 1 else 0
    if not pair_views(builder, page_dst, page_src, conversion):
        return False
    add_axis(builder, 1, dst_stride, src_stride)
    return True


@helper
def _build_layer(copy: IndexedCopy, dst: View, src: View, conversion: int) -> bool:
    selection, builder = copy.selection, copy.latest
    # Pairing dst with itself refuses one in which two pages overlap.
    if not (_has_fitting_ranks(copy, dst, src) and pair_views(builder, dst, dst)):
        return False
    if not copy.has_layer:
        copy.has_layer = is_admitted = _take_first_layer(copy, dst, src)
    else:
        is_admitted = copy.axis == RECTANGLES or (
            _suits_index(selection, DST, dst.shape[copy.axis % dst.rank])
            and _suits_index(selection, SRC, src.shape[copy.axis % dst.rank])
        )
    if not (is_admitted and _build_first_page(builder, copy, dst, src, conversion)):
        return False
    if selection.count and not is_empty(builder):
        select_pages(builder, selection)
    return True


@helper
def _is_like_latest(copy: IndexedCopy, dst: View, src: View) -> bool:
    """Pages within one array take another form, and a null address has to be refused."""
    return (
        (dst.address == src.address) == (copy.dst.address == copy.src.address)
        and 0 not in (dst.address, src.address)
        and have_same_form(dst, copy.dst)
        and have_same_form(src, copy.src)
    )


@compiled
def add_layer(copy: IndexedCopy, dst: View, src: View, number: int, conversion: int = 0) -> bool:
    selection, builder = copy.selection, copy.latest
    if copy.has_layer and conversion == builder.layout.conversion and _is_like_latest(copy, dst, src):
        builder.block.dst.address += dst.address - copy.dst.address
        builder.block.src.address += src.address - copy.src.address
    elif _build_layer(copy, dst, src, conversion):
        copy_view(copy.dst, dst)
        copy_view(copy.src, src)
    else:
        return False
    copy.dst.address, copy.src.address = dst.address, src.address
    return is_empty(builder) or selection.count == 0 or collect(copy.batch, builder, number)


@helper
def _add_tables(batch: Batch, selection: Selection) -> bool:
    """The copy must follow the work on the tables' devices, and others must know that it reads them."""
    selection.run, selection.is_overwritten = address_of(run_unread), False
    for side in range(2):
        table = selection.indices[side].region
        if table.device != HOST:
            selection.is_overwritten |= writes_into(batch, table)
            if not add_region(batch, table):
                return False
    return True


@compiled
def copy_selected(copy: IndexedCopy) -> bool:
    batch = copy.batch
    return (
        prepare(batch, "layer")
        and (not is_batch_unread(batch) or _add_tables(batch, copy.selection))
        and execute_once(batch, copy.policy)
    )
