"""Launching the kernels that look up their pages in a table. One launch takes many layers.

A table on the GPU is read where it is. One on the host travels in the launches' parameters, or in a page list
if it is long.
"""

from typing import Annotated

from offload.device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from offload.native import Pointer, Struct, address_of, at, compiled, helper, libc, local, long_list, size_of
from offload.transfer.blocks import Block, are_alike, first_row, is_unread, page_count, side_of
from offload.transfer.builder import BlockBuilder, begin_from
from offload.transfer.checking import value_mask
from offload.transfer.chunks import narrow
from offload.transfer.layouts import DST, SRC, byte_count, ceil_div, stride
from offload.transfer.selections import Index, Selection, is_on_device, selection_of

from . import driver
from .driver import ok
from .gpus import Gpu
from .kernels import page_group, page_kernel
from .kernels.axes import THREADS, UNITS, GridAxis
from .kernels.pages import (
    AXES_AT,
    IN_PARAMETER,
    PAGES_PER_THREAD,
    PARAMETER_BYTES,
    Column,
    Layer,
    PagedLaunch,
    Table,
)
from .memory_pool import allocate_on_stream, free_on_stream
from .modules import launch_kernel, optional_kernel
from .page_lists import PAGE_LIST_BYTES, PageList, give_page_list_back, take_page_list
from .reports import Report
from .shapes import shape_pages, unit_for
from .tuning import TUNING

_LAYER_BYTES, _COLUMN_BYTES = size_of(Layer), size_of(Column)
# Within these bounds, a parameter always has room for some rows of the host's tables.
MOST_COLUMNS, _MOST_LAYERS, _MOST_AXES_IN_LAYERS = 8, 48, 12


