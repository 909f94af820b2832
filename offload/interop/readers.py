"""Finding where an array lives, and how it is laid out, in the quickest way that its library allows."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..device import registry
from ..transfer.blocks import HOST
from ..transfer.layouts import MAX_RANK
from . import dlpack, tensors
from .dtypes import ItemType, named_type, refuse_objects
from .operand import Described, Operand, OwnArray, checked_geometry, operand_of


def describe(array: Any) -> Described:
    kind: type = type(array)
    described: Described = array if kind is np.ndarray else reader_for(kind)(array)
    return described


def as_pointer(given: Any) -> Any:
    """A described array, or an address as a signed word: a virtual origin may have wrapped around zero."""
    if type(given) is int and 0 <= given < 2**63:
        return given
    if given is None:
        return 0
    if not isinstance(given, (int, np.integer)):
        array = describe(given)
        refuse_objects("the array", array.dtype)
        return array
    address = operator.index(given)
    if not -(2**63) <= address < 2**64:
        raise ValueError(f"{address:#x} is not an address")
    return address - 2**64 if address >= 2**63 else address


def _is_a(kind: type, module: str, name: str) -> bool:
    """It never imports the library: if the program has not, then this cannot be one of its arrays."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


@functools.lru_cache(maxsize=256)
def reader_for(kind: type) -> Callable[[Any], Described]:
    if issubclass(kind, Operand | OwnArray):
        return read_own
    if _is_a(kind, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; pass `a.filled()` or `a.data`")
    if issubclass(kind, np.ndarray) and not hasattr(kind, "__cuda_array_interface__"):
        return np.asarray
    if _is_a(kind, "torch", "Tensor"):
        tensors.learn(sys.modules["torch"])
        return read_tensor
    if _is_a(kind, "cupy", "ndarray"):
        return read_cupy
    if kind.__module__.partition(".")[0] in ("jax", "jaxlib"):
        return _read_jax
    return _read_by_protocol


def read_own(array: Operand | OwnArray) -> Operand:
    return array._operand if isinstance(array, OwnArray) else array


@functools.lru_cache(maxsize=1024)
def _from_items(dtype: Any, steps: tuple[int, ...]) -> tuple[ItemType, tuple[int, ...]]:
    """A tensor's type and strides in our terms."""
    item_type = named_type(str(dtype).removeprefix("torch."), dtype.itemsize)
    return item_type, tuple(step * dtype.itemsize for step in steps)


def _refuse_tensor(tensor: Any) -> None:
    problems = {
        "requires grad; pass `t.detach()`": tensor.requires_grad,
        "is lazily conjugated; pass `t.resolve_conj()`": tensor.is_conj(),
        "is lazily negated; pass `t.resolve_neg()`": tensor.is_neg(),
        "is quantized; pass `t.int_repr()`": tensor.is_quantized,
        "is nested; copy the tensors of `t.unbind()`": tensor.is_nested,
        f"has more than {MAX_RANK} dimensions": tensor.ndim > MAX_RANK,
        f"is on device {tensor.device}; only CPU and CUDA are supported": not (
            tensor.is_cuda or tensor.is_cpu
        ),
        f"has layout {tensor.layout}; pass `t.to_dense()`": True,
    }
    raise TypeError("the tensor " + next(problem for problem, applies in problems.items() if applies))


def read_tensor(tensor: Any) -> Operand:
    """Read a tensor's own attributes.

    Its CUDA array interface is slow and names no stream. It also hides that a tensor is lazily conjugated or
    negated, in which case the bytes in memory are not the tensor's values.
    """
    torch = sys.modules["torch"]
    is_lazy = tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    if is_lazy or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        _refuse_tensor(tensor)
    device, stream, shape = HOST, 0, tensor.shape
    if tensor.is_cuda:
        ordinal = tensor.get_device()
        # `torch.cuda.current_stream` costs as much as a small copy, so call what PyTorch's compiler calls.
        device, stream = registry.gpu_number(ordinal), torch._C._cuda_getCurrentRawStream(ordinal)
    if (device == HOST and not tensor.is_cpu) or len(shape) > MAX_RANK:
        _refuse_tensor(tensor)
    dtype, strides = _from_items(tensor.dtype, tensor.stride())
    return operand_of(
        (tensor.data_ptr(), shape, strides, dtype.itemsize, device, stream, True, dtype, tensor)
    )


def read_cupy(array: Any) -> Operand:
    memory, dtype = array.data, array.dtype
    ordinal = max(memory.device_id, 0)  # an empty array may have none
    stream = sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr
    device = registry.gpu_number(ordinal)
    return operand_of(
        (memory.ptr, array.shape, array.strides, dtype.itemsize, device, stream, True, dtype, array)
    )


def _read_jax(array: Any) -> Operand:
    return dlpack.read(array)._replace(is_writable=False)


def _read_cuda_interface(array: Any, interface: dict[str, Any]) -> Operand:
    if interface.get("mask") is not None:
        raise TypeError("the array has a mask, which a copy would lose")
    dtype = getattr(array, "dtype", None)  # numba's interface leaves out a record's fields
    if not isinstance(dtype, np.dtype):
        has_fields = any(field[0] for field in interface.get("descr") or ())
        dtype = np.lib.format.descr_to_dtype(interface["descr"] if has_fields else interface["typestr"])
    geometry = checked_geometry(interface["shape"], interface.get("strides"), dtype.itemsize)
    address, is_read_only = interface["data"]
    address, stream = int(address or 0), int(interface.get("stream") or 0)
    device = registry.gpu_number(0) if 0 in geometry[0] else registry.gpu_holding(address)
    return Operand(address, *geometry, dtype.itemsize, device, stream, not is_read_only, dtype, array)


def _read_by_protocol(array: Any) -> Described:
    interface = getattr(array, "__cuda_array_interface__", None)
    # Before version 3 the interface names no stream, and DLPack does better.
    if interface is not None and (interface["version"] >= 3 or not hasattr(array, "__dlpack__")):
        return _read_cuda_interface(array, interface)
    if hasattr(array, "__dlpack__"):
        return dlpack.read(array)
    if isinstance(array, np.generic):
        return np.broadcast_to(array, ())  # read-only, as the scalar is
    if hasattr(array, "__array_interface__"):
        return np.asarray(array)
    try:
        return np.asarray(memoryview(array))
    except TypeError:
        raise NotAnArrayError(
            f"{type(array).__name__!r} is not an array; convert it with `numpy.asarray`"
        ) from None


class NotAnArrayError(TypeError):
    """The object follows none of the array protocols."""
