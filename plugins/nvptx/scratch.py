"""Rearranging on the GPU, so that the bus sees only what suits the copy engine.

    host array <-- copy engine, or staging --> scratch memory <-- kernel --> device array

The pieces are large, since each kernel may have to wait for one of the caller's.
"""

from offload.device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from offload.native import at, compiled, helper, libc, local, size_of
from offload.transfer.blocks import Block
from offload.transfer.builder import BlockBuilder
from offload.transfer.chunks import via_buffer
from offload.transfer.layouts import narrower_side, packed_size

from .engine import enqueue
from .gpus import Gpu
from .launch import launch_kernels, prepare_kernels
from .legs import OWN_MEMORY, Feed, Legs, begin_feed, bytes_to_deal, deal, has_more, is_upload
from .memory_pool import allocate_on_stream, free_on_stream
from .staging import copy_staged
from .tuning import TUNING

_TRIES = 3  # for scratch memory, each for half as much as the last


@helper
def _copy_piece(gpu: Gpu, legs: Legs, stream: int, policy: ExecutionPolicy, is_staged: bool) -> int:
    goes_up, count = is_upload(legs.packs[0]), legs.count
    host_legs, gpu_legs = (legs.packs[0], legs.unpacks[0]) if goes_up else (legs.unpacks[0], legs.packs[0])
    if not (goes_up or launch_kernels(gpu, gpu_legs, count, stream, policy)):
        return FAILED
    if is_staged:
        outcome = copy_staged(gpu, host_legs, count, stream, policy)
    else:
        outcome = DONE if enqueue(gpu, host_legs, count, stream, policy) else FAILED
    if outcome == DONE and goes_up and not launch_kernels(gpu, gpu_legs, count, stream, policy):
        return FAILED
    return outcome


@compiled
def copy_via_scratch(
    gpu: Gpu, blocks: Block, count: int, stream: int, policy: ExecutionPolicy, is_staged: bool
) -> int:
    """Start Blocks that cross the bus in one direction. It declines if memory is short."""
    nbytes, scratch = min(bytes_to_deal(blocks, count, is_staged), TUNING.scratch_bytes), 0
    for _ in range(_TRIES):
        scratch = scratch or allocate_on_stream(gpu, nbytes, stream)
        nbytes = nbytes if scratch else nbytes // 2
    if not scratch:
        return DECLINED
    feed, legs = local(Feed), libc.malloc(size_of(Legs))
    begin_feed(feed, blocks, count, nbytes, is_staged)
    outcome = DONE if legs else DECLINED
    while outcome == DONE and has_more(feed):
        deal(at(Legs, legs), feed, OWN_MEMORY.scratch, scratch)
        outcome = _copy_piece(gpu, at(Legs, legs), stream, policy, is_staged)
    libc.free(legs)
    return free_on_stream(scratch, stream, outcome)


@helper
def copy_via_temporary(gpu: Gpu, block: Block, stream: int, policy: ExecutionPolicy) -> int:
    """Read all of the source first. The graph owns the temporary, so the pool does not bound it."""
    held = narrower_side(block.layout)
    temporary = allocate_on_stream(gpu, packed_size(block.layout, held), stream)
    if not temporary:
        return DECLINED
    pack, unpack = local(BlockBuilder), local(BlockBuilder)
    via_buffer(pack, unpack, block, OWN_MEMORY.scratch, temporary, held)
    if not (prepare_kernels(gpu, pack.block, 1) and prepare_kernels(gpu, unpack.block, 1)):
        return free_on_stream(temporary, stream, DECLINED)
    is_started = enqueue(gpu, pack.block, 1, stream, policy) and enqueue(gpu, unpack.block, 1, stream, policy)
    return free_on_stream(temporary, stream, DONE if is_started else FAILED)