class _Parameter(Struct):
    launch: PagedLaunch
    rest: Annotated[list[int], (PARAMETER_BYTES - size_of(PagedLaunch)) // 8]


class Layers(Struct):
    """Blocks that `are_alike`."""

    gpu: Pointer[Gpu]
    stream: int
    blocks: Pointer[Block]
    count: int


@helper
def count_layers(blocks: Block, most: int) -> int:
    most = min(most, _MOST_LAYERS if blocks.layout.rank <= _MOST_AXES_IN_LAYERS else 1)
    for number in range(1, most):
        if not are_alike(blocks[number], blocks, UNITS[-1]):
            return number
    return most


@helper
def _describe_index(table: Table, columns: Column, index: Index, step: int) -> None:
    table.address, table.entry_bytes, table.mask = index.address, index.entry_bytes, value_mask(index)
    table.page_stride, table.column_stride = index.page_stride, index.column_stride
    table.wrap, table.has_padding = index.wrap, index.has_padding
    for column in range(table.columns):
        columns[column].limit, columns[column].step = index.limits[column], index.steps[column] * step


@helper
def _host_columns(block: Block, side: int) -> int:
    """How many entries for each page have to be brought to the GPU."""
    if not is_unread(block):
        return side_of(block, side).pages != 0
    index = selection_of(block).indices[side]
    return selection_of(block).columns if index.is_given and not is_on_device(index) else 0


@helper
def _describe_side(launch: PagedLaunch, block: Block, side: int, used: int) -> int:
    """Fill in the side's Table, with its Columns at `used`. Returns what to add to the side's address."""
    table, columns, listed = (
        launch.tables[side],
        at(Column, address_of(launch) + used),
        side_of(block, side).pages,
    )
    step = stride(block.layout.axes[block.layout.paged_axis], side)
    table.columns_at, table.columns, table.pitch = used, 0, step
    if is_unread(block) and selection_of(block).indices[side].is_given:
        table.columns, table.pitch = selection_of(block).columns, 0 if listed else step
        _describe_index(table, columns, selection_of(block).indices[side], step if listed else 0)
        table.address += first_row(block) * table.page_stride
        return 0
    if is_unread(block) or not listed:
        return first_row(block) * step if listed else 0
    listing = block.paging.listings[side]
    table.columns, table.address, table.column_stride, table.pitch = 1, listed, 0, 0
    table.mask, table.wrap, table.has_padding = -1, 0, False
    columns.limit, columns.step = listing.highest + 1 - listing.lowest, step
    return listing.lowest * step


@helper
def _bring_entries(table: Table, block: Block, side: int, written: int, where_read: int) -> int:
    """Copy a table of the host's, and return its size. A list is made to count from its lowest position."""
    pages, columns = page_count(block), _host_columns(block, side)
    origin = 0 if is_unread(block) else block.paging.listings[side].lowest
    for column in range(columns):
        entries, brought = (
            long_list(table.address + column * table.column_stride),
            long_list(written + 8 * pages * column),
        )
        for page in range(pages):
            brought[page] = entries[page] - origin
    if columns:
        table.address, table.page_stride, table.column_stride = where_read, 8, 8 * pages
        table.entry_bytes = 8 if where_read >= PARAMETER_BYTES else IN_PARAMETER
    return 8 * pages * columns


@helper
def _fixed_bytes(layers: Layers, block: Block) -> int:
    """The most of a parameter that is taken before the entries."""
    columns = selection_of(block).columns if is_unread(block) else 1
    return (
        AXES_AT
        + block.layout.rank * size_of(GridAxis)
        + 2 * columns * _COLUMN_BYTES
        + layers.count * _LAYER_BYTES
    )


@helper
def _set_report(launch: PagedLaunch, selection: Selection) -> None:
    launch.padding, launch.report = selection.padding, selection.report
    if selection.report and at(Report, selection.report).ticket:
        launch.gate, launch.ticket = at(Report, selection.report).gate, at(Report, selection.report).ticket


@compiled
def _launch_pages(layers: Layers, block: Block, pinned: int, on_gpu: int) -> bool:
    """The host's tables travel through `pinned` and then `on_gpu`; or if those are 0, in the parameter."""
    launch, first, unit = local(_Parameter).launch, layers.blocks[0], unit_for(block)
    shape_pages(launch, block, unit)
    launch.gate = launch.report = launch.first_row = 0
    if is_unread(block):
        launch.first_row = first_row(block)
        _set_report(launch, selection_of(block))

    used = AXES_AT + launch.rank * size_of(GridAxis)
    dst = block.dst.address + _describe_side(launch, block, DST, used)
    used += launch.tables[DST].columns * _COLUMN_BYTES
    src = block.src.address + _describe_side(launch, block, SRC, used)
    launch.layers_at = used = used + launch.tables[SRC].columns * _COLUMN_BYTES
    for number in range(layers.count):
        placed, layer = at(Layer, address_of(launch) + used)[number], layers.blocks[number]
        placed.dst, placed.src = (
            dst + layer.dst.address - first.dst.address,
            src + layer.src.address - first.src.address,
        )
    used += layers.count * _LAYER_BYTES

    written, where_read, nbytes = pinned or address_of(launch) + used, on_gpu or pinned or used, 0
    for side in range(2):
        nbytes += _bring_entries(launch.tables[side], block, side, written + nbytes, where_read + nbytes)
    if on_gpu and not ok(driver.cuMemcpyAsync(on_gpu, pinned, nbytes, layers.stream), "cuMemcpyAsync"):
        return False
    kernel = optional_kernel(layers.gpu, page_kernel(block.layout, unit))
    return launch_kernel(
        kernel, ceil_div(launch.threads, THREADS), layers.count, address_of(launch), layers.stream
    )


@helper
def _try_page_list(layers: Layers, block: Block, may_wait: bool) -> int:
    """It declines if there is no free list.

    Each warp reads its pages' entries. Across the bus that would dominate a copy of all but the tiniest
    pages, which therefore uploads them first.
    """
    gpu, stream = layers.gpu, layers.stream
    found = take_page_list(gpu.page_lists, stream, may_wait)
    if not found:
        return DECLINED
    page_bytes = layers.count * byte_count(block.layout) // page_count(block)
    on_gpu = allocate_on_stream(gpu, PAGE_LIST_BYTES, stream) if page_bytes > TUNING.tiny_page_bytes else 0
    is_launched = _launch_pages(layers, block, at(PageList, found).pinned, on_gpu)
    outcome = DONE if give_page_list_back(at(PageList, found), stream, is_launched) else FAILED
    return free_on_stream(on_gpu, stream, outcome) if on_gpu else outcome


@compiled
def launch_pages(layers: Layers, block: Block, policy: ExecutionPolicy) -> bool:
    """Start a chunk of the first layer, and the same chunk of the others."""
    row_bytes, pages = 8 * (_host_columns(block, DST) + _host_columns(block, SRC)), page_count(block)
    if not row_bytes:
        return _launch_pages(layers, block, 0, 0)
    in_parameter = min((PARAMETER_BYTES - _fixed_bytes(layers, block)) // row_bytes, TUNING.pages_per_launch)
    in_list = min(PAGE_LIST_BYTES // row_bytes, TUNING.pages_per_launch)
    # A graph would read a page list again at each replay, long after we have reused it.
    may_list = not policy.is_captured and pages > in_parameter
    chunk, start = local(BlockBuilder), 0
    while start < pages:
        begin_from(chunk, block)
        narrow(chunk, block.layout.paged_axis, start, in_list if may_list else in_parameter)
        if may_list:
            outcome = _try_page_list(layers, chunk.block, policy.may_wait)
        else:
            outcome = DONE if _launch_pages(layers, chunk.block, 0, 0) else FAILED
        if outcome == FAILED:
            return False
        may_list, start = (
            may_list and outcome == DONE,
            start + (page_count(chunk.block) if outcome == DONE else 0),
        )
    return True


@compiled
def launch_check(gpu: Gpu, block: Block, set_storage: int, slot_bits: int, stream: int) -> bool:
    """For an unread Block whose indices are all on the GPU, and whose Report has a ticket."""
    launch, selection = local(_Parameter).launch, selection_of(block)
    libc.memset(launch, 0, AXES_AT)
    _set_report(launch, selection)
    launch.pages, launch.threads = selection.count, ceil_div(selection.count, PAGES_PER_THREAD)
    launch.set_storage, launch.set_slot_bits = set_storage, slot_bits
    launch.groups.extent = launch.threads
    for side in range(2):
        table = launch.tables[side]
        if selection.indices[side].is_given:
            table.columns, table.columns_at = 1, AXES_AT + side * _COLUMN_BYTES
            _describe_index(
                table, at(Column, address_of(launch) + table.columns_at), selection.indices[side], 1
            )
    kernel = optional_kernel(gpu, page_group(block.layout))
    return launch_kernel(kernel, ceil_div(launch.threads, THREADS), 1, address_of(launch), stream)
