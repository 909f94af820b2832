"""The host, and `OFFLOAD_HOST_DEVICES` stand-in devices whose memory is the host's."""

import numpy as np
import numpy.typing as npt

from offload.core import settings
from offload.core.errors import OffloadError, OutOfMemoryError
from offload.device.contract import DLPACK_CPU, DONE, ExecutionPolicy, Operations, Plugin
from offload.hostcopy.faults import find_new_memory
from offload.hostcopy.mover import move
from offload.hostcopy.tuning import HOST_TUNING
from offload.native import address_of, compiled, local
from offload.transfer.blocks import Block, Span
from offload.transfer.layouts import byte_count

_ALIGNMENT = 64
_MAX_DEVICES = 256


@compiled
def _copy(blocks: Block, count: int, policy: ExecutionPolicy) -> int:
    """The host has no streams, so every policy that gets here allows a wait."""
    nbytes = 0
    for number in range(count):
        nbytes += byte_count(blocks[number].layout)
    for number in range(count if nbytes >= HOST_TUNING.streaming_bytes else 0):
        find_new_memory(local(Span), blocks[number])
    move(blocks, count, nbytes >= HOST_TUNING.streaming_bytes, True, 0)
    return DONE


class HostPlugin(Plugin):
    name = "host"
    capabilities = frozenset({"strided", "batch"})
    dlpack_device_type = DLPACK_CPU

    def __init__(self) -> None:
        # NumPy's allocator asks for huge pages, which strided copies gain from.
        self._storage: dict[int, npt.NDArray[np.uint8]] = {}

    def device_count(self) -> int:
        count = settings.integer("OFFLOAD_HOST_DEVICES", 0, 0, _MAX_DEVICES)
        if count == 0:
            raise OffloadError("set OFFLOAD_HOST_DEVICES=n for n stand-in devices in host memory")
        return count

    def allocate(self, ordinal: int, nbytes: int) -> int:
        try:
            storage = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes of host memory") from None
        address = (storage.ctypes.data + _ALIGNMENT) & -_ALIGNMENT
        self._storage[address] = storage
        return address

    def free(self, ordinal: int, address: int) -> None:
        del self._storage[address]

    def open(self, ordinal: int) -> Operations:
        return Operations(copy=address_of(_copy))

    def explain_route(self, block: Block) -> tuple[str | None, str]:
        return "host", "both sides are in host memory"
