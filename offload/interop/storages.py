"""Holding PyTorch's memory for work that outlives a call.

Holding the tensor is not enough. `t.data = other` gives it another storage and frees the old one, so we hold
the storage. `storage.resize_(0)`, as FSDP does, frees the memory even so. Against that there are two defences:
the caching allocator is told of our stream, and a Guard lets a Task see that its memory has gone.
"""

import array
import functools
import sys
from collections.abc import Iterable
from typing import Any

from ..dispatch.tasks import Task
from .operand import TensorOperand
from .tensors import TORCH, StorageImpl, plain_classes

_DATA, _NBYTES = StorageImpl.data.offset, StorageImpl.nbytes.offset  # type: ignore[attr-defined]


@functools.cache
def _torch_stream(handle: int, ordinal: int) -> Any:
    return sys.modules["torch"].cuda.ExternalStream(handle, ordinal)


class Storages:
    """The storages that some tensors have now."""

    __slots__ = ("_guards", "_held")

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._held: dict[int, tuple[Any, Any, int, int, int]] = {}
        guards: list[int] = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if (impl := storage._cdata) not in self._held:
                # A GPU's ordinal is its number, and `get_device` gives -1 for the host, as we do.
                data, nbytes, device = storage.data_ptr(), storage.nbytes(), tensor.get_device()
                self._held[impl] = tensor, storage, data, nbytes, device
                guards += impl + _DATA, data, device, impl + _NBYTES, nbytes, device
        self._guards = array.array("q", guards if TORCH.impl_word else ())

    def have_moved(self) -> bool:
        return any(
            (each.data_ptr(), each.nbytes()) != (data, nbytes)
            for _, each, data, nbytes, _ in self._held.values()
        )

    def guard(self, task: Task) -> None:
        """The caller keeps this object alive until the Task has been concluded."""
        task.guards, task.guard_count = self._guards.buffer_info()[0], len(self._guards) // 3

    def record_stream(self, device: int, handle: int) -> None:
        """The allocator uses the handle when the memory is freed, so the stream must never be destroyed."""
        for tensor, _, _, _, home in self._held.values():
            if home == device:
                tensor.record_stream(_torch_stream(handle, device))


def hold(operands: tuple[object, ...]) -> Storages | None:
    """The storages of the tensors among some arrays, whether described or not; or the Storages that is there."""
    tensors = []
    for each in operands:
        kind = type(each)
        if kind is TensorOperand:
            tensors.append(each.owner)  # type: ignore[attr-defined]
        elif kind is Storages:
            return each  # type: ignore[return-value]
        elif kind in plain_classes:
            tensors.append(each)
    return Storages(tensors) if tensors else None
