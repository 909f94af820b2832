"""What we read of PyTorch's C++ objects. `find_fields` tries it on samples, and we do without if it fails.

Asking a tensor for its dtype, its device and whether it is lazily conjugated or negated takes longer than
the rest of a small copy. But the answers depend only on three words, its *kind*. So `tensors` asks once for
each kind, and we remember what it learnt.
"""

import sysconfig
from typing import Annotated, Any

from ..native import Int32, Object, Struct, at, helper, prefetch, size_of, static, words
from ..transfer.position_sets import SCRAMBLER
from ..transfer.views import View

_INLINE_AXES = 5  # with more, the lengths and strides are elsewhere
_KIND_BITS = 8


class TensorImpl(Struct):
    """The leading fields."""

    virtual_table: int
    counts: int
    storage: int  # the address of a StorageImpl, or 0
    autograd_meta: int  # 0 for most tensors that do not require grad


class _Geometry(Struct):
    """The last fields of a TensorImpl. Strides and the offset count items."""

    rank: int
    shape: Annotated[list[int], _INLINE_AXES]
    strides: Annotated[list[int], _INLINE_AXES]
    offset: int
    count: int
    type_and_device: int  # and flags
    dispatch_keys: int


class StorageImpl(Struct):
    virtual_table: int
    references: Int32
    weak_references: Int32  # its sign says that one of the `references` is a Python object's
    data: int
    deleter: int  # memory that is shared until its first write, or was taken away, has one of its own
    context_and_device: Annotated[list[int], 2]
    nbytes: int


class Kind(Struct):
    type_and_device: int
    dispatch_keys: int  # 0 while the entry is unused
    deleter: int
    dtype: int  # the address of our object
    itemsize: int
    device: int


class _Fields(Struct):
    impl_word: int  # which word of a tensor object holds the address of its TensorImpl; 0 if that is unknown
    geometry_at: int  # in bytes; 0 if that is unknown
    kinds: Annotated[list[Kind], 1 << _KIND_BITS]  # by their hash; the GIL guards them


FIELDS = static(_Fields)


def _find_impl_word(sample: Any) -> int:
    storage = sample.untyped_storage()
    inside = at(StorageImpl, storage._cdata)
    if at(TensorImpl, sample._cdata).storage != storage._cdata:
        return 0
    if (inside.data, inside.nbytes) != (storage.data_ptr(), storage.nbytes()):
        return 0
    fields = words(id(sample))[: type(sample).__basicsize__ // 8]
    return fields.index(sample._cdata) if sample._cdata in fields else 0


def _has_geometry_at(torch: Any, tensor: Any, offset: int) -> bool:
    found = at(_Geometry, tensor._cdata + offset)
    return (
        found.rank == tensor.ndim
        and (*found.shape[: found.rank], *found.strides[: found.rank]) == (*tensor.shape, *tensor.stride())
        and (found.offset, found.count) == (tensor.storage_offset(), tensor.numel())
        and found.dispatch_keys % 2**64 == torch._C._dispatch_keys(tensor).raw_repr()
    )


def _find_geometry(torch: Any) -> int:
    if sysconfig.get_config_var("Py_GIL_DISABLED") or not hasattr(
        getattr(torch._C, "DispatchKeySet", None), "raw_repr"
    ):
        return 0
    options = [("cpu", torch.float32), ("cpu", torch.int32), ("meta", torch.float32)]
    samples = [torch.empty((3, 5, 7), device=device, dtype=dtype)[1:, :, 2:] for device, dtype in options]
    offsets = range(size_of(TensorImpl), size_of(TensorImpl) + 64, 8)
    offset = next(
        (each for each in offsets if all(_has_geometry_at(torch, sample, each) for sample in samples)), 0
    )
    storage = at(StorageImpl, samples[0].untyped_storage()._cdata)
    leaves = (torch.empty(1, device="cpu", requires_grad=each) for each in (False, True))
    is_as_expected = (
        len({at(_Geometry, sample._cdata + offset).type_and_device & 0xFFFFFFFF for sample in samples}) == 3
        and storage.context_and_device[0] == storage.data != storage.deleter
        and [at(TensorImpl, leaf._cdata).autograd_meta != 0 for leaf in leaves] == [False, True]
    )
    return offset if is_as_expected else 0


def find_fields(torch: Any, sample: Any) -> None:
    FIELDS.impl_word = _find_impl_word(sample)
    FIELDS.geometry_at = FIELDS.impl_word and _find_geometry(torch)


@helper
def impl_of(tensor: Object) -> TensorImpl:
    return at(TensorImpl, words(tensor)[FIELDS.impl_word])


@helper
def storage_of(tensor: Object) -> int:
    return impl_of(tensor).storage


@helper
def _geometry_of(tensor: Object) -> _Geometry:
    return at(_Geometry, words(tensor)[FIELDS.impl_word] + FIELDS.geometry_at)


@helper
def has_readable_fields(tensor: Object) -> bool:
    return FIELDS.geometry_at != 0 and storage_of(tensor) != 0 and _geometry_of(tensor).rank <= _INLINE_AXES


@helper
def entry_for(tensor: Object) -> Kind:
    """Where this tensor's kind belongs. It may hold another."""
    geometry, deleter = _geometry_of(tensor), at(StorageImpl, storage_of(tensor)).deleter
    mixed = (
        (geometry.type_and_device * SCRAMBLER ^ geometry.dispatch_keys) * SCRAMBLER ^ deleter
    ) * SCRAMBLER
    return FIELDS.kinds[mixed >> 64 - _KIND_BITS & (1 << _KIND_BITS) - 1]


@helper
def is_of_kind(tensor: Object, kind: Kind) -> bool:
    return (
        kind.type_and_device == _geometry_of(tensor).type_and_device
        and kind.dispatch_keys == _geometry_of(tensor).dispatch_keys
        and kind.deleter == at(StorageImpl, storage_of(tensor)).deleter
    )


@helper
def remember_kind(tensor: Object, dtype: int, view: View) -> None:
    kind, geometry = entry_for(tensor), _geometry_of(tensor)
    kind.type_and_device, kind.dispatch_keys = geometry.type_and_device, geometry.dispatch_keys
    kind.deleter = at(StorageImpl, storage_of(tensor)).deleter
    kind.dtype, kind.itemsize, kind.device = dtype, view.itemsize, view.device


@helper
def read_fields(view: View, tensor: Object, kind: Kind) -> None:
    geometry = _geometry_of(tensor)
    view.address = at(StorageImpl, storage_of(tensor)).data + geometry.offset * kind.itemsize
    view.rank, view.itemsize, view.device = geometry.rank, kind.itemsize, kind.device
    for axis in range(view.rank):
        view.shape[axis], view.strides[axis] = geometry.shape[axis], geometry.strides[axis] * kind.itemsize


@helper
def prefetch_impl(tensor: Object) -> None:
    for offset in range(0, FIELDS.geometry_at + size_of(_Geometry) + 63, 64):
        prefetch(words(tensor)[FIELDS.impl_word] + offset)


@helper
def prefetch_storage(tensor: Object) -> None:
    prefetch(storage_of(tensor))
    prefetch(storage_of(tensor) + size_of(StorageImpl))
