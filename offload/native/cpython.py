"""The parts of CPython's and NumPy's C interfaces that adapters and callbacks use.

The structs repeat the leading fields of those in the C headers. The self-check tries them on live objects.
"""

import ctypes
import sys
from typing import Annotated

import numpy as np

from .assumptions import assumption
from .foreign import external
from .functions import helper
from .signatures import Object
from .structs import Int32, Struct, Word, at, static, words

PyBytes_AsString = external("PyBytes_AsString")
PyErr_BadArgument = external("PyErr_BadArgument")
PyErr_Clear = external("PyErr_Clear")
PyErr_ExceptionMatches = external("PyErr_ExceptionMatches", returns_int=True)
PyErr_Fetch = external("PyErr_Fetch")
PyErr_Format = external("PyErr_Format", fixed=2)
PyErr_NoMemory = external("PyErr_NoMemory")
PyErr_NormalizeException = external("PyErr_NormalizeException")
PyErr_Occurred = external("PyErr_Occurred")
PyErr_Restore = external("PyErr_Restore")
PyErr_SetInterrupt = external("PyErr_SetInterrupt")
PyErr_SetObject = external("PyErr_SetObject")
PyErr_WriteUnraisable = external("PyErr_WriteUnraisable")
PyEval_GetGlobals = external("PyEval_GetGlobals")
PyEval_RestoreThread = external("PyEval_RestoreThread")
PyEval_SaveThread = external("PyEval_SaveThread")
PyException_SetTraceback = external("PyException_SetTraceback", returns_int=True)
PyGC_Disable = external("PyGC_Disable", returns_int=True)
PyGC_Enable = external("PyGC_Enable", returns_int=True)
PyGILState_Ensure = external("PyGILState_Ensure", returns_int=True)
PyGILState_GetThisThreadState = external("PyGILState_GetThisThreadState")
PyGILState_Release = external("PyGILState_Release")
PyDict_GetItem = external("PyDict_GetItem")
PyDict_GetItemWithError = external("PyDict_GetItemWithError")
PyList_Append = external("PyList_Append", returns_int=True)
PyList_GetItem = external("PyList_GetItem")
PyList_New = external("PyList_New")
PyList_Size = external("PyList_Size")
PyLong_AsLong = external("PyLong_AsLong")
PyLong_FromLongLong = external("PyLong_FromLongLong")
PyNumber_AsSsize_t = external("PyNumber_AsSsize_t")
PyNumber_Long = external("PyNumber_Long")
PyObject_CallFunction = external("PyObject_CallFunction", fixed=2)
PyObject_CallFunctionObjArgs = external("PyObject_CallFunctionObjArgs", fixed=1)
PyObject_CallMethodObjArgs = external("PyObject_CallMethodObjArgs", fixed=2)
PyObject_GenericGetDict = external("PyObject_GenericGetDict")
PyObject_GetAttr = external("PyObject_GetAttr")
PyObject_SetAttrString = external("PyObject_SetAttrString", returns_int=True)
PyObject_Vectorcall = external("PyObject_Vectorcall")
PySequence_GetItem = external("PySequence_GetItem")
PySequence_Size = external("PySequence_Size")
PySlice_AdjustIndices = external("PySlice_AdjustIndices")
PySlice_Unpack = external("PySlice_Unpack", returns_int=True)
PyThreadState_GetUnchecked = external(
    "PyThreadState_GetUnchecked" if sys.version_info >= (3, 13) else "_PyThreadState_UncheckedGet"
)
PyTuple_GetItem = external("PyTuple_GetItem")
PyTuple_New = external("PyTuple_New")
PyTuple_Pack = external("PyTuple_Pack", fixed=1)
PyTuple_SetItem = external("PyTuple_SetItem", returns_int=True)
PyTuple_Size = external("PyTuple_Size")
PyType_GetFlags = external("PyType_GetFlags")
PyType_IsSubtype = external("PyType_IsSubtype", returns_int=True)
PyWeakref_NewRef = external("PyWeakref_NewRef")
Py_AddPendingCall = external("Py_AddPendingCall")
Py_BuildValue = external("Py_BuildValue", fixed=1)
Py_DecRef = external("Py_DecRef")
Py_IncRef = external("Py_IncRef")
Py_MakePendingCalls = external("Py_MakePendingCalls", returns_int=True)

_LONG_SUBCLASS = 1 << 24
_TUPLE_SUBCLASS = 1 << 26
NPY_ARRAY_OWNDATA, NPY_ARRAY_WRITEABLE = 0x4, 0x400
NPY_OBJECT, NPY_VOID, NPY_NTYPES_LEGACY, NPY_VSTRING = (
    17,
    20,
    24,
    2056,
)  # other packages' types come before the last
NPY_ITEM_REFCOUNT = 0x1
_COUNT_WORDS = object.__basicsize__ // 8 - 1  # more than one in a free-threaded build
_names: dict[str, str] = {}  # it keeps them alive


class PyObject(Struct):
    reference_count: Annotated[list[int], _COUNT_WORDS]
    type: int


class CDataObject(Struct):
    """Any instance of a ctypes type, and so of a `Struct`."""

    head: PyObject
    buffer: int


class PyDictObject(Struct):
    head: PyObject
    length: int


class _Modules(Word):
    """The address of `sys.modules`."""


_MODULES = static(_Modules)
_MODULES.value = id(sys.modules)


class _None(Word):
    """The address of None."""


_NONE = static(_None)
_NONE.value = id(None)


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


def _count_references(argument: object) -> int:
    return sys.getrefcount(argument)


