"""The host, and `OFFLOAD_HOST_DEVICES` stand-in devices whose memory is the host's."""

import numpy as np
import numpy.typing as npt

from offload.core import settings
from offload.core.contract import DLPACK_CPU, DONE, Operations, Plugin
from offload.core.errors import OffloadError, OutOfMemoryError
from offload.core.mover import move
from offload.core.transfer import Transfer, byte_count
from offload.core.tuning import HOST_TUNING
from offload.native import address_of, compiled

_ALIGNMENT = 64
_MAX_DEVICES = 256


@compiled
def _copy_batch(transfers: Transfer, count: int) -> int:
    nbytes = 0
    for number in range(count):
        nbytes += byte_count(transfers[number])
    move(transfers, count, nbytes >= HOST_TUNING.streaming_bytes, True)
    return DONE


@compiled
def _copy(transfer: Transfer) -> int:
    return _copy_batch(transfer, 1)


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
        return Operations(
            copy_flat=address_of(_copy), copy_strided=address_of(_copy), copy_batch=address_of(_copy_batch)
        )
