"""The mappings of PyOMP's runtime, which is LLVM's libomptarget. PyOMP is imported at their first use."""

import ctypes
import functools
import importlib
import operator
from types import ModuleType
from typing import Any

from llvmlite import binding

from ..device import registry
from ..mapping.table import Mapping, MappingError
from ..transfer.blocks import HOST


@functools.cache
def _pyomp() -> ModuleType:
    try:
        return importlib.import_module("numba.openmp")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("offload.pyomp needs PyOMP: `pip install 'pyomp>=0.6'`") from error


@functools.cache
def _routine(name: str, *types: Any) -> Any:
    """PyOMP loads its runtime through LLVM, and wraps only a few of the routines."""
    _pyomp()
    return ctypes.CFUNCTYPE(*types)(binding.address_of_symbol(name))


class PyompTable:
    """One device's. Its number is checked here, since the runtime would end the process on a bad one."""

    def __init__(self, number: int) -> None:
        count, gpus = _pyomp().omp_get_num_devices(), _pyomp().find_device_ids(vendor="nvidia")
        if not HOST <= number <= count:
            raise ValueError(f"PyOMP has no device {number}: use -1 to {count}, both of which are the host")
        self.number = HOST if number == count else number
        if self.number != HOST and number not in gpus and _pyomp().get_device_type(number) != "host":
            raise ValueError(f"PyOMP's device {number} is neither an NVIDIA GPU nor a host device")
        # It numbers the GPUs in CUDA's order, and its host devices keep their copies in ordinary memory.
        self.target = registry.target(registry.gpu_number(gpus.index(number)) if number in gpus else HOST)
        self._mapped_address = _routine("omp_get_mapped_ptr", ctypes.c_int64, ctypes.c_int64, ctypes.c_int)

    def look_up(self, operation: str, start: int, stop: int) -> Mapping | None:
        """The runtime tells only of single bytes. A range is mapped if its ends are, as far apart."""
        if self.number == HOST or start >= stop:
            return None
        first, last = self._mapped_address(start, self.number), self._mapped_address(stop - 1, self.number)
        if first and last - first == stop - 1 - start:
            return Mapping(start, stop, None, None, None, first - start)
        if first or last:
            raise MappingError(
                f"{operation}: the {stop - start} bytes at {start:#x} are only partly mapped on PyOMP's "
                f"device {self.number}, or in several pieces; map the whole array"
            )
        return None


_table = functools.cache(PyompTable)


def table_for(device: int | None) -> PyompTable:
    if device is None or device == registry.DEFAULT_DEVICE:
        return _table(_routine("omp_get_default_device", ctypes.c_int)())
    return _table(operator.index(device))
