"""Streams of our own. They are reused and never destroyed, since PyTorch's allocator keeps their handles."""

import collections
import contextlib
import os
import sys
from collections.abc import Callable

from ..device.events import StreamEvent, find_capture
from ..device.registry import Target
from ..native import builtin, finaliser, local, prepare_finalisers

_spares: collections.defaultdict[int, collections.deque[int]] = collections.defaultdict(collections.deque)
os.register_at_fork(after_in_child=_spares.clear)


@builtin
def is_in_capture(device: int, stream: int) -> bool:
    place = local(StreamEvent)
    place.device, place.stream = device, stream
    return find_capture(place) and place.capture != 0


def _take(target: Target) -> int:
    """A spare may have joined somebody's graph capture, and is of no use until that ends."""
    spares = _spares[target.number]
    with contextlib.suppress(IndexError):
        for _ in range(len(spares)):
            if not is_in_capture(target.number, handle := spares.pop()):
                return handle
            spares.appendleft(handle)
    assert target.streams
    return target.streams.create_stream(target.ordinal)


class OwnStream:
    """A stream on an open device, which is taken at first need."""

    __slots__ = ("_handles", "_target")

    def __init__(self, target: Target) -> None:
        prepare_finalisers()
        self._target = target
        self._handles: list[int] = []

    def handle(self) -> int:
        if not self._handles:
            self._handles.append(_take(self._target))
        return self._handles[0]

    def give_back(self) -> None:
        # One `pop` takes the handle, so that two threads cannot both give it back.
        with contextlib.suppress(IndexError):
            _spares[self._target.number].append(self._handles.pop())

    @finaliser
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_handles"):
            self.give_back()
