"""C structs with the same named fields in Python and in compiled code.

    class Side(Struct):
        origin: int                         # 64 bits
        stride: Annotated[list[int], 66]    # an array, in place

Python sees a ctypes structure. Compiled code sees its address, and checks no bounds.
"""

import ctypes
import inspect
import operator
import typing
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from llvmlite import binding, ir
from numba.core import types
from numba.core.datamodel import models, register_default
from numba.core.imputils import lower_builtin, lower_constant, lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    infer_getattr,
    infer_global,
    signature,
)
from numba.core.typing.typeof import typeof_impl

from .primitives import I64, CallSite, pointer, primitive, stack_slot, symbol_address

Int32 = Annotated[int, ctypes.c_int32]
Text = Annotated[Any, ctypes.c_char_p]  # a string literal in compiled code, bytes in Python
Atomic = Annotated[list[int], 1]  # an array, so that the atomic functions get its address


def _ctype(annotation: Any) -> Any:
    if typing.get_origin(annotation) is not Annotated:
        return ctypes.c_int64 if annotation in (int, bool) else annotation
    base, detail = typing.get_args(annotation)
    return _ctype(typing.get_args(base)[0]) * detail if isinstance(detail, int) else detail


if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _CtypesClass
else:
    _CtypesClass = type(ctypes.Structure)


class _StructClass(_CtypesClass):
    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        annotations = inspect.get_annotations(cls)
        cls.initial_values = {name: vars(cls)[name] for name in annotations if name in vars(cls)}
        if annotations:
            cls._fields_ = [(name, _ctype(annotation)) for name, annotation in annotations.items()]


class Struct(ctypes.Structure, metaclass=_StructClass):
    """Base class; the annotations are the fields. As in C, `first[3]` is the third struct after `first`."""

    def __getitem__(self, index: int) -> Self:
        return type(self).from_address(ctypes.addressof(self) + index * ctypes.sizeof(self))

    @property
    def _as_parameter_(self) -> int:
        return ctypes.addressof(self)

    if TYPE_CHECKING:
        symbol_name: str  # set by `static`


class Word(Struct):
    """Somewhere for a C function to put its result."""

    value: int


S = TypeVar("S", bound=Struct)


class Reference(types.Type):  # type: ignore[misc]
    """numba's type for the address of a struct, or of an array's first element."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"{element.__module__}.{element.__qualname__}*")


class _ClassLiteral(types.Dummy):  # type: ignore[misc]
    def __init__(self, struct: type[Struct]) -> None:
        self.struct = struct
        super().__init__(f"class {struct.__module__}.{struct.__qualname__}")


register_default(Reference)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64))
register_default(_ClassLiteral)(models.OpaqueModel)
typeof_impl.register(_StructClass)(lambda struct, _: _ClassLiteral(struct))
typeof_impl.register(Struct)(lambda instance, _: Reference(type(instance)))
lower_constant(Reference)(
    lambda context, builder, kind, instance: symbol_address(builder, instance.symbol_name)
)


def _value_type(ctype: Any) -> Any:
    if issubclass(ctype, ctypes.Array):
        return Reference(ctype._type_)
    return Reference(ctype) if issubclass(ctype, Struct) else types.int64


def _read(builder: Any, ctype: Any, address: Any) -> Any:
    if isinstance(_value_type(ctype), Reference):
        return address
    return builder.sext(builder.load(pointer(builder, address, ir.IntType(8 * ctypes.sizeof(ctype)))), I64)


def _write(site: CallSite, ctype: Any, address: Any) -> None:
    if isinstance(_value_type(ctype), Reference):
        raise TypeError("assign structs and arrays field by field")
    stored = ir.IntType(8 * ctypes.sizeof(ctype))
    site.builder.store(site.builder.trunc(site.word(-1), stored), pointer(site.builder, address, stored))


def _field(builder: Any, kind: Reference, address: Any, name: str) -> tuple[Any, Any]:
    return dict(kind.element._fields_)[name], builder.add(address, I64(getattr(kind.element, name).offset))


def _element(site: CallSite) -> tuple[Any, Any]:
    ctype = site.types[0].element
    return ctype, site.builder.add(site.word(0), site.builder.mul(site.word(1), I64(ctypes.sizeof(ctype))))


class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = Reference

    def generic_resolve(self, kind: Reference, name: str) -> Any:
        ctype = dict(getattr(kind.element, "_fields_", ())).get(name)
        return ctype and _value_type(ctype)


class _Elements(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
        if not isinstance(arguments[0], Reference):
            return None
        result = _value_type(arguments[0].element) if len(arguments) == 2 else types.void
        return signature(result, *arguments)


def _get_field(context: Any, builder: Any, kind: Reference, address: Any, name: str) -> Any:
    return _read(builder, *_field(builder, kind, address, name))


def _set_field(context: Any, builder: Any, call: Any, values: Any, name: str) -> None:
    _write(CallSite(context, builder, call.args, values), *_field(builder, call.args[0], values[0], name))


def _get_element(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return _read(builder, *_element(CallSite(context, builder, call.args, values)))


def _set_element(context: Any, builder: Any, call: Any, values: Any) -> None:
    site = CallSite(context, builder, call.args, values)
    _write(site, *_element(site))


infer_getattr(_Fields)
infer_global(operator.getitem)(_Elements)
infer_global(operator.setitem)(_Elements)
lower_getattr_generic(Reference)(_get_field)
lower_setattr_generic(Reference)(_set_field)
lower_builtin(operator.getitem, Reference, types.Integer)(_get_element)
lower_builtin(operator.setitem, Reference, types.Integer, types.Any)(_set_element)


@primitive(lambda site: site.word(1), lambda literal, _: Reference(literal.struct))
def at(struct: type[S], address: int) -> S:
    """The struct that lies at `address`."""
    return struct.from_address(address)


@primitive(lambda site: site.word(0), Reference(ctypes.c_int64))
def words(address: int) -> list[int]:
    """The 64-bit integers that start at `address`."""
    return typing.cast(list[int], ctypes.cast(address, ctypes.POINTER(ctypes.c_int64)))


@primitive(lambda site: I64(ctypes.sizeof(site.types[0].struct)))
def size_of(struct: type[Struct]) -> int:
    return ctypes.sizeof(struct)


@primitive(
    lambda site: stack_slot(site.builder, ctypes.sizeof(site.types[0].struct)),
    lambda literal: Reference(literal.struct),
)
def local(struct: type[S]) -> S:
    """An uninitialised struct that lives until the calling function returns."""
    return struct()


def static(struct: type[S]) -> S:
    """The process's one instance of `struct`, for a module-level name that compiled code uses.

    Its fields start with the values in the class body, or else 0. It is never freed,
    because native threads may still read it while the interpreter shuts down.
    """
    instance = struct(**struct.initial_values)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
    instance.symbol_name = f"{struct.__module__}.{struct.__qualname__}"
    binding.add_symbol(instance.symbol_name, ctypes.addressof(instance))
    return instance
