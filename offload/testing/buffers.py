"""Memory on a runtime's device, and what NumPy expects it to hold. `c_source` has the same in C."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from .outcomes import Failure, Skip, explained

Bytes = npt.NDArray[np.uint8]
GUARD = 4096  # bytes on either side, so that a copy that overruns a buffer is caught and harms nothing


def _pattern(part: range, seed: int) -> Bytes:
    """Bytes with no short period. Those of two consecutive seeds never agree, by their lowest bit."""
    positions = np.arange(len(part), dtype=np.uint32) + np.uint32((part.start + 7919 * seed) % 2**32)
    return (positions * np.uint32(2654435761) >> 24).astype(np.uint8) & np.uint8(0xFE) | np.uint8(seed & 1)


class Buffer:
    """Offsets count from the first byte after the leading guard.

    Only the `watched` parts are ever written or compared, so a buffer of gigabytes costs next to nothing.
    """

    def __init__(
        self, name: str, device: int, nbytes: int, guard: int, is_plain: bool, watched: Sequence[range] | None
    ) -> None:
        self.name, self.device, self.nbytes, self.guard = name, device, nbytes, guard
        self.is_plain = is_plain  # host memory of the program's own, rather than from `omp_target_alloc`
        self.is_sparse, self.watched = watched is not None, watched or [range(-guard, nbytes + guard)]
        self.address = 0

    def allocate(self, omp: Any, host: int) -> None:
        self._omp, self._host, total = omp, host, self.nbytes + 2 * self.guard
        try:
            self.expected: Bytes = np.empty(total, np.uint8)
            self._own = np.empty(total if self.is_plain else 0, np.uint8)
        except MemoryError:
            raise Skip(f"the host has no room for {total} bytes") from None
        start = self._own.ctypes.data if self.is_plain else omp.omp_target_alloc(total, self.device)
        if not start and self.is_sparse:
            raise Skip(f"the device has no room for {total} bytes")
        if not start:
            raise Failure(explained(omp, f"omp_target_alloc returned NULL for {total} bytes"))
        self.address = start + self.guard

    def free(self) -> None:
        if not self.is_plain:
            self._omp.omp_target_free(self.address - self.guard, self.device)

    def expected_in(self, part: range) -> Bytes:
        return self.expected[self.guard + part.start : self.guard + part.stop]

    def _transfer(self, part: range, content: Bytes, is_upload: bool) -> Bytes:
        """Move bytes between the buffer and a guarded copy of `content`, and return the latter."""
        # With equal guards, a byte too many on the way there would hide a byte too many on the way back.
        guard = 0x5A if is_upload else 0xA5
        there, staged = self.address + part.start, np.pad(content, GUARD, constant_values=guard)
        here = staged.ctypes.data + GUARD
        pointers, devices = (there, here), (self.device, self._host)
        what = f"the {'upload' if is_upload else 'download'} of `{self.name}`"
        if not is_upload:
            pointers, devices = pointers[::-1], devices[::-1]
        if self.device == self._host:
            ctypes.memmove(*pointers, len(part))
        elif result := self._omp.omp_target_memcpy(*pointers, len(part), 0, 0, *devices):
            raise Failure(explained(self._omp, f"omp_target_memcpy returned {result} for {what}"))
        if (staged[:GUARD] != guard).any() or (staged[-GUARD:] != guard).any():
            raise Failure(f"omp_target_memcpy wrote outside the {len(part)} bytes of {what}")
        return staged[GUARD:-GUARD]

    def fill(self, seed: int) -> None:
        self._seed = seed
        for part in self.watched:
            self.expected_in(part)[:] = _pattern(part, seed)
            self._transfer(part, self.expected_in(part), True)

    def _contents(self) -> Iterator[tuple[range, Bytes]]:
        """A download starts from bytes that are all wrong, so that one that does nothing cannot pass."""
        return ((part, self._transfer(part, ~self.expected_in(part), False)) for part in self.watched)

    def is_untouched(self) -> bool:
        return all(np.array_equal(actual, _pattern(part, self._seed)) for part, actual in self._contents())

    def difference(self) -> str | None:
        for part, actual in self._contents():
            expected = self.expected_in(part)
            if len(wrong := np.flatnonzero(actual != expected)):
                first, others = wrong[0], f" (and {len(wrong) - 1} more)" if len(wrong) > 1 else ""
                place = f"byte {part.start + int(first)} of {self.name}"
                return f"{place} is {actual[first]}, not {expected[first]}{others}"
        return None
