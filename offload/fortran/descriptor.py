"""An array with Fortran's bounds, which may be allocatable."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import numpy.typing as npt

from ..arrays.copying import copy
from ..arrays.creation import empty, from_pointer
from ..arrays.device_array import DeviceArray, as_array
from ..arrays.duplicates import to_device
from ..core import settings
from ..device import registry
from ..device.allocation import share
from ..interop.dtypes import ItemType, refuse_objects
from ..interop.operand import Operand, as_operand, device_of
from ..interop.readers import as_address, describe, read_cupy, read_tensor, reader_for
from ..interop.storages import HeldStorage
from ..native import libc
from ..transfer.blocks import HOST
from . import cfi

Subscript = int | tuple[int | None, ...] | None


class _Home(NamedTuple):
    """Where an allocatable's storage comes from."""

    device: int
    kind: str


def _checked_bounds(lower_bounds: Iterable[int] | None, rank: int) -> tuple[int, ...]:
    bounds = (1,) * rank if lower_bounds is None else tuple(map(operator.index, lower_bounds))
    if len(bounds) != rank or not all(abs(bound) < 2**62 for bound in bounds):
        raise ValueError(f"lower_bounds is {bounds}, but must be {rank} integers of at most 62 bits")
    return bounds


def _triplet(subscript: Sequence[int | None], bounds: range, dimension: int) -> range:
    if len(subscript) not in (2, 3):
        raise TypeError(f"section: {subscript} is not (first, last) or (first, last, step)")
    parts = itertools.zip_longest(subscript, (bounds.start, bounds.stop - 1, 1))
    first, last, step = (usual if given is None else given for given, usual in parts)
    if step == 0:
        raise ValueError(f"section: the step of dimension {dimension} is 0")
    return range(first, last + (1 if step > 0 else -1), step)


def _as_key(subscript: Subscript, lower: int, extent: int, dimension: int) -> int | slice:
    bounds = range(lower, lower + extent)

    def position(index: int) -> int:
        if index not in bounds:
            limits = f"{lower}:{bounds.stop - 1} of dimension {dimension}"
            raise SubscriptError(f"section: {subscript} is outside the bounds {limits}")
        return index - lower

    if not isinstance(subscript, tuple | list | None):
        return position(operator.index(subscript))
    indices = bounds if subscript is None else _triplet(subscript, bounds, dimension)
    if not indices:
        return slice(0, 0)
    stop = position(indices[-1]) + (1 if indices.step > 0 else -1)
    return slice(position(indices[0]), stop if stop >= 0 else None, indices.step)


class SubscriptError(IndexError, ValueError):
    """A section leaves its array."""


def _view(array: Any, key: tuple[Any, ...]) -> Any:
    """PyTorch and CuPy slice their own arrays where they can."""
    kind: type = type(array)
    reader = reader_for(kind)
    runs_backward = any(isinstance(each, slice) and (each.step or 1) < 0 for each in key)
    if isinstance(array, np.ndarray) or reader is read_cupy or (reader is read_tensor and not runs_backward):
        return array[key]
    return as_array(DeviceArray(as_operand(describe(array)))[key]._operand)


def _shared(array: Any) -> Operand:
    """Describe an array whose address is about to be given out."""
    operand = as_operand(describe(array))
    share(operand.owner)
    return operand


