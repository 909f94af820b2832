"""For each device, the ranges of host addresses that have a copy there.

Ctrl-C can come between any two steps. So each change to a Table is a single step, and a Transaction can be
ended any number of times.
"""

import bisect
import operator
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from ..core.errors import OffloadError
from ..device.registry import Target
from ..interop.storages import HeldStorage
from ..native import with_cleanup

T = TypeVar("T")

_start_of = operator.attrgetter("start")


class MappingError(OffloadError, ValueError):
    """Data is not mapped as a construct needs it, for which OpenMP would end the program."""


@dataclass(eq=False, slots=True)
class Mapping:
    start: int
    stop: int
    host_owner: object  # while it lives, no other array can come to have these addresses
    host_storage: (
        HeldStorage | None
    )  # for a tensor, of which that is true only while its storage is not resized
    count: int | None = 0  # None, for an associated pointer, never changes
    shift: int = 0  # from a host address to the device's; a section's base can land outside the storage
    storage: object = None
    transaction: "Transaction | None" = None  # the one that is under way on it


class Table:
    """The lock is only for bookkeeping. A construct that copies keeps its own mappings busy instead."""

    def __init__(self, target: Target) -> None:
        self.target, self.number = target, target.number
        self.lock = threading.RLock()
        self._mappings: list[Mapping] = []

    def _meeting(self, start: int, stop: int) -> Mapping | None:
        """The last mapping that shares a byte with a range, or holds an empty range's address."""
        while True:
            position = bisect.bisect(self._mappings, stop - 1 if stop > start else start, key=_start_of)
            if not position or (mapping := self._mappings[position - 1]).stop <= start:
                return None
            if not (mapping.host_storage and mapping.host_storage.has_moved()):
                return mapping
            self.remove(mapping)  # its addresses may be another array's by now

    def when_free(self, ranges: Iterable[range], action: Callable[[], T]) -> T:
        """Call `action` under the lock, once no other thread has a construct under way on these ranges."""
        while True:
            with self.lock:
                for each in ranges:
                    mapping = self._meeting(each.start, each.stop)
                    if (other := mapping and mapping.transaction) and other.thread != threading.get_ident():
                        break
                else:
                    return action()
            with other.under_way:
                pass

    def holding(self, operation: str, start: int, stop: int) -> Mapping | None:
        """The mapping that has all of a range, or None if none has any. The caller holds the lock."""
        mapping = self._meeting(start, stop)
        if mapping and not (mapping.start <= start and stop <= mapping.stop):
            raise MappingError(
                f"{operation}: the {stop - start} bytes at {start:#x} are only partly mapped on device "
                f"{self.target.number}, by {mapping.stop - mapping.start} at {mapping.start:#x}; "
                "map the whole array first, or unmap that part"
            )
        return mapping

    def look_up(self, operation: str, start: int, stop: int) -> Mapping | None:
        """`holding`, for a caller without the lock."""
        with self.lock:
            mapping = self._meeting(start, stop)
            if not mapping or (not mapping.transaction and mapping.start <= start and stop <= mapping.stop):
                return mapping
        return self.when_free([range(start, stop)], lambda: self.holding(operation, start, stop))

    def add(self, mapping: Mapping) -> None:
        bisect.insort(self._mappings, mapping, key=_start_of)

    def remove(self, mapping: Mapping) -> None:
        position = bisect.bisect_left(self._mappings, mapping.start, key=_start_of)
        if position < len(self._mappings) and self._mappings[position] is mapping:
            del self._mappings[position]

    def forget_other_threads(self) -> None:
        self.lock = threading.RLock()
        for mapping in self._mappings[:]:
            if mapping.transaction:
                mapping.transaction.end()


class Transaction:
    """One construct's change to a Table. It takes effect wholly, if `run`'s body returns, or not at all."""

    def __init__(self, table: Table) -> None:
        self.table, self.thread, self.under_way = table, threading.get_ident(), threading.Lock()
        self.counts: dict[Mapping, int | None] = {}  # what they will be
        self.is_committed = False

    def claim(self, operation: str, mapping: Mapping, count: int | None) -> None:
        """Keep other threads off the mapping until the end. The caller holds the table's lock."""
        if mapping.transaction not in (None, self):
            raise MappingError(
                f"{operation}: it was called in the middle of another construct on the same data"
            )
        self.counts[mapping] = count
        mapping.transaction = self

    def end(self) -> None:
        """Those that nothing counts on leave the table, and other threads may go on."""
        with self.table.lock:
            for mapping, count in self.counts.items():
                if mapping.transaction is self:
                    mapping.count = count if self.is_committed else mapping.count
                    if mapping.count == 0:
                        self.table.remove(mapping)
                    mapping.transaction = None
        self.counts = {}

    def _run(self, body: Callable[["Transaction"], None]) -> None:
        with self.under_way:
            body(self)
            self.is_committed = True
            self.end()

    run = with_cleanup(_run, end)


_tables: dict[Target, Table] = {}


def table_for(target: Target) -> Table:
    return _tables.get(target) or _tables.setdefault(target, Table(target))


def _after_fork() -> None:
    for table in _tables.values():
        table.forget_other_threads()


os.register_at_fork(after_in_child=_after_fork)
