"""What OpenMP leaves to a runtime's header and compiler, and so differs between GNU's and LLVM's."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from ..device.registry import DEFAULT_DEVICE, INVALID_DEVICE
from ..transfer.blocks import HOST

Dependences = list[tuple[str, int]]  # for each depend object, its kind and its storage's address

_GNU_KINDS = {"in": 1, "out": 2, "inout": 3, "mutexinoutset": 4, "inoutset": 5}
_LLVM_FLAGS = {"in": 1, "out": 3, "inout": 3, "mutexinoutset": 4, "inoutset": 8}


def _gnu_depend_objects(dependences: Dependences) -> Any:
    """An `omp_depend_t` is two words: the address and the kind."""
    words = [word for kind, address in dependences for word in (address, _GNU_KINDS[kind])]
    return (ctypes.c_size_t * len(words))(*words)


def _llvm_depend_objects(dependences: Dependences) -> Any:
    """An `omp_depend_t` points to an address, a length and a byte of flags."""
    record = ctypes.c_size_t * 3
    records = [ctypes.pointer(record(address, 1, _LLVM_FLAGS[kind])) for kind, address in dependences]
    return (ctypes.POINTER(record) * len(records))(*records)  # ctypes keeps the records alive with it


class Family(NamedTuple):
    # The named device numbers. A library cannot be asked for them, so each comes with a routine that the same
    # release added: `omp_in_explicit_task` is the one routine that is new in OpenMP 5.2.
    constants: dict[str, tuple[int, str]]
    depend_objects: Callable[[Dependences], Any] | None = None
    compiler: str = "cc"  # one that lays depend objects out in the same way
    start_up: tuple[str, ...] = ()  # what a program with no `target` region calls to have devices


_OPENMP_52 = "omp_in_explicit_task"
_STANDARD = {"omp_initial_device": (HOST, _OPENMP_52)}
_GNU = Family(
    _STANDARD
    | {
        "omp_invalid_device": (INVALID_DEVICE, _OPENMP_52),
        "omp_default_device": (DEFAULT_DEVICE, "omp_target_memset"),
    },
    _gnu_depend_objects,
    "gcc",
)
_LLVM = Family(
    _STANDARD | {"omp_invalid_device": (-2, _OPENMP_52)},
    _llvm_depend_objects,
    "clang",
    ("__tgt_rtl_init", "__tgt_init_all_rtls"),
)
CONSTANTS = tuple(_GNU.constants)


def family_of(library: ctypes.CDLL) -> Family:
    if hasattr(library, "__tgt_register_lib"):
        return _LLVM._replace(start_up=tuple(name for name in _LLVM.start_up if hasattr(library, name)))
    return _GNU if hasattr(library, "GOMP_offload_register_ver") else Family(_STANDARD)
