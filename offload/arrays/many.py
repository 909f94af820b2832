"""`copy_many`, for callers in Python."""

from collections.abc import Iterable
from typing import Any

from ..device.contract import ExecutionPolicy
from ..dispatch.submission import BLOCKING
from ..entry.batches import add_pair, batch_may_take_long, copy_pairs, make_room_for_pairs
from ..inflight.callers_streams import start
from ..inflight.detached import new_task
from ..interop.casting import EXACT
from ..interop.destinations import holds_temporary, temporary_error
from ..interop.pairs import Pairs, add_pairs, begin_pairs, end_pairs, note_all_written
from ..native import Object, Text, address_of, builtin, local
from ..native.cpython import PyTuple_Size, release_gil, restore_gil
from ..transfer.batches import Batch, begin_batch, clear
from .ties import untie


@builtin
def _copy_many(
    operation: Text, is_lone: bool, dsts: Object, srcs: Object, policy: ExecutionPolicy, casting: Object
) -> Object:
    pairs, batch = local(Pairs), local(Batch)
    begin_batch(batch)
    is_well = begin_pairs(pairs, operation, "pair", dsts, srcs, casting) and make_room_for_pairs(
        batch, PyTuple_Size(dsts)
    )
    pairs.noun = 0 if is_lone else pairs.noun
    if is_well and add_pairs(pairs, address_of(add_pair), address_of(batch), address_of(policy)):
        thread = release_gil(batch_may_take_long(batch, policy))
        is_well = copy_pairs(batch, policy)
        restore_gil(thread)
    else:
        is_well = False
    clear(batch)
    return end_pairs(pairs, is_well and note_all_written(pairs))


def copy_together(
    operation: bytes,
    dsts: Iterable[Any],
    srcs: Iterable[Any],
    policy: ExecutionPolicy,
    casting: str = EXACT,
    is_lone: bool = False,
) -> tuple[object, ...]:
    """Returns what has to stay alive until the copy is over. If `is_lone`, errors do not speak of pairs."""
    dsts, srcs = tuple(dsts), tuple(srcs)
    if len(dsts) != len(srcs):
        raise ValueError(f"{operation.decode()}: there are {len(dsts)} destinations, but {len(srcs)} sources")
    described = _copy_many(operation, is_lone, dsts, srcs, policy, casting)
    if described is None:
        srcs, _ = untie(operation.decode(), dsts, srcs)
        return copy_together(operation, dsts, srcs, policy, casting)
    return (*dsts, *srcs, *described) if policy.is_deferred else ()


def copy_many(dsts: Iterable[Any], srcs: Iterable[Any], *, casting: str = EXACT, stream: Any = None) -> None:
    """Copy each of `srcs` to its place in `dsts`, all together: a `plan` for one use, with the same rules.

    A bad pair is an error that gives its number, and nothing is written. The options are as in `copy`.
    """
    if holds_temporary(dsts):
        raise temporary_error("copy_many")
    if stream is None:
        copy_together(b"copy_many", dsts, srcs, BLOCKING, casting)
    else:
        task = new_task(b"copy_many")
        start(stream, task, False, copy_together(b"copy_many", dsts, srcs, task, casting))
