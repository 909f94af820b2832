"""The device memory of arrays that were dropped lately, kept for the next arrays of the same size.

A GPU's allocator takes several times as long as a small copy. Finalisers call `keep`, at any moment and on
any thread, so nothing here takes a lock: each step is one atomic operation on a deque. `list(deque)` is
one, whereas `tuple(deque)` can start the garbage collector halfway through.
"""

import collections
import os
from typing import NamedTuple

from . import allocation_table
from .registry import Target

_MOST_ALLOCATIONS = 16
_MOST_BYTES = 64 << 20


class _Cached(NamedTuple):
    target: Target
    nbytes: int
    address: int


_cache: collections.deque[_Cached] = collections.deque()
os.register_at_fork(after_in_child=_cache.clear)


def _claim(cached: _Cached) -> bool:
    try:
        _cache.remove(cached)
    except ValueError:  # another thread was first
        return False
    return allocation_table.update(cached.target.space, cached.address, 0, allocation_table.FREED)


def take(target: Target, nbytes: int) -> int:
    """An address, or 0."""
    for cached in list(_cache):
        if cached.target is target and cached.nbytes == nbytes and _claim(cached):
            return cached.address
    return 0


def may_keep(target: Target, nbytes: int) -> bool:
    """Whether `keep` can take such an allocation.

    To say yes it waits for all the device's work, since a kernel that still used the memory would
    otherwise overwrite the next array's contents.
    """
    return (
        nbytes <= _MOST_BYTES // 2 and target.memory is not None and target.memory.synchronise(target.ordinal)
    )


def keep(target: Target, nbytes: int, address: int) -> None:
    # The plugin still takes the address for live memory, so only the allocation table can refuse its use.
    if allocation_table.update(target.space, address, nbytes, allocation_table.FREED):
        _cache.append(_Cached(target, nbytes, address))
        trim(_MOST_ALLOCATIONS)
    else:
        target.plugin.free(target.ordinal, address)


def trim(most_allocations: int) -> None:
    """Free the oldest, down to this many."""
    while len(kept := list(_cache)) > most_allocations or sum([each.nbytes for each in kept]) > _MOST_BYTES:
        if _claim(kept[0]):
            kept[0].target.plugin.free(kept[0].target.ordinal, kept[0].address)