class Descriptor:
    """Any array that `copy` takes, with a lower bound for each dimension; 1 by default.

    `array[i, j]` is Fortran's `a(lower_bounds[0] + i, lower_bounds[1] + j)`, whatever its strides.
    """

    __slots__ = ("_array", "_copy_on_device", "_dtype", "_home", "_lower_bounds", "_shape")
    _array: Any
    _copy_on_device: Any

    def __init__(self, array: Any, lower_bounds: Iterable[int] | None = None) -> None:
        described = describe(array)
        refuse_objects("Descriptor", described.dtype)
        self._start(described.dtype, len(described.shape), None)
        self._array = (
            described if isinstance(described, np.ndarray) and not isinstance(array, np.ndarray) else array
        )
        self._shape = tuple(described.shape)
        self._lower_bounds = _checked_bounds(lower_bounds, len(self._shape))

    def _start(self, dtype: ItemType, rank: int, home: _Home | None) -> Self:
        """As not allocated."""
        if not 0 <= rank <= cfi.MAX_RANK:
            raise ValueError(f"Descriptor: the rank is {rank}, but Fortran allows 0 to {cfi.MAX_RANK}")
        self._dtype, self._home = dtype, home
        self._array = self._copy_on_device = None
        self._shape, self._lower_bounds = (0,) * rank, (1,) * rank
        return self

    @classmethod
    def allocatable(
        cls, dtype: npt.DTypeLike, rank: int, device: int | None = None, kind: str = "device"
    ) -> Self:
        """A descriptor with no storage yet. `kind` is "device", "managed", "unified" or "pinned"."""
        if kind == "device" and settings.choice("OFFLOAD_DEVICE_IS_MANAGED", "0", "1") == "1":
            kind = "managed"
        home = _Home(registry.target(device).number, kind)
        item_type = empty(0, dtype, device=HOST, kind="device" if kind == "pinned" else kind).dtype
        return cls.__new__(cls)._start(item_type, operator.index(rank), home)

    @classmethod
    def from_cfi(cls, address: int, *, dtype: npt.DTypeLike | None = None, device: int | None = None) -> Self:
        """A descriptor of the storage that a `CFI_cdesc_t` of gfortran's or flang's describes now.

        A derived type comes as plain bytes, unless `dtype` names it. `device` is needed only for storage that
        is neither the host's nor a GPU's.
        """
        fields = cfi.read(as_address(address))
        item_type = fields.dtype if dtype is None else np.dtype(dtype)
        if item_type.itemsize != fields.dtype.itemsize:
            raise TypeError(f"from_cfi: the items have {fields.dtype.itemsize} bytes, unlike {item_type}")
        if fields.address == 0:
            return cls.__new__(cls)._start(item_type, len(fields.shape), None)
        # gfortran can leave any negative extent for no items; only a last one of -1 can stand for a `*`.
        if fields.may_be_assumed_size and fields.shape[-1:] == (-1,):
            raise ValueError("from_cfi: an assumed-size array has no known extent; pass a section of it")
        shape = tuple(max(extent, 0) for extent in fields.shape)
        if device is None:
            is_on_gpu = 0 not in shape and libc.is_unreadable(fields.address)
            device = registry.gpu_holding(fields.address) if is_on_gpu else HOST
        return cls(
            from_pointer(fields.address, shape, item_type, strides=fields.strides, device=device),
            fields.lower_bounds,
        )

    @property
    def array(self) -> Any:
        """The view, indexed from 0; None if there is no storage."""
        return self._array

    @property
    def dtype(self) -> ItemType:
        return self._dtype

    @property
    def rank(self) -> int:
        return len(self._shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def lower_bounds(self) -> tuple[int, ...]:
        return self._lower_bounds

    @property
    def upper_bounds(self) -> tuple[int, ...]:
        return tuple(
            lower + extent - 1 for lower, extent in zip(self._lower_bounds, self._shape, strict=True)
        )

    @property
    def is_allocated(self) -> bool:
        return self._array is not None

    @property
    def base_address(self) -> int:
        """That of the first item. It is 0 only if there is no storage."""
        return _shared(self._array).address if self.is_allocated else 0

    @property
    def _device(self) -> int | None:
        """The one that it has to do with, or else None, which stands for the default."""
        if self._home:
            return self._home.device
        device = device_of(describe(self._array)) if self.is_allocated else HOST
        return None if device == HOST else device

    def __repr__(self) -> str:
        bounds = ", ".join(map("{}:{}".format, self._lower_bounds, self.upper_bounds))
        return f"Descriptor({self._dtype}, {f'({bounds})' if self.is_allocated else 'not allocated'})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Descriptor cannot be pickled or copied this way; use `assign`")

    def section(self, *subscripts: Subscript) -> "Descriptor":
        """A view, with lower bounds of 1. A subscript is an index, or `(first, last, step)`.

        `last` is included. None stands for a part that Fortran would leave out.
        """
        if not self.is_allocated:
            raise ValueError("section: the array is not allocated")
        if len(subscripts) != self.rank:
            raise SubscriptError(
                f"section: {len(subscripts)} subscripts do not suit an array of rank {self.rank}"
            )
        key = map(_as_key, subscripts, self._lower_bounds, self._shape, range(1, self.rank + 1))
        view = _view(self._array, (*key, ...))
        is_cut_off = self._tensor is not None and isinstance(view, DeviceArray | np.ndarray)
        return _TensorSection(view, self._tensor) if is_cut_off else Descriptor(view)

    @property
    def _tensor(self) -> Any:
        """The PyTorch tensor whose memory this is, if any."""
        kind: type = type(self._array)
        return self._array if reader_for(kind) is read_tensor else None

    def _require_allocatable(self, operation: str, is_allocated: bool) -> None:
        if self._home is None:
            raise TypeError(f"{operation}: only a descriptor from `Descriptor.allocatable` owns its storage")
        if self.is_allocated != is_allocated:
            raise ValueError(f"{operation}: the array is {'not' if is_allocated else 'already'} allocated")

    def _new_storage(self, shape: tuple[int, ...]) -> Any:
        assert self._home is not None
        return empty(shape, self._dtype, device=self._home.device, kind=self._home.kind, order="F")

    def _adopt(self, array: Any, lower_bounds: tuple[int, ...]) -> None:
        """The device's copy comes first, so that a failure leaves this as it was."""
        if self._copy_on_device is not None:
            copy(self._copy_on_device, self._packed(array, lower_bounds))
        self._array, self._lower_bounds = array, lower_bounds
        self._shape = (0,) * self.rank if array is None else array.shape

    def _packed(self, array: Any, lower_bounds: tuple[int, ...]) -> bytes:
        operand = None if array is None else _shared(array)
        return cfi.pack(self._dtype, lower_bounds, operand, self._home is not None)

    def allocate(self, shape: Iterable[int], lower_bounds: Iterable[int] | None = None) -> None:
        """Give an allocatable new storage, in Fortran order. A negative extent counts as 0."""
        self._require_allocatable("allocate", is_allocated=False)
        extents = tuple(max(operator.index(each), 0) for each in (shape if np.iterable(shape) else [shape]))
        if len(extents) != self.rank:
            raise ValueError(f"allocate: shape {extents} does not suit an array of rank {self.rank}")
        bounds = _checked_bounds(lower_bounds, self.rank)
        self._adopt(self._new_storage(extents), bounds)

    def deallocate(self) -> None:
        """The storage is freed once its sections and views are gone too."""
        self._require_allocatable("deallocate", is_allocated=True)
        self._adopt(None, (1,) * self.rank)


