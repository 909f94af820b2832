"""Structs, calls and machine operations mean in compiled code what they do in Python."""

import ctypes
import itertools
import threading
from typing import Annotated

import numpy as np
import pytest

from offload.native import (
    Atomic,
    FunctionTable,
    HalfWord,
    Int32,
    Object,
    Pointer,
    Struct,
    Text,
    Word,
    address_of,
    atomic_add,
    builtin,
    callback,
    compiled,
    copy_struct,
    helper,
    libc,
    local,
    pick_items,
    product_overflows,
    static,
    transpose_square,
    with_gil,
    without_gil,
)
from offload.native.cpython import Py_BuildValue, PyTuple_Size


class Pair(Struct):
    small: Int32
    large: int


class Base(Struct):
    first: int


class Record(Base):
    pair: Pair
    items: Annotated[list[int], 3]
    other: Pointer[Pair]


@helper
def rearrange(record: Record, spare: Pair) -> int:
    copy_struct(spare, record.other)
    record.other = record.pair
    record.other.small -= record.first
    record.items[2] = spare[0].large
    return record.pair.small


@compiled
def rearrange_compiled(record: Record, spare: Pair) -> int:
    return rearrange(record, spare)


@pytest.mark.parametrize("function", [rearrange, rearrange_compiled, with_gil(rearrange_compiled)])
def test_fields_of_every_kind(function):
    other, spare = Pair(-5, -(2**62)), Pair()
    record = Record(first=3, pair=Pair(1, 2), other=other)
    assert function(record, spare) == -2
    assert (spare.small, spare.large, record.items[:]) == (-5, -(2**62), [0, 0, -(2**62)])
    assert address_of(record.other) == address_of(record.pair) == address_of(record) + 8


class Counter(Struct):
    count: Atomic
    step: int = 3


COUNTER = static(Counter)


@compiled
def count_up(times: int) -> None:
    for _ in range(times):
        atomic_add(COUNTER.count, COUNTER.step)


def test_threads_share_a_static_struct():
    threads = [threading.Thread(target=without_gil(count_up), args=[100_000]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert COUNTER.count[0] == 1_200_000


@compiled
def take_semaphore(semaphore: libc.Semaphore) -> int:
    deadline = local(libc.Timespec)
    deadline.seconds, deadline.nanoseconds = libc.clock_ns(libc.CLOCK_REALTIME) // libc.SECOND_NS + 8, 0
    return libc.sem_timedwait(semaphore, deadline)


def test_python_runs_beside_a_builtin_without_the_gil():
    semaphore, take = libc.Semaphore(), without_gil(take_semaphore)
    libc.sem_init(semaphore, 0, 1)
    assert take(semaphore) == 0
    threading.Timer(0.05, libc.sem_post, [semaphore]).start()
    assert take(semaphore) == 0


@builtin
def echo(number: int, text: Text, pair: Pair, items: Object) -> Object:
    return Py_BuildValue("LsLL", number, text, pair.large, PyTuple_Size(items))


@pytest.mark.parametrize(
    ("given", "seen"), [(7, 7), (True, 1), (np.int8(-3), -3), (2**70, 2**63 - 1), (-(2**70), -(2**63))]
)
def test_a_builtin_converts_by_annotation(given, seen):
    assert echo(given, b"text", Pair(0, 9), (1, 2)) == (seen, "text", 9, 2)


@pytest.mark.parametrize(
    "arguments",
    [(1.5, b"", Pair(), ()), (1, "", Pair(), ()), (1, b"", Word(), ()), (1, b"", 0, ()), (1, b"", Pair())],
)
def test_a_builtin_refuses_other_arguments(arguments):
    with pytest.raises(TypeError):
        echo(*arguments)


@callback
def halve(pair: Pair) -> int:
    return pair.large // (pair.small - 1)


@compiled
def call_back(pair: Pair) -> int:
    return halve(pair) + 100


def test_a_callback_gets_structs_and_its_exception_comes_afterwards():
    assert call_back(Pair(3, 10)) == 105
    with pytest.raises(ZeroDivisionError):
        for _ in range(3):
            call_back(Pair(1, 10))


TABLE = FunctionTable(__name__)


@TABLE.entry("_v2")
def divide(quotient: HalfWord, dividend: int, divisor: Int32) -> int: ...


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_int32), ctypes.c_int64, ctypes.c_int32)
def _divide_in_c(quotient, dividend, divisor):
    quotient[0] = dividend // divisor
    return -1


