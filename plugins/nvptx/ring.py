"""Staging's memory: for each GPU and direction, a ring of slots that grows as it is needed."""

from typing import Annotated

from offload.core.transfer import Transfer
from offload.native import Struct, Word, helper, libc, local, size_of

from . import driver
from .driver import CU_EVENT_DISABLE_TIMING, CU_STREAM_NON_BLOCKING, PINNED_FOR_EVERY_GPU, TOP_PRIORITY

RING_SLOTS = 4
SLOT_BYTES = 4 << 20
MAX_PARTS = 256


class Slot(Struct):
    """One chunk's worth of staging. Each part is allocated when it is first needed."""

    pinned: int
    scratch: int  # as much again in the GPU's memory
    event: int
    legs: int  # the address of the Transfers into the slot, followed by those out of it
    parts: int  # how many of each the present chunk has
    nbytes: int
    stream: int  # that the present chunk runs on
    has_event: bool
    by_gpu_alone: bool


class Ring(Struct):
    mutex: libc.Mutex
    streams: Annotated[list[int], 2]
    slots: Annotated[list[Slot], RING_SLOTS]


@helper
def _made(result: int, handle: Word) -> int:
    """The handle, or 0 if the driver could not make it. There are slower ways without."""
    return handle.value if result == driver.CUDA_SUCCESS else 0


@helper
def new_stream() -> int:
    new = local(Word)
    return _made(driver.cuStreamCreateWithPriority(new, CU_STREAM_NON_BLOCKING, TOP_PRIORITY), new)


@helper
def is_ready(ring: Ring, slot: Slot) -> bool:
    """Get what the slot still lacks. Pinning takes 0.5 ms a MiB, so small copies stop at the first slot."""
    new = local(Word)
    for number in range(2):
        ring.streams[number] = ring.streams[number] or new_stream()
    slot.event = slot.event or _made(driver.cuEventCreate(new, CU_EVENT_DISABLE_TIMING), new)
    slot.pinned = slot.pinned or _made(driver.cuMemHostAlloc(new, SLOT_BYTES, PINNED_FOR_EVERY_GPU), new)
    slot.legs = slot.legs or libc.malloc(2 * MAX_PARTS * size_of(Transfer))
    return 0 not in (ring.streams[0], ring.streams[1], slot.event, slot.pinned, slot.legs)


@helper
def has_scratch(slot: Slot) -> bool:
    new = local(Word)
    slot.scratch = slot.scratch or _made(driver.cuMemAlloc(new, SLOT_BYTES), new)
    return slot.scratch != 0
