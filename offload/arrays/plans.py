"""Many copies, checked once and then run together."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.checks import check
from ..core.dispatch import execute_all, wait_for_stream
from ..core.errors import last_exception
from ..core.overlap import may_disagree, may_overlap
from ..core.tasks import Task, add_stream, add_transfer
from ..core.transfer import Span, Transfer, find_span
from ..native import Struct, at, compiled, helper, local, words
from .operand import Operand
from .pairs import byte_pairs, checked_transfer
from .readers import describe, read_cupy, read_own, read_tensor, reader_for
from .views import is_empty


class _Conflict(Struct):
    writer: int
    other: int
    other_reads: bool


@compiled
def _list_spans(spans: Span, transfers: Transfer, count: int) -> None:
    """Span 2n is the destination of Transfer n, and span 2n + 1 its source."""
    for number in range(count):
        find_span(spans[2 * number], transfers[number], transfers[number].dst)
        find_span(spans[2 * number + 1], transfers[number], transfers[number].src)


@helper
def _is_conflict(conflict: _Conflict, transfers: Transfer, one: int, other: int) -> bool:
    if one % 2:
        one, other = other, one
    conflict.writer, conflict.other, conflict.other_reads = one // 2, other // 2, other % 2 == 1
    if one % 2 or conflict.writer == conflict.other:
        return False
    writer, second = transfers[conflict.writer], transfers[conflict.other]
    if conflict.other_reads:
        return may_overlap(writer, writer.dst, second, second.src)
    return may_disagree(writer, second)


@compiled
def _find_conflict(conflict: _Conflict, transfers: Transfer, spans: Span, order: int, count: int) -> bool:
    by_address = words(order)
    for position in range(count):
        one = by_address[position]
        for later in range(position + 1, count):
            if spans[by_address[later]].first > spans[one].last:
                break
            if _is_conflict(conflict, transfers, one, by_address[later]):
                return True
    return False


@compiled
def _follow(task: int, device: int, stream: int) -> bool:
    return add_stream(at(Task, task), device, stream) if task else wait_for_stream(device, stream)


@compiled
def _run(task: int, address: int, batched: int, count: int) -> bool:
    transfers = at(Transfer, address)
    # Memory that was given as an address can have been freed or unpinned since the last run.
    for number in range(count):
        if not (add_transfer(at(Task, task), transfers[number]) if task else check(transfers[number])):
            return False
    return task != 0 or execute_all(transfers, batched, count)


class _Prepared:
    """A plan's Transfers, which hold for as long as its arrays stay where they are."""

    def __init__(self, operation: str, pairs: list[tuple[Any, Any]]) -> None:
        self._operation = operation
        self._described = [(describe(dst), describe(src)) for dst, src in pairs]
        entries = []
        for pair, (dst, src) in enumerate(self._described):
            for run in byte_pairs(operation, dst, src):
                transfer = checked_transfer(operation, *run)
                if not is_empty(transfer):
                    needs_temporary = may_overlap(transfer, transfer.dst, transfer, transfer.src)
                    entries.append(
                        (needs_temporary, transfer.dst.device, transfer.src.device, pair, transfer)
                    )
        entries.sort(key=lambda entry: entry[:3])
        self._storage = ctypes.create_string_buffer(b"".join(bytes(entry[-1]) for entry in entries))
        self._arguments = (
            ctypes.addressof(self._storage),
            sum(not entry[0] for entry in entries),
            len(entries),
        )
        self._refuse_conflicts([entry[3] for entry in entries])
        self._choose_what_to_watch(pairs)

    def _refuse_conflicts(self, pair_numbers: list[int]) -> None:
        spans, conflict = np.empty((2 * len(pair_numbers), 2), np.int64), local(_Conflict)
        transfers, first_span = at(Transfer, self._arguments[0]), at(Span, spans.ctypes.data)
        _list_spans(first_span, transfers, len(pair_numbers))
        order = spans[:, 0].argsort()
        if _find_conflict(conflict, transfers, first_span, order.ctypes.data, len(order)):
            writer, other = pair_numbers[conflict.writer], pair_numbers[conflict.other]
            role = "source" if conflict.other_reads else "destination, with other source bytes,"
            raise ValueError(
                f"{self._operation}: the destination of pair {writer} overlaps the {role} of pair {other}; "
                "they run in no fixed order, so put them in separate plans"
            )

    def _choose_what_to_watch(self, pairs: list[tuple[Any, Any]]) -> None:
        """Reading every array again would cost more than copying it."""
        self._tensors: list[Any] = []
        self._addresses: list[int] = []
        # NumPy refuses to resize an array that has a weak reference, even with `refcheck=False`.
        self._pins = [weakref.ref(array) for pair in pairs for array in pair if isinstance(array, np.ndarray)]
        watched: dict[object, tuple[Any, Operand]] = {}
        for pair, described in zip(pairs, self._described, strict=True):
            for array, operand in zip(pair, described, strict=True):
                kind: type = type(array)
                reader = reader_for(kind)
                if reader is read_own or not isinstance(operand, Operand):
                    continue
                if reader is read_tensor:
                    self._tensors.append(array)
                    self._addresses.append(operand.address)
                # In PyTorch and CuPy one array tells the current stream of all on its device.
                key = (reader, operand.device) if reader in (read_tensor, read_cupy) else id(array)
                watched[key] = array, operand
        self._watched = list(watched.values())

    def run(self, task: int) -> bool:
        """Copy, unless an array has moved."""
        if self._tensors and [tensor.data_ptr() for tensor in self._tensors] != self._addresses:
            return False
        for array, before in self._watched:
            now = describe(array)
            if not isinstance(now, Operand) or now[:3] != before[:3]:
                return False
            if now.stream and not _follow(task, now.device, now.stream):
                raise last_exception(self._operation)
        if not _run(task, *self._arguments):
            raise last_exception(self._operation)
        return True


class Plan:
    """Copies that run together each time it is called. It keeps its arrays alive. Make one with `plan`."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]], *, operation: str = "plan") -> None:
        self._operation = operation
        self._pairs = [(dst, src) for dst, src in pairs]
        self._prepared = _Prepared(operation, self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def __reduce__(self) -> tuple[type["Plan"], tuple[list[tuple[Any, Any]]]]:
        """A duplicate is prepared anew, or it would write to the addresses of this one's arrays."""
        return Plan, (self._pairs,)

    def __call__(self) -> None:
        """Returns when every destination is complete."""
        run_plan(self, 0)


def run_plan(plan: Plan, task: int) -> object:
    """Copy now, or by the Task at a nonzero address. Returns what has to stay alive for that."""
    prepared = plan._prepared
    if not prepared.run(task):
        prepared = plan._prepared = _Prepared(plan._operation, plan._pairs)
        if not prepared.run(task):
            raise ValueError(f"{plan._operation}: an array has new storage each time it is read; use `copy`")
    return prepared


def plan(pairs: Iterable[tuple[Any, Any]]) -> Plan:
    """Check `(dst, src)` pairs once, as `copy` would, to run them together again and again.

    A destination must not overlap another pair's source, nor another destination unless both get the
    same source bytes, as the edges of a box's faces do.
    """
    return Plan(pairs)
