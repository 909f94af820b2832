"""Crossing the bus by the copy engine, which leaves the multiprocessors to the caller's kernels.

A kernel that reads or writes host memory holds its multiprocessors while it waits for PCIe. So it takes turns
with a kernel that fills the GPU, and waits for another process's time slice. The engine does neither, but it
pays for each call and each row. The estimates here give a time as the bytes that the bus could carry in it.
"""

from offload.device.contract import ExecutionPolicy
from offload.native import address_of, compiled, helper, local
from offload.transfer.blocks import WIDE_ROW, Block, are_alike, converts, is_unread, regular_rank
from offload.transfer.builder import BlockBuilder, begin_from, swap_axes
from offload.transfer.layouts import SIZE_LIMIT, SRC, byte_count, packed_size, row_bytes, stride

from . import driver
from .driver import REFUSALS
from .gpus import Gpu
from .kinds import crosses_bus, host_side
from .launch import NextLaunch, add_to_launches, begin_launches, can_launch, flush_launch, launch_kernels
from .pitched import pitched_rank, start_calls
from .row_lists import RowList, begin_rows, end_rows
from .tuning import TUNING


@helper
def longest_run(block: Block, side: int) -> int:
    """How many of one side's bytes are adjacent, whatever the other side does."""
    run, grew = row_bytes(block.layout, side), True
    while grew:
        grew = False
        for number in range(1, regular_rank(block)):
            axis = block.layout.axes[number]
            if abs(stride(axis, side)) == run and axis.extent > 1:
                run, grew = run * axis.extent, True
    return run


@helper
def _rows_in_a_call(block: Block) -> int:
    rows = 1
    for number in range(1, pitched_rank(block)):
        rows *= block.layout.axes[number].extent
    return rows


@compiled
def _arrange(arranged: BlockBuilder, block: Block) -> None:
    """Wide rows can be visited in any order, so let the pitched calls take the axis that needs the fewest."""
    begin_from(arranged, block)
    width = row_bytes(block.layout)
    for number in range(2, regular_rank(block) if width >= WIDE_ROW else 0):
        axis = arranged.layout.axes[number]
        if min(axis.dst_stride, axis.src_stride) >= width and axis.extent > _rows_in_a_call(arranged.block):
            swap_axes(arranged, 1, number)


@helper
def _may_list(policy: ExecutionPolicy) -> bool:
    return driver.FEATURES.has_batches != 0 and not policy.is_captured  # a batch cannot be captured


@helper
def _cost_of_a_row(arranged: Block, policy: ExecutionPolicy) -> int:
    """A row's share of the driver's calls."""
    pitched = TUNING.call_cost // _rows_in_a_call(arranged)
    return min(pitched, TUNING.listed_row_cost) if _may_list(policy) else pitched


@compiled
def engine_effort(block: Block, policy: ExecutionPolicy) -> int:
    """The time that the calls or the rows take. The bytes cross the bus meanwhile."""
    layout, arranged = block.layout, local(BlockBuilder)
    is_narrow = layout.rank > 1 and row_bytes(layout) < TUNING.narrowest_engine_row
    if (
        is_narrow
        or converts(block)
        or is_unread(block)
        or (host_side(block) == SRC and packed_size(layout) < byte_count(layout))
    ):
        return SIZE_LIMIT
    _arrange(arranged, block)
    rows = byte_count(layout) // row_bytes(layout)
    # A queued copy keeps to the engine even so, since a kernel would hold up the caller's.
    is_far = layout.rank > 1 and abs(stride(arranged.layout.axes[1], host_side(block))) >= TUNING.far_pitch
    row_cost = TUNING.row_cost * (2 if is_far and not policy.is_queued else 1)
    return rows * max(_cost_of_a_row(arranged.block, policy), row_cost)


@helper
def _first_call(is_alone: bool) -> int:
    """A lone block needs one call or launch whatever copies it, but in a batch it could share a launch."""
    return TUNING.call_cost if is_alone else 0


@helper
def suits_engine(block: Block, is_alone: bool, policy: ExecutionPolicy) -> bool:
    """Whether the engine takes it across the bus as quickly as a kernel would on an idle GPU."""
    nbytes = byte_count(block.layout)
    by_kernel = max(nbytes, nbytes // longest_run(block, host_side(block)) * TUNING.row_cost)
    return engine_effort(block, policy) <= by_kernel + _first_call(is_alone)


@helper
def is_easy_for_engine(block: Block, is_alone: bool, policy: ExecutionPolicy) -> bool:
    """Whether the engine has time to spare, so that no rearranging could help."""
    return engine_effort(block, policy) <= byte_count(block.layout) // 2 + _first_call(is_alone)


@helper
def _rank_of_calls(arranged: BlockBuilder, block: Block, policy: ExecutionPolicy) -> int:
    """Arrange the block, and say how many of its axes each of the driver's copies should cover."""
    _arrange(arranged, block)
    is_listed = _cost_of_a_row(arranged.block, policy) < TUNING.call_cost // _rows_in_a_call(arranged.block)
    return 1 if is_listed else pitched_rank(arranged.block)


@compiled
def enqueue(gpu: Gpu, blocks: Block, count: int, stream: int, policy: ExecutionPolicy) -> bool:
    """Start independent Blocks in the GPU's reach: by the engine where it suits, and else by kernels."""
    rows, launch, result = local(RowList), local(NextLaunch), driver.CUDA_SUCCESS
    begin_rows(rows, stream, address_of(gpu.context) if _may_list(policy) else 0)
    begin_launches(launch, stream)
    arranged, number, rank = local(BlockBuilder), 0, 0
    while number < count:
        block, taken = blocks[number], 1
        if not (number and are_alike(block, blocks[number - 1], 1)):
            by_engine = not can_launch(gpu, block) or (
                crosses_bus(block) and suits_engine(block, count == 1, policy)
            )
            rank = _rank_of_calls(arranged, block, policy) if by_engine else 0
        if rank:
            arranged.block.dst.address, arranged.block.src.address = block.dst.address, block.src.address
            arranged.block.dst.region, arranged.block.src.region = block.dst.region, block.src.region
            result = result or start_calls(arranged.block, rows, rank, False)
        else:
            taken = add_to_launches(gpu, launch, block, count - number, policy)
        if not taken:
            end_rows(rows, result)
            return False
        number += taken
    result = end_rows(rows, result)
    if result in REFUSALS and can_launch(gpu, blocks):
        # A batch does not say whose rows it refused, so kernels copy all the blocks again.
        return launch_kernels(gpu, blocks, count, stream, policy)
    return result == driver.CUDA_SUCCESS and flush_launch(gpu, launch)
