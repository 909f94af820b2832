"""Finding where an array lives, and how it is laid out, in the quickest way that its library allows."""

import contextlib
import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..device import registry
from ..transfer.blocks import HOST
from ..transfer.layouts import MAX_RANK
from . import dlpack, tensors
from .cuda_arrays import ARRAY_CLASSES
from .dtypes import ItemType, named_type, refuse_objects
from .operand import Described, Operand, OwnArray, TensorOperand, checked_geometry, operand_of
from .views import addresses_of

# The ctypes objects that stand for the address in them. Any other is an array of its own bytes.
_POINTERS = (
    ctypes.c_void_p,
    ctypes.c_char_p,
    ctypes.c_wchar_p,
    ctypes._Pointer,
    type(ctypes.byref(ctypes.c_int())),
)
_PROTOCOLS = ("__cuda_array_interface__", "__dlpack__", "__array_interface__")
_WORDS = (ctypes.c_size_t, ctypes.c_ssize_t)


def describe(array: Any) -> Described:
    kind: type = type(array)
    described: Described = array if kind is np.ndarray else reader_for(kind)(array)
    return described


def address_in(given: Any) -> int | None:
    """The value of an integer, or of a ctypes pointer or word; None for anything else."""
    if isinstance(given, (int, np.integer)):
        return operator.index(given)
    if isinstance(given, _POINTERS):
        return ctypes.cast(given, ctypes.c_void_p).value or 0
    return given.value if isinstance(given, _WORDS) else None


def as_address(given: Any) -> int:
    address = address_in(given)
    return operator.index(given) if address is None else address


def as_pointer(given: Any) -> Any:
    """A described array, or an address as a signed word: a virtual origin may have wrapped around zero."""
    if type(given) is int and 0 <= given < 2**63:
        return given
    if given is None:
        return 0
    address = None if type(given) is np.ndarray else address_in(given)
    if address is None:
        array = describe(given)
        refuse_objects("the array", array.dtype)
        return array
    if not -(2**63) <= address < 2**64:
        raise ValueError(f"{address:#x} is not an address")
    return address - 2**64 if address >= 2**63 else address


def _is_a(kind: type, module: str, name: str) -> bool:
    """It never imports the library: if the program has not, then this cannot be one of its arrays."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def is_dataset(value: Any) -> bool:
    kind: type = type(value)
    return not isinstance(value, np.ndarray) and reader_for(kind) is _refuse_dataset


def _refuse_dataset(dataset: Any) -> NoReturn:
    raise DatasetError(
        "only `copy`, `to_device` and `to_host` take a whole dataset; read a slice of it first"
    )


def is_masked_type(kind: type) -> bool:
    """NumPy's masked arrays and astropy's share no base class but `ndarray`."""
    return issubclass(kind, np.ndarray) and hasattr(kind, "mask")


def refuse_masked(kind: type) -> None:
    if is_masked_type(kind):
        raise TypeError("a masked array would lose its mask; pass `a.filled(value)`, or its plain data")


@functools.lru_cache(maxsize=256)
def reader_for(kind: type) -> Callable[[Any], Described]:
    if issubclass(kind, Operand | OwnArray):
        return read_own
    refuse_masked(kind)
    if issubclass(kind, np.ndarray) and not hasattr(kind, "__cuda_array_interface__"):
        return np.asarray
    if _is_a(kind, "torch", "Tensor"):
        tensors.learn(sys.modules["torch"])
        return read_tensor
    if _is_a(kind, "cupy", "ndarray"):
        ARRAY_CLASSES.cupy = id(sys.modules["cupy"].ndarray)
        return read_cupy
    if kind is getattr(sys.modules.get("numba.cuda.cudadrv.devicearray"), "DeviceNDArray", None):
        ARRAY_CLASSES.numba = id(kind)
    if _is_a(kind, "h5py", "Dataset") or _is_a(kind, "zarr", "Array"):
        return _refuse_dataset
    if kind.__module__.partition(".")[0] in ("jax", "jaxlib"):
        return _read_jax
    return _read_by_protocol


def is_array(value: Any) -> bool:
    """Whether it is an array of some library's, rather than a scalar, a list or mere bytes."""
    kind: type = type(value)
    return (
        is_masked_type(kind)
        or reader_for(kind) is not _read_by_protocol
        or (
            not isinstance(value, np.generic | type)
            and any(hasattr(kind, name) or name in getattr(value, "__dict__", ()) for name in _PROTOCOLS)
        )
    )


