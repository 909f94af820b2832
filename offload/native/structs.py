"""C structs with the same named fields in Python and in compiled code.

    class Example(Struct):
        count: int                          # 64 bits
        flags: Int32
        strides: Annotated[list[int], 66]   # an array, in place
        span: Span                          # another struct, in place
        layout: Pointer[Layout]             # the address of one

Python sees a ctypes structure. Compiled code sees its address, and checks no bounds.
"""

import ctypes
import functools
import inspect
import typing
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from llvmlite import binding, ir
from numba import types
from numba.extending import models, register_model, typeof_impl

from .numba_internals import (
    AttributeTemplate,
    cgutils,
    lower_constant,
    lower_getattr_generic,
    lower_setattr_generic,
)
from .primitives import I64, CallSite, is_integer, pointer, primitive, stack_slot, symbol_address, symbol_of

S = TypeVar("S", bound="Struct")

Int32 = Annotated[int, ctypes.c_int32]
Text = Annotated[Any, ctypes.c_char_p]  # a string literal in compiled code, bytes in Python
Atomic = Annotated[list[int], 1]  # an array, so that the atomic functions get its address
Pointer = Annotated[S, "pointer"]  # it reads as the struct that it points to, and owns nothing


class _Address(ctypes.c_int64):
    """The base of the types of `Pointer` fields."""

    target: type["Struct"]


@functools.cache
def _address_type(target: type["Struct"]) -> type[_Address]:
    return type(f"{target.__name__}Address", (_Address,), {"target": target})


class _ListedWord(ctypes.c_int64):
    """The element of a `long_list`."""


class _PointerField:
    """Makes a `Pointer` field behave in Python as it does in compiled code."""

    def __init__(self, target: type["Struct"], offset: int) -> None:
        self.target, self.offset = target, offset

    def _word(self, owner: "Struct") -> ctypes.c_int64:
        return ctypes.c_int64.from_buffer(owner, self.offset)

    def __get__(self, owner: "Struct | None", _: type) -> Any:
        return self if owner is None else self.target.from_address(self._word(owner).value)

    def __set__(self, owner: "Struct", target: "Struct") -> None:
        self._word(owner).value = ctypes.addressof(target)


def _ctype(annotation: Any) -> Any:
    if typing.get_origin(annotation) is not Annotated:
        return ctypes.c_int64 if annotation in (int, bool) else annotation
    base, detail = typing.get_args(annotation)
    if detail == "pointer":
        return _address_type(base)
    return _ctype(typing.get_args(base)[0]) * detail if isinstance(detail, int) else detail


if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _CtypesClass
else:
    _CtypesClass = type(ctypes.Structure)


class _StructClass(_CtypesClass):
    field_types: dict[str, Any]  # with those of its base, which come first in memory

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        annotations = inspect.get_annotations(cls)
        cls.initial_values = {name: vars(cls)[name] for name in annotations if name in vars(cls)}
        cls.field_types = getattr(cls, "field_types", {})
        if annotations:
            cls._fields_ = [(name, _ctype(annotation)) for name, annotation in annotations.items()]
            for name, ctype, *_ in cls._fields_:
                cls.field_types = cls.field_types | {name: ctype}
                if issubclass(ctype, _Address):
                    setattr(cls, name, _PointerField(ctype.target, getattr(cls, name).offset))


class Struct(ctypes.Structure, metaclass=_StructClass):
    """Base class; the annotations are the fields. As in C, `first[3]` is the third struct after `first`."""

    def __getitem__(self, index: int) -> Self:
        return type(self).from_address(ctypes.addressof(self) + index * ctypes.sizeof(self))

    if TYPE_CHECKING:
        symbol_name: str  # set by `static`


class Word(Struct):
    """Somewhere for a C function to put its result."""

    value: int


class HalfWord(Struct):
    """The same, for a result that is C's `int`."""

    value: Int32


