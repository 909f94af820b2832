"""A set of positions, whose cost depends on their number, and not on the length of their axis."""

from errno import ENOMEM

from ..core.errors import fail
from ..native import Struct, helper, inline, libc, words

SCRAMBLER = 0x2545F4914F6CDD1D
_BITS_FOR_EACH = 256  # a bitmap of up to so many bits for each position is quicker than a hash table


class PositionSet(Struct):
    """A bitmap; or a hash table with linear probing, whose slots hold a position plus one."""

    storage: int
    nbytes: int
    slot_bits: int  # the table has 2**slot_bits slots; 0 for a bitmap


@helper
def size_set(members: PositionSet, count: int, length: int) -> None:
    """Choose the form for up to `count` positions from 0 to below `length`."""
    members.slot_bits = 0
    if length > _BITS_FOR_EACH * count:
        while 1 << members.slot_bits < 2 * count + 2:
            members.slot_bits += 1
    members.nbytes = 8 << members.slot_bits if members.slot_bits else (length // 64 + 1) * 8


@helper
def begin_set(members: PositionSet, count: int, length: int) -> bool:
    """Afterwards, free its `storage`."""
    size_set(members, count, length)
    members.storage = libc.calloc(members.nbytes, 1)
    return members.storage != 0 or fail(ENOMEM, "cannot allocate host memory to check %ld positions", count)


@inline
def look_up(storage: int, slot_bits: int, position: int, adds: bool) -> bool:
    """Whether it was there. It takes the set's fields, so that a loop can keep them in registers."""
    slots = words(storage)
    if not slot_bits:
        word, bit = slots[position >> 6], 1 << (position & 63)
        if adds:
            slots[position >> 6] = word | bit
        return word & bit != 0
    mask = (1 << slot_bits) - 1
    slot = position * SCRAMBLER >> 64 - slot_bits & mask
    while slots[slot] not in (0, position + 1):
        slot = slot + 1 & mask
    was_there = slots[slot] != 0
    if adds:
        slots[slot] = position + 1
    return was_there
