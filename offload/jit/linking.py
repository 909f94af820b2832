"""What each call from compiled code is linked to: its Python function, and an entry if one suits its types.

Users' caches hold the name of `link`, its parameters, and the names of the operations. Most are public
names, and the function gets its arguments by keyword, so a cached call means what a Python program's would.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from ..arrays.device_array import DeviceArray
from ..core.errors import last_exception
from ..interop.casting import EXACT, UNSAFE, runs_between
from ..interop.dtypes import ItemType, is_numpy_number
from ..interop.indexing import select
from ..interop.operand import as_operand
from ..native import address_of
from ..native.links import publish
from ..openmp import tasks
from ..queues.queue import Queue
from ..queues.task_queue import Event
from . import entries, openmp_entries
from .entries import CopyLink
from .shipments import gather_for_queue, gather_for_tasks
from .values import ARRAY, CONSTANT, HANDLE, INTEGERS, NUMBER, VALUES_VERSION, Kind

Kinds = dict[str, Kind]
Test = Callable[[Kind], bool]
_WIDEST = np.iinfo(np.int64)
_EXACT_IN_DOUBLE = 2**53


def _is_array(kind: Kind) -> bool:
    return kind.category == ARRAY


def _is_none(kind: Kind) -> bool:
    return kind.category == CONSTANT and kind.detail is None


def _holds_integers(kind: Kind, rank: int) -> bool:
    dtype = kind.detail if kind.category in (ARRAY, NUMBER, INTEGERS) else None
    return isinstance(dtype, np.dtype) and dtype.kind in "iu" and dtype.isnative and kind.rank == rank


def _is_integer(kind: Kind) -> bool:
    return kind.category == NUMBER and _holds_integers(kind, 0)


def _is_list(kind: Kind) -> bool:
    return _holds_integers(kind, 1)


def _either(*tests: Test) -> Test:
    return lambda kind: any(test(kind) for test in tests)


def _is_pointer(kind: Kind) -> bool:
    return _is_array(kind) or _is_integer(kind) or _is_none(kind)


# What an entry can take for a parameter with such a name. For any other name, that is an integer.
_TESTS: dict[str, Test] = {
    "self": lambda kind: kind.category == HANDLE,
    "value": lambda kind: kind.category == NUMBER,
    "casting": lambda kind: kind.category == CONSTANT,
    **dict.fromkeys(("dst", "src", "ptr"), _is_pointer),
    **dict.fromkeys(("dst_index", "src_index"), _either(_is_list, _is_none)),
    **dict.fromkeys(("volume", "dst_offsets", "src_offsets", "dst_dimensions", "src_dimensions"), _is_list),
    **dict.fromkeys(("padding", "depobj_count"), _either(_is_integer, _is_none)),
    **dict.fromkeys(("stream", "depends_on", "depobj_list"), _is_none),
}
_RECTANGLE_TESTS = _TESTS | dict.fromkeys(
    ("dst_offsets", "src_offsets"), lambda kind: _holds_integers(kind, 2)
)


def _set_conversion(link: CopyLink, dst: ItemType, src: ItemType, casting: str) -> bool:
    """False for a record with gaps, and for types that Python will refuse."""
    try:
        run, *other_runs = runs_between("", dst, src, casting)
    except (TypeError, ValueError):
        return False
    link.conversion = run.conversion
    return not other_runs and (run.dst_size, run.src_size) == (dst.itemsize, src.itemsize)


def _prepare_pair(link: CopyLink, kinds: Kinds) -> bool:
    dst, src = kinds["dst"], kinds["src"]
    return (
        _is_array(dst)
        and _is_array(src)
        and _set_conversion(link, dst.detail, src.detail, kinds["casting"].detail)
    )


def _prepare_fill(link: CopyLink, kinds: Kinds) -> bool:
    """The entry takes only the values that are well within the rules, and leaves the judging to Python."""
    dst, value = kinds["dst"].detail, kinds["value"].detail
    if not (_is_array(kinds["dst"]) and is_numpy_number(dst)):
        return False
    if value.kind == "f" and dst.kind in "fc":
        link.is_float, link.highest = True, int(np.float64(np.finfo(dst).max).view(np.int64))
    elif value.kind in "iu":
        if dst.kind in "fc":
            highest = min(int(np.finfo(dst).max), _EXACT_IN_DOUBLE)
            lowest = -highest
        else:
            lowest, highest = (0, 1) if dst.kind == "b" else (np.iinfo(dst).min, np.iinfo(dst).max)
        link.lowest, link.highest = lowest if value.kind == "i" else 0, min(highest, _WIDEST.max)
    elif value != dst:
        return False
    return _set_conversion(link, dst, value, UNSAFE)


def _needs_nothing(link: CopyLink, kinds: Kinds) -> bool:
    return True


_ENTRIES: dict[str, tuple[Callable[..., int], Callable[[CopyLink, Kinds], bool]]] = {
    "copy": (entries.enter_copy, _prepare_pair),
    "fill": (entries.enter_fill, _prepare_fill),
    "copy_indexed": (entries.enter_copy_indexed, _prepare_pair),
    "copy_rects": (entries.enter_copy_rects, _prepare_pair),
    "Plan.__call__": (entries.enter_plan, _needs_nothing),
    "Queue.copy": (entries.enter_queued_copy, _prepare_pair),
    "Queue.memcpy2d": (entries.enter_memcpy2d, _needs_nothing),
    "omp_target_memcpy": (openmp_entries.enter_memcpy, _needs_nothing),
    "omp_target_memcpy_rect": (openmp_entries.enter_memcpy_rect, _needs_nothing),
    "omp_target_memset": (openmp_entries.enter_memset, _needs_nothing),
    "omp_target_is_accessible": (openmp_entries.enter_is_accessible, _needs_nothing),
    "omp_target_memcpy_async": (openmp_entries.enter_memcpy_async, _needs_nothing),
    "omp_target_memcpy_rect_async": (openmp_entries.enter_memcpy_rect_async, _needs_nothing),
}


def _find_entry(name: str, link: CopyLink, kinds: Kinds) -> int:
    """Its address, or 0. It must expect the Values in the order in which the caller has written them."""
    if name not in _ENTRIES:
        return 0
    entry, prepare = _ENTRIES[name]
    expected = list(entry.__annotations__["given"].field_types)
    tests = _RECTANGLE_TESTS if name == "copy_rects" else _TESTS
    suits = list(kinds)[: len(expected)] == expected and all(
        tests.get(parameter, _is_integer)(kind) for parameter, kind in kinds.items()
    )
    return address_of(entry) if suits and prepare(link, kinds) else 0


def _has_borrowed_array(arguments: Iterable[Any]) -> bool:
    """In the body of a `prange` loop an array keeps nothing alive, and numba may free it after the loop."""
    return any(
        _has_borrowed_array(each)
        if isinstance(each, list | tuple)
        else isinstance(each, np.ndarray) and each.base is None and not each.flags.owndata
        for each in arguments
    )


def _on_queue(method: Callable[..., Event], may_gather: bool, self: Queue, **arguments: Any) -> Event:
    event = method(self, **arguments)
    if _has_borrowed_array(arguments.values()):
        event._finish(None)
    elif may_gather:
        gather_for_queue(self, event._operation)
    return event


def _as_task(routine: Callable[..., int], may_gather: bool, **arguments: Any) -> int:
    result = routine(**arguments)
    if _has_borrowed_array(arguments.values()):
        tasks.this_threads_tasks().finish()
    elif may_gather and result == 0:
        gather_for_tasks(routine.__name__.encode(), arguments["dst_device_num"], arguments["src_device_num"])
    return result


def _as_device_array(function: Callable[..., Any], **arguments: Any) -> DeviceArray:
    """A result has one type in compiled code, wherever its memory is."""
    result = function(**arguments)
    return result if isinstance(result, DeviceArray) else DeviceArray(as_operand(result))


def _refuse_index(index: int, length: int) -> None:
    select(as_operand(np.broadcast_to(0, length)), index)


def _refuse_step() -> None:
    """It raises as `select` does for a step of 0."""
    range(0)[::0]


# The operations that compiled code needs for attributes and views, which have no public function.
_INTERNAL: dict[str, Callable[..., Any]] = {
    "refuse_index": _refuse_index,
    "refuse_step": _refuse_step,
    "share": lambda array: array.ptr,
    "transpose": lambda array, axes: array.transpose(axes),
    "reshape": lambda array, shape: array.reshape(shape),
    "length": lambda instance: len(instance),
    "device": lambda instance: instance.device,
}
QUEUED = (
    *("copy", "fill", "copy_many", "copy_indexed", "copy_rects", "run", "barrier"),
    *("memcpy2d", "copy2d", "memset2d", "fill2d"),
)


def _function_for(name: str, has_entry: bool) -> Callable[..., Any]:
    function = _INTERNAL.get(name) or pkgutil.resolve_name(f"offload:{name}")
    if name in [f"Queue.{method}" for method in QUEUED]:
        return functools.partial(_on_queue, function, has_entry)
    if name.endswith("_async"):
        return functools.partial(_as_task, function, has_entry)
    return functools.partial(_as_device_array, function) if name == "pyomp.mapped" else function


def _raise_failure(operation: str) -> NoReturn:
    raise last_exception(operation)


@functools.cache
def link(name: str, version: int, described: tuple[tuple[str, tuple[Any, ...]], ...]) -> int:
    """The address of a Link. `described` has each parameter's name and the fields of its Kind."""
    made, kinds = CopyLink(), {parameter: Kind(*fields) for parameter, fields in described}
    made.entry = _find_entry(name, made, kinds) if version == VALUES_VERSION else 0
    constants = {parameter: kind.detail for parameter, kind in kinds.items() if kind.category == CONSTANT}
    if constants.get("casting") == EXACT:
        constants["casting"] = EXACT  # the quick paths know it by its identity
    function = functools.partial(_function_for(name, made.entry != 0), **constants)
    keywords = tuple(parameter for parameter in kinds if parameter not in constants)
    operation = "plan" if name == "Plan.__call__" else name
    return publish(made, function, keywords, functools.partial(_raise_failure, operation))
