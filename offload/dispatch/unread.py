"""Copying pages whose index is on a device, under a policy that may wait.

A GPU's plugin can read the index where it is. Otherwise it is fetched, and checked as the host's would be.
"""

from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from ..device.events import has_streams
from ..native import compiled, copy_struct, helper, local
from ..transfer.batches import Batch, add_annex, begin_batch, clear
from ..transfer.blocks import HOST
from ..transfer.builder import BlockBuilder, add_axis, begin, begin_from, normalise, place, put_pages_last
from ..transfer.checking import CHECKED, REFUSED, check_selection
from ..transfer.layouts import DST
from ..transfer.selections import Index, Selection, is_on_device, select_pages, selection_of
from .batching import collect, prepare
from .executor import fits_on_stream, run
from .fallbacks import ask_plugin, copy_block
from .validation import validate_block


@helper
def _fetch(index: Index, selection: Selection, owner: Batch, policy: ExecutionPolicy) -> bool:
    row_bytes, builder = selection.columns * index.entry_bytes, local(BlockBuilder)
    table = add_annex(owner, selection.count * row_bytes)
    if not table:
        return False
    begin(builder, index.entry_bytes)
    place(builder.block.dst, HOST, table)
    place(builder.block.src, index.region.device, index.address)
    add_axis(builder, selection.columns, index.entry_bytes, index.column_stride)
    add_axis(builder, selection.count, row_bytes, index.page_stride)
    normalise(builder, DST)
    index.address, index.page_stride, index.column_stride = table, row_bytes, index.entry_bytes
    return validate_block(builder) and copy_block(builder.block, policy)


@helper
def _fetch_and_run(listed: Batch, batch: Batch, policy: ExecutionPolicy) -> int:
    selection, builder = local(Selection), local(BlockBuilder)
    copy_struct(selection, selection_of(batch.blocks))  # other threads may be looking at a Task's
    for side in range(2):
        if is_on_device(selection.indices[side]) and not _fetch(
            selection.indices[side], selection, listed, policy
        ):
            return FAILED
    verdict = check_selection(selection, listed, True, not policy.is_queued)
    if verdict == REFUSED:
        return FAILED
    for number in range(batch.count if selection.count else 0):
        begin_from(builder, batch.blocks[number])
        put_pages_last(builder)
        select_pages(builder, selection)
        if not collect(listed, builder, number):
            return FAILED
    is_copied = prepare(listed, "layer") and run(listed, policy) == DONE
    return DONE if is_copied and verdict == CHECKED else FAILED


@compiled
def run_unread(batch: Batch, policy: ExecutionPolicy) -> int:
    """`run` comes here through `Selection.run`."""
    device = batch.blocks.dst.region.accessor
    may_read_in_place = has_streams(device) and fits_on_stream(batch, device)
    outcome = ask_plugin(batch.blocks, batch.count, policy) if may_read_in_place else DECLINED
    if outcome == DECLINED:
        listed = local(Batch)
        begin_batch(listed)
        outcome = _fetch_and_run(listed, batch, policy)
        clear(listed)
    return outcome
