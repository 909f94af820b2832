"""Staging's memory: rings of slots, which grow as they are needed."""

from typing import Annotated

from offload.native import (
    Atomic,
    Pointer,
    Struct,
    Word,
    address_of,
    at,
    atomic_add,
    helper,
    libc,
    local,
    size_of,
)
from offload.transfer.blocks import Block
from offload.transfer.builder import BlockBuilder

from . import driver
from .driver import CU_EVENT_DISABLE_TIMING, CU_STREAM_NON_BLOCKING, PINNED_FOR_EVERY_GPU, TOP_PRIORITY

RING_SLOTS = 4
SLOT_BYTES = 4 << 20
SMALL_SLOT_BYTES = 1 << 20
MAX_CHUNKS = 256  # in one slot


class Legs(Struct):
    """For each chunk in a slot, the copy into the slot and the copy out of it."""

    packs: Annotated[list[Block], MAX_CHUNKS]
    unpacks: Annotated[list[Block], MAX_CHUNKS]
    builders: Annotated[list[BlockBuilder], 2 * MAX_CHUNKS]  # they hold those blocks' layouts


class Slot(Struct):
    """Room for one chunk of a large block, or for many small blocks. It is allocated at first need."""

    pinned: int
    scratch: int  # as much again in the GPU's memory
    event: int
    legs: Pointer[Legs]
    # What it holds at present.
    chunks: int
    nbytes: int
    stream: int
    has_event: bool
    by_gpu_alone: bool


class Ring(Struct):
    mutex: libc.Mutex  # held while a copy has slots in flight
    turnstile: libc.Mutex  # held while waiting for `mutex`, so that its last holder cannot push in again
    waiting: Atomic
    slot_bytes: int
    streams: Annotated[list[int], 2]
    slots: Annotated[list[Slot], RING_SLOTS]


@helper
def await_turn(ring: Ring) -> None:
    """Lock the ring's mutex."""
    atomic_add(ring.waiting, 1)
    libc.pthread_mutex_lock(ring.turnstile)
    libc.pthread_mutex_lock(ring.mutex)
    libc.pthread_mutex_unlock(ring.turnstile)
    atomic_add(ring.waiting, -1)


@helper
def _made(result: int, handle: Word) -> int:
    """The handle, or 0 if the driver could not make it. There are slower ways without."""
    return handle.value if result == driver.CUDA_SUCCESS else 0


@helper
def _new_stream() -> int:
    new = local(Word)
    return _made(driver.cuStreamCreateWithPriority(new, CU_STREAM_NON_BLOCKING, TOP_PRIORITY), new)


@helper
def is_ready(ring: Ring, slot: Slot) -> bool:
    """Get what the slot still lacks. Pinning takes 0.5 ms a MiB, so small copies stop at the first slot."""
    new = local(Word)
    for number in range(2):
        ring.streams[number] = ring.streams[number] or _new_stream()
    slot.event = slot.event or _made(driver.cuEventCreate(new, CU_EVENT_DISABLE_TIMING), new)
    slot.pinned = slot.pinned or _made(driver.cuMemHostAlloc(new, ring.slot_bytes, PINNED_FOR_EVERY_GPU), new)
    slot.legs = at(Legs, address_of(slot.legs) or libc.malloc(size_of(Legs)))
    return 0 not in (ring.streams[0], ring.streams[1], slot.event, slot.pinned, address_of(slot.legs))


@helper
def has_scratch(ring: Ring, slot: Slot) -> bool:
    new = local(Word)
    slot.scratch = slot.scratch or _made(driver.cuMemAlloc(new, ring.slot_bytes), new)
    return slot.scratch != 0
