"""OpenMP's depend objects, and which earlier tasks they make a task wait for."""

import bisect
import contextlib
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..interop.readers import NotAnArrayError, address_in, describe
from ..interop.views import addresses_of
from ..queues.task_queue import Event

_KINDS = ("in", "out", "inout")
_TOKENS = 2**66  # a token's address is its hash, counted from here, where no memory is
# A task gets at most about this many dependencies for each depend object. More are joined into one.
_MOST_TO_LIST = 32

Join = Callable[[list[Event]], Event]  # makes a task that does nothing but follow these


@dataclass(frozen=True, eq=False)
class Dependence:
    """The result of `depobj`."""

    kind: str
    addresses: range
    storage: object = field(repr=False)  # so that its addresses are not reused meanwhile


def _token_address(token: Any) -> int:
    """Equal tokens get one address. Unequal ones that share it are only ordered when they need not be."""
    try:
        return _TOKENS + hash(token)
    except TypeError:
        return _TOKENS + hash(type(token))


def depobj(kind: str, storage: Any) -> Dependence:
    """A depend object for the `_async` routines. `kind` is "in", "out" or "inout".

    `storage` is an array, an address, or any other object as a token; equal tokens are one token. A task
    waits for the earlier ones whose storage overlaps its own, unless both only read it.
    """
    if kind not in _KINDS:
        raise ValueError(f"depobj: the kind is {kind!r}; use one of {', '.join(_KINDS)}")
    address = address_in(storage)
    if address is None and not isinstance(storage, bytes | np.generic):
        with contextlib.suppress(NotAnArrayError):
            return Dependence(kind, range(*addresses_of(describe(storage))[1:]), storage)
    address = _token_address(storage) if address is None else address
    return Dependence(kind, range(address, address + 1), storage)


class _Segment(NamedTuple):
    """Addresses with one history: the task that wrote them last, and those that have read them since."""

    start: int
    stop: int
    writers: list[Event]
    readers: list[Event]

    def tasks(self) -> list[Event]:
        return [task for task in self.writers + self.readers if task._may_matter]

    def may_matter(self) -> bool:
        return any(task._may_matter for task in itertools.chain(self.writers, reversed(self.readers)))


_start_of, _stop_of = operator.itemgetter(0), operator.itemgetter(1)


class DependenceTable:
    """Disjoint segments in order. Each change is one assignment to a slice, which Ctrl-C cannot split."""

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._until_pruning = 0

    def _meeting(self, addresses: range) -> slice:
        first = bisect.bisect(self._segments, addresses.start, key=_stop_of)
        return slice(first, bisect.bisect_left(self._segments, addresses.stop, first, key=_start_of))

    def _simplify(self, each: Dependence, join: Join) -> None:
        """Replace a long history by one task that follows all of it, so that no later task lists it again.

        Without this, n writers of rows and then n readers of the whole array would make n * n dependencies.
        """
        meeting = self._meeting(each.addresses)
        segments = self._segments[meeting]
        if len(segments) > _MOST_TO_LIST:
            segments = self._segments[meeting] = [segment for segment in segments if segment.may_matter()]
        if len(segments) > _MOST_TO_LIST:
            joined = join([task for segment in segments for task in segment.tasks()])
            self._segments[self._meeting(each.addresses)] = [
                _Segment(segments[0].start, segments[-1].stop, [joined], [])
            ]
            return
        for segment in segments:
            is_split = segment.start < each.addresses.start or each.addresses.stop < segment.stop
            if len(segment.readers) > _MOST_TO_LIST and is_split:
                readers = [task for task in segment.readers if task._may_matter]
                segment.readers[:] = [join(readers)] if len(readers) > _MOST_TO_LIST // 2 else readers

    def predecessors(self, dependences: list[Dependence], join: Join) -> list[Event]:
        tasks = []
        for each in dependences:
            if each.addresses:
                self._simplify(each, join)
                for segment in self._segments[self._meeting(each.addresses)]:
                    tasks += segment.writers if each.kind == "in" else segment.writers + segment.readers
        return [task for task in tasks if task._may_matter]

    def _enter(self, each: Dependence, task: Event) -> None:
        start, stop, meeting = each.addresses.start, each.addresses.stop, self._meeting(each.addresses)
        old = self._segments[meeting]
        new = [old[0]._replace(stop=start, readers=old[0].readers[:])] if old and old[0].start < start else []
        after = (
            [old[-1]._replace(start=stop, readers=old[-1].readers[:])] if old and stop < old[-1].stop else []
        )
        if each.kind != "in":  # whoever follows this task follows those that it has followed
            new.append(_Segment(start, stop, [task], []))
        else:
            for segment in old:
                if start < segment.start:
                    new.append(_Segment(start, segment.start, [], [task]))
                segment.readers.append(task)
                new.append(_Segment(max(start, segment.start), min(stop, segment.stop), *segment[2:]))
                start = segment.stop
            if start < stop:
                new.append(_Segment(start, stop, [], [task]))
        self._segments[meeting] = new + after

    def enter(self, dependences: list[Dependence], task: Event) -> None:
        self._until_pruning -= len(dependences)
        if self._until_pruning < 0:
            self._prune()
        for each in dependences:
            if each.addresses:
                self._enter(each, task)

    def _prune(self) -> None:
        """Forget the tasks that are over. It comes so seldom that its cost for each task is constant."""
        for segment in self._segments:
            segment.readers[:] = [task for task in segment.readers if task._may_matter]
        self._segments = [segment for segment in self._segments if segment.may_matter()]
        self._until_pruning = sum(1 + len(segment.readers) for segment in self._segments) + 16
