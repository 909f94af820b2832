"""A strided view of device memory."""

import math
import operator
import sys
from typing import Any, Literal, NoReturn

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_tuple

from ..device import registry
from ..device.allocation import new_allocation, share
from ..device.contract import DEVICE_MEMORY, DLPACK_CPU, DLPACK_CUDA, PINNED_MEMORY
from ..device.registry import Target
from ..interop import dlpack
from ..interop.dtypes import ItemType, item_type
from ..interop.indexing import rearranged, select, storage_type
from ..interop.operand import (
    Geometry,
    Operand,
    OwnArray,
    array_interface,
    as_ndarray,
    checked_geometry,
    is_dense,
    operand_of,
)
from ..interop.values import PLAIN_VALUES
from ..transfer.blocks import HOST
from .awaiting import before_handing_over
from .copying import copy, fill
from .items import copy_bytes


def allocate_operand(
    target: Target, geometry: Geometry, dtype: ItemType, kind: int = DEVICE_MEMORY
) -> Operand:
    memory = new_allocation(target, math.prod(geometry[0]) * dtype.itemsize, kind)
    device = HOST if kind == PINNED_MEMORY else target.number
    return operand_of((memory.address, *geometry, dtype.itemsize, device, 0, True, dtype, memory))


def _runs_backward(operand: Operand) -> bool:
    return any(
        stride < 0 and length > 1 for length, stride in zip(operand.shape, operand.strides, strict=True)
    )


def _names_fields(key: str | list[Any]) -> bool:
    return isinstance(key, str) or (bool(key) and all(isinstance(name, str) for name in key))


class DeviceArray(OwnArray):
    """An array on a device, from `empty`, `to_device` or `from_pointer`. It does no arithmetic.

    Views, exports and plans share ownership of the storage.
    """

    __slots__ = ("_for_kernels",)  # see jit/kernel_arguments.py

    def __init__(self, operand: Operand) -> None:
        self._operand = operand

    @property
    def shape(self) -> tuple[int, ...]:
        return self._operand.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._operand.strides

    @property
    def dtype(self) -> ItemType:
        return self._operand.dtype

    @property
    def itemsize(self) -> int:
        return self._operand.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def ptr(self) -> int:
        """The address of the first item."""
        share(self._operand.owner)
        return self._operand.address

    @property
    def device(self) -> int:
        """The OpenMP device number."""
        return self._operand.device

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d DeviceArray has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceArray cannot be pickled or copied this way; use `to_host` or `to_device`")

    def __getitem__(self, key: Any) -> "DeviceArray":
        if isinstance(key, (str, list)) and _names_fields(key):
            if self.dtype.names is None:
                raise IndexError(f"dtype {self.dtype} has no fields")
            return DeviceArray(rearranged(self._operand, operator.itemgetter(key)))
        return DeviceArray(select(self._operand, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        (fill if isinstance(value, PLAIN_VALUES) else copy)(self[key], value)

    def transpose(self, *axes: Any) -> "DeviceArray":
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"transpose: axes {given} do not match shape {self.shape}")
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return DeviceArray(self._operand._replace(shape=shape, strides=strides))

    @property
    def T(self) -> "DeviceArray":
        return self.transpose()

    def reshape(self, *shape: Any, order: Literal["C", "F"] = "C") -> "DeviceArray":
        """A view with another shape. It is a ValueError if only a copy could have that."""
        return DeviceArray(
            rearranged(
                self._operand, lambda array: array.reshape(*shape, order=order, copy=False), self.dtype
            )
        )

    def view(self, dtype: Any) -> "DeviceArray":
        """The same bytes as another dtype. For one of another size, the last axis must be contiguous."""
        wanted = item_type("view", dtype)
        return DeviceArray(rearranged(self._operand, lambda array: array.view(storage_type(wanted)), wanted))

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> NoReturn:
        """A stand-in device refuses too, so that a program that passes its tests there runs on a GPU."""
        raise TypeError(f"NumPy cannot read {self!r}; copy it with `offload.to_host`")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        dtype = self.dtype
        if registry.target(self.device).plugin.dlpack_device_type != DLPACK_CUDA:
            raise AttributeError(f"device {self.device} is not a GPU")
        if not isinstance(dtype, np.dtype) or dtype.isbuiltin == 2:  # 2: registered by another package
            raise AttributeError(f"the CUDA array interface cannot name {dtype}; use DLPack")
        before_handing_over("__cuda_array_interface__", self._operand)
        share(self._operand.owner)
        interface = array_interface(self._operand, dtype.str) | {
            "descr": dtype.descr,
            "stream": None,
        }
        if is_dense(self.shape, self.strides, self.itemsize, "C"):
            interface["strides"] = None
        if self.size == 0:
            interface["data"] = (0, False)
        return interface

    def __dlpack_device__(self) -> tuple[int, int]:
        target = registry.target(self.device)
        if target.plugin.dlpack_device_type is None:
            raise BufferError(f"DLPack has no name for the memory of the {target.plugin.name} plugin")
        device_type = target.plugin.dlpack_device_type
        return device_type, 0 if device_type == DLPACK_CPU else target.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """It waits for our queued work on the array, so that `stream` need not; but not if that is -1."""
        operand, device = self._operand, self.__dlpack_device__()
        wanted = device if dl_device is None else (operator.index(dl_device[0]), dl_device[1])
        if wanted != device and (copy is False or wanted != (DLPACK_CPU, 0)):
            raise BufferError(f"the array is on DLPack device {device}, not {wanted}")
        if stream is not None and wanted[0] == DLPACK_CPU:
            raise BufferError(f"the stream is {stream}, but must be None for host memory")
        is_copy = bool(copy) or wanted != device
        if is_copy:
            target = registry.target(self.device if wanted == device else HOST)
            operand = allocate_operand(target, checked_geometry(self.shape, None, self.itemsize), self.dtype)
            copy_bytes("__dlpack__", operand, self._operand)
        elif _runs_backward(operand) and sys._getframe(1).f_globals.get("__name__") == "torch.utils.dlpack":
            raise BufferError("PyTorch would end the process on these negative strides; pass `to_device(d)`")
        elif stream != -1:
            before_handing_over("__dlpack__", operand)
        share(operand.owner)
        return dlpack.export(operand, wanted, max_version, is_copy)


def as_array(operand: Operand) -> Any:
    """NumPy's view if it can have one, else a DeviceArray."""
    if operand.device == HOST and isinstance(operand.dtype, np.dtype):
        return as_ndarray(operand, operand.dtype)
    return DeviceArray(operand)
