"""OpenMP's depend objects, and which earlier tasks they make a task wait for."""

import bisect
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..interop.readers import NotAnArrayError, describe
from ..interop.views import addresses_of
from ..queues.task_queue import Event

_KINDS = ("in", "out", "inout")


@dataclass(frozen=True, eq=False)
class Dependence:
    """The result of `depobj`."""

    kind: str
    addresses: range
    storage: object = field(repr=False)  # so that its addresses are not reused meanwhile


def depobj(kind: str, storage: Any) -> Dependence:
    """A depend object for the `_async` routines. `kind` is "in", "out" or "inout".

    `storage` is an array, an address, or any other object as a token. A task waits for the earlier ones
    whose storage overlaps its own, unless both only read it.
    """
    if kind not in _KINDS:
        raise ValueError(f"depobj: the kind is {kind!r}; use one of {', '.join(_KINDS)}")
    if isinstance(storage, int | np.integer):
        return Dependence(kind, range(int(storage), int(storage) + 1), storage)
    try:
        addresses = range(*addresses_of(describe(storage))[1:])
    except NotAnArrayError:
        addresses = range(id(storage), id(storage) + 1)
    return Dependence(kind, addresses, storage)


class _Use(NamedTuple):
    start: int
    stop: int
    task: Event


_start_of = operator.itemgetter(0)


class _Uses:
    """Sorted by address."""

    def __init__(self) -> None:
        self._uses: list[_Use] = []
        self._longest = 0
        self._limit = 0

    def _near(self, addresses: range) -> slice:
        first = bisect.bisect(self._uses, addresses.start - self._longest, key=_start_of)
        return slice(first, bisect.bisect_left(self._uses, addresses.stop, key=_start_of))

    def overlapping(self, addresses: range) -> list[Event]:
        return [use.task for use in self._uses[self._near(addresses)] if use.stop > addresses.start]

    def drop_within(self, addresses: range) -> None:
        near = self._near(addresses)
        self._uses[near] = [
            use for use in self._uses[near] if use.start < addresses.start or use.stop > addresses.stop
        ]

    def add(self, addresses: range, task: Event) -> None:
        if len(self._uses) >= self._limit:
            self._uses = [use for use in self._uses if use.task._may_matter]
            self._longest = max([use.stop - use.start for use in self._uses], default=0)
            self._limit = 2 * len(self._uses) + 16
        bisect.insort(self._uses, _Use(addresses.start, addresses.stop, task), key=_start_of)
        self._longest = max(self._longest, len(addresses))


class DependenceTable:
    def __init__(self) -> None:
        self._reads, self._writes = _Uses(), _Uses()

    def predecessors(self, dependences: list[Dependence]) -> list[Event]:
        tasks = []
        for each in dependences:
            tasks += self._writes.overlapping(each.addresses)
            tasks += [] if each.kind == "in" else self._reads.overlapping(each.addresses)
        return [task for task in tasks if task._may_matter]

    def enter(self, dependences: list[Dependence], task: Event) -> None:
        for each in dependences:
            if each.kind != "in":  # whoever follows this task follows those that it has followed
                self._reads.drop_within(each.addresses)
                self._writes.drop_within(each.addresses)
            (self._reads if each.kind == "in" else self._writes).add(each.addresses, task)
