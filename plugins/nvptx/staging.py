"""The `staged` route: chunks cross the bus through a ring of pinned slots.

Threads pack one slot while the GPU takes those before it, or the reverse. Only the block's own bytes cross:

    host array <-- threads --> pinned slot <-- copy engine --> device array, or scratch memory

See `scratch` for a device array that does not suit the engine. Only a small one gets a kernel on the slot.

The engine works through a slot in order, and has half its speed on bytes that are all in one core's cache. So
the threads weave: each takes short strands of the slot in turn.
"""

from offload.device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from offload.hostcopy.faults import fault_in_next, find_new_memory
from offload.hostcopy.mover import move
from offload.hostcopy.pool import POOL, rouse
from offload.hostcopy.tuning import HOST_TUNING
from offload.native import (
    Pointer,
    Struct,
    address_of,
    atomic_load,
    compiled,
    copy_struct,
    helper,
    libc,
    local,
)
from offload.transfer.blocks import Block, Span, side_of
from offload.transfer.layouts import DST, SRC, byte_count, ceil_div, row_bytes

from . import driver
from .contexts import finish
from .driver import ok
from .engine import enqueue, suits_engine
from .gpus import Gpu
from .legs import OWN_MEMORY, Feed, begin_feed, bytes_to_deal, deal, has_more, is_upload
from .ring import RING_SLOTS, SLOT_BYTES, SMALL_SLOT_BYTES, Ring, Slot, await_turn, is_ready
from .tuning import TUNING

_SLOTS_IN_A_TURN = 16  # after so many, a long copy lets another have the ring


class _StagedCopy(Struct):
    gpu: Pointer[Gpu]
    ring: Pointer[Ring]
    policy: Pointer[ExecutionPolicy]
    stream: int
    is_upload: bool
    is_via_scratch: bool
    ends_on_stream: bool  # it leaves its last slots in flight
    streams: bool  # a download writes the host array past the cache
    feed: Feed
    # For a download: the latest Block that was looked at, and the part of it that still has no pages.
    looked_at: int
    untouched: Span


@helper
def _load_bytes(nbytes: int) -> int:
    return min(max(ceil_div(nbytes, TUNING.chunks), TUNING.smallest_chunk), SLOT_BYTES)


@helper
def ring_for(gpu: Gpu, blocks: Block, count: int) -> Ring:
    """Each direction has a ring for brief copies and one for long ones, so a brief one never waits long."""
    is_brief = _load_bytes(bytes_to_deal(blocks, count, True)) <= SMALL_SLOT_BYTES
    ring = gpu.rings[2 * is_upload(blocks) + is_brief]
    ring.slot_bytes = SMALL_SLOT_BYTES if is_brief else SLOT_BYTES
    return ring


@helper
def _merge_flat_legs(legs: Block, count: int) -> int:
    """Between two buffers of ours, the padding between chunks may be copied too. Returns the new count."""
    last = legs[0]
    merged = 1
    for number in range(1, count):
        leg = legs[number]
        distance = leg.dst.address - last.dst.address
        if leg.layout.rank == last.layout.rank == 1 and leg.src.address - last.src.address == distance:
            last.layout.axes[0].extent = distance + row_bytes(leg.layout)
        else:
            last = legs[merged]
            copy_struct(last, leg)
            merged += 1
    return merged


@helper
def _pack(slot: Slot) -> None:
    """Few threads are quicker with stores that bypass their caches, which leave nothing there to weave."""
    packs = slot.legs.packs[0]
    streams = POOL.size < TUNING.many_threads and row_bytes(packs.layout) >= HOST_TUNING.streaming_width
    move(packs, slot.legs.count, streams, False, 0 if streams else slot.strand_bytes)


@helper
def _start_slot(copy: _StagedCopy, slot: Slot) -> bool:
    """Deal chunks into a free slot, pack them if it is an upload, and queue the GPU's part."""
    legs = slot.legs
    deal(legs, copy.feed, OWN_MEMORY.slot, slot.pinned)
    gpu_legs = legs.unpacks[0] if copy.is_upload else legs.packs[0]
    count = _merge_flat_legs(gpu_legs, legs.count) if copy.is_via_scratch else legs.count
    stays_cached = legs.nbytes // POOL.size <= TUNING.cached_share
    is_woven = stays_cached and suits_engine(gpu_legs, count == 1, copy.policy)
    slot.strand_bytes = TUNING.strand_bytes if is_woven else 0
    if copy.is_upload:
        _pack(slot)
    slot.is_in_flight = enqueue(copy.gpu, gpu_legs, count, copy.stream, copy.policy) and ok(
        driver.cuEventRecord(slot.event, copy.stream), "cuEventRecord"
    )
    return slot.is_in_flight != 0


