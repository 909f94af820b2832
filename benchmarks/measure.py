"""Checking and timing one contender, in a process of its own."""

import ctypes
import functools
import itertools
import statistics
import time

import numpy as np
from contenders import address, device_of
from jobs import DIRECTIONS, POOL_PER_PAGE

import offload


def _poison(array):
    """An item that no source holds. Their bytes stay below 0x40, which also keeps NaN out."""
    return np.frombuffer(b"\x7b" * array.itemsize, array.dtype)[0]


def has_gpu():
    return any(device.plugin == "nvptx" for device in offload.devices())


class Bench:
    """One buffer for each side and kind of memory, which every job's arrays are views of."""

    spare_bytes = 0

    def __init__(self, jobs, seconds):
        blocks = (block for job in jobs for pair in job.pairs for block in pair)
        self._nbytes = max(block.array_bytes for block in blocks) + self.spare_bytes
        self._seconds = seconds
        self._data = np.resize(np.random.default_rng(0).integers(0, 0x40, 10_000_019, np.uint8), self._nbytes)
        self._buffer = functools.cache(self._allocate)
        if has_gpu():
            cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            cuda.cuCtxSetCurrent(context)
            self._synchronise = cuda.cuCtxSynchronize

    def _allocate(self, place, is_source):
        options = {"pageable": {"device": -1}, "pinned": {"kind": "pinned"}, "gpu": {"device": 0}}[place]
        buffer = offload.empty(self._nbytes, "u1", **options)
        offload.copy(buffer, self._data)
        return buffer

    @staticmethod
    def _array(buffer, block, offset=0):
        order = block.order or range(len(block.shape))
        shape = [block.shape[axis] for axis in order]
        stored = offload.from_pointer(address(buffer) + offset, shape, block.dtype, device=device_of(buffer))
        return stored.transpose(np.argsort(order).tolist())

    def prepare(self, contender, job, direction):
        """The call to time, once it has given the right result; None if the contender cannot do the job."""
        dst_place, src_place = DIRECTIONS[direction]
        dst_block, src_block = job.pairs[0]
        dst, src = (
            self._array(self._buffer(dst_place, False), dst_block),
            self._array(self._buffer(src_place, True), src_block),
        )
        data = self._array(self._data, src_block)
        wanted = [(to.index, data[from_.index]) for to, from_ in job.pairs]
        if job.operation == "new":
            call = (
                contender.new(src[src_block.index]) if {dst_place, src_place} == {"gpu", "pageable"} else None
            )
            if call and not (offload.to_host(call()) == wanted[0][1]).all():
                raise AssertionError(f"wrong result: {job.name}, {direction}")
            return call
        if job.operation == "copy":
            call = contender.rectangle(dst, src, dst_block, src_block)
        elif job.operation == "batch":
            call = contender.batch([(dst[to.index], src[from_.index]) for to, from_ in job.pairs])
        elif job.operation == "pages":
            rng, pool = np.random.default_rng(1), len(dst)
            picks = [rng.choice(pool, pool // POOL_PER_PAGE, replace=False) for _ in range(32)]
            indices = [{"dst_index": to, "src_index": from_} for to, from_ in itertools.pairwise(picks)]
            call = contender.pages(dst, src, indices)
            expected = np.full(dst.shape, _poison(dst))
            expected[picks[0]] = data[picks[1]]
            wanted = [(..., expected)]
        else:
            value = np.frombuffer(b"\x21" * dst.itemsize, dst.dtype)[0]
            call = contender.fill(dst[dst_block.index], value) if dst_place == src_place else None
            wanted = [(dst_block.index, value)]
        if call:
            self._check(call, dst, wanted, f"{job.name}, {direction}")
        return call

    def _check(self, call, dst, wanted, label):
        for index, _ in wanted:
            offload.fill(dst[index], _poison(dst))
        call()
        if has_gpu():
            self._synchronise()
        if not all((offload.to_host(dst[index]) == values).all() for index, values in wanted):
            raise AssertionError(f"wrong result: {label}")

    def measure(self, contender, job, direction):
        call = self.prepare(contender, job, direction)
        return call and self.time(call, direction)

    def time(self, call, direction):
        """The median in microseconds, with a device synchronise unless both sides are on the host."""
        times, deadline = [], time.perf_counter() + self._seconds
        while len(times) < 3 or (time.perf_counter() < deadline and len(times) < 2000):
            times.append(self.time_once(call, direction))
        return 1e6 * statistics.median(times)

    def time_once(self, call, direction):
        synchronise = self._synchronise if "gpu" in direction else None
        start = time.perf_counter()
        call()
        if synchronise:
            synchronise()
        return time.perf_counter() - start


class ColdBench(Bench):
    """As a program meets a copy: after 2 ms of other work, on new views of host memory that is not cached."""

    spare_bytes = 1 << 30
    _CALLS = 15

    def __init__(self, jobs, seconds):
        super().__init__(jobs, seconds)
        self._larger_than_caches = np.zeros(384 << 20, "u1")

    def measure(self, contender, job, direction):
        if not self.prepare(contender, job, direction):
            return None
        calls = [self._nth_call(number, contender, job, direction) for number in range(self._CALLS)]
        if None in calls:
            return None
        self._larger_than_caches[::64] += 1
        times = []
        for call in calls:
            deadline = time.perf_counter() + 0.002
            while time.perf_counter() < deadline:
                pass
            times.append(self.time_once(call, direction))
        return 1e6 * statistics.median(times)

    def _nth_call(self, number, contender, job, direction):
        arrays = []
        for is_source, (place, block) in enumerate(zip(DIRECTIONS[direction], job.pairs[0], strict=True)):
            pitch = -(-block.array_bytes // 4096) * 4096
            offset = 0 if place == "gpu" else number % (self._nbytes // pitch) * pitch
            arrays.append(self._array(self._buffer(place, bool(is_source)), block, offset))
        return contender.slice_and_copy(*arrays, *job.pairs[0])