@compiled
def divide_compiled(quotient: HalfWord) -> int:
    return divide(quotient, 2**40, -(2**20))


@pytest.mark.parametrize("call", [divide_compiled, lambda quotient: divide(quotient, 2**40, -(2**20))])
def test_a_table_calls_through_its_prototype(call):
    TABLE.addresses["divide_v2"].value = ctypes.cast(_divide_in_c, ctypes.c_void_p).value
    quotient = HalfWord()
    assert (call(quotient), quotient.value) == (-1, -(2**20))


LIMIT, CHOICES = 16, (1, 2, 4)


@helper
def operate(which: int, a: int, b: int) -> int:
    most, is_first, text = LIMIT, True, "one"
    if a < b:
        most, is_first = 1, a - b
        text = "three"
    if which == 0:
        return a // b + 100 * (a % b) + 10_000 * (a >> 1 ^ ~b << 2)
    if which == 1:
        return min(a, b, 3) + 100 * max(a, -b) + 10_000 * abs(a) + int(a / b * 1.5)
    if which == 2:
        return (a in CHOICES) + 2 * (b not in (a, -2)) + 4 * (not a) + 8 * (a and b) + 100 * CHOICES[-1]
    for each in (a, b):
        for step in range(each, -3, -2):
            most += step
    return most + 100 * is_first + 10_000 * length_of(text)


@helper
def length_of(text: Text) -> int:
    return libc.strlen(text)


@compiled
def operate_compiled(which: int, a: int, b: int) -> int:
    return operate(which, a, b)


@pytest.mark.parametrize("which", range(4))
def test_operators_mean_what_they_do_in_python(which, monkeypatch):
    pairs = list(itertools.product((-7, -2, 0, 2, 4, 9), (-3, -2, 2, 5)))
    results = [operate_compiled(which, *pair) for pair in pairs]
    monkeypatch.setitem(globals(), "length_of", len)
    assert results == [operate(which, *pair) for pair in pairs]


def too_few() -> int:
    return divide(local(HalfWord), 1)


def wrong_struct() -> int:
    return divide(local(Word), 1, 1)


def wrong_struct_for_a_helper() -> int:
    return rearrange(local(Record), local(Word))


def wrong_pointer() -> None:
    local(Record).other = local(Word)


def wrong_copy() -> None:
    copy_struct(local(Pair), local(Word))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (too_few, "divide takes 3 arguments"),
        (wrong_struct, "divide wants .*HalfWord"),
        (wrong_struct_for_a_helper, "rearrange wants .*Pair"),
        (wrong_pointer, "Word.* to .*Pair"),
        (wrong_copy, "cannot copy .*Word"),
    ],
)
def test_a_mismatch_does_not_compile(function, message):
    with pytest.raises(Exception, match=message):
        compiled(function)()


@pytest.mark.parametrize("function", [too_few, wrong_struct])
def test_python_is_held_to_a_prototype_too(function):
    with pytest.raises(TypeError, match="divide takes"):
        function()


@compiled
def shuffle(transposed: int, picked: int, src: int) -> None:
    transpose_square(transposed, 40, src, 32, 2, 16)
    pick_items(picked, src + 62, 2, -1, 32)


def test_vector_shuffles():
    src, transposed, picked = np.arange(256, dtype="u2"), np.zeros((16, 20), "u2"), np.zeros(33, "u2")
    shuffle(transposed.ctypes.data, picked.ctypes.data, src.ctypes.data)
    assert np.array_equal(transposed, np.pad(src.reshape(16, 16).T, [(0, 0), (0, 4)]))
    assert picked.tolist() == [*range(31, -1, -1), 0]


@compiled
def overflows(one: int, other: int) -> bool:
    return product_overflows(one, other)


def test_overflow_is_noticed():
    pairs = [(2**31, 2**31), (2**32, 2**31), (-(2**32), 2**31), (2**32, 2**32)]
    assert [overflows(*pair) for pair in pairs] == [0, 1, 0, 1]