def _count_for_temporary() -> int:
    """What `sys.getrefcount` says of a temporary that was passed on once; 0 if that proves nothing.

    From Python 3.14 on, a call can borrow its caller's variable, which then looks just like a temporary.
    """

    def public_function(argument: object) -> int:
        return _count_references(argument)

    variable = object()
    temporary = public_function(object())
    return temporary if _COUNT_WORDS == 1 and public_function(variable) > temporary else 0


TEMPORARY_REFERENCES = _count_for_temporary()


@helper
def reference_count(instance: Object) -> int:
    """It means nothing unless TEMPORARY_REFERENCES is set."""
    return at(PyObject, instance).reference_count[0]


@helper
def is_instance(instance: Object, kind: Object) -> bool:
    return PyType_IsSubtype(at(PyObject, instance).type, kind) != 0


@helper
def is_none(instance: int) -> bool:
    return instance == _NONE.value


@helper
def is_int(instance: Object) -> bool:
    return PyType_GetFlags(at(PyObject, instance).type) & _LONG_SUBCLASS != 0


@helper
def is_tuple(instance: Object) -> bool:
    return PyType_GetFlags(at(PyObject, instance).type) & _TUPLE_SUBCLASS != 0


@helper
def tuple_int(items: Object, index: int) -> int:
    """An item of a tuple, which must be an integer that fits in a word."""
    return PyLong_AsLong(PyTuple_GetItem(items, index))


def store_names(struct: Struct, *names: str) -> None:
    """Give each of these fields the address of its own name as a string, for looking up that attribute."""
    for name in names:
        setattr(struct, name, id(_names.setdefault(name, sys.intern(name))))


@helper
def consume_int(integer: Object) -> int:
    """The value of a call's result, whose reference it drops; -1 if the call raised."""
    value = PyLong_AsLong(integer) if integer else -1
    Py_DecRef(integer)
    return value


@helper
def append_new(items: Object, new: Object) -> bool:
    """Append a call's result to a list, and drop its reference. False means that an exception is set."""
    is_appended = new != 0 and PyList_Append(items, new) == 0
    Py_DecRef(new)
    return is_appended


@helper
def int_tuple(values: list[int], count: int) -> Object:
    made = PyTuple_New(count)
    for number in range(count if made else 0):
        item = PyLong_FromLongLong(values[number])
        if not item:
            Py_DecRef(made)
            return 0
        PyTuple_SetItem(made, number, item)
    return made


@helper
def int_attribute(instance: Object, name: Object) -> int:
    return consume_int(PyObject_GetAttr(instance, name))


@helper
def module_count() -> int:
    """`len(sys.modules)`. It needs no GIL, so any thread can tell cheaply that something was imported."""
    return at(PyDictObject, _MODULES.value).length


@helper
def is_python_thread() -> bool:
    """False on a thread that Python did not start, outside any callback."""
    return PyGILState_GetThisThreadState() != 0


@helper
def holds_gil() -> bool:
    """`PyGILState_Check` would always say yes, once the process has made a second interpreter."""
    return is_python_thread() and PyGILState_GetThisThreadState() == PyThreadState_GetUnchecked()


@helper
def release_gil(is_wanted: bool) -> int:
    """Returns what `restore_gil` needs."""
    return PyEval_SaveThread() if is_wanted else 0


@helper
def restore_gil(thread: int) -> None:
    if thread:
        PyEval_RestoreThread(thread)


@assumption("CPython's objects and type flags are laid out as in its headers")
def _objects_match() -> bool:
    word, names = Word(), dict.fromkeys("abc")
    return (
        at(PyObject, id(word)).type == id(Word)
        and at(CDataObject, id(word)).buffer == ctypes.addressof(word)
        and at(PyDictObject, id(names)).length == len(names)
        and [(is_int(id(each)), is_tuple(id(each))) for each in (1, (), "")] == [(1, 0), (0, 1), (0, 0)]
    )


@assumption("NumPy's arrays are laid out as in its headers")
def _arrays_match() -> bool:
    array = np.zeros((4, 6), "i2")[1:, ::2]
    read_only, fields = np.broadcast_to(array, array.shape), at(PyArrayObject, id(array))
    # The pointers are followed last, since they would be wild if the fields had moved.
    return (
        (fields.data, fields.nd, fields.base) == (array.ctypes.data, 2, id(array.base))
        and fields.descr == id(array.dtype)
        and ~fields.flags & at(PyArrayObject, fields.base).flags & NPY_ARRAY_OWNDATA != 0
        and fields.flags & ~at(PyArrayObject, id(read_only)).flags == NPY_ARRAY_WRITEABLE
        and (words(fields.dimensions)[:2], words(fields.strides)[:2]) == ([3, 3], [12, 4])
    )


@assumption("NumPy's dtypes are laid out and numbered as in its headers")
def _dtypes_match() -> bool:
    dtypes = np.dtype(object), np.dtype("V300"), np.dtype("f2")
    found = [(at(PyArrayDescr, id(each)).type_num, at(PyArrayDescr, id(each)).elsize) for each in dtypes]
    letters = at(PyArrayDescr, id(swapped := np.dtype(">u2"))).kind_and_byte_order.to_bytes(4, "little")
    return (
        found == [(NPY_OBJECT, 8), (NPY_VOID, 300), (NPY_NTYPES_LEGACY - 1, 2)]
        and letters[:3].decode() == "uH" + swapped.byteorder
        and [at(PyArrayDescr, id(each)).flags & NPY_ITEM_REFCOUNT for each in dtypes] == [1, 0, 0]
    )
