"""`xp=`: allocating with PyTorch or CuPy."""

import math
from types import ModuleType
from typing import Any

from ..device.contract import DLPACK_CPU, DLPACK_CUDA, MANAGED_MEMORY, PINNED_MEMORY
from ..device.registry import Target
from .dtypes import ItemType, numpy_type
from .operand import Geometry


def check_library(operation: str, xp: Any) -> ModuleType | None:
    """NumPy gives None, since that is what the host has anyway."""
    if xp is not None and not (isinstance(xp, ModuleType) and xp.__name__ in ("torch", "cupy", "numpy")):
        raise TypeError(f"{operation}: xp is {xp!r}; pass the module torch or cupy")
    return None if xp is None or xp.__name__ == "numpy" else xp


def _new_tensor(
    operation: str, torch: Any, target: Target, geometry: Geometry, dtype: ItemType, kind: int
) -> Any:
    theirs, place = getattr(torch, str(dtype), None), target.plugin.dlpack_device_type
    if not isinstance(theirs, torch.dtype):
        raise TypeError(f"{operation}: PyTorch has no dtype {dtype}")
    if place not in (DLPACK_CPU, DLPACK_CUDA) or (place == DLPACK_CUDA and kind == MANAGED_MEMORY):
        raise ValueError(f"{operation}: PyTorch cannot allocate that memory; leave out xp")
    is_pinned = kind == PINNED_MEMORY and place == DLPACK_CUDA
    return torch.empty_strided(
        geometry[0],
        [stride // dtype.itemsize for stride in geometry[1]],
        dtype=theirs,
        device=target.ordinal if place == DLPACK_CUDA and not is_pinned else "cpu",
        pin_memory=is_pinned,
    )


def _new_cupy_array(
    operation: str, cupy: Any, target: Target, geometry: Geometry, dtype: ItemType, kind: int
) -> Any:
    if target.plugin.dlpack_device_type != DLPACK_CUDA or kind == PINNED_MEMORY:
        raise ValueError(f"{operation}: CuPy's arrays are only on GPUs; leave out xp")
    allocate = cupy.cuda.malloc_managed if kind == MANAGED_MEMORY else cupy.cuda.alloc
    theirs = numpy_type(operation, dtype)
    with cupy.cuda.Device(target.ordinal):
        memory = allocate(math.prod(geometry[0]) * dtype.itemsize)
        return cupy.ndarray(geometry[0], theirs, memory, geometry[1])


def new_in_library(
    operation: str, xp: ModuleType, target: Target, geometry: Geometry, dtype: ItemType, kind: int
) -> Any:
    """The geometry is dense."""
    if not dtype.isnative:
        raise TypeError(f"{operation}: {xp.__name__} has only the machine's byte order, and not {dtype}")
    return (_new_tensor if xp.__name__ == "torch" else _new_cupy_array)(
        operation, xp, target, geometry, dtype, kind
    )