class _TensorSection(Descriptor):
    """A section that PyTorch has no view for. It holds the storage, as such a view would."""

    __slots__ = ("_storage", "_view", "_whole")

    def __init__(self, view: Any, tensor: Any) -> None:
        self._whole = tensor.detach().requires_grad_(
            tensor.requires_grad
        )  # `tensor.data = x` leaves it alone
        self._storage = HeldStorage(tensor)
        super().__init__(view)

    @property
    def _tensor(self) -> Any:
        return self._whole

    @property
    def _array(self) -> Any:
        if self._storage.has_moved():
            raise ValueError("the storage of this section's tensor was resized; take the section again")
        return self._view

    @_array.setter
    def _array(self, view: Any) -> None:
        self._view = view


def device_descriptor(d: Descriptor) -> int:
    """The address of a `CFI_cdesc_t` for `d`, in gfortran's layout, on its device or else the default one.

    It follows each allocation of `d`, and lasts as long as `d` does.
    """
    if not isinstance(d, Descriptor):
        raise TypeError(f"device_descriptor: {type(d).__name__!r} is not a Descriptor")
    with registry.set_up_lock():
        if d._copy_on_device is None:
            d._copy_on_device = to_device(d._packed(d.array, d.lower_bounds), device=d._device)
    return _shared(d._copy_on_device).address
