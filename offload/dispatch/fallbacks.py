"""Copying one Block, by whatever its plugin can do.

Each step is taken only if the one before was declined:

1. the plugin's compiled copy;
2. for a fill with a narrow pattern, the same with the pattern repeated into wide rows;
3. one flat copy for each row, which is all that a plugin in plain Python has;
4. between two devices, a relay through host memory. A converting Block comes straight here from step 1.
"""

from errno import EIO, ENOMEM

from ..core.errors import blaming, fail, log_fallback, recording_failure
from ..device import registry
from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from ..device.device_table import entry_of
from ..hostcopy.rows import repeat_row
from ..native import call, callback, compiled, helper, libc, local
from ..transfer.blocks import HOST, PATTERN_RUN, Block, Region, converts, fills_device_with_narrow_rows
from ..transfer.builder import BlockBuilder, add_axis, begin, begin_from, normalise, place_in
from ..transfer.chunks import Split, limit_for_both, narrow, plan_split, take_chunk, via_buffer
from ..transfer.layouts import DST, SRC, packed_size, row_bytes
from ..transfer.walk import Walk, advance, start_walk
from .validation import crosses_plugins, validate_block

_RELAY_BYTES = 16 << 20


@helper
def _compiled_copy(block: Block) -> int:
    return entry_of(block.dst.region.accessor).operations.copy


@helper
def ask_plugin(blocks: Block, count: int, policy: ExecutionPolicy) -> int:
    """The outcome of the compiled copy of the blocks' plugin; DECLINED if there is none."""
    copy = _compiled_copy(blocks)
    return call(copy, blocks, count, policy) if copy and not crosses_plugins(blocks) else DECLINED


@helper
def prefers_relay(block: Block) -> bool:
    """Between two devices, packed chunks through the host beat a call for each row that a plugin declined."""
    dst, src = block.dst.region.device, block.src.region.device
    return (
        converts(block)
        or crosses_plugins(block)
        or (dst != src and min(dst, src) != HOST and _compiled_copy(block) != 0)
    )


@callback
def _copy_in_python(row: Block) -> int:
    with recording_failure():
        dst, src = row.dst, row.src
        plugin = registry.target(dst.region.accessor).plugin
        with blaming(plugin.name):
            answer = plugin.copy(
                dst.region.ordinal, dst.address, src.region.ordinal, src.address, row_bytes(row.layout)
            )
        return DECLINED if answer is NotImplemented else DONE
    return FAILED


@compiled
def _copy_row_by_row(block: Block, policy: ExecutionPolicy) -> int:
    """For a Block that the plugin's compiled copy has declined, if it has one."""
    copy = _compiled_copy(block)
    if prefers_relay(block) or (copy and block.layout.rank == 1):
        return DECLINED
    if copy:
        log_fallback("the plugin declined a strided copy: copying row by row")
    row, walk = local(BlockBuilder), local(Walk)
    begin(row, row_bytes(block.layout))
    start_walk(walk, block, 1)
    while True:
        place_in(row.block.dst, block.dst.region, walk.dst)
        place_in(row.block.src, block.src.region, walk.src)
        outcome = call(copy, row.block, 1, policy) if copy else _copy_in_python(row.block)
        if outcome != DONE or not advance(walk, block):
            return outcome


@helper
def describe_buffer(region: Region, device: int) -> None:
    """Make the Region for a buffer of our own. `validate_block` completes it for each Block that uses it."""
    region.device, region.is_bare = device, False


@helper
def _fill_with_runs(block: Block, policy: ExecutionPolicy) -> int:
    """Repeat the pattern into a long run first, so that the plugin copies wide rows rather than items."""
    width, items = row_bytes(block.layout), block.layout.axes[1].extent
    run_items = min(items, PATTERN_RUN // width & -16)  # a multiple of 16 keeps the runs aligned
    run, buffer = libc.malloc(run_items * width), local(Region)
    if not run:
        return fail(ENOMEM, "cannot allocate %ld bytes of host memory for the pattern", run_items * width)
    repeat_row(run, block.src.address, width, run_items)
    describe_buffer(buffer, HOST)

    outcome, part = DONE, local(BlockBuilder)
    runs, left_over = items // run_items, items % run_items
    for start, length, repeats in ((0, run_items, runs), (items - left_over, left_over, 1)):
        if outcome == DONE and length:
            begin_from(part, block)
            place_in(part.block.src, buffer, run)
            narrow(part, 1, start, length)
            part.layout.axes[1].src_stride = width
            if repeats > 1:
                add_axis(part, repeats, length * width, 0)
            normalise(part, DST)
            outcome = ask_plugin(part.block, 1, policy) if validate_block(part) else FAILED
            if outcome == DECLINED:
                outcome = _copy_row_by_row(part.block, policy)
    libc.free(run)
    return outcome


@compiled
def _copy_directly(block: Block, policy: ExecutionPolicy) -> int:
    """Steps 1 to 3."""
    outcome = ask_plugin(block, 1, policy)
    if outcome != DECLINED or converts(block):
        return outcome
    if fills_device_with_narrow_rows(block):
        return _fill_with_runs(block, policy)
    return _copy_row_by_row(block, policy)


@helper
def _copy_leg(leg: BlockBuilder, policy: ExecutionPolicy) -> bool:
    outcome = _copy_directly(leg.block, policy) if validate_block(leg) else FAILED
    if outcome == DECLINED:
        template = "the plugin declined a flat copy from device %ld to device %ld"
        fail(EIO, template, leg.block.src.region.device, leg.block.dst.region.device)
    return outcome == DONE


@helper
def _relay_chunk(chunk: BlockBuilder, buffer: int, second_buffer: int, policy: ExecutionPolicy) -> bool:
    """Only a leg within the host can convert. Between two devices, that is one more, to the second buffer."""
    pack, unpack, region, last_leg = local(BlockBuilder), local(BlockBuilder), local(Region), chunk
    describe_buffer(region, HOST)
    via_buffer(
        pack, unpack, chunk.block, region, buffer, DST if chunk.block.src.region.device == HOST else SRC
    )
    if not _copy_leg(pack, policy):
        return False
    if not converts(unpack.block) or unpack.block.dst.region.device == HOST:
        return _copy_leg(unpack, policy)
    via_buffer(pack, last_leg, unpack.block, region, second_buffer, DST)
    return _copy_leg(pack, policy) and _copy_leg(last_leg, policy)


@helper
def _relay(block: Block, policy: ExecutionPolicy) -> bool:
    """Pack chunks into host memory, and unpack them from there."""
    nbytes = min(max(packed_size(block.layout, DST), packed_size(block.layout, SRC)), _RELAY_BYTES)
    buffer = libc.malloc(2 * nbytes if converts(block) else nbytes)
    if not buffer:
        return fail(ENOMEM, "cannot allocate %ld bytes of host memory to copy through", nbytes)
    split, chunk, copied = local(Split), local(BlockBuilder), 0
    plan_split(split, block, DST, limit_for_both(block.layout, _RELAY_BYTES))
    while copied < split.count:
        take_chunk(chunk, block, split, copied)
        if not _relay_chunk(chunk, buffer, buffer + nbytes, policy):
            break
        copied += 1
    libc.free(buffer)
    return copied == split.count


@compiled
def copy_block(block: Block, policy: ExecutionPolicy) -> bool:
    """Copy a validated Block that does not overlap its source, under a policy that may wait."""
    outcome = _copy_directly(block, policy)
    if outcome != DECLINED:
        return outcome == DONE
    if not crosses_plugins(block):
        log_fallback("the plugin declined a direct copy: going through the host")
    return _relay(block, policy)
