"""Memory from a plugin, and who gives it back."""

import operator
import sys
import warnings
from collections.abc import Callable

from ..native import callback
from . import ledger, registry, spares
from .errors import OffloadError, OutOfMemoryError, blaming, recording_failure
from .registry import Target
from .slots import open_slot
from .transfer import HOST, SIZE_LIMIT

# Each waits for those who hold on to arrays that the program has dropped.
reclaimers: list[Callable[[], None]] = []


class Allocation:
    """Freed by `release`, or with its last reference. `kind` is "device", "managed" or "pinned"."""

    __slots__ = ("_kind", "_nbytes", "_target", "address")

    def __init__(self, target: Target, nbytes: int, kind: str = "device") -> None:
        self.address = 0
        # An empty array still has an address of its own.
        self._target, self._nbytes, self._kind = target, max(nbytes, 1), kind
        address = (kind == "device" and spares.take(target, self._nbytes)) or self._allocate()
        if not (
            target.plugin.has_own_check or ledger.update(target.space, address, self._nbytes, target.number)
        ):
            self._free(address)
            raise OutOfMemoryError("cannot allocate host memory to track an allocation")
        self.address = address

    def _allocate(self) -> int:
        if self._nbytes >= SIZE_LIMIT:
            raise OutOfMemoryError(f"cannot allocate {self._nbytes} bytes")
        if self._target.number != HOST:
            open_slot(self._target.number)
        ledger.load()  # compiling takes a lock, so it cannot wait for the first finaliser
        try:
            return self._ask_plugin()
        except MemoryError:
            for reclaim in reclaimers:
                reclaim()
            spares.trim(0)
        return self._ask_plugin()

    def _ask_plugin(self) -> int:
        plugin = self._target.plugin
        allocate = {
            "device": plugin.allocate,
            "managed": plugin.allocate_managed,
            "pinned": plugin.allocate_pinned,
        }
        with blaming(plugin.name):
            address = operator.index(allocate[self._kind](self._target.ordinal, self._nbytes))
            if not 0 < address < SIZE_LIMIT - self._nbytes:
                self._free(address)
                raise ValueError(f"allocate gave {address:#x}, but addresses must be from 1 to below 2**62")
        return address

    def _free(self, address: int) -> None:
        plugin = self._target.plugin
        with blaming(plugin.name):
            (plugin.free_pinned if self._kind == "pinned" else plugin.free)(self._target.ordinal, address)

    def release(self) -> None:
        target, address, self.address = self._target, self.address, 0
        if not target.plugin.has_own_check:
            ledger.update(target.space, address, 0, target.number)
        self._free(address)

    def drop(self) -> None:
        """As `release`, but the next allocation may get the memory, and a failure is only a warning."""
        try:
            if self._kind == "device" and spares.may_keep(self._target, self._nbytes):
                address, self.address = self.address, 0
                spares.keep(self._target, self._nbytes, address)
            else:
                self.release()
        except OffloadError as error:
            warnings.warn(f"memory could not be freed: {error}", RuntimeWarning, stacklevel=1)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The default argument outlives this module's names; at exit, the system frees everything."""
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
