"""Many copies, checked once and then run together."""

import bisect
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.errors import last_exception
from ..device.contract import DECLINED, FAILED, ExecutionPolicy
from ..dispatch.ordering import follow_any_stream
from ..dispatch.submission import BLOCKING
from ..entry.batches import Conflict, add_pair, execute_prepared, prepare
from ..inflight.callers_streams import start
from ..inflight.detached import new_task
from ..interop.destinations import describe_pair
from ..interop.operand import Described, Operand, TensorOperand, byte_pairs
from ..interop.readers import describe, read_cupy, read_own, reader_for
from ..interop.tensors import fingerprint, increment_versions
from ..interop.views import read_view
from ..native import Object, as_method, builtin, local, preload, with_gil, without_gil
from ..transfer.batches import Batch, clear
from ..transfer.views import View


@builtin
def _add_pair(batch: Batch, dst: Object, src: Object) -> bool:
    dst_view, src_view = local(View), local(View)
    read_view(dst_view, dst)
    read_view(src_view, src)
    return add_pair(batch, dst_view, src_view)


_clear = with_gil(clear)
_prepare = without_gil(prepare)
_follow_stream = without_gil(follow_any_stream)
_execute = without_gil(execute_prepared)


class _OwnedBatch(Batch):
    __del__ = as_method(_clear)


def _form_of(array: Described) -> str:
    return f"shape {tuple(array.shape)}, strides {array.strides} and dtype {array.dtype}"


class _Prepared:
    """A plan's Batch, which holds for as long as the plan's arrays stay where they are."""

    def __init__(self, operation: str, pairs: list[tuple[Any, Any]]) -> None:
        self._operation = operation
        self._described = [describe_pair(operation, dst, src) for dst, src in pairs]
        preload(_clear)
        self._batch = batch = _OwnedBatch()
        block_ends = []  # for each pair, how many blocks there are up to and including its own
        for dst, src in self._described:
            for run in byte_pairs(operation, dst, src):
                if not _add_pair(batch, *run):
                    raise last_exception(operation)
            block_ends.append(batch.count)
        conflict = Conflict()
        outcome = _prepare(batch, conflict)
        if outcome == FAILED:
            raise last_exception(operation)
        if outcome == DECLINED:
            writer, other = (bisect.bisect(block_ends, block) for block in (conflict.writer, conflict.other))
            role = "source" if conflict.other_reads else "destination, with other source bytes,"
            raise ValueError(
                f"{operation}: the destination of pair {writer} overlaps the {role} of pair {other}; "
                "they run in no fixed order, so put them in separate plans"
            )
        self._choose_what_to_watch(pairs)

    def _choose_what_to_watch(self, pairs: list[tuple[Any, Any]]) -> None:
        """Pick what each run must look at again. Reading every array anew would cost more than copying it.

        A tensor can be changed in place. An unknown library's array can move, or name another stream.
        """
        # NumPy refuses to resize an array that has a weak reference, even with `refcheck=False`.
        self._pins = [weakref.ref(array) for pair in pairs for array in pair if isinstance(array, np.ndarray)]
        tensors: dict[int, TensorOperand] = {}
        others: dict[int, tuple[Any, Operand]] = {}
        for pair, described in zip(pairs, self._described, strict=True):
            for array, operand in zip(pair, described, strict=True):
                kind: type = type(array)
                if type(operand) is TensorOperand:
                    tensors[id(operand.owner)] = operand
                elif isinstance(operand, Operand) and reader_for(kind) not in (read_own, read_cupy):
                    others[id(array)] = array, operand
        self._others, self._tensor_operands = list(others.values()), list(tensors.values())
        self._tensors: tuple[Any, ...] = tuple(operand.owner for operand in self._tensor_operands)
        self._written = tuple(dst.owner for dst, _ in self._described if type(dst) is TensorOperand)
        self._fingerprint = fingerprint(self._tensors) if tensors else None
        storages = [tensor.untyped_storage() for tensor in self._tensors]
        by_storage = dict(zip((storage._cdata for storage in storages), self._tensor_operands, strict=True))
        self._storages, self.one_for_each_storage = storages, tuple(by_storage.values())

    def _require_same_forms(self) -> None:
        """A plan follows a tensor to new memory, but it was made for one shape, strides and dtype."""
        for before in self._tensor_operands:
            now = describe(before.owner)
            if (now.shape, now.strides, now.dtype) != (before.shape, before.strides, before.dtype):
                raise ValueError(
                    f"{self._operation}: a tensor had {_form_of(before)} when the plan was made, "
                    f"but now has {_form_of(now)}; make a new plan"
                )

    def run(self, policy: ExecutionPolicy) -> bool:
        """False means that nothing was copied, because an array has moved or been pinned."""
        if self._tensors and fingerprint(self._tensors) != self._fingerprint:
            self._require_same_forms()
            return False
        for array, before in self._others:
            now = describe(array)
            if not isinstance(now, Operand) or now[:3] != before[:3] or now.dtype != before.dtype:
                return False
            if now.stream and not _follow_stream(policy, now.device, now.stream):
                raise last_exception(self._operation)
        outcome = _execute(self._batch, policy)
        if outcome == FAILED:
            raise last_exception(self._operation)
        if outcome != DECLINED and self._written:
            increment_versions(self._written)
        return outcome != DECLINED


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

    def __call__(self, *, stream: Any = None) -> None:
        """Returns when every destination is complete; but `stream` is as in `copy`."""
        if stream is None:
            run_plan(self, BLOCKING)
        else:
            task = new_task(b"plan")
            start(stream, task, False, run_plan(self, task))


def run_plan(plan: Plan, policy: ExecutionPolicy) -> tuple[object, ...]:
    """Returns what has to stay alive until the copy is over."""
    prepared = plan._prepared
    if not prepared.run(policy):
        prepared = plan._prepared = _Prepared(plan._operation, plan._pairs)
        if not prepared.run(policy):
            raise ValueError(f"{plan._operation}: an array has new storage each time it is read; use `copy`")
    return prepared, *prepared.one_for_each_storage


def plan(pairs: Iterable[tuple[Any, Any]]) -> Plan:
    """Check `(dst, src)` pairs once, as `copy` would, to run them together again and again.

    A destination must not overlap another pair's source, nor another destination unless both get the
    same source bytes, as the edges of a box's faces do.
    """
    return Plan(pairs)
