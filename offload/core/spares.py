"""Arrays' device memory that was dropped lately, kept for the next array of the same size.

A GPU's allocator takes several times as long as a small copy. Finalisers call `keep`, so nothing here
locks: each step is one atomic operation on a deque.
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
    for spare in tuple(_spares):
        if spare.target is target and spare.nbytes == nbytes and _claim(spare):
            return spare.address
    return 0


def keep(target: Target, nbytes: int, address: int) -> bool:
    """False leaves the block to the caller to free."""
    if nbytes > _MOST_BYTES // 2 or not target.plugin.drain(target.ordinal):
        return False
    # The plugin still takes the address for live memory, so the ledger must refuse it.
    if not ledger.update(target.space, address, nbytes, ledger.FREED):
        return False
    _spares.append(_Spare(target, nbytes, address))
    trim(_MOST_BLOCKS)
    return True


def trim(most_blocks: int) -> None:
    """Free the oldest, down to this many."""
    while len(spares := tuple(_spares)) > most_blocks or sum([each.nbytes for each in spares]) > _MOST_BYTES:
        if _claim(spares[0]):
            spares[0].target.plugin.free(spares[0].target.ordinal, spares[0].address)
