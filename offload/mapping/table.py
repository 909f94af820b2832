"""For each device, the ranges of host addresses that have a copy there."""

import bisect
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from ..core.errors import OffloadError
from ..device.registry import Target


class MappingError(OffloadError, ValueError):
    """Data is not mapped as a construct needs it, for which OpenMP would end the program."""


@dataclass(eq=False, slots=True)
class Mapping:
    start: int
    stop: int
    host_owner: object  # while it lives, no other array can come to have these addresses
    count: int | None = 0  # None, for an associated pointer, never changes
    shift: int = 0  # from a host address to the device's; a section's base can land outside the storage
    storage: object = None
    busy_thread: int = 0  # whose construct is under way


class Table:
    """Callers hold `lock`, but only for bookkeeping: a construct that copies keeps its own mappings busy."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._starts: list[int] = []
        self._mappings: list[Mapping] = []

    def meeting(self, start: int, stop: int) -> Mapping | None:
        """The last mapping that shares a byte with a range, or holds an empty range's address."""
        position = bisect.bisect(self._starts, stop - 1 if stop > start else start)
        if position and (mapping := self._mappings[position - 1]).stop > start:
            return mapping
        return None

    def await_all(self, ranges: list[range]) -> None:
        """Return when no other thread has a construct under way on any of the ranges."""
        mine = 0, threading.get_ident()
        while any((each := self.meeting(r.start, r.stop)) and each.busy_thread not in mine for r in ranges):
            self._changed.wait()

    def holding(self, operation: str, start: int, stop: int) -> Mapping | None:
        """The mapping that has all of a range, or None if none has any. It waits for other threads'."""
        while (mapping := self.meeting(start, stop)) and mapping.busy_thread:
            if mapping.busy_thread == threading.get_ident():
                break
            self._changed.wait()
        if mapping and not (mapping.start <= start and stop <= mapping.stop):
            raise MappingError(
                f"{operation}: the {stop - start} bytes at {start:#x} are only partly mapped on device "
                f"{self.target.number}, by {mapping.stop - mapping.start} at {mapping.start:#x}; "
                "map the whole array first, or unmap that part"
            )
        return mapping

    def add(self, mapping: Mapping) -> None:
        position = bisect.bisect(self._starts, mapping.start)
        self._starts.insert(position, mapping.start)
        self._mappings.insert(position, mapping)

    def remove(self, mapping: Mapping) -> None:
        position = bisect.bisect_left(self._starts, mapping.start)
        if position < len(self._mappings) and self._mappings[position] is mapping:
            del self._starts[position], self._mappings[position]

    def let_go(self, mappings: Iterable[Mapping]) -> None:
        """End a construct: those that nothing counts on leave the table, and other threads may go on."""
        with self.lock:
            for mapping in mappings:
                mapping.busy_thread = 0
                if mapping.count == 0:
                    self.remove(mapping)
            self._changed.notify_all()

    def forget_other_threads(self) -> None:
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self.let_go([mapping for mapping in self._mappings if mapping.busy_thread])


_tables: dict[Target, Table] = {}


def table_for(target: Target) -> Table:
    return _tables.get(target) or _tables.setdefault(target, Table(target))


def _after_fork() -> None:
    for table in _tables.values():
        table.forget_other_threads()


os.register_at_fork(after_in_child=_after_fork)
