"""The fake's address space."""

import bisect
import ctypes
import mmap
from dataclasses import dataclass, field

import numpy as np

_ARENA_BYTES = 1 << 40
_PROT_NONE = 0


def _reserve_unreadable(nbytes):
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(("mmap", ctypes.CDLL(None)))
    return call(0, nbytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


@dataclass
class Pool:
    max_size: int
    regions: list = field(default_factory=list)


@dataclass(eq=False)
class Region:
    start: int
    size: int
    kind: str  # device, managed or pinned
    gpu: int
    backing: int  # where the host really finds the first byte
    storage: object = None
    access: int = 3  # the GPU's: 1 to read, and 2 more to write
    pool: Pool | None = None


class Memory:
    def __init__(self):
        self._regions = []  # replaced, never changed, since finalisers and other threads come at any time
        self._next_device_address = _reserve_unreadable(_ARENA_BYTES)
        self._reservations = []

    def _new_addresses(self, size):
        """They are never reused, so a freed address stays unknown."""
        start = self._next_device_address
        self._next_device_address += (size + 4096) & -256
        return start

    def reserve(self, size):
        start = self._new_addresses(size)
        self._reservations.append(range(start, start + size))
        return start

    def reservation_of(self, region):
        own = range(region.start, region.start + region.size)
        return next((each for each in self._reservations if region.start in each), own)

    def allocate(self, size, kind, gpu, at=None):
        storage = np.empty(size + 256, np.uint8)
        storage[: 1 << 20] = 0xCD
        start = backing = (storage.ctypes.data + 256) & -256
        if kind == "device":
            start = at or self._new_addresses(size)
        self.add(Region(start, size, kind, gpu, backing, storage, 0 if at else 3))
        return start

    def add(self, region):
        self._regions = sorted([*self._regions, region], key=lambda each: each.start)

    def remove(self, region):
        self._regions = [each for each in self._regions if each is not region]

    def find(self, address):
        regions = self._regions
        position = bisect.bisect_right(regions, address, key=lambda each: each.start) - 1
        if position >= 0 and address < regions[position].start + regions[position].size:
            return regions[position]
        return None

    def meets(self, address, nbytes):
        return any(
            each.start < address + nbytes and address < each.start + each.size for each in self._regions
        )

    def translate(self, address, nbytes, must_be_known=False):
        """The host address of a range, or None if the driver would refuse it."""
        region = self.find(address)
        if region is None:
            return None if must_be_known else address
        return (
            address - region.start + region.backing
            if address + nbytes <= region.start + region.size
            else None
        )

    def reachable_from(self, gpu):
        """Rows of start, end, backing and access."""
        rows = []
        for r in self._regions:
            if rows and r.kind == "pinned" and rows[-1][1:] == [r.start, rows[-1][0], r.access]:
                rows[-1][1] += r.size  # registered pieces that touch, which one load may straddle
            elif r.kind != "device" or r.gpu == gpu:
                rows.append([r.start, r.start + r.size, r.backing, r.access])
        return np.array(rows, np.int64).reshape(-1, 4)

    def bytes_in_use(self, kind):
        return sum(region.size for region in self._regions if region.kind == kind)
