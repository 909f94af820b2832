"""DLPack capsules, in and out."""

import ctypes
from typing import Annotated, Any

import numpy as np

from ..device import registry
from ..device.contract import DLPACK_CPU, DLPACK_CUDA
from ..native import Int32, Struct, words
from ..transfer.blocks import HOST
from .dtypes import ItemType, named_type
from .operand import Operand, as_ndarray, checked_geometry

_VERSION = (1, 1)  # the first with float8
_CUDA_HOST, _CUDA_MANAGED = 3, 13
_LEGACY_DEFAULT_STREAM = 1
_READ_ONLY, _IS_COPY = 1, 2

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
TYPE_NAMES = {
    (code, bits): f"{name}{bits}" for code, name in _FAMILIES.items() for bits in (8, 16, 32, 64, 128)
}
TYPE_NAMES |= {(code, 8): f"float8_{name}" for code, name in enumerate(_FLOAT8, start=7)}
TYPE_NAMES[6, 8] = "bool"
del TYPE_NAMES[2, 128]  # NumPy's float128 is another format
_CODES = {name: code for (code, _), name in TYPE_NAMES.items()}


class DLTensor(Struct):
    data: int
    device_type: Int32
    device_id: Int32
    ndim: Int32
    code: Annotated[int, ctypes.c_uint8]
    bits: Annotated[int, ctypes.c_uint8]
    lanes: Annotated[int, ctypes.c_uint16]
    shape: int
    strides: int  # the address of strides in items; NULL means C order
    byte_offset: int


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[DLTensor, _VersionedTensor | None]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return DLTensor.from_address(capsule_pointer(capsule, name)), None
    versioned = _VersionedTensor.from_address(capsule_pointer(capsule, b"dltensor_versioned"))
    if versioned.major != _VERSION[0]:
        raise TypeError(f"DLPack version {versioned.major} is not supported")
    return versioned.tensor, versioned


def read(array: Any) -> Operand:
    """The Operand owns the capsule. That is never marked as used, so its destructor frees the export."""
    device_type, device_id = array.__dlpack_device__()
    if device_type in (DLPACK_CPU, _CUDA_HOST):
        device, stream = HOST, None
    elif device_type in (DLPACK_CUDA, _CUDA_MANAGED):
        # The producer makes the stream that we name wait for its work, and every copy follows that stream.
        device, stream = registry.gpu_number(device_id), _LEGACY_DEFAULT_STREAM
    else:
        raise TypeError(
            f"the array is on DLPack device type {int(device_type)}; only CPU and CUDA are supported"
        )
    try:
        capsule = array.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # a producer from before version 1
        capsule = array.__dlpack__(stream=stream)

    tensor, versioned = _open(capsule)
    # A capsule from before version 1 cannot say whether it may be written. Like NumPy, we assume not.
    is_writable = versioned is not None and not versioned.flags & (_READ_ONLY | _IS_COPY)
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in TYPE_NAMES:
        raise TypeError(
            f"DLPack type code {tensor.code} with {tensor.lanes} x {tensor.bits} bits is not supported"
        )
    itemsize = tensor.bits // 8
    strides = [step * itemsize for step in words(tensor.strides)[: tensor.ndim]] if tensor.strides else None
    geometry = checked_geometry(words(tensor.shape)[: tensor.ndim], strides, itemsize)
    dtype = named_type(TYPE_NAMES[tensor.code, tensor.bits], itemsize)
    return Operand(
        tensor.data + tensor.byte_offset, *geometry, itemsize, device, 0, is_writable, dtype, capsule
    )


def _code_of(dtype: ItemType) -> int:
    if str(dtype) not in _CODES:
        raise BufferError(f"DLPack cannot describe dtype {dtype}")
    return _CODES[str(dtype)]


def export(
    operand: Operand, device: tuple[int, int], max_version: tuple[int, int] | None, is_copy: bool
) -> object:
    """NumPy makes the capsule, and we correct its device and type.

    That way the deleter is C code, which is safe on any thread and while the interpreter shuts down.
    """
    code = _code_of(operand.dtype)
    stand_in = as_ndarray(operand, np.dtype("c16" if operand.itemsize == 16 else f"u{operand.itemsize}"))
    capsule = stand_in.__dlpack__(max_version=max_version)
    tensor, versioned = _open(capsule)
    if versioned is not None:
        versioned.minor, versioned.flags = _VERSION[1], versioned.flags | _IS_COPY * is_copy
    if 0 in operand.shape:
        tensor.data = tensor.byte_offset = 0
    tensor.device_type, tensor.device_id = device
    tensor.code = code
    return capsule
