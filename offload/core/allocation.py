"""Memory from a plugin, and who gives it back."""

import weakref
from collections.abc import Callable

from ..native import callback
from . import ledger, registry
from .errors import OutOfMemoryError, recording_failure
from .registry import Target


def _give_back(target: Target, free: Callable[[int, int], None], address: int) -> None:
    if not target.plugin.has_own_check:
        ledger.update(target.space, address, 0, target.number)
    free(target.ordinal, address)


class Allocation:
    """Freed by `release`, or with its last reference. `kind` is "device", "managed" or "pinned"."""

    def __init__(self, target: Target, nbytes: int, kind: str = "device") -> None:
        if nbytes >= 2**62:
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes")
        plugin = target.plugin
        allocate = {
            "device": plugin.allocate,
            "managed": plugin.allocate_managed,
            "pinned": plugin.allocate_pinned,
        }
        free = plugin.free_pinned if kind == "pinned" else plugin.free
        nbytes = max(nbytes, 1)  # an empty array still has an address of its own
        self.address = allocate[kind](target.ordinal, nbytes)
        if not plugin.has_own_check and not ledger.update(target.space, self.address, nbytes, target.number):
            free(target.ordinal, self.address)
            raise OutOfMemoryError("cannot allocate host memory to track an allocation")
        self.release = weakref.finalize(self, _give_back, target, free, self.address)
        self.release.atexit = False  # other exit handlers may still use the memory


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
def free_temporary(device: int, address: int) -> bool:
    with recording_failure():
        free(device, address)
        return True
    return False
