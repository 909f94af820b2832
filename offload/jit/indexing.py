"""Views of a DeviceArray in compiled code, and assigning to them.

Unlike numba's arrays, it checks every index, since nothing else would stop a copy into a neighbouring array.
Python raises the errors. PyOMP drops them and goes on, so a bad view is also put on no device.
"""

import operator
from typing import Any

from numba import TypingError, types

from ..device.registry import INVALID_DEVICE
from ..interop.casting import EXACT
from ..native.numba_internals import (
    AbstractTemplate,
    cgutils,
    infer_global,
    lower_builtin,
    signature,
    slicing,
)
from ..native.primitives import I64, CallSite
from ..transfer.layouts import MAX_RANK
from .calls import emit_internal
from .marshalling import kind_of
from .types import ARRAY_WORDS, DeviceArrayType, device_array_type, members_of
from .values import ARRAY

_WHOLE_AXIS = object()


class _View:
    """A new view of the call's first argument, which is built up axis by axis."""

    def __init__(self, site: CallSite) -> None:
        self.site, self.builder, self._kind = site, site.builder, site.types[0]
        self._whole = members_of(site.context, site.builder, self._kind, site.values[0])
        self.address, self._device = self._whole.address, self._whole.device
        shape, strides = (
            cgutils.unpack_tuple(site.builder, values, self._kind.ndim)
            for values in (self._whole.shape, self._whole.strides)
        )
        self.old_axes: list[tuple[Any, Any]] = list(zip(shape, strides, strict=True))
        self.axes: list[tuple[Any, Any]] = []

    def require(self, condition: Any, refusal: str, result_type: Any = types.none, **arguments: Any) -> None:
        with cgutils.if_unlikely(self.builder, self.builder.not_(condition)):
            emit_internal(self.site, refusal, result_type, **arguments)
        self._device = self.builder.select(condition, self._device, I64(INVALID_DEVICE))

    def finish(self) -> Any:
        context, kind = self.site.context, device_array_type(self._kind.item_type, len(self.axes))
        view = members_of(context, self.builder, kind)
        for name in ("meminfo", *ARRAY_WORDS):
            setattr(view, name, getattr(self._whole, name))
        view.address, view.device = self.address, self._device
        view.shape, view.strides = (
            context.make_tuple(self.builder, kind.per_axis, [axis[part] for axis in self.axes])
            for part in range(2)
        )
        context.nrt.incref(self.builder, kind, view._getvalue())
        return view._getvalue()


def _spelled_out(kind: DeviceArrayType, key: Any) -> list[tuple[int, Any]]:
    """For each axis, old or new, the place in the key and the type there; or _WHOLE_AXIS."""
    parts = list(enumerate(key if isinstance(key, types.BaseTuple) else [key]))
    for _, each in parts:
        if not isinstance(each, types.Integer | types.SliceType | types.EllipsisType | types.NoneType):
            raise TypingError(
                f"a DeviceArray takes integers, slices, ... and None, not {each}; see `offload.copy_indexed`"
            )
    ellipses = [place for place, each in parts if isinstance(each, types.EllipsisType)] or [len(parts)]
    unnamed = kind.ndim - sum(isinstance(each, types.Integer | types.SliceType) for _, each in parts)
    if unnamed < 0 or len(ellipses) > 1:
        raise TypingError(f"too many indices or ellipses for {kind}")
    parts[ellipses[0] : ellipses[0] + 1] = [(0, _WHOLE_AXIS)] * unnamed
    return parts


def _selected_type(kind: DeviceArrayType, key: Any) -> DeviceArrayType:
    ndim = sum(not isinstance(each, types.Integer) for _, each in _spelled_out(kind, key))
    if ndim > MAX_RANK:
        raise TypingError(f"an array has at most {MAX_RANK} axes")
    return device_array_type(kind.item_type, ndim)


def _take_slice(view: _View, kind: Any, value: Any, length: Any, stride: Any) -> None:
    builder = view.builder
    bounds = view.site.context.make_helper(builder, kind, value=value)
    if kind.has_step:
        has_step = cgutils.is_not_null(builder, bounds.step)
        view.require(has_step, "refuse_step")
        bounds.step = builder.select(has_step, bounds.step, I64(1))
    slicing.fix_slice(builder, bounds, length)
    count = slicing.get_slice_length(builder, bounds)
    start = builder.select(cgutils.is_null(builder, count), I64(0), bounds.start)
    view.address = builder.add(view.address, builder.mul(start, stride))
    step = builder.select(builder.icmp_signed(">", count, I64(1)), bounds.step, I64(1))
    view.axes.append((count, builder.mul(stride, step)))


def _take_position(view: _View, kind: Any, value: Any, length: Any, stride: Any) -> None:
    builder, index = view.builder, view.site.context.cast(view.builder, value, kind, types.int64)
    position = slicing.fix_index(builder, index, length) if kind.signed else index
    is_within = builder.icmp_unsigned("<", position, length)
    view.require(is_within, "refuse_index", index=(kind, value), length=(types.int64, length))
    view.address = builder.add(view.address, builder.mul(position, stride))


