"""Holding PyTorch's memory for work that outlives a call.

Holding the tensor is not enough. `t.data = other` gives it another storage and frees the old one, so we hold
the storage. `storage.resize_(0)`, as FSDP does, frees the memory even so. Against that there are two
defences: the caching allocator is told of our stream, and Guards let a Task see that its memory has gone.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any

from ..core.errors import last_exception
from ..dispatch.tasks import Task, add_guard
from ..native import builtin
from .operand import TensorOperand
from .tensors import TORCH, StorageImpl, plain_classes

_DATA, _NBYTES = StorageImpl.data.offset, StorageImpl.nbytes.offset  # type: ignore[attr-defined]
_LOWEST_HANDLE = 1 << 16


class HeldStorage:
    """A tensor's storage, and where its memory is now."""

    def __init__(self, tensor: Any) -> None:
        self._storage = tensor.untyped_storage()
        self._place = self._storage.data_ptr(), self._storage.nbytes()

    def has_moved(self) -> bool:
        return (self._storage.data_ptr(), self._storage.nbytes()) != self._place


def hold(described: object) -> HeldStorage | None:
    return HeldStorage(described.owner) if type(described) is TensorOperand else None


@builtin
def _guard(task: Task, storage: int, is_kept_for_stream: bool) -> bool:
    return add_guard(task, storage + _DATA, is_kept_for_stream) and add_guard(
        task, storage + _NBYTES, is_kept_for_stream
    )


@functools.cache
def torch_stream(handle: int, ordinal: int) -> Any:
    return sys.modules["torch"].cuda.ExternalStream(handle, ordinal)


def is_pooled_stream(stream: Any, ordinal: int) -> bool:
    """Whether it is one of PyTorch's own streams on that GPU, which are never destroyed.

    PyTorch numbers those, whereas the number of anybody else's stream is its handle.
    """
    return bool(
        type(stream) is sys.modules["torch"].cuda.Stream
        and stream.device_index == ordinal
        and stream.stream_id < _LOWEST_HANDLE
    )


def tensors_among(operands: Iterable[Any]) -> list[Any]:
    """An operand may be described or not."""
    tensors = []
    for each in operands:
        if type(each) in plain_classes:
            tensors.append(each)
        elif type(each) is TensorOperand:
            tensors.append(each.owner)
    return tensors


def protect(task: Task, tensors: list[Any], device: int, stream: Any) -> list[Any]:
    """Returns the storages, which the caller must hold until the Task has been concluded.

    `stream` is PyTorch's object for one on `device` that follows the Task's work there, or None. The
    allocator uses its handle when the memory is freed, so the stream must never be destroyed.
    """
    storages = []
    for tensor in tensors:
        storages.append(storage := tensor.untyped_storage())
        is_recorded = stream is not None and tensor.get_device() == device  # a GPU's ordinal is its number
        if is_recorded:
            tensor.record_stream(stream)
        if TORCH.impl_word and not _guard(task, storage._cdata, is_recorded):
            raise last_exception("queueing a tensor")
    return storages
