"""The parts of CPython's and NumPy's C interfaces that `builtin` entries and callbacks use."""

from typing import Annotated

from .functions import external, helper
from .structs import Int32, Struct, at

PyBool_FromLong = external("PyBool_FromLong")
PyBytes_AsString = external("PyBytes_AsString")
PyErr_Clear = external("PyErr_Clear")
PyErr_Fetch = external("PyErr_Fetch")
PyErr_NoMemory = external("PyErr_NoMemory")
PyErr_Occurred = external("PyErr_Occurred")
PyErr_Restore = external("PyErr_Restore")
PyErr_SetInterrupt = external("PyErr_SetInterrupt")
PyErr_WriteUnraisable = external("PyErr_WriteUnraisable")
PyEval_RestoreThread = external("PyEval_RestoreThread")
PyEval_SaveThread = external("PyEval_SaveThread")
PyGILState_Ensure = external("PyGILState_Ensure", returns_int=True)
PyGILState_Release = external("PyGILState_Release")
PyLong_AsLongLong = external("PyLong_AsLongLong")
PyLong_FromLongLong = external("PyLong_FromLongLong")
PyNumber_AsSsize_t = external("PyNumber_AsSsize_t")
PyObject_CallFunction = external("PyObject_CallFunction", fixed=2)
PyObject_CallMethodObjArgs = external("PyObject_CallMethodObjArgs", fixed=2)
PyObject_GetAttr = external("PyObject_GetAttr")
PySequence_GetItem = external("PySequence_GetItem")
PySequence_Size = external("PySequence_Size")
PyTuple_GetItem = external("PyTuple_GetItem")
PyTuple_Size = external("PyTuple_Size")
PyType_GetFlags = external("PyType_GetFlags")
PyType_IsSubtype = external("PyType_IsSubtype", returns_int=True)
Py_AddPendingCall = external("Py_AddPendingCall")
Py_BuildValue = external("Py_BuildValue", fixed=1)
Py_DecRef = external("Py_DecRef")
Py_MakePendingCalls = external("Py_MakePendingCalls", returns_int=True)

_LONG_SUBCLASS = 1 << 24
_TUPLE_SUBCLASS = 1 << 26
NPY_ARRAY_WRITEABLE = 0x400
NPY_OBJECT, NPY_VOID, NPY_NTYPES_LEGACY = 17, 20, 24
_COUNT_WORDS = object.__basicsize__ // 8 - 1  # more than one in a free-threaded build


class PyObject(Struct):
    reference_count: Annotated[list[int], _COUNT_WORDS]
    type: int


class PyArrayObject(Struct):
    head: PyObject
    data: int
    nd: Int32
    dimensions: int
    strides: int
    base: int
    descr: int
    flags: Int32


class PyArrayDescr(Struct):
    head: PyObject
    typeobj: int
    kind_and_byte_order: Int32
    type_num: Int32
    flags: int
    elsize: int


@helper
def is_instance(address: int, kind: int) -> bool:
    return PyType_IsSubtype(at(PyObject, address).type, kind) != 0


@helper
def is_int(address: int) -> bool:
    return PyType_GetFlags(at(PyObject, address).type) & _LONG_SUBCLASS != 0


@helper
def is_tuple(address: int) -> bool:
    return PyType_GetFlags(at(PyObject, address).type) & _TUPLE_SUBCLASS != 0


@helper
def tuple_int(address: int, index: int) -> int:
    """An item of a tuple, which must be an integer that fits in a word."""
    return PyLong_AsLongLong(PyTuple_GetItem(address, index))
