"""The asynchronous routines, and the order that depend objects give their tasks."""

import random

from ..program import Program
from ..rectangles import Rectangle, flat, random_rectangle, rectangle
from ..steps import Pointer
from .calls import Copy, ask_rank, buffers_for, copying, memcpy, memcpy_rect, memset, rect_operands
from .rule import REFUSES, each_device, each_pair, left_open, required

_MEMCPY, _RECT, _MEMSET, _DEPEND = "5.1, 3.8.7", "5.1, 3.8.8", "6.0, 25.8.2", "5.1, 2.19.11"
# The earlier task is long, and the later one touches only its last bytes. So if they run side by side, the
# later one is over before the earlier one gets there.
_LONG, _SHORT = 2**20, 64
_END = _LONG - _SHORT


def _random(rng: random.Random) -> list[Rectangle]:
    return [random_rectangle(rng, rank) for rank in range(1, 7)]


required(
    "memcpy_async.copies",
    _MEMCPY,
    "after taskwait, the bytes have arrived",
    each_pair,
    examples=[flat(1), flat(1000, 3, 5), flat(70_001, 64)],
)(copying(memcpy, []))
required(
    "rect_async.random",
    _RECT,
    "after taskwait, random blocks of ranks 1 to 6 have NumPy's bytes",
    each_pair,
    examples=_random,
)(copying(memcpy_rect, []))


@required("rect_async.rank_query", _RECT, "two NULL pointers give the supported rank, at least 3", each_pair)
def _rank_query(program: Program, dst_device: int, src_device: int) -> None:
    program.expect(ask_rank(program, dst_device, src_device, []), ">=", 3)
    program.taskwait()


@required("memcpy_async.many", _MEMCPY, "taskwait waits for every task", each_pair)
def _many(program: Program, dst_device: int, src_device: int) -> None:
    dst, src = buffers_for(program, dst_device, src_device, flat(12_000))
    for start in range(0, 12_000, 1000):
        program.expect(memcpy(program, dst, src, flat(999, start, 11_000 - start), []), "==", 0)
    _finish(program)


@required("memset_async.sets", _MEMSET, "it returns its pointer, and after taskwait it has set", each_device)
def _memset(program: Program, device: int) -> None:
    dst = program.buffer("dst", device, 5000) + 3
    program.expect(memset(program, dst, 0x1AB, 4001, []), "==", dst)
    _finish(program)


def _finish(program: Program) -> None:
    program.taskwait()
    program.verify()


def _shared_and_host(program: Program, device: int) -> tuple[Pointer, Pointer]:
    return program.buffer("shared", device, _LONG), program.buffer("here", program.host, _LONG)


def _ordered(program: Program, device: int, kinds: tuple[str, str], copy: Copy = memcpy) -> None:
    """A task of the kind "in" reads the shared buffer, and one of any other kind writes it."""
    shared, here = _shared_and_host(program, device)
    small = program.buffer("small", program.host, _SHORT)
    for kind, other, length, start in zip(kinds, (here, small), (_LONG, _SHORT), (0, _END), strict=True):
        if kind == "in":
            result = copy(program, other, shared, flat(length, 0, start), [(kind, shared)])
        else:
            result = copy(program, shared, other, flat(length, start), [(kind, shared)])
        program.expect(result, "==", 0)
    _finish(program)


for _name, _statement, _kinds in (
    (
        "in_after_out",
        "an `in` task follows an earlier `out` or `inout` task",
        [("out", "in"), ("inout", "in")],
    ),
    (
        "out_after_in",
        "an `out` or `inout` task follows an earlier `in` task",
        [("in", "out"), ("in", "inout")],
    ),
    ("out_after_out", "`out` and `inout` tasks follow each other", [("out", "inout"), ("inout", "out")]),
):
    required(f"depend.{_name}", _DEPEND, _statement, each_device, examples=_kinds)(_ordered)
for _kind, _others in (("mutexinoutset", ["in", "out"]), ("inoutset", ["in", "out", "mutexinoutset"])):
    required(
        f"depend.{_kind}",
        _DEPEND,
        f"a task of the kind `{_kind}` follows, and is followed by, tasks of other kinds",
        each_device,
        examples=[kinds for other in _others for kinds in ((other, _kind), (_kind, other))],
    )(_ordered)


@required(
    "depend.whole_set",
    _DEPEND,
    "a task follows all of a set",
    each_device,
    examples=["inoutset", "mutexinoutset"],
)
def _whole_set(program: Program, device: int, kind: str) -> None:
    shared, here = _shared_and_host(program, device)
    for length, start in ((_END - _SHORT, 0), (_SHORT, _END - _SHORT), (_SHORT, _END)):
        program.expect(memcpy(program, shared, here, flat(length, start, start), [(kind, shared)]), "==", 0)
    small, last = program.buffer("small", program.host, 3 * _SHORT), flat(3 * _SHORT, 0, _LONG - 3 * _SHORT)
    program.expect(memcpy(program, small, shared, last, [("in", shared)]), "==", 0)
    _finish(program)


@required("depend.chain", _DEPEND, "each of a task's depend objects orders it", each_pair)
def _chain(program: Program, dst_device: int, src_device: int) -> None:
    shared, here = _shared_and_host(program, src_device)
    middle, last = program.buffer("middle", dst_device, _SHORT), program.buffer("last", program.host, _SHORT)
    for dst, src, block in (
        (shared, here, flat(_LONG)),
        (middle, shared, flat(_SHORT, 0, _END)),
        (last, middle, flat(_SHORT)),
    ):
        program.expect(memcpy(program, dst, src, block, [("out", dst), ("in", src)]), "==", 0)
    _finish(program)


@required("rect_async.depend", _RECT, "its task keeps the order of its depend objects", each_device)
def _rect_depend(program: Program, device: int) -> None:
    _ordered(program, device, ("out", "in"), memcpy_rect)


@required("memset_async.depend", _MEMSET, "its task keeps the order of its depend objects", each_device)
def _memset_depend(program: Program, device: int) -> None:
    shared, here = _shared_and_host(program, device)
    memset(program, shared, 1, _LONG, [("out", shared)])
    memset(program, shared + _END, 2, _SHORT // 2, [("inout", shared)])
    program.expect(memcpy(program, here, shared, flat(_SHORT, 0, _END), [("in", shared)]), "==", 0)
    _finish(program)


def _bad_task(program: Program, device: int, block: Rectangle) -> None:
    dst, src = buffers_for(program, device, program.host, flat(64))
    program.observe(program.call("omp_target_memcpy_rect_async", *rect_operands(dst, src, block), 0, None))
    program.taskwait()
    program.observe_contents(dst)


# Each is refused by one runtime's blocking routine, so together they show what becomes of a task's failure.
for _name, _statement, _block in (
    ("zero_element_size", "a task's `element_size` is 0", rectangle([2], size=0)),
    ("product_overflows", "a task's offset in bytes exceeds 2^64", rectangle([2], [2**61], size=8)),
):
    left_open(f"rect_async.{_name}", _RECT, _statement, each_device, examples=[_block], promise=REFUSES)(
        _bad_task
    )
