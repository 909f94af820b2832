"""Staging's memory: rings of pinned slots, which grow as they are needed."""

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

from . import driver
from .driver import CU_EVENT_DISABLE_TIMING, PINNED_FOR_EVERY_GPU, made
from .legs import Legs

RING_SLOTS = 4
SLOT_BYTES = 4 << 20
SMALL_SLOT_BYTES = 1 << 20


class Slot(Struct):
    """Room for one chunk of a large block, or for many small blocks. It is allocated at first need."""

    pinned: int
    event: int
    legs: Pointer[Legs]
    strand_bytes: int  # for the threads that pack or unpack it
    is_in_flight: (
        bool  # until its event has been waited for; an upload may leave that to the slot's next user
    )


class Ring(Struct):
    mutex: libc.Mutex  # held while a copy uses the slots
    turnstile: libc.Mutex  # held while waiting for `mutex`, so that its last holder cannot push in again
    waiting: Atomic
    slot_bytes: int
    stream: int  # for a copy that has none of its own
    next_slot: int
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
def is_ready(ring: Ring, slot: Slot) -> bool:
    """Get what the slot still lacks."""
    new = local(Word)
    slot.event = slot.event or made(driver.cuEventCreate(new, CU_EVENT_DISABLE_TIMING), new)
    slot.pinned = slot.pinned or made(driver.cuMemHostAlloc(new, ring.slot_bytes, PINNED_FOR_EVERY_GPU), new)
    slot.legs = at(Legs, address_of(slot.legs) or libc.malloc(size_of(Legs)))
    return 0 not in (slot.event, slot.pinned, address_of(slot.legs))
