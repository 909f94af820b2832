"""Memory from a plugin, and who gives it back."""

import operator
import sys
import warnings
from collections.abc import Callable

from ..core.errors import OffloadError, OutOfMemoryError, blaming, recording_failure
from ..native import callback, preload
from ..transfer.blocks import HOST
from ..transfer.layouts import SIZE_LIMIT
from . import allocation_table, cache, registry
from .device_table import require_open
from .registry import Target

# Called when an allocation has failed, before it is tried again. Queued work keeps its arrays alive after the
# program has dropped them, so the queues add a function that waits for that work, which frees such arrays.
reclaimers: list[Callable[[], None]] = []


class Allocation:
    """Freed by `release`, or with its last reference. `kind` is "device", "managed" or "pinned".

    A plugin that is no MemoryManager has only one kind of memory, which then serves for all three.
    """

    __slots__ = ("_kind", "_nbytes", "_target", "address")

    def __init__(self, target: Target, nbytes: int, kind: str = "device") -> None:
        self.address = 0
        # An empty array still has an address of its own.
        self._target, self._nbytes, self._kind = target, max(nbytes, 1), kind
        address = (kind == "device" and cache.take(target, self._nbytes)) or self._allocate()
        if not (target.memory or allocation_table.update(target.space, address, self._nbytes, target.number)):
            self._free(address)
            raise OutOfMemoryError("cannot allocate host memory to track an allocation")
        self.address = address

    def _allocate(self) -> int:
        if self._nbytes >= SIZE_LIMIT:
            raise OutOfMemoryError(f"cannot allocate {self._nbytes} bytes")
        if self._target.number != HOST:
            require_open(self._target.number)
        preload(allocation_table.update)
        try:
            return self._ask_plugin()
        except MemoryError:
            for reclaim in reclaimers:
                reclaim()
            cache.trim(0)
        return self._ask_plugin()

    def _ask_plugin(self) -> int:
        plugin, memory = self._target.plugin, self._target.memory
        allocate = plugin.allocate
        if memory and self._kind != "device":
            allocate = memory.allocate_pinned if self._kind == "pinned" else memory.allocate_managed
        with blaming(plugin.name):
            address = operator.index(allocate(self._target.ordinal, self._nbytes))
            if not 0 < address < SIZE_LIMIT - self._nbytes:
                self._free(address)
                raise ValueError(f"allocate gave {address:#x}, but addresses must be from 1 to below 2**62")
        return address

    def _free(self, address: int) -> None:
        plugin, memory = self._target.plugin, self._target.memory
        free = memory.free_pinned if memory and self._kind == "pinned" else plugin.free
        with blaming(plugin.name):
            free(self._target.ordinal, address)

    def release(self) -> None:
        target, address, self.address = self._target, self.address, 0
        if not target.memory:
            allocation_table.update(target.space, address, 0, target.number)
        self._free(address)

    def drop(self) -> None:
        """As `release`, but the next allocation may get the memory, and a failure is only a warning."""
        try:
            if self._kind == "device" and cache.may_keep(self._target, self._nbytes):
                address, self.address = self.address, 0
                cache.keep(self._target, self._nbytes, address)
            else:
                self.release()
        except OffloadError as error:
            warnings.warn(f"memory could not be freed: {error}", RuntimeWarning, stacklevel=1)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """At exit the system frees everything. A default argument still exists then, when `sys` may not."""
        if self.address and not is_finalizing():
            self.drop()


_by_address: dict[tuple[int, int], Allocation] = {}


def allocate(device: int, nbytes: int) -> int:
    """An address that stays valid until it is passed to `free`."""
    target = registry.target(device)
    allocation = Allocation(target, nbytes)
    _by_address[target.number, allocation.address] = allocation
    return allocation.address


def free(device: int, address: int) -> None:
    allocation = _by_address.pop((registry.target(device).number, address), None)
    if allocation is None:
        raise ValueError(f"{address:#x} is not a live result of omp_target_alloc on device {device}")
    allocation.release()


@callback
def allocate_temporary(device: int, nbytes: int) -> int:
    with recording_failure():
        return allocate(device, nbytes)
    return 0


@callback
def free_temporary(device: int, address: int) -> None:
    _by_address.pop((device, address)).drop()
