"""Reading many pairs of arrays from compiled code. Only one that is not plain takes a call into Python."""

import functools
from typing import Any

import numpy as np

from ..core.errors import blame_item
from ..device.contract import ExecutionPolicy
from ..dispatch.ordering import follow_stream
from ..native import Object, Struct, Text, at, call, compiled, helper, static, words
from ..native.cpython import (
    Py_BuildValue,
    Py_DecRef,
    Py_IncRef,
    PyArrayObject,
    PyErr_Occurred,
    PyList_Append,
    PyList_New,
    PyList_Size,
    PyObject_CallFunction,
    PyTuple_GetItem,
    PyTuple_Size,
    release_gil,
    restore_gil,
)
from ..transfer.views import View
from .casting import UNKNOWN, Run, known_conversion, runs_between
from .destinations import describe_pair
from .operand import TensorOperand
from .tensors import increment_all_versions, is_plain_tensor
from .views import prefetch_arrays, read_plain_array, read_view


class Pairs(Struct):
    operation: Text
    noun: Text  # what an error calls a pair; or 0, if the caller gave a lone one
    casting: int
    dsts: int  # a tuple, and one of the same length
    srcs: int
    # Two lists. The first has each array that was described, followed by its description, which may be all
    # that keeps the memory alive. The second has the tensors among `dsts`.
    described: int
    written: int
    is_first_slow: bool  # adding the first pair may take so long that other threads should run meanwhile

    dst: View
    src: View


class _Run(Struct):
    """A `casting.Run`, as a row of a table."""

    offset: int
    dst_size: int
    src_size: int
    conversion: int


@functools.lru_cache(maxsize=256)
def _as_table(runs: tuple[Run, ...]) -> np.ndarray[Any, Any]:
    return np.array(runs, np.int64)


def _describe(
    operation: str,
    noun: str | None,
    number: int,
    dst: Any,
    src: Any,
    casting: str,
    described: list[Any],
    written: list[Any],
) -> tuple[object, ...]:
    try:
        to, start = describe_pair(operation, dst, src, casting)
        runs = runs_between(operation, to.dtype, start.dtype, casting)
    except (TypeError, ValueError) as error:
        if noun:
            error.args = (f"{error} ({noun} {number})",)
        raise
    described += dst, to, src, start
    if type(to) is TensorOperand:
        written.append(to.owner)
    return to, start, _as_table(runs)


class _Functions(Struct):
    describe: int


_FUNCTIONS = static(_Functions)
_FUNCTIONS.describe = id(_describe)


@helper
def begin_pairs(
    pairs: Pairs,
    operation: Text,
    noun: Text,
    dsts: Object,
    srcs: Object,
    casting: Object,
    written: Object = 0,
) -> bool:
    """Whatever comes of it, `end_pairs` must follow. The caller may supply the list `written`."""
    Py_IncRef(written)
    pairs.casting = casting
    pairs.operation, pairs.noun, pairs.dsts, pairs.srcs = operation, noun, dsts, srcs
    pairs.described, pairs.written, pairs.is_first_slow = PyList_New(0), written or PyList_New(0), False
    return pairs.described != 0 and pairs.written != 0


@helper
def _add_views(pairs: Pairs, number: int, conversion: int, add: int, target: int) -> bool:
    thread = release_gil(pairs.is_first_slow != 0 and number == 0)
    is_added = call(add, target, pairs.dst, pairs.src, number, conversion) != 0
    restore_gil(thread)
    return is_added or (pairs.noun != 0 and blame_item(pairs.noun, number))


@helper
def _add_described(pairs: Pairs, answer: Object, number: int, add: int, target: int, policy: int) -> bool:
    """A record is added run by run."""
    dst, src, runs = pairs.dst, pairs.src, at(PyArrayObject, PyTuple_GetItem(answer, 2))
    read_view(dst, PyTuple_GetItem(answer, 0))
    read_view(src, PyTuple_GetItem(answer, 1))
    dst_item, src_item = dst.address, src.address
    for place in range(words(runs.dimensions)[0]):
        run = at(_Run, runs.data)[place]
        dst.address, src.address = dst_item + run.offset, src_item + run.offset
        dst.itemsize, src.itemsize = run.dst_size, run.src_size
        if not _add_views(pairs, number, run.conversion, add, target):
            return False
    return policy == 0 or (
        follow_stream(at(ExecutionPolicy, policy), dst.device, dst.stream)
        and follow_stream(at(ExecutionPolicy, policy), src.device, src.stream)
    )


@compiled
def add_pairs(pairs: Pairs, add: int, target: int, policy: int) -> bool:
    """Call the entry point at `add` with `(target, dst, src, number, conversion)` for each pair.

    Unless `policy` is 0, the copy under the policy at that address will follow the streams that arrays name.
    """
    for number in range(PyTuple_Size(pairs.dsts)):
        dst, src = PyTuple_GetItem(pairs.dsts, number), PyTuple_GetItem(pairs.srcs, number)
        prefetch_arrays(pairs.dsts, number)
        prefetch_arrays(pairs.srcs, number)
        dtype = read_plain_array(pairs.dst, dst, True)
        conversion = known_conversion(dtype, read_plain_array(pairs.src, src, False), pairs.casting)
        if conversion != UNKNOWN and pairs.dst.stream | pairs.src.stream == 0:
            is_noted = not is_plain_tensor(dst) or PyList_Append(pairs.written, dst) == 0
            is_added = is_noted and _add_views(pairs, number, conversion, add, target)
        else:
            answer = PyObject_CallFunction(
                _FUNCTIONS.describe,
                "ssLOOOOO",
                pairs.operation,
                pairs.noun,
                number,
                dst,
                src,
                pairs.casting,
                pairs.described,
                pairs.written,
            )
            is_added = answer != 0 and _add_described(pairs, answer, number, add, target, policy)
            Py_DecRef(answer)
        if not is_added:
            return False
    return True


@helper
def note_all_written(pairs: Pairs) -> bool:
    return PyList_Size(pairs.written) == 0 or increment_all_versions(pairs.written)


@compiled
def end_pairs(pairs: Pairs, has_succeeded: bool) -> Object:
    """An adapter's result: `described`; or None for a recorded failure. Python's exception passes on."""
    Py_DecRef(pairs.written)
    if has_succeeded:
        return pairs.described
    Py_DecRef(pairs.described)
    return 0 if PyErr_Occurred() else Py_BuildValue("")
