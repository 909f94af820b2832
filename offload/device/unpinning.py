"""Host memory that `pin` has page-locked, but that a background thread is about to unlock.

A plugin must treat it as pageable from the moment that it is listed here. A kernel that was launched on it
just as it was unlocked would fault, and ruin the context.
"""

import os

from ..core.lists import Link, LinkedList, append, unlink
from ..native import Struct, address_of, at, compiled, helper, libc, size_of, static
from ..transfer.blocks import Span


class PinnedRange(Struct):
    span: Span
    link: Link


class _Unpinning(Struct):
    mutex: libc.Mutex
    ranges: LinkedList


_UNPINNING = static(_Unpinning)
os.register_at_fork(after_in_child=lambda: libc.memset(_UNPINNING, 0, size_of(_Unpinning)))


@compiled
def set_unpinning(pinned: PinnedRange, is_listed: bool) -> None:
    libc.pthread_mutex_lock(_UNPINNING.mutex)
    if pinned.link.list:
        unlink(pinned.link)
    if is_listed:
        append(_UNPINNING.ranges, pinned.link, address_of(pinned))
    libc.pthread_mutex_unlock(_UNPINNING.mutex)


@helper
def is_being_unpinned(span: Span) -> bool:
    if not _UNPINNING.ranges.length:
        return False
    libc.pthread_mutex_lock(_UNPINNING.mutex)
    link = _UNPINNING.ranges.first
    while link:
        listed = at(PinnedRange, at(Link, link).owner).span
        if listed.first <= span.last and span.first <= listed.last:
            break
        link = at(Link, link).next
    libc.pthread_mutex_unlock(_UNPINNING.mutex)
    return link != 0