def _select(site: CallSite) -> Any:
    view, key, is_tuple = _View(site), site.values[1], isinstance(site.types[1], types.BaseTuple)
    for place, kind in _spelled_out(*site.types[:2]):
        if kind is _WHOLE_AXIS:
            view.axes.append(view.old_axes.pop(0))
        elif isinstance(kind, types.NoneType):
            view.axes.append((I64(1), I64(0)))
        else:
            take = _take_position if isinstance(kind, types.Integer) else _take_slice
            take(
                view, kind, site.builder.extract_value(key, place) if is_tuple else key, *view.old_axes.pop(0)
            )
    return view.finish()


def _assign(site: CallSite) -> Any:
    kind, view, given = _selected_type(*site.types[:2]), _select(site), (site.types[2], site.values[2])
    no_stream = types.none, site.context.get_dummy_value()
    if kind_of(given[0]).category == ARRAY:
        casting = types.Omitted(EXACT), site.context.get_dummy_value()
        emit_internal(
            site, "copy", types.none, dst=(kind, view), src=given, casting=casting, stream=no_stream
        )
    else:
        emit_internal(site, "fill", types.none, dst=(kind, view), value=given, stream=no_stream)
    site.context.nrt.decref(site.builder, kind, view)
    return site.context.get_dummy_value()


def transposed(site: CallSite) -> Any:
    view = _View(site)
    view.axes = view.old_axes[::-1]
    return view.finish()


def _as_one_tuple(site: CallSite) -> tuple[Any, Any]:
    """The integers after the array, given one by one or together."""
    if len(site.types) == 2 and isinstance(site.types[1], types.BaseTuple):
        return site.types[1], site.values[1]
    kind = types.Tuple.from_types(site.types[1:])
    return kind, site.context.make_tuple(site.builder, kind, site.values[1:])


def _transpose(site: CallSite) -> Any:
    if len(site.types) == 1:
        return transposed(site)
    builder, view, (kind, axes), ndim = site.builder, _View(site), _as_one_tuple(site), site.types[0].ndim
    given = CallSite(site.context, builder, tuple(kind), cgutils.unpack_tuple(builder, axes, len(kind)))
    order = [slicing.fix_index(builder, axis, I64(ndim)) for axis in given.words()]
    is_permutation = cgutils.true_bit
    view.axes = [(I64(0), I64(0))] * ndim
    for old, old_axis in enumerate(view.old_axes):
        is_used = cgutils.false_bit
        for new, axis in enumerate(order):
            is_it = builder.icmp_signed("==", axis, I64(old))
            length, stride = (
                builder.select(is_it, *pair) for pair in zip(old_axis, view.axes[new], strict=True)
            )
            view.axes[new], is_used = (length, stride), builder.or_(is_used, is_it)
        is_permutation = builder.and_(is_permutation, is_used)
    view.require(
        is_permutation, "transpose", site.types[0], array=(site.types[0], site.values[0]), axes=(kind, axes)
    )
    return view.finish()


def _reshape(site: CallSite) -> Any:
    shape = _as_one_tuple(site)
    result_type = device_array_type(site.types[0].item_type, len(shape[0]))
    return emit_internal(site, "reshape", result_type, array=(site.types[0], site.values[0]), shape=shape)


VIEW_METHODS = {"transpose": _transpose, "reshape": _reshape}


def method_template(name: str, kind: DeviceArrayType) -> type:
    emit = VIEW_METHODS[name]

    def generic(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        is_together = len(arguments) == 1 and isinstance(arguments[0], types.BaseTuple)
        integers = list(arguments[0] if is_together else arguments)
        if keywords or not all(isinstance(each, types.Integer) for each in integers):
            raise TypingError("in compiled code it takes integers, or one tuple of them")
        if emit is _transpose and arguments and len(integers) != kind.ndim:
            raise TypingError(f"transpose: {len(integers)} axes do not match {kind}")
        ndim = kind.ndim if emit is _transpose else len(integers)
        return signature(device_array_type(kind.item_type, ndim), *arguments, recvr=kind)

    return type(emit.__name__, (AbstractTemplate,), {"key": staticmethod(emit), "generic": generic})


class _Subscripts(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
        if not isinstance(arguments[0], DeviceArrayType):
            return None
        selected = _selected_type(*arguments[:2])
        return signature(selected if len(arguments) == 2 else types.none, *arguments)


def _lowered(emit: Any) -> Any:
    return lambda context, builder, call, values: emit(CallSite(context, builder, call.args, values))


for _key, _emit in {operator.getitem: _select, operator.setitem: _assign}.items():
    infer_global(_key)(_Subscripts)
    lower_builtin(_key, DeviceArrayType, types.VarArg(types.Any))(_lowered(_emit))
for _emit in VIEW_METHODS.values():
    lower_builtin(_emit, DeviceArrayType, types.VarArg(types.Any))(_lowered(_emit))
