"""`pin`: page-locking host arrays where they are.

The driver locks exact ranges of bytes, which may share a page but not a byte. So a Pin holds the pieces that
already cover parts of its array, and locks the gaps as new pieces. A piece lasts as long as any Pin holds it.
"""

import bisect
import collections
import contextlib
import operator
import os
import queue
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from ..core.errors import OffloadError
from ..device import registry
from ..device.allocation import await_all_work
from ..device.device_table import require_open
from ..device.registry import Target
from ..device.unpinning import PinnedRange, set_unpinning
from ..interop.operand import Described, Operand, as_operand, device_of
from ..interop.readers import describe
from ..interop.storages import hold
from ..interop.views import addresses_of
from ..native import finaliser, preload, prepare_finalisers, with_gil
from ..transfer.blocks import HOST
from .awaiting import before_handing_over

_set_unpinning = with_gil(set_unpinning)
_start_of = operator.attrgetter("start")


class _Piece:
    """One of the driver's locked ranges. It keeps alive the array that it was locked for."""

    def __init__(self, target: Target, start: int, stop: int, owner: object) -> None:
        self.target, self.start, self.stop, self._owner = target, start, stop, owner
        self.holders: set[int] = set()  # the ids of Pins
        self.range = PinnedRange()
        self.range.span.first, self.range.span.last = start, stop - 1

    def unlock(self) -> None:
        """Unlocking would wait for the GPU too, but hold up other threads' launches meanwhile."""
        memory, nbytes = self.target.memory, self.stop - self.start
        assert memory
        if memory.reachable_end(self.start) == self.stop:  # Ctrl-C may have come before it was locked
            pinned = Operand(self.start, (nbytes,), (1,), 1, HOST, 0, True, np.dtype("u1"), None)
            with contextlib.suppress(OffloadError):  # the array may be freed next, so it must not stay locked
                before_handing_over("pin", pinned)
                await_all_work("pin", self.target.number)
            memory.unpin(self.target.ordinal, self.start)


class _Table:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.pieces: list[_Piece] = []  # in address order
        # A finaliser adds to this without the lock.
        self.unused: collections.deque[_Piece] = collections.deque()
        self.wake_up: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.has_thread = False


_table = _Table()
os.register_at_fork(after_in_child=lambda: _Table.__init__(_table))


def _forget(piece: _Piece) -> None:
    _set_unpinning(piece.range, False)
    _table.pieces.remove(piece)


def _unlock_unused() -> None:
    with _table.lock:
        while _table.unused:
            piece = _table.unused[0]
            if piece.holders or piece not in _table.pieces:  # it is held again, or was the parent process's
                _set_unpinning(piece.range, False)
            else:
                _set_unpinning(piece.range, True)  # again, in case the branch above has crossed with a drop
                try:
                    piece.unlock()
                except OffloadError:
                    _forget(piece)
                    raise
                _forget(piece)
            _table.unused.popleft()


def _serve_finalisers() -> None:
    while True:
        _table.wake_up.get()
        try:
            _unlock_unused()
        except OffloadError as error:
            warnings.warn(f"memory could not be unpinned: {error}", RuntimeWarning, stacklevel=1)


class Pin:
    """Keeps an array alive and page-locked, until `close`, the end of a `with` block, or its own end."""

    def __init__(self, array: Described) -> None:
        self._pieces: list[_Piece] = []
        self._owner: object = array, hold(array)
        _, start, stop = addresses_of(array)
        target = registry.first_with_memory(registry.target(None)) if start < stop else None
        if target:
            try:
                self._cover(target, start, stop, as_operand(array).is_writable)
            except BaseException:
                self.close()
                raise

    def _cover(self, target: Target, start: int, stop: int, is_writable: bool) -> None:
        assert target.memory
        require_open(target.number)
        preload(_set_unpinning)
        with _table.lock:
            if not _table.has_thread:
                threading.Thread(target=_serve_finalisers, name="offload unpin", daemon=True).start()
                _table.has_thread = True
            while start < stop:
                later = bisect.bisect(_table.pieces, start, key=_start_of)
                if later and start < _table.pieces[later - 1].stop:
                    start = self._hold(_table.pieces[later - 1]).stop
                elif end := target.memory.reachable_end(start):  # somebody else has seen to it
                    start = end
                else:
                    gap_end = min([stop, *map(_start_of, _table.pieces[later : later + 1])])
                    start = self._lock_from(target, start, gap_end, is_writable)

    def _hold(self, piece: _Piece) -> _Piece:
        self._pieces.append(piece)
        piece.holders.add(id(self))
        _set_unpinning(piece.range, False)
        return piece

    def _lock_from(self, target: Target, start: int, stop: int, is_writable: bool) -> int:
        """Returns where the new piece ends: before `stop`, if another library has locked bytes between."""
        assert target.memory
        while stop > start:
            piece = self._hold(_Piece(target, start, stop, self._owner))
            bisect.insort(_table.pieces, piece, key=_start_of)
            try:
                if target.memory.pin(target.ordinal, start, stop - start, is_writable):
                    return stop
            except OffloadError as error:
                hint = "a file that is mapped for writing, or too much memory, cannot be page-locked"
                raise type(error)(f"pin: {error}; {hint}") from None
            _forget(self._pieces.pop())
            stop = start + (stop - start) // 2
        raise OffloadError(f"pin: the driver says that {start:#x} is both pinned and not")

    def _let_go(self) -> bool:
        """Whether any piece is now unused. It takes no lock, and is safe to repeat."""
        has_unused = False
        for piece in self._pieces:
            piece.holders.discard(id(self))
            if not piece.holders:
                _set_unpinning(piece.range, True)
                _table.unused.append(piece)
                has_unused = True
        self._pieces, self._owner = [], None
        return has_unused

    def close(self) -> None:
        """If no other Pin holds the memory, wait for all the GPU's work, and unlock it."""
        if self._let_go():
            _unlock_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pin cannot be pickled or copied")

    @finaliser
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Ctrl-C may have stopped a `close` halfway, so this looks at the table too."""
        if not is_finalizing() and hasattr(self, "_pieces") and (self._let_go() or _table.unused):
            _table.wake_up.put(None)


def pin(a: Any) -> Pin:
    """Page-lock a host array where it is, so that its copies need no threads, and a graph can record them.

    Use the result in a `with` block, or keep it and call its `close`. A view pins all from its first byte to
    its last. Pins nest and may overlap. Without a GPU, this only checks its argument.
    """
    array = describe(a)
    if device_of(array) != HOST:
        raise ValueError(f"pin: the array is on device {device_of(array)}; only host memory can be pinned")
    prepare_finalisers()
    return Pin(array)