class Reference(types.Type):  # type: ignore[misc]
    """numba's type for the address of a struct, or of an array's first element."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"{element.__module__}.{element.__qualname__}*")


class _ClassLiteral(types.Dummy):  # type: ignore[misc]
    def __init__(self, struct: type[Struct]) -> None:
        self.struct = struct
        super().__init__(f"class {struct.__module__}.{struct.__qualname__}")


register_model(Reference)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64))
register_model(_ClassLiteral)(models.OpaqueModel)
typeof_impl.register(_StructClass)(lambda struct, _: _ClassLiteral(struct))
typeof_impl.register(Struct)(lambda instance, _: Reference(type(instance)))
lower_constant(Reference)(
    lambda context, builder, kind, instance: symbol_address(builder, instance.symbol_name)
)


def _is_in_place(ctype: Any) -> bool:
    return issubclass(ctype, Struct | ctypes.Array)


def _value_type(ctype: Any) -> Any:
    if issubclass(ctype, _Address):
        return Reference(ctype.target)
    if issubclass(ctype, ctypes.Array):
        return Reference(ctype._type_)
    return Reference(ctype) if issubclass(ctype, Struct) else types.int64


def _read(builder: Any, ctype: Any, address: Any) -> Any:
    if _is_in_place(ctype):
        return address
    return builder.sext(builder.load(pointer(builder, address, ir.IntType(8 * ctypes.sizeof(ctype)))), I64)


def _write(site: CallSite, ctype: Any, address: Any) -> None:
    if _is_in_place(ctype):
        raise TypeError("assign a struct with `copy_struct`, and an array item by item")
    if issubclass(ctype, _Address) and site.types[-1] != _value_type(ctype):
        raise TypeError(f"the field holds {_value_type(ctype)}, not {site.types[-1]}")
    stored = ir.IntType(8 * ctypes.sizeof(ctype))
    site.builder.store(site.builder.trunc(site.word(-1), stored), pointer(site.builder, address, stored))


def _field(builder: Any, kind: Reference, address: Any, name: str) -> tuple[Any, Any]:
    return kind.element.field_types[name], builder.add(address, I64(getattr(kind.element, name).offset))


def _element(site: CallSite) -> tuple[Any, Any]:
    ctype = site.types[0].element
    return ctype, site.builder.add(site.word(0), site.builder.mul(site.word(1), I64(ctypes.sizeof(ctype))))


class Fields(AttributeTemplate):  # type: ignore[misc]
    key = Reference

    def generic_resolve(self, kind: Reference, name: str) -> Any:
        ctype = getattr(kind.element, "field_types", {}).get(name)
        return ctype and _value_type(ctype)


def _get_field(context: Any, builder: Any, kind: Reference, address: Any, name: str) -> Any:
    return _read(builder, *_field(builder, kind, address, name))


def _set_field(context: Any, builder: Any, call: Any, values: Any, name: str) -> None:
    _write(CallSite(context, builder, call.args, values), *_field(builder, call.args[0], values[0], name))


def _listed_word(site: CallSite) -> Any:
    return site.builder.gep(pointer(site.builder, site.word(0)), [site.word(1)], inbounds=True)


def get_element(site: CallSite) -> Any:
    if site.types[0].element is _ListedWord:
        return site.builder.load(_listed_word(site))
    return _read(site.builder, *_element(site))


def set_element(site: CallSite) -> None:
    if site.types[0].element is _ListedWord:
        site.builder.store(site.word(-1), _listed_word(site))
    else:
        _write(site, *_element(site))


def element_type(array: Any, index: Any) -> Any:
    return _value_type(array.element) if isinstance(array, Reference) and is_integer(index) else None


lower_getattr_generic(Reference)(_get_field)
lower_setattr_generic(Reference)(_set_field)


@primitive(lambda site: site.word(1), lambda literal, _: Reference(literal.struct))
def at(struct: type[S], address: int) -> S:
    """The struct that lies at `address`."""
    return struct.from_address(address)


@primitive(lambda site: site.word(0), Reference(ctypes.c_int64))
def words(address: int) -> list[int]:
    """The 64-bit integers that start at `address`."""
    return typing.cast(list[int], ctypes.cast(address, ctypes.POINTER(ctypes.c_int64)))


@primitive(lambda site: site.word(0), Reference(_ListedWord))
def long_list(address: int) -> list[int]:
    """`words`, indexed so that LLVM can vectorise a loop over them. That makes a short loop slower."""
    return words(address)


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


def _emit_copy(site: CallSite) -> None:
    if site.types[0] != site.types[1]:
        raise TypeError(f"cannot copy {site.types[1]} into {site.types[0]}")
    dst, src = (pointer(site.builder, address) for address in site.words())
    cgutils.raw_memcpy(site.builder, dst, src, I64(ctypes.sizeof(site.types[0].element)), 1)


@primitive(_emit_copy, types.void)
def copy_struct(dst: S, src: S) -> None:
    """C's `*dst = *src`."""
    ctypes.memmove(ctypes.addressof(dst), ctypes.addressof(src), ctypes.sizeof(dst))


def static(struct: type[S]) -> S:
    """The process's one instance of `struct`, for a module-level name that compiled code uses.

    Its fields start with the values in the class body, or else 0. It is never freed,
    because native threads may still read it while the interpreter shuts down.
    """
    instance = struct(**struct.initial_values)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
    instance.symbol_name = symbol_of(struct)
    binding.add_symbol(instance.symbol_name, ctypes.addressof(instance))
    return instance
