"""Arrays' device memory that was dropped lately, kept for the next array of the same size.

A GPU's allocator takes several times as long as a small copy. Finalisers call `keep`, so nothing here
locks: each step is one atomic operation on a deque. `list(deque)` is one; `tuple(deque)` can start the
collector halfway.
"""

import collections
import os
from typing import NamedTuple

from . import ledger
from .registry import Target

_MOST_BLOCKS = 16
_MOST_BYTES = 64 << 20


class _Spare(NamedTuple):
    target: Target
    nbytes: int
    address: int


_spares: collections.deque[_Spare] = collections.deque()
os.register_at_fork(after_in_child=_spares.clear)


def _claim(spare: _Spare) -> bool:
    try:
        _spares.remove(spare)
    except ValueError:  # another thread was first
        return False
    return ledger.update(spare.target.space, spare.address, 0, ledger.FREED)


def take(target: Target, nbytes: int) -> int:
    """An address, or 0."""
    for spare in list(_spares):
        if spare.target is target and spare.nbytes == nbytes and _claim(spare):
            return spare.address
    return 0


def may_keep(target: Target, nbytes: int) -> bool:
    """It waits for the work that may still use the block."""
    return nbytes <= _MOST_BYTES // 2 and target.plugin.drain(target.ordinal)


def keep(target: Target, nbytes: int, address: int) -> None:
    # The plugin still takes the address for live memory, so the ledger must refuse it.
    if ledger.update(target.space, address, nbytes, ledger.FREED):
        _spares.append(_Spare(target, nbytes, address))
        trim(_MOST_BLOCKS)
    else:
        target.plugin.free(target.ordinal, address)


def trim(most_blocks: int) -> None:
    """Free the oldest, down to this many."""
    while len(spares := list(_spares)) > most_blocks or sum([each.nbytes for each in spares]) > _MOST_BYTES:
        if _claim(spares[0]):
            spares[0].target.plugin.free(spares[0].target.ordinal, spares[0].address)
