"""OpenMP's `target data`, `target enter data`, `target exit data` and `target update`, and `mapped`.

A construct that fails leaves the table as it was. On the host, they only check their items.
"""

import contextlib
import copy
from typing import Any, Self

from ..device import registry
from ..device.registry import DeviceLike
from ..native import with_cleanup
from ..transfer.blocks import HOST
from .items import Arrays, Entry, Exit, Release, read_items, require_unmoved
from .table import Transaction, table_for
from .views import NO_VIEWS, mapped_view, update_views


def target_enter_data(
    *,
    to: Arrays = (),
    alloc: Arrays = (),
    device: DeviceLike = None,
    always: bool = False,
    present: bool = False,
) -> None:
    """Map contiguous host arrays, or count one more use of those that are mapped.

    `to` items are copied if they are new, or with `always`. With `present`, a new one is an error.
    """
    operation, target = "target_enter_data", registry.target(device)
    items = read_items(operation, to, copies=True) + read_items(operation, alloc)
    if target.number != HOST:
        Transaction(table_for(target)).run(Entry(operation, items, always, present))


def target_exit_data(
    *,
    from_: Arrays = (),
    release: Arrays = (),
    delete: Arrays = (),
    device: DeviceLike = None,
    always: bool = False,
    present: bool = False,
) -> None:
    """Count one use less, or none for `delete`, and unmap what is left with none.

    `from_` items are copied back if they are unmapped, or with `always`. An item that is not mapped is
    ignored, or with `present` an error.
    """
    operation, target = "target_exit_data", registry.target(device)
    items = read_items(operation, from_, is_written=True) + read_items(operation, release)
    items += read_items(operation, delete, deletes=True)
    if target.number != HOST:
        Transaction(table_for(target)).run(Exit(operation, items, always, present))


class target_data(contextlib.ContextDecorator):
    """`target_enter_data` before the block, and `target_exit_data` after it.

    If the block raises, the items are released and nothing is copied back.
    """

    def __init__(
        self,
        *,
        to: Arrays = (),
        from_: Arrays = (),
        tofrom: Arrays = (),
        alloc: Arrays = (),
        device: DeviceLike = None,
        always: bool = False,
        present: bool = False,
    ) -> None:
        self._arguments: tuple[Any, ...] | None = to, from_, tofrom, alloc, device, always, present
        self._entering: Transaction | None = None
        self._leaving: Transaction | None = None

    def _recreate_cm(self) -> Self:
        """As a decorator, it needs a new state for each call."""
        return copy.copy(self)

    def _enter(
        self,
        to: Arrays,
        from_: Arrays,
        tofrom: Arrays,
        alloc: Arrays,
        device: DeviceLike,
        always: bool,
        present: bool,
    ) -> None:
        operation, target = "target_data", registry.target(device)
        results, both = (read_items(operation, arrays, is_written=True) for arrays in (from_, tofrom))
        items = read_items(operation, to, copies=True) + both + read_items(operation, alloc)
        items += [item._replace(copies=False) for item in results]
        if target.number != HOST:
            self._returning, self._always = [item for item in results + both if item.span], always
            self._entry = Entry(operation, items, always, present)
            self._entering = Transaction(table_for(target))
            self._entering.run(self._entry)

    def __enter__(self) -> None:
        """It must be plain Python: after a built-in one, 3.14 can raise Ctrl-C before the block has begun."""
        arguments, self._arguments = self._arguments, None
        if arguments is None:
            raise RuntimeError("target_data: the result of one call serves one `with` block; call it again")
        try:
            self._enter(*arguments)
        except BaseException:
            self._release_surely()
            raise

    def _exit(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if kind is None and self._entering:
            for item in self._returning:
                require_unmoved("target_data", item)
            self._leaving = Transaction(self._entering.table)
            self._leaving.run(Exit("target_data", self._entry.mapped_items + self._returning, self._always))
        self._release()

    def _release(self) -> None:
        """Undo the entry, unless it never took effect or has been undone."""
        if (
            self._entering
            and self._entering.is_committed
            and not (self._leaving and self._leaving.is_committed)
        ):
            self._leaving = Transaction(self._entering.table)
            self._leaving.run(Release("target_data", self._entry.mapped_items))
        self._entering, self._returning, self._entry = None, [], Entry("target_data", [])

    _release_surely = with_cleanup(_release, _release)
    __exit__ = with_cleanup(_exit, _release)


def mapped(view: Any, device: DeviceLike = None) -> Any:
    """The device's view of any view of mapped data, as a DeviceArray. On the host it is `view` itself."""
    return mapped_view(view, table_for(registry.target(device)))


def target_update(
    *, to: Arrays = NO_VIEWS, from_: Arrays = NO_VIEWS, device: DeviceLike = None, present: bool = False
) -> None:
    """Copy any views of mapped data now. One that is not mapped is ignored, or with `present` an error."""
    update_views(to, from_, table_for(registry.target(device)), present)