@helper
def _free_slot(copy: _StagedCopy, slot: Slot) -> bool:
    """Wait for the slot's transfer, and unpack it if it is a download."""
    if not slot.is_in_flight:
        return True
    slot.is_in_flight = False
    arrived = ok(driver.cuEventSynchronize(slot.event), "cuEventSynchronize")
    if arrived and not copy.is_upload:
        move(slot.legs.unpacks[0], slot.legs.count, copy.streams, False, slot.strand_bytes)
    return arrived


@helper
def _fault_in_ahead(copy: _StagedCopy, slot: Slot) -> None:
    """Give a new array its pages while the slots are being filled, just before the threads write them."""
    number, untouched = copy.feed.number - (copy.feed.chunk_number == 0), copy.untouched
    if number != copy.looked_at and not find_new_memory(untouched, copy.feed.blocks[number]):
        untouched.first, untouched.last = 1, 0
    copy.looked_at, latest = number, slot.legs.unpacks[slot.legs.count - 1]
    while untouched.first < min(untouched.last, latest.dst.address + byte_count(latest.layout)):
        fault_in_next(untouched)


@helper
def _take_turn(copy: _StagedCopy) -> int:
    """Copy until the feed is empty or the turn is over."""
    ring, started = copy.ring, 0
    # Pinning takes 0.5 ms a MiB, so small copies keep to the first slot while that is free.
    if not ring.slots[0].is_in_flight or driver.cuEventQuery(ring.slots[0].event) == driver.CUDA_SUCCESS:
        ring.next_slot = 0
    while has_more(copy.feed) and not (started >= _SLOTS_IN_A_TURN and atomic_load(ring.waiting)):
        slot = ring.slots[ring.next_slot]
        if not is_ready(ring, slot):
            return DECLINED
        if not (_free_slot(copy, slot) and _start_slot(copy, slot)):
            return FAILED
        if not copy.is_upload:
            if not started:  # the threads wake while the first slot is on its way
                rouse(slot.legs.nbytes // HOST_TUNING.work_per_thread)
            _fault_in_ahead(copy, slot)
        ring.next_slot, started = (ring.next_slot + 1) % RING_SLOTS, started + 1
    for number in range(0 if copy.ends_on_stream else RING_SLOTS):
        if not _free_slot(copy, ring.slots[(ring.next_slot + number) % RING_SLOTS]):
            return FAILED
    return DONE


@helper
def _abandon_turn(copy: _StagedCopy) -> None:
    """Slots may be in flight with no event to tell, and the next copy would overwrite them."""
    finish(copy.stream, False)
    for number in range(RING_SLOTS):
        slot = copy.ring.slots[number]
        if slot.is_in_flight:
            driver.cuEventSynchronize(slot.event)
        slot.is_in_flight = False


@compiled
def copy_staged(gpu: Gpu, blocks: Block, count: int, stream: int, policy: ExecutionPolicy) -> int:
    """Copy between the host and `gpu`, in one direction, after the work on `stream`.

    It is complete on return; but an upload to scratch memory, or one whose policy allows it, leaves its last
    transfers on that stream. It declines if there is no memory for the ring.
    """
    copy, nbytes, ring = local(_StagedCopy), bytes_to_deal(blocks, count, True), ring_for(gpu, blocks, count)
    copy.looked_at = -1
    copy.gpu, copy.ring, copy.policy, copy.stream = gpu, ring, policy, stream
    copy.is_upload, copy.streams = is_upload(blocks), nbytes >= TUNING.streamed_download
    on_gpu = side_of(blocks, DST if copy.is_upload else SRC).region
    copy.is_via_scratch = address_of(on_gpu) == address_of(OWN_MEMORY.scratch)
    copy.ends_on_stream = copy.is_upload and (copy.is_via_scratch or policy.ends_on_stream)
    begin_feed(copy.feed, blocks, count, _load_bytes(nbytes), True)

    outcome = DONE
    while outcome == DONE and has_more(copy.feed):
        await_turn(ring)
        outcome = _take_turn(copy)
        if outcome != DONE:
            _abandon_turn(copy)
        libc.pthread_mutex_unlock(ring.mutex)
    return outcome
