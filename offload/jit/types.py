"""numba's types for our objects, and how those pass between Python and compiled code.

Users' caches name these classes, and hold the members below and the boxing code. So they also hold the
positions of an Operand's fields, and the names `_operand`, `_to_numba` and `_from_numba`.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import TypingError, types
from numba.extending import NativeValue, box, models, register_model, unbox

from ..arrays.device_array import DeviceArray
from ..arrays.plans import Plan, compiled_batch
from ..interop.dtypes import ItemType
from ..interop.operand import Operand, operand_of
from ..native import address_of
from ..native.numba_internals import cgutils, lower_constant
from ..native.primitives import I64
from ..native.user_calls import call_cpython, interned
from ..openmp.dependences import Dependence
from ..queues.queue import Queue
from ..queues.task_queue import Event
from .shipments import SendingAtReturn

_MEMINFO = types.MemInfoPointer(types.voidptr)  # its data is the Python object
ARRAY_WORDS = ("address", "device", "stream", "is_writable")


class DeviceArrayType(types.Type):  # type: ignore[misc]
    """It is no `types.Array`, or compiled code could read a GPU's addresses. It can have any dtype."""

    def __init__(self, item_type: ItemType, ndim: int) -> None:
        self.item_type, self.ndim = item_type, ndim
        self.per_axis = types.UniTuple(types.int64, ndim) if ndim else types.Tuple(())
        super().__init__(f"DeviceArray({item_type}, {ndim}d)")

    @property
    def key(self) -> tuple[object, ...]:
        return type(self.item_type), self.item_type, self.ndim


device_array_type = functools.cache(DeviceArrayType)


class HandleType(types.Type):  # type: ignore[misc]
    """An object that stays in Python. Compiled code has a reference to it, and one word for its entries."""

    def __init__(self) -> None:
        super().__init__(f"offload.{type(self).__name__.removesuffix('Type')}")


class PlanType(HandleType): ...


class QueueType(HandleType): ...


class EventType(HandleType): ...


class DependenceType(HandleType): ...


@register_model(DeviceArrayType)
class _DeviceArrayModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: DeviceArrayType) -> None:
        words = [(name, types.int64) for name in ARRAY_WORDS]
        super().__init__(
            manager,
            kind,
            [("meminfo", _MEMINFO), *words, ("shape", kind.per_axis), ("strides", kind.per_axis)],
        )


class _HandleModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: HandleType) -> None:
        super().__init__(manager, kind, [("meminfo", _MEMINFO), ("word", types.int64)])


def members_of(context: Any, builder: Any, kind: Any, value: Any = None) -> Any:
    """A value's members by name, to read and to set; without a value, they start as zeros."""
    return cgutils.create_struct_proxy(kind)(context, builder, value=value)


def _native_value(c: Any, members: Any, instance: Any, owner: Any) -> Any:
    members.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(instance, owner)
    is_error = cgutils.is_null(c.builder, members.meminfo)
    with cgutils.if_unlikely(c.builder, is_error):
        c.pyapi.err_set_none("PyExc_MemoryError")
    return NativeValue(members._getvalue(), is_error=is_error)


def _unbox_array(kind: DeviceArrayType, array: Any, c: Any) -> Any:
    python, members = c.pyapi, members_of(c.context, c.builder, kind)
    operand = python.object_getattr(array, interned(c.context, c.builder, "_operand"))

    def field(name: str) -> Any:
        return python.tuple_getitem(operand, Operand._fields.index(name))

    def as_word(integer: Any) -> Any:
        """`long_as_longlong` takes an address through a byte array, which is slower."""
        return call_cpython(c.builder, "PyLong_AsLong", I64, integer)

    for name in ARRAY_WORDS:
        setattr(members, name, as_word(field(name)))
    for name in ("shape", "strides") if kind.ndim else ():
        per_axis = [as_word(python.tuple_getitem(field(name), n)) for n in range(kind.ndim)]
        setattr(members, name, cgutils.pack_array(c.builder, per_axis, I64))
    python.decref(operand)
    return _native_value(c, members, array, array)


def _unbox_handle(kind: HandleType, instance: Any, c: Any) -> Any:
    python, members = c.pyapi, members_of(c.context, c.builder, kind)
    kept = python.call_method(instance, "_to_numba")
    with c.builder.if_then(cgutils.is_not_null(c.builder, kept)):
        members.word = python.long_as_longlong(python.tuple_getitem(kept, 0))
        _native_value(c, members, instance, kept)
        python.decref(kept)
    return NativeValue(members._getvalue(), is_error=cgutils.is_null(c.builder, members.meminfo))


def _box(kind: Any, value: Any, c: Any) -> Any:
    """It has no MemInfo if it is the result of a call whose exception PyOMP has dropped; that gives None."""
    builder, python, members = c.builder, c.pyapi, members_of(c.context, c.builder, kind, value)
    boxed = cgutils.alloca_once_value(builder, python.get_null_object())
    with builder.if_then(cgutils.is_null(builder, members.meminfo)):
        builder.store(python.make_none(), boxed)
    # numba goes on through a tuple after one of its items has failed.
    has_no_error = cgutils.is_null(builder, python.err_occurred())
    with builder.if_then(builder.and_(has_no_error, cgutils.is_not_null(builder, members.meminfo))):
        names = ("address", "device", "shape", "strides") if isinstance(kind, DeviceArrayType) else ()
        details = [
            c.box(c.context.data_model_manager[kind].get_type(name), getattr(members, name)) for name in names
        ]
        instance = c.context.nrt.meminfo_data(builder, members.meminfo)
        builder.store(python.call_method(instance, "_from_numba", details), boxed)
        for detail in details:
            python.decref(detail)
    c.context.nrt.decref(builder, kind, value)
    return builder.load(boxed)


def _refuse_constant(context: Any, builder: Any, kind: Any, instance: object) -> None:
    raise TypingError(f"compiled code cannot take {kind} from a global or a closure; pass it as an argument")


def _array_from_numba(
    whole: DeviceArray, address: int, device: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> DeviceArray:
    """A view in compiled code refers to the array that it was cut from."""
    operand = whole._operand
    if operand[:3] == (address, shape, strides) and operand.device == device:
        return whole
    return DeviceArray(operand_of((address, shape, strides, operand.itemsize, device, *operand[5:])))


def _register_boxing(kind: type, unboxer: Callable[..., Any]) -> None:
    unbox(kind)(unboxer)
    box(kind)(_box)
    lower_constant(kind)(_refuse_constant)


def _register_handle(python_class: Any, kind: HandleType, to_numba: Callable[[Any], tuple[Any, ...]]) -> None:
    """`to_numba` gives the handle's word, and then all that it keeps alive."""
    python_class._numba_type_, python_class._to_numba = kind, to_numba
    python_class._from_numba = lambda instance: instance
    register_model(type(kind))(_HandleModel)
    _register_boxing(type(kind), _unbox_handle)


_register_handle(Plan, PlanType(), lambda plan: (*compiled_batch(plan), plan))
_register_handle(
    Queue, QueueType(), lambda queue: (address_of(queue._tasks.scheduler), SendingAtReturn(queue), queue)
)
_register_handle(Event, EventType(), lambda event: (0, event))
_register_handle(Dependence, DependenceType(), lambda dependence: (0, dependence))
DeviceArray._from_numba = _array_from_numba  # type: ignore[attr-defined]
_register_boxing(DeviceArrayType, _unbox_array)
