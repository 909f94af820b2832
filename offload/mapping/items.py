"""A construct's list items, and what entering and leaving do with them."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..arrays.awaiting import before_handing_over
from ..core.errors import OffloadError
from ..device.allocation import await_other_users, new_allocation
from ..interop.destinations import describe_destination
from ..interop.dtypes import refuse_objects
from ..interop.operand import Described, Operand, TensorOperand, is_contiguous, operand_of
from ..interop.readers import describe
from ..interop.storages import hold
from ..interop.views import addresses_of
from ..transfer.blocks import HOST
from .device_copies import update
from .table import Mapping, MappingError, Transaction

Arrays = Iterable[Any]
_BYTE = np.dtype("u1")


class Item(NamedTuple):
    array: Described
    span: range
    copies: bool  # to the device on entry, or back on exit
    deletes: bool


def listed(arrays: Arrays) -> Arrays:
    """A lone array would otherwise pass for the list of its rows."""
    return [arrays] if hasattr(arrays, "shape") or isinstance(arrays, bytes | bytearray) else arrays


def read_host_array(operation: str, given: Any, is_written: bool = False) -> Described:
    array = describe_destination(given) if is_written else describe(given)
    if isinstance(array, Operand) and array.device != HOST:
        raise TypeError(f"{operation}: the array is on device {array.device}; pass the host's array")
    refuse_objects(operation, array.dtype)
    if is_written and not (array.flags.writeable if isinstance(array, np.ndarray) else array.is_writable):
        raise ValueError(f"{operation}: a read-only array cannot be copied back; list it under `to`")
    return array


def read_items(
    operation: str, arrays: Arrays, *, copies: bool = False, deletes: bool = False, is_written: bool = False
) -> list[Item]:
    items = []
    for given in listed(arrays):
        array = read_host_array(operation, given, is_written)
        if not is_contiguous(array):
            raise MappingError(
                f"{operation}: an item of shape {array.shape} with strides {array.strides} is not "
                "contiguous; map the array around it, and give the section to `mapped` or `target_update`"
            )
        items.append(Item(array, range(*addresses_of(array)[1:]), copies or is_written, deletes))
    return items


def absence(operation: str, device: int, start: int, stop: int) -> MappingError:
    return MappingError(
        f"{operation}: the {stop - start} bytes at {start:#x} are not mapped on device {device}; "
        "map them first, with `target_data` or `target_enter_data`"
    )


def require_unmoved(operation: str, item: Item) -> None:
    """A tensor can be given other memory, or lose its own, while it is mapped."""
    if (
        type(item.array) is TensorOperand
        and range(*addresses_of(describe(item.array.owner))[1:]) != item.span
    ):
        raise MappingError(
            f"{operation}: a tensor was given other memory in the block, so it cannot be copied back"
        )


class _Construct:
    """The body of a Transaction."""

    def __init__(
        self, operation: str, items: list[Item], always: bool = False, present: bool = False
    ) -> None:
        self._operation, self._items, self._always, self._present = operation, items, always, present


class Entry(_Construct):
    mapped_items: list[
        Item
    ]  # an empty item is among them only if it has joined a mapping that holds its address

    def _claim(self, transaction: Transaction) -> list[tuple[Item, Mapping]]:
        table, placed = transaction.table, []
        # Longest first, so that an array and its own sections may be listed in any order.
        for item in sorted(self._items, key=lambda item: -len(item.span)):
            start, stop = item.span.start, item.span.stop
            mapping = table.holding(self._operation, start, stop)
            if mapping:  # the count moves once, however many items lie in it
                transaction.claim(
                    self._operation, mapping, None if mapping.count is None else mapping.count + 1
                )
            elif not item.span:
                continue
            elif self._present:
                raise absence(self._operation, table.number, start, stop)
            else:
                mapping = Mapping(start, stop, item.array, hold(item.array))
                transaction.claim(self._operation, mapping, 1)
                table.add(mapping)
            placed.append((item, mapping))
        return placed

    def __call__(self, transaction: Transaction) -> None:
        table = transaction.table
        placed = table.when_free([item.span for item in self._items], lambda: self._claim(transaction))
        for mapping in transaction.counts:
            if mapping.count == 0:
                mapping.storage = storage = new_allocation(table.target, mapping.stop - mapping.start)
                mapping.shift = storage.address - mapping.start
        for item, mapping in placed:
            if item.copies and (self._always or mapping.count == 0):
                update(self._operation, item.array, mapping.shift, table.target.number, True)
        self.mapped_items = [item._replace(copies=False) for item, _ in placed]


class Exit(_Construct):
    def _find(self, transaction: Transaction, item: Item) -> Mapping | None:
        return transaction.table.holding(self._operation, item.span.start, item.span.stop)

    def _claim(self, transaction: Transaction) -> list[tuple[Item, Mapping]]:
        placed = []
        for item in self._items:
            if mapping := self._find(transaction, item):
                count = transaction.counts.get(mapping, mapping.count and mapping.count - 1)
                transaction.claim(self._operation, mapping, count and (0 if item.deletes else count))
                placed.append((item, mapping))
            elif self._present and item.span:
                raise absence(self._operation, transaction.table.number, item.span.start, item.span.stop)
        return placed

    def _await_queued_work(self, mapping: Mapping, device: int) -> None:
        """Work that was given only an address does not keep the device's copy alive."""
        shape, address = (mapping.stop - mapping.start,), mapping.start + mapping.shift
        before_handing_over(
            self._operation, operand_of((address, shape, (1,), 1, device, 0, True, _BYTE, None))
        )

    def __call__(self, transaction: Transaction) -> None:
        table, counts = transaction.table, transaction.counts
        placed = table.when_free([item.span for item in self._items], lambda: self._claim(transaction))
        returning = [
            (item, each) for item, each in placed if item.copies and (self._always or counts[each] == 0)
        ]
        # The results of a kernel on any stream would be lost if the last copy back did not wait for it.
        await_other_users(
            self._operation, [mapping.storage for _, mapping in returning if counts[mapping] == 0]
        )
        for item, mapping in returning:
            update(self._operation, item.array, mapping.shift, table.target.number, False)
        for mapping, count in counts.items():
            if count == 0:
                self._await_queued_work(mapping, table.target.number)


class Release(Exit):
    """Leaving after a failure, which must succeed whatever has happened."""

    def _find(self, transaction: Transaction, item: Item) -> Mapping | None:
        """A block may have deleted an item, and mapped a part of it again."""
        with contextlib.suppress(MappingError):
            return super()._find(transaction, item)
        return None

    def _await_queued_work(self, mapping: Mapping, device: int) -> None:
        with contextlib.suppress(OffloadError):
            super()._await_queued_work(mapping, device)
