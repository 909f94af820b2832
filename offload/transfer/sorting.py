"""A stable sort that takes linear time for input that is in order, as the addresses of a batch often are."""

from errno import ENOMEM

from ..core.errors import fail
from ..native import Struct, address_of, at, compiled, helper, inline, libc, prefetch, size_of

_LOOK_AHEAD = 16


class Key(Struct):
    value: int
    number: int  # of the thing that is being sorted


@helper
def allocate_keys(count: int) -> int:
    """The address of room to sort so many Keys, for `libc.free`; or 0, and it fails."""
    keys = libc.allocate_working_memory((2 * count + 1) * size_of(Key))
    return keys or fail(ENOMEM, "cannot allocate host memory to sort %ld items", count)


@inline
def set_key(key: Key, value: int, number: int) -> None:
    key.value, key.number = value, number


@inline
def prefetch_ahead(keys: Key, place: int, count: int, things: int, size: int) -> None:
    """For a loop over sorted Keys: start loading the thing of `size` bytes that a later one numbers."""
    thing = things + keys[min(place + _LOOK_AHEAD, count - 1)].number * size
    prefetch(thing)
    prefetch(thing + size - 1)


@helper
def _end_of_run(keys: Key, start: int, count: int) -> int:
    end = min(start + 1, count)
    while end < count and keys[end - 1].value <= keys[end].value:
        end += 1
    return end


@helper
def _merge(merged: Key, keys: Key, left: int, middle: int, end: int) -> None:
    """The loop has no branch on the values, which the processor could not predict."""
    right, place = middle, left
    while left < middle and right < end:
        is_right = keys[right].value < keys[left].value
        taken = keys[left + (right - left) * is_right]
        set_key(merged[place], taken.value, taken.number)
        left, right, place = left + 1 - is_right, right + is_right, place + 1
    libc.memmove(merged[place], keys[left if left < middle else right], (end - place) * size_of(Key))


@compiled
def sort_keys(keys: Key, count: int) -> None:
    """Sort Keys from `allocate_keys` by their values. Each pass merges neighbouring runs."""
    present, spare = address_of(keys), address_of(keys[count])
    while _end_of_run(at(Key, present), 0, count) < count:
        start = 0
        while start < count:
            middle = _end_of_run(at(Key, present), start, count)
            end = _end_of_run(at(Key, present), middle, count)
            _merge(at(Key, spare), at(Key, present), start, middle, end)
            start = end
        present, spare = spare, present
    if present != address_of(keys):
        libc.memmove(keys, present, count * size_of(Key))
