"""Another OpenMP runtime's routines, called as offload's are."""

import concurrent.futures
import ctypes
import importlib
import inspect
import operator
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ..interop.operand import is_contiguous
from ..interop.readers import as_pointer
from ..interop.views import addresses_of
from ..openmp.dependences import depobj, listed_dependences
from .families import CONSTANTS, family_of
from .libraries import files_of, open_library
from .prototypes import CONST_POINTER, INT, POINTER, PROTOTYPES, SIZE, SIZES, VOID, Prototype

_C_TYPES = {VOID: None, INT: ctypes.c_int, SIZE: ctypes.c_size_t}  # all others are pointers
_TEAM_SIZE = 3


class MissingRoutineError(AttributeError):
    """The runtime lacks a routine or a constant that offload has."""


def _integer(name: str, value: Any, c_type: str) -> int:
    """A negative size wraps around, as in C. ctypes would also cut off the high bits of a large one."""
    lowest, limit = (-(2**31), 2**31) if c_type == INT else (-(2**63), 2**64)
    if not lowest <= (number := operator.index(value)) < limit:
        raise ValueError(f"{name} is {number}, which does not fit in a C {c_type.strip()}")
    return number


def _address(name: str, given: Any, is_written: bool) -> int:
    pointer = as_pointer(given)
    if isinstance(pointer, int):
        return pointer % 2**64
    if (is_written or name == "src") and not is_contiguous(pointer, "C"):
        raise ValueError(f"{name} is not C-contiguous; pass the whole array with offsets")
    is_writable = pointer.flags.writeable if isinstance(pointer, np.ndarray) else pointer.is_writable
    if is_written and not is_writable:
        raise ValueError(f"{name} is read-only")
    return int(addresses_of(pointer)[0])


def _sizes(name: str, given: Any, rank: int) -> Any:
    if given is None:
        return None
    if len(given) < rank:
        raise ValueError(f"{name} must be a sequence of at least {rank} integers")
    return (ctypes.c_size_t * len(given))(*(_integer(name, each, SIZE) for each in given))


class Runtime:
    """The OpenMP device routines of a shared library, with `depobj`, `taskwait` and the named device numbers.

    `library` is a path, a name such as "libgomp.so.1", or "pyomp" for the LLVM runtime in that package. If it
    is no OpenMP runtime, that is a ValueError. What the library lacks is an AttributeError.

    Arguments are spelled as for offload's own routines. They then go to the library unchecked, as from C, so
    a bad one may end the process.
    """

    def __init__(self, library: str | os.PathLike[str]) -> None:
        self._name = os.fspath(library)
        self._library = open_library(self._name)
        self._family, self._files = family_of(self._library), files_of(self._library)
        self._held_by_thread: dict[int, list[object]] = {}
        for function in self._family.start_up:
            self._library[function]()
        for name, prototype in PROTOTYPES.items():
            if hasattr(self._library, name):
                setattr(self, name, self._wrap(name, prototype))
        for name, (value, companion) in self._family.constants.items():
            if hasattr(self._library, companion):
                setattr(self, name, value)
        if hasattr(self._library, "GOMP_taskwait"):  # LLVM's runtime has GNU's entry points too
            self.taskwait = self._taskwait
        if self._family.depend_objects:
            self.depobj = depobj

    def __repr__(self) -> str:
        return f"Runtime({self._name!r})"

    def __getattr__(self, name: str) -> Any:
        if name in (*PROTOTYPES, *CONSTANTS, "depobj", "taskwait"):
            raise MissingRoutineError(f"{self._name} has no {name}")
        raise AttributeError(f"{name!r} is not one of the OpenMP routines that offload and a Runtime share")

    def _wrap(self, name: str, prototype: Prototype) -> Callable[..., Any]:
        function, kinds = self._library[name], prototype.parameters
        function.restype = _C_TYPES.get(prototype.result, ctypes.c_void_p)
        function.argtypes = [_C_TYPES.get(kind) or ctypes.c_void_p for kind in kinds.values()]
        parameters = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in kinds]
        if prototype.makes_task:
            parameters[-2:] = [each.replace(default=None) for each in parameters[-2:]]
        signature = inspect.Signature(parameters)

        def routine(*arguments: Any, **keywords: Any) -> Any:
            given = signature.bind(*arguments, **keywords).arguments
            converted = self._convert(prototype, given)
            if prototype.makes_task:  # libgomp reads even the five lists only when the task runs
                self._held_by_thread.setdefault(threading.get_ident(), []).append((given, converted))
            result = function(*converted)
            return result or 0 if prototype.result == POINTER else result

        vars(routine)["__signature__"], routine.__name__, routine.__qualname__ = signature, name, name
        return routine

    def _convert(self, prototype: Prototype, given: dict[str, Any]) -> list[Any]:
        converted: list[Any] = []
        for name, kind in prototype.parameters.items():
            if name == "depobj_count":
                return converted + self._depend_objects(given.get(name), given.get("depobj_list"))
            if kind == SIZES:
                converted.append(_sizes(name, given[name], given["num_dims"]))
            elif kind in (POINTER, CONST_POINTER):
                converted.append(_address(name, given[name], kind == POINTER))
            else:
                converted.append(_integer(name, given[name], kind))
        return converted

    def _depend_objects(self, count: int | None, objects: Any) -> list[Any]:
        """The count and the list. Other runtimes match storage by its first address alone."""
        listed = listed_dependences(count, objects)
        dependences = [(each.kind, each.addresses.start % 2**64) for each in listed]
        if not dependences:
            return [0, None]
        if not self._family.depend_objects:
            raise MissingRoutineError(f"{self._name} has no depobj")
        return [len(dependences), self._family.depend_objects(dependences)]

    def _taskwait(self) -> None:
        """Wait for this thread's tasks."""
        self._library.GOMP_taskwait()
        self._held_by_thread.pop(threading.get_ident(), None)

    def _in_team(self, work: Callable[[], None]) -> None:
        """Call `work` inside a parallel region. Outside one, libgomp runs each task before it returns."""
        if not hasattr(self._library, "GOMP_parallel"):
            return work()
        caller, ending = threading.get_ident(), concurrent.futures.Future[None]()

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # type: ignore[untyped-decorator]
        def region(_: int) -> None:
            if threading.get_ident() == caller:  # the others go on to the barrier, and run tasks there
                try:
                    work()
                    ending.set_result(None)
                except BaseException as error:  # ctypes would print it and go on
                    ending.set_exception(error)

        self._library.GOMP_parallel(region, None, _TEAM_SIZE, 0)
        return ending.result()


def routines_of(library: str) -> Any:
    """A Runtime; or for the name "offload", the package itself, whose public names are what a test uses."""
    return importlib.import_module("offload") if library == "offload" else Runtime(library)
