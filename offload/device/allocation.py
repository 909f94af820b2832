"""Memory from a plugin, and who gives it back."""

import operator
import sys
import warnings
from collections.abc import Callable

from ..core.errors import OffloadError, OutOfMemoryError, blaming, last_exception, recording_failure
from ..native import (
    Word,
    as_method,
    call,
    callback,
    compiled,
    finaliser,
    preload,
    prepare_finalisers,
    with_gil,
    without_gil,
)
from ..transfer.blocks import HOST
from ..transfer.layouts import SIZE_LIMIT
from . import allocation_table, cache, reclaimer, registry
from .contract import DEVICE_MEMORY, DONE, PINNED_MEMORY, MemoryManager
from .device_table import entry_of, require_open
from .registry import Target

# Called when an allocation has failed, before it is tried again. Queued work keeps its arrays alive after the
# program has dropped them, so the queues add a function that waits for that work, which drops such arrays.
before_second_try: list[Callable[[], None]] = []

_drop, _reclaim = with_gil(cache.drop), without_gil(reclaimer.reclaim)
_take = with_gil(cache.take, undone_by=_drop)


def trim() -> None:
    """Free the memory of all dropped arrays, and idle scratch memory, now. It waits for the GPU, if any."""
    if reclaimer.has_started():
        _reclaim(False)
    for manager in registry.known_memory_managers():
        manager.trim()


def _with_second_try(target: Target, allocate: Callable[[], None]) -> None:
    if target.number != HOST:
        require_open(target.number)
    try:
        allocate()
        return
    except MemoryError:
        for let_go in before_second_try:
            let_go()
        trim()
    allocate()


class PluginAllocation:
    """Memory that goes straight back to its plugin: by `release`, or with its last reference."""

    __slots__ = ("_nbytes", "_target", "address")

    def __init__(self, target: Target, nbytes: int) -> None:
        self._target, self._nbytes, self.address = target, nbytes, 0
        if nbytes >= SIZE_LIMIT:
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes")
        _with_second_try(target, self._ask_plugin)

    def _ask_plugin(self) -> None:
        target = self._target
        with blaming(target.plugin.name):
            self.address = operator.index(target.plugin.allocate(target.ordinal, self._nbytes))
            if not 0 < self.address < SIZE_LIMIT - self._nbytes:
                address, self.address = self.address, 0
                target.plugin.free(target.ordinal, address)
                raise ValueError(f"allocate gave {address:#x}, but addresses must be from 1 to below 2**62")
        if not (
            target.memory or allocation_table.add(target.space, self.address, self._nbytes, target.number)
        ):
            self.release()
            raise OutOfMemoryError("cannot allocate host memory to track an allocation")

    def release(self) -> None:
        target, address = self._target, self.address
        allocation_table.remove(target.space, address)
        with blaming(target.plugin.name):
            self.address = 0
            target.plugin.free(target.ordinal, address)

    @finaliser
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """At exit the system frees everything. A default argument still exists then, when `sys` may not."""
        if not is_finalizing() and hasattr(self, "address") and self.address:
            try:
                self.release()
            except OffloadError as error:
                warnings.warn(f"memory could not be freed: {error}", RuntimeWarning, stacklevel=1)


class CachedAllocation(cache.Memory):
    """A MemoryManager's memory, which goes to the cache with its last reference."""

    __del__ = as_method(_drop)


Allocation = PluginAllocation | CachedAllocation


def _size_class(nbytes: int) -> int:
    """At most an eighth more. Pinning is slow, so arrays of nearly equal sizes should share cached memory."""
    step = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // step) * step


def _from_plugin(target: Target, nbytes: int) -> PluginAllocation:
    prepare_finalisers()
    preload(allocation_table.remove)
    return PluginAllocation(target, nbytes)


def _allocate_after_miss(
    memory: CachedAllocation, outcome: int, target: Target, manager: MemoryManager
) -> None:
    if outcome == cache.OVERDRAWN:
        reclaimer.settle()
        outcome = _take(memory)
        if outcome != cache.TAKEN:
            _reclaim(True)
    if outcome == cache.SETTLING and memory.kind == PINNED_MEMORY:
        outcome = cache.take_soon(memory)
    if outcome != cache.TAKEN:
        reclaimer.start()
        arguments = Word.from_buffer(memory), target.ordinal, memory.nbytes, memory.kind
        _with_second_try(target, lambda: manager.allocate_into(*arguments))


def new_allocation(target: Target, nbytes: int, kind: int = DEVICE_MEMORY) -> Allocation:
    """A plugin that is no MemoryManager has only one kind of memory, which then serves for all three."""
    nbytes = nbytes or 1  # an empty array still has an address of its own
    if target.memory is None:
        return _from_plugin(target, nbytes)
    is_pinned = kind == PINNED_MEMORY  # NumPy gives its address to anyone, so it is shared from the start
    memory = CachedAllocation(0, _size_class(nbytes) if is_pinned else nbytes, target.number, kind, is_pinned)
    outcome = _take(memory)
    if outcome != cache.TAKEN:
        _allocate_after_miss(memory, outcome, target, target.memory)
    return memory


def share(owner: object) -> None:
    """Note that somebody else is given an address in this owner's memory, and may run kernels on it."""
    if isinstance(owner, CachedAllocation):
        owner.is_shared = True


@compiled
def _wait_for_all_work(device: int) -> bool:
    entry = entry_of(device)
    return call(entry.operations.memory.wait_for_all_work, entry.ordinal) == DONE


def await_all_work(operation: str, device: int) -> None:
    """Wait for the work on every stream of a MemoryManager's device."""
    require_open(device)
    if not _wait_for_all_work(device):
        raise last_exception(operation)


def await_other_users(operation: str, owners: list[object]) -> None:
    """Wait for the work on every stream, if others have had the address of any of this memory."""
    for device in {each.device for each in owners if isinstance(each, CachedAllocation) and each.is_shared}:
        await_all_work(operation, device)


_by_address: dict[tuple[int, int], PluginAllocation] = {}
_temporaries: dict[tuple[int, int], Allocation] = {}


def allocate(device: int, nbytes: int) -> int:
    """An address that stays valid until it is passed to `free`."""
    target = registry.target(device)
    allocation = _from_plugin(target, nbytes)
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
        target = registry.target(device)
        allocation = new_allocation(target, _size_class(nbytes) if target.memory else nbytes)
        _temporaries[device, allocation.address] = allocation
        return allocation.address
    return 0


@callback
def free_temporary(device: int, address: int) -> None:
    del _temporaries[device, address]
