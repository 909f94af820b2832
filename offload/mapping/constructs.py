"""OpenMP's `target data`, `target enter data`, `target exit data` and `target update`, and `mapped`.

A construct that fails leaves the table as it was. On the host, they only check their items.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..arrays.device_array import DeviceArray
from ..arrays.explanation import check_copy
from ..core.errors import last_exception
from ..device import registry
from ..device.allocation import Allocation
from ..device.registry import Target
from ..interop.dtypes import refuse_objects
from ..interop.operand import Described, Operand, is_contiguous
from ..interop.readers import describe
from ..interop.views import addresses_of
from ..transfer.blocks import HOST
from .device_copies import device_copy_of, update
from .table import Mapping, MappingError, Table, table_for

Items = Iterable[Any]
_NONE: Items = ()


class _Item(NamedTuple):
    array: Described
    span: range
    copies: bool  # to the device on entry, or back on exit
    deletes: bool


def _read(operation: str, given: Any) -> Described:
    array = describe(given)
    if isinstance(array, Operand) and array.device != HOST:
        raise TypeError(f"{operation}: the array is on device {array.device}; pass the host's array")
    refuse_objects(operation, array.dtype)
    return array


def _arrays(items: Items) -> Items:
    """A lone array would otherwise pass for the list of its rows."""
    return [items] if hasattr(items, "shape") or isinstance(items, bytes | bytearray) else items


def _require_writable(operation: str, array: Described) -> None:
    if not (array.flags.writeable if isinstance(array, np.ndarray) else array.is_writable):
        raise ValueError(f"{operation}: a read-only array cannot be copied back; list it under `to`")


def _items(operation: str, arrays: Items, copies: bool = False, deletes: bool = False) -> list[_Item]:
    items = []
    for given in _arrays(arrays):
        array = _read(operation, given)
        if not is_contiguous(array):
            raise MappingError(
                f"{operation}: an item of shape {array.shape} with strides {array.strides} is not "
                "contiguous; map the array around it, and give the section to `mapped` or `target_update`"
            )
        items.append(_Item(array, range(*addresses_of(array)[1:]), copies, deletes))
    return items


def _copied_back(operation: str, arrays: Items) -> list[_Item]:
    items = _items(operation, arrays, copies=True)
    for item in items:
        _require_writable(operation, item.array)
    return items


def _absence(operation: str, target: Target, start: int, stop: int) -> MappingError:
    return MappingError(
        f"{operation}: the {stop - start} bytes at {start:#x} are not mapped on device {target.number}; "
        "map them first, with `target_data` or `target_enter_data`"
    )


def _enter(operation: str, target: Target, items: list[_Item], always: bool, present: bool) -> list[_Item]:
    """Returns the items that are now mapped: an empty one only joins a mapping that holds its address."""
    table, placed = table_for(target), []
    claimed: dict[Mapping, None] = {}
    try:
        with table.lock:
            table.await_all([item.span for item in items])
            # Longest first, so that an array and its own sections may be listed in any order.
            for item in sorted(items, key=lambda item: -len(item.span)):
                start, stop = item.span.start, item.span.stop
                mapping = table.holding(operation, start, stop)
                if mapping is None and item.span:
                    if present:
                        raise _absence(operation, target, start, stop)
                    mapping = Mapping(start, stop, item.array)
                    claimed[mapping] = None
                    table.add(mapping)
                if mapping:
                    claimed[mapping], mapping.busy_thread = None, threading.get_ident()
                    placed.append((item, mapping))
        for mapping in claimed:
            if mapping.count == 0:
                mapping.storage = storage = Allocation(target, mapping.stop - mapping.start)
                mapping.shift = storage.address - mapping.start
        for item, mapping in placed:
            if item.copies and (always or mapping.count == 0):
                update(operation, item.array, mapping.shift, target.number, True)
        for mapping in claimed:  # once, however many items lie in it
            mapping.count = None if mapping.count is None else mapping.count + 1
    finally:
        table.let_go(claimed)
    return [item for item, _ in placed]


def _exit(operation: str, target: Target, items: list[_Item], always: bool, present: bool) -> None:
    table, placed = table_for(target), []
    counts: dict[Mapping, int | None] = {}  # what they will be
    try:
        with table.lock:
            table.await_all([item.span for item in items])
            for item in items:
                mapping = table.holding(operation, item.span.start, item.span.stop)
                if mapping:
                    count = counts.setdefault(mapping, mapping.count and mapping.count - 1)
                    counts[mapping] = count and (0 if item.deletes else count)
                    mapping.busy_thread = threading.get_ident()
                    placed.append((item, mapping))
                elif present and item.span:
                    raise _absence(operation, target, item.span.start, item.span.stop)
        returning = [(item, each) for item, each in placed if item.copies and (always or counts[each] == 0)]
        # Freeing the device's copy waits for the kernels on every stream. Waiting for them before the last
        # copy back costs no more, and their results are then not lost.
        is_last = any(counts[mapping] == 0 for _, mapping in returning)
        if is_last and target.memory and not target.memory.synchronise(target.ordinal):
            raise last_exception(operation)
        for item, mapping in returning:
            update(operation, item.array, mapping.shift, target.number, False)
        for mapping, count in counts.items():
            mapping.count = count
    finally:
        table.let_go(counts)


def target_enter_data(
    *,
    to: Items = (),
    alloc: Items = (),
    device: int | None = None,
    always: bool = False,
    present: bool = False,
) -> None:
    """Map contiguous host arrays, or count one more use of those that are mapped.

    `to` items are copied if they are new, or with `always`. With `present`, a new one is an error.
    """
    operation, target = "target_enter_data", registry.target(device)
    items = _items(operation, to, copies=True) + _items(operation, alloc)
    if target.number != HOST:
        _enter(operation, target, items, always, present)


def target_exit_data(
    *,
    from_: Items = (),
    release: Items = (),
    delete: Items = (),
    device: int | None = None,
    always: bool = False,
    present: bool = False,
) -> None:
    """Count one use less, or none for `delete`, and unmap what is left with none.

    `from_` items are copied back if they are unmapped, or with `always`. An item that is not mapped is
    ignored, or with `present` an error.
    """
    operation, target = "target_exit_data", registry.target(device)
    items = (
        _copied_back(operation, from_) + _items(operation, release) + _items(operation, delete, deletes=True)
    )
    if target.number != HOST:
        _exit(operation, target, items, always, present)


def _release(operation: str, target: Target, items: list[_Item]) -> None:
    """Those that are still mapped whole: a block may have deleted one, and mapped a part of it again."""
    table, whole = table_for(target), []
    for item in items:
        with table.lock, contextlib.suppress(MappingError):
            whole += [item] if table.holding(operation, item.span.start, item.span.stop) else []
    _exit(operation, target, whole, False, False)


@contextlib.contextmanager
def target_data(
    *,
    to: Items = (),
    from_: Items = (),
    tofrom: Items = (),
    alloc: Items = (),
    device: int | None = None,
    always: bool = False,
    present: bool = False,
) -> Iterator[None]:
    """`target_enter_data` before the block, and `target_exit_data` after it.

    If the block raises, the items are released and nothing is copied back.
    """
    operation, target = "target_data", registry.target(device)
    results, both = _copied_back(operation, from_), _copied_back(operation, tofrom)
    items = _items(operation, to, copies=True) + both + _items(operation, alloc)
    items += [item._replace(copies=False) for item in results]
    if target.number == HOST:
        yield
        return
    held = [item._replace(copies=False) for item in _enter(operation, target, items, always, present)]
    try:
        yield
        _exit(operation, target, held + [item for item in results + both if item.span], always, False)
    except BaseException:
        _release(operation, target, held)
        raise


def _look_up(operation: str, table: Table, array: Described, must_exist: bool) -> Mapping | None:
    _, start, stop = addresses_of(array)
    with table.lock:
        mapping = table.holding(operation, start, stop)
    if mapping is None and must_exist and start < stop and table.target.number != HOST:
        raise _absence(operation, table.target, start, stop)
    return mapping


def mapped(view: Any, device: int | None = None) -> Any:
    """The device's view of any view of mapped data, as a DeviceArray. On the host it is `view` itself."""
    target, array = registry.target(device), _read("mapped", view)
    if target.number == HOST:
        return view
    if mapping := _look_up("mapped", table_for(target), array, True):
        return DeviceArray(device_copy_of(array, mapping.shift, target.number, mapping.storage))
    return DeviceArray(device_copy_of(array, 0, target.number)._replace(address=0))  # it is empty


def target_update(
    *, to: Items = _NONE, from_: Items = _NONE, device: int | None = None, present: bool = False
) -> None:
    """Copy any views of mapped data now. One that is not mapped is ignored, or with `present` an error."""
    operation, target = "target_update", registry.target(device)
    table, views = table_for(target), from_ if to is _NONE else to if from_ is _NONE else _NONE
    # One NumPy view is the usual case, and needs no checks ahead of the copy's own.
    view: Any = views[0] if type(views) is list and len(views) == 1 else None
    if type(view) is np.ndarray and (mapping := _look_up(operation, table, view, present)):
        update(operation, view, mapping.shift, target.number, views is to)
        return
    updates = []
    for views, is_upload in ((to, True), (from_, False)):
        for view in _arrays(views):
            array = _read(operation, view)
            if not is_upload:
                _require_writable(operation, array)
            if mapping := _look_up(operation, table, array, present):
                updates.append((array, mapping, is_upload))
    for array, mapping, _ in updates[1:]:  # so that one that overlaps itself is refused before any is written
        check_copy(operation, device_copy_of(array, mapping.shift, target.number), array)
    for array, mapping, is_upload in updates:
        update(operation, array, mapping.shift, target.number, is_upload)
