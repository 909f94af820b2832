"""OpenMP's depend objects, and which earlier tasks they make a task wait for."""

import bisect
import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..interop.readers import NotAnArrayError, address_in, describe
from ..interop.views import addresses_of
from ..queues.task_queue import Event

KINDS = ("in", "out", "inout", "mutexinoutset", "inoutset")
# Consecutive tasks of one of these kinds form a set, whose members do not wait for each other. Tasks of the
# kind "mutexinoutset" must only not overlap in time, and running them in order is one way to ensure that.
_SET_KINDS = ("in", "inoutset")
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
    """A depend object for the `_async` routines. `kind` is one of those of OpenMP's `depend` clause.

    `storage` is an array, an address, or any other object as a token; equal tokens are one token. A task
    waits for the earlier ones whose storage overlaps its own, unless both are "in" or both are "inoutset".
    """
    if kind not in KINDS:
        raise ValueError(f"depobj: the kind is {kind!r}; use one of {', '.join(KINDS)}")
    address = address_in(storage)
    if address is None and not isinstance(storage, bytes | np.generic):
        with contextlib.suppress(NotAnArrayError):
            return Dependence(kind, range(*addresses_of(describe(storage))[1:]), storage)
    address = _token_address(storage) if address is None else address
    return Dependence(kind, range(address, address + 1), storage)


def listed_dependences(count: int | None, objects: Iterable[Dependence] | None) -> list[Dependence]:
    """Read the last two arguments of an `_async` routine."""
    if count is None:
        objects = list(objects or ())
        count = len(objects)
    if operator.index(count) == 0:
        return []
    listed = list(itertools.islice(objects or (), max(count, 0)))
    if len(listed) != count or not all(isinstance(each, Dependence) for each in listed):
        raise ValueError(
            f"depobj_count is {count}, but depobj_list does not hold that many results of `depobj`"
        )
    return listed


class _Segment(NamedTuple):
    """Addresses with one history: the latest set of tasks, and the leaders, which each member follows."""

    start: int
    stop: int
    leaders: list[Event]
    members: list[Event]
    kind: str = "in"  # of the set

    def awaited_by(self, kind: str) -> list[Event]:
        return self.leaders if kind == self.kind else self.leaders + self.members

    def with_member(self, kind: str, task: Event) -> "_Segment":
        """A task of another kind begins a new set, which the old one leads."""
        if kind == self.kind:
            self.members.append(task)
            return self
        return self._replace(leaders=self.members[:] or self.leaders, members=[task], kind=kind)

    def tasks(self) -> list[Event]:
        return [task for task in self.leaders + self.members if task._may_matter]

    def may_matter(self) -> bool:
        return any(task._may_matter for task in itertools.chain(self.leaders, reversed(self.members)))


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
            is_to_lead = each.kind in _SET_KINDS and each.kind != segment.kind
            if len(segment.members) > _MOST_TO_LIST and (is_split or is_to_lead):
                members = [task for task in segment.members if task._may_matter]
                segment.members[:] = [join(members)] if len(members) > _MOST_TO_LIST // 2 else members

    def predecessors(self, dependences: list[Dependence], join: Join) -> list[Event]:
        tasks = []
        for each in dependences:
            if each.addresses:
                self._simplify(each, join)
                for segment in self._segments[self._meeting(each.addresses)]:
                    tasks += segment.awaited_by(each.kind)
        return [task for task in tasks if task._may_matter]

    def _enter(self, each: Dependence, task: Event) -> None:
        start, stop, meeting = each.addresses.start, each.addresses.stop, self._meeting(each.addresses)
        old = self._segments[meeting]
        new = [old[0]._replace(stop=start, members=old[0].members[:])] if old and old[0].start < start else []
        after = (
            [old[-1]._replace(start=stop, members=old[-1].members[:])] if old and stop < old[-1].stop else []
        )
        if each.kind not in _SET_KINDS:  # whoever follows this task follows those that it has followed
            new.append(_Segment(start, stop, [task], []))
        else:
            for segment in old:
                if start < segment.start:
                    new.append(_Segment(start, segment.start, [], [task], each.kind))
                inside = segment._replace(start=max(start, segment.start), stop=min(stop, segment.stop))
                new.append(inside.with_member(each.kind, task))
                start = segment.stop
            if start < stop:
                new.append(_Segment(start, stop, [], [task], each.kind))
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
            segment.members[:] = [task for task in segment.members if task._may_matter]
        self._segments = [segment for segment in self._segments if segment.may_matter()]
        self._until_pruning = sum(1 + len(segment.members) for segment in self._segments) + 16
