"""Many copies, checked once and then run together."""

from collections.abc import Iterable
from typing import Any

from ..core.errors import last_exception
from ..device.contract import DECLINED, FAILED, ExecutionPolicy
from ..dispatch.batching import prepare
from ..dispatch.ordering import follow_any_stream
from ..dispatch.submission import BLOCKING
from ..entry.batches import add_pair, execute_prepared, make_room_for_pairs
from ..inflight.callers_streams import start
from ..inflight.detached import new_task
from ..interop.casting import EXACT
from ..interop.operand import Operand, TensorOperand
from ..interop.pairs import Pairs, add_pairs, begin_pairs, end_pairs
from ..interop.readers import describe, read_cupy, read_own, reader_for
from ..interop.tensors import fingerprint, increment_versions, is_plain_tensor
from ..interop.views import can_be_resized, prefetch_arrays
from ..native import Object, address_of, as_method, compiled, helper, local, with_gil, without_gil
from ..native.cpython import (
    PyGC_Disable,
    PyGC_Enable,
    PyList_Append,
    PyTuple_GetItem,
    PyTuple_Size,
    PyWeakref_NewRef,
    append_new,
    release_gil,
    restore_gil,
)
from ..transfer.batches import Batch, clear
from .ties import Tie, are_equal, untie


@helper
def _lock(array: Object, locks: Object) -> bool:
    """NumPy refuses to resize an array that has a weak reference, even with `refcheck=False`.

    The garbage collector would take longer over a million of those than we take over the whole plan.
    """
    was_collecting = PyGC_Disable()
    is_locked = append_new(locks, PyWeakref_NewRef(array, 0))
    if was_collecting:
        PyGC_Enable()
    return is_locked


@helper
def _sort_out(arrays: Object, tensors: Object, locks: Object) -> bool:
    for number in range(PyTuple_Size(arrays)):
        array = PyTuple_GetItem(arrays, number)
        prefetch_arrays(arrays, number)
        if can_be_resized(array) and not _lock(array, locks):
            return False
        if is_plain_tensor(array) and PyList_Append(tensors, array) != 0:
            return False
    return True


@compiled
def _build_batch(
    batch: Batch, dsts: Object, srcs: Object, casting: Object, written: Object, tensors: Object, locks: Object
) -> Object:
    """It adds to the three lists, and returns as `end_pairs` does."""
    pairs = local(Pairs)
    is_well = (
        begin_pairs(pairs, "plan", "pair", dsts, srcs, casting, written)
        and make_room_for_pairs(batch, PyTuple_Size(dsts))
        and add_pairs(pairs, address_of(add_pair), address_of(batch), 0)
        and _sort_out(dsts, tensors, locks)
        and _sort_out(srcs, tensors, locks)
    )
    thread = release_gil(is_well)
    is_well = is_well and prepare(batch, "pair")
    restore_gil(thread)
    return end_pairs(pairs, is_well)


_clear = with_gil(clear)
_build = with_gil(_build_batch, undone_by=_clear)
_follow_stream = without_gil(follow_any_stream)
_execute = without_gil(execute_prepared)


class _OwnedBatch(Batch):
    __del__ = as_method(_clear)


class _Prepared:
    """A plan's Batch, which holds for as long as the plan's arrays stay where they are.

    Reading every array anew for each run would cost more than copying it. So it looks only at the tensors,
    which can be changed in place, and at unknown libraries' arrays, which can move or name another stream.
    """

    def __init__(self, dsts: tuple[Any, ...], srcs: tuple[Any, ...], casting: str) -> None:
        written: list[Any] = []
        tensors: list[Any] = []
        self._arrays, self._locks = (dsts, srcs), list[object]()
        self._ties: list[Tie] = []
        while True:
            self._batch = _OwnedBatch()
            self._described: list[Any] = _build(
                self._batch, dsts, srcs, casting, written, tensors, self._locks
            )
            if self._described is not None:
                break
            srcs, self._ties = untie("plan", dsts, srcs)
        others: dict[int, tuple[Any, Operand]] = {}
        for array, operand in zip(self._described[::2], self._described[1::2], strict=True):
            kind: type = type(array)
            if type(operand) is TensorOperand:
                tensors.append(operand.owner)
            elif isinstance(operand, Operand) and reader_for(kind) not in (read_own, read_cupy):
                others[id(array)] = array, operand
        self._others, self._tensors, self._written = list(others.values()), tuple(tensors), tuple(written)
        self._fingerprint = fingerprint(self._tensors) if tensors else (None, None)

    def operands(self) -> tuple[object, ...]:
        """What has to stay alive until a run is over, with each tensor where a queue will see it."""
        return self, *self._tensors, *self._described

    def address_if_fixed(self) -> int:
        """The Batch's, if a run has nothing to look at in Python; else 0."""
        return 0 if self._tensors or self._others or self._ties else address_of(self._batch)

    def run(self, policy: ExecutionPolicy) -> bool:
        """False means that nothing was copied, because an array has moved, been pinned or been untied."""
        if self._tensors and (found := fingerprint(self._tensors)) != self._fingerprint:
            if found[1] != self._fingerprint[1]:
                raise ValueError("plan: a tensor has changed its shape, strides or dtype; make a new plan")
            return False
        for array, before in self._others:
            now = describe(array)
            if not isinstance(now, Operand) or now[:3] != before[:3] or now.dtype != before.dtype:
                return False
            if now.stream and not _follow_stream(policy, now.device, now.stream):
                raise last_exception("plan")
        if self._ties and not all(are_equal("plan", tie) for tie in self._ties):
            return False
        outcome = _execute(self._batch, policy)
        if outcome == FAILED:
            raise last_exception("plan")
        if outcome != DECLINED and self._written:
            increment_versions(self._written)
        return outcome != DECLINED


class Plan:
    """Copies that run together each time it is called. It keeps its arrays alive. Make one with `plan`."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]], casting: str = EXACT) -> None:
        dsts, srcs = [], []
        for dst, src in pairs:
            dsts.append(dst)
            srcs.append(src)
        self._dsts, self._srcs, self._casting = tuple(dsts), tuple(srcs), casting
        self._prepared = _Prepared(self._dsts, self._srcs, casting)

    def __len__(self) -> int:
        return len(self._dsts)

    def __reduce__(self) -> tuple[type["Plan"], tuple[list[tuple[Any, Any]], str]]:
        """A duplicate is prepared anew, or it would write to the addresses of this one's arrays."""
        return Plan, (list(zip(self._dsts, self._srcs, strict=True)), self._casting)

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
        prepared = plan._prepared = _Prepared(plan._dsts, plan._srcs, plan._casting)
        if not prepared.run(policy):
            raise ValueError("plan: an array has new storage each time it is read; use `copy`")
    return () if policy is BLOCKING else prepared.operands()


def compiled_batch(plan: Plan) -> tuple[int, object]:
    """The address of a Batch that compiled code may run in place of the plan, or 0; and its owner."""
    prepared = plan._prepared
    return prepared.address_if_fixed(), prepared


def plan(pairs: Iterable[tuple[Any, Any]], *, casting: str = EXACT) -> Plan:
    """Check `(dst, src)` pairs once, as `copy` would, to run them together again and again.

    A destination must not overlap another pair's source, nor another destination unless both get the
    same source bytes, as the edges of a box's faces do, and tied weights from equal copies on the host.
    """
    return Plan(pairs, casting)