def read_own(array: Operand | OwnArray) -> Operand:
    return array._operand if isinstance(array, OwnArray) else array


@functools.lru_cache(maxsize=1024)
def _from_items(dtype: Any, steps: tuple[int, ...]) -> tuple[ItemType, tuple[int, ...]]:
    """A tensor's type and strides in our terms."""
    item_type = named_type(str(dtype).removeprefix("torch."), dtype.itemsize)
    return item_type, tuple(step * dtype.itemsize for step in steps)


def _refuse_tensor(tensor: Any) -> None:
    problems = {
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


def _refuse_tensor_without_memory(tensor: Any) -> NoReturn:
    remedy = "pass `t.to_local()`" if hasattr(tensor, "to_local") else "pass the plain tensor that it wraps"
    raise TypeError(f"this {type(tensor).__name__} has no memory of its own; {remedy}")


def _require_memory(operand: Operand, storage: Any) -> None:
    """`data_ptr` proves nothing: it is the storage's address plus an offset, whatever the storage holds."""
    _, start, stop = addresses_of(operand)
    base, nbytes = storage.data_ptr(), storage.nbytes()
    if start < stop and nbytes and not base:
        _refuse_tensor_without_memory(operand.owner)
    if start < stop and stop > base + nbytes:
        raise ValueError(
            f"the tensor ends at byte {stop - base} of its storage, which was resized to {nbytes}"
        )


def read_tensor(tensor: Any) -> Operand:
    """Read a tensor's own attributes.

    Its CUDA array interface is slow. It also hides that a tensor is lazily conjugated or negated,
    in which case the bytes in memory are not the tensor's values.
    """
    torch = sys.modules["torch"]
    is_lazy = tensor.is_conj() or tensor.is_neg()
    if is_lazy or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        _refuse_tensor(tensor)
    device, shape = registry.gpu_number(tensor.get_device()) if tensor.is_cuda else HOST, tensor.shape
    if (device == HOST and not tensor.is_cpu) or len(shape) > MAX_RANK:
        _refuse_tensor(tensor)
    try:
        storage, (dtype, strides) = tensor.untyped_storage(), _from_items(tensor.dtype, tensor.stride())
        if type(tensor) is not torch.Tensor and storage.device != tensor.device:
            _refuse_tensor_without_memory(tensor)  # a fake tensor, whose `data_ptr` would only warn
        operand = TensorOperand(
            tensor.data_ptr(), shape, strides, dtype.itemsize, device, 0, True, dtype, tensor
        )
        _require_memory(operand, storage)
    except RuntimeError:
        _refuse_tensor_without_memory(tensor)
    return operand


def read_cupy(array: Any) -> Operand:
    memory, dtype = array.data, array.dtype
    device = registry.gpu_number(max(memory.device_id, 0))  # an empty array may have none
    return operand_of((memory.ptr, array.shape, array.strides, dtype.itemsize, device, 0, True, dtype, array))


def _read_jax(array: Any) -> Described:
    """DLPack has no form for one that is sharded, or has items below a byte. JAX fetches those itself."""
    with contextlib.suppress(BufferError, RuntimeError, TypeError):
        return dlpack.read(array)._replace(is_writable=False)
    try:
        return np.broadcast_to(np.asarray(array), array.shape)  # read-only
    except RuntimeError as error:
        raise TypeError(f"the JAX array cannot be read: {error}") from None


def _refuse_mask(interface: dict[str, Any]) -> None:
    if interface.get("mask") is not None:
        raise TypeError("the array has a mask, which a copy would lose")


def _read_cuda_interface(array: Any, interface: dict[str, Any]) -> Operand:
    _refuse_mask(interface)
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
        _refuse_mask(array.__array_interface__)
        return np.asarray(array)
    try:
        return np.asarray(memoryview(array))
    except TypeError:
        raise NotAnArrayError(
            f"{type(array).__name__!r} is not an array; convert it with `numpy.asarray`"
        ) from None


class NotAnArrayError(TypeError):
    """The object follows none of the array protocols."""


class DatasetError(NotAnArrayError):
    """It is in a file, and so has no address."""
