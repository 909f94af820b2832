"""Each driver call fails in turn: that is reported or harmless, nothing leaks, and the next try works."""

import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import threading
import warnings

import numpy as np
import pytest
from blocks import check_random_copies, mirrored_array
from gates import new_stream, paused_reclaimer
from machine import FAKE, GPU, GPU_STATE, PLACES, call_through, cuda, intercepted, overridden, raw_cuda

import offload
from offload.device.device_table import entry_of
from offload.fortran import Descriptor, assign
from offload.inflight import reaper
from offload.native import Word
from offload_plugins.nvptx import driver, routes
from offload_plugins.nvptx.tuning import TUNING

CUDA_ERROR_UNKNOWN = 999
_MAKERS = ("cuMemAlloc_v2", "cuMemAllocManaged", "cuMemHostAlloc", "cuStreamCreateWithPriority")
_DESTROYERS = ("cuMemFree_v2", "cuMemFreeHost", "cuStreamDestroy_v2")
# A real failure of these reports earlier work's, and the call has still had its effect.
_TAKE_EFFECT = (
    *_DESTROYERS,
    "cuCtxPopCurrent_v2",
    "cuStreamSynchronize",
    "cuEventSynchronize",
    "cuModuleUnload",
    "cuMemFreeAsync",
)


def _is_restoring(arguments):
    return ctypes.c_int32.from_address(arguments[0]).value != driver.CU_STREAM_CAPTURE_MODE_RELAXED


class Driver(contextlib.ExitStack):
    """Fails the call with one number, and counts what has been made but not destroyed."""

    def __init__(self):
        super().__init__()
        self.balance, self._lock = 0, threading.RLock()
        self.arm(-1)
        for symbol, slot in driver.TABLE.addresses.items():
            if symbol != "cuGetErrorName":
                self.enter_context(
                    intercepted(symbol, functools.partial(self._answer, symbol, slot.value), True)
                )

    def arm(self, number):
        self._calls, self._doomed, self.failed = itertools.count(), number, None

    def _answer(self, symbol, original, *arguments):
        is_doomed = next(self._calls) == self._doomed
        with self._lock:
            self.balance += (symbol in _MAKERS and not is_doomed) - (symbol in _DESTROYERS)
        if not is_doomed:
            return None
        self.failed = symbol.removesuffix("_v2")
        if symbol in _TAKE_EFFECT or (
            symbol == "cuThreadExchangeStreamCaptureMode" and _is_restoring(arguments)
        ):
            call_through(original, *arguments)
        return CUDA_ERROR_UNKNOWN


def current_context():
    context = Word()
    raw_cuda("cuCtxGetCurrent", context)
    return context.value


class Arrays:
    def __init__(self, dst_place, src_place):
        self.memory, self.dst, self.expected = mirrored_array(dst_place, (3, 12, 40), "i2")
        _, self.src, self.values = mirrored_array(src_place, (3, 12, 41), "i2")
        self.before = self.expected.copy()

    def reset(self):
        self.expected[...] = self.before
        offload.copy(self.dst, self.before)


def window(a, queue=offload):
    a.expected[:, 1:, 2:] = a.values[:, 1:, 3:]
    queue.copy(a.dst[:, 1:, 2:], a.src[:, 1:, 3:])


def transpose(a):
    a.expected[:, :, :12] = a.values[:, :, :12].transpose(0, 2, 1)
    offload.copy(a.dst[:, :, :12], a.src[:, :, :12].transpose(0, 2, 1))


def pages(a):
    a.expected[0, [9, 1, 4, 0, 7, 3, 11]] = a.values[0, :7, :40]
    offload.copy_indexed(a.dst[0], a.src[0, :7, :40], dst_index=[9, 1, 4, 0, 7, 3, 11])


def indexed_on_gpu(a, queue=offload):
    a.expected[:2, [9, 1, 4]] = a.values[:2, :3, :40]
    layers = [a.dst[0], a.dst[1]], [a.src[0, :3, :40], a.src[1, :3, :40]]
    queue.copy_indexed(*layers, dst_index=offload.to_device(np.array([9, 1, 4]), device=GPU))


def indexed_on_gpu_in_a_queue(a):
    with offload.Queue(GPU) as queue:
        indexed_on_gpu(a, queue)


def plan(a):
    a.expected[0], a.expected[2, 5] = a.values[1, :, 1:], a.values[0, 0, 1:]
    offload.plan([(a.dst[0], a.src[1, :, 1:]), (a.dst[2, 5], a.src[0, 0, 1:])])()


def fill(a):
    a.expected[1:, :, 3:] = 7
    offload.fill(a.dst[1:, :, 3:], 7)


def overlap(a):
    a.expected[1:] = a.expected[:-1].copy()
    offload.copy(a.dst[1:], a.dst[:-1])


def new_arrays(a):
    a.expected[0] = a.values[0, :, 1:]
    for kind in ("device", "managed", "pinned"):
        stop = offload.empty((12, 40), "i2", device=GPU, kind=kind)
        offload.copy(stop, a.src[0, :, 1:])
        offload.copy(a.dst[0], stop)


def queued(a):
    with offload.Queue(GPU) as first, offload.Queue(GPU) as second:
        window(a, first)
        a.expected[0, 0] = 0
        second.memset2d(a.dst.ptr, 80, 0, 80, 1, depends_on=first.barrier())


def on_a_callers_stream(a):
    with offload.Queue(stream=_stream()) as queue:
        window(a, queue)


def with_a_stream(a):
    a.expected[:, :, :12] = a.values[:, :, :12].transpose(0, 2, 1)
    offload.copy(a.dst[:, :, :12], a.src[:, :, :12].transpose(0, 2, 1), stream=_stream())
    reaper.finish_everything()
    assert cuda("cuStreamSynchronize", _stream()) == 0


def pinned_for_a_while(a):
    with offload.pin(a.src):
        window(a)


def task(a):
    a.expected[0, 0] = a.values[0, 0, :40]
    if offload.omp_target_memcpy_async(a.dst, a.src, 80, 0, 0, GPU, -1) != 0:
        raise offload.OffloadError(offload.last_error())
    offload.taskwait()


def mapping(a):
    a.expected[1] = 5
    try:
        with offload.target_data(tofrom=[a.dst], device=GPU):
            offload.fill(offload.mapped(a.dst[1], GPU), 5)
    finally:
        assert not offload.omp_target_is_present(a.dst, GPU)


def fortran(a):
    a.expected[0] = a.values[0, :, 1:]
    stop = Descriptor.allocatable("i2", 2, GPU)
    assign(stop, a.src[0, :, 1:])
    assign(a.dst[0], stop)


_stream = functools.cache(new_stream)
_UP, _DOWN, _WITHIN = ("gpu", "host"), ("host", "gpu"), ("gpu", "gpu")
SCENARIOS = [
    *(
        (window, *places, route)
        for places in (_UP, _DOWN, ("pinned", "gpu"))
        for route in ("driver", "staged")
    ),
    *((job, *_WITHIN, "auto") for job in (window, transpose, pages, plan, fill, overlap, new_arrays, queued)),
    *(
        (job, *_UP, "auto")
        for job in (transpose, pages, plan, queued, on_a_callers_stream, task, pinned_for_a_while)
    ),
    *((job, *_DOWN, "auto") for job in (transpose, mapping, fortran)),
    *((job, "gpu", "pinned", "auto") for job in (transpose, pages, with_a_stream)),
    *(
        (job, *places, "auto")
        for job in (indexed_on_gpu, indexed_on_gpu_in_a_queue)
        for places in (_WITHIN, _UP)
    ),
    (on_a_callers_stream, *_WITHIN, "auto"),
    *([(window, "gpu", "other-gpu", route) for route in ("auto", "driver")] if "other-gpu" in PLACES else []),
]


def attempt(job, arrays, calls, number):
    """Whether a call was failed. If the job raised, its message must name that call."""
    context = current_context()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "memory could not be freed|nobody waited")
        calls.arm(number)
        try:
            job(arrays)
            error = None
        except offload.OffloadError as raised:
            error = str(raised)
        failed = calls.failed
        calls.arm(-1)
    assert current_context() == context
    if error:
        assert f"{failed} failed with CUDA_ERROR_UNKNOWN" in error
        arrays.reset()
        job(arrays)
    arrays.memory.check()
    arrays.reset()
    return failed


@pytest.mark.parametrize(("job", "dst_place", "src_place", "route"), SCENARIOS)
def test_each_call_fails_in_turn(job, dst_place, src_place, route, tiny_thresholds):
    arrays, failed = Arrays(dst_place, src_place), collections.Counter()
    with overridden(TUNING, preferred_route=routes.BY_NAME[route]):
        job(arrays)  # so that what is kept for good exists
        arrays.memory.check()
        arrays.reset()
        gc.collect()
        offload.trim()
        with Driver() as calls:
            with paused_reclaimer():
                while symbol := attempt(job, arrays, calls, failed.total()):
                    failed[symbol] += 1
            gc.collect()
            offload.trim()
    assert failed["cuCtxGetCurrent"] > 0
    # A list of pages that is still in use brings the next into being, and there are at most so many.
    assert calls.balance <= (len(GPU_STATE.by_ordinal[0].page_lists.lists) if job is pages else 0)


@contextlib.contextmanager
def gpu_as_new():
    """The plugin forgets its kernels and its staging memory for a while, and the dispatcher the device."""
    gpu, entry = GPU_STATE.by_ordinal[0], entry_of(GPU)
    with paused_reclaimer():
        saved = bytes(gpu)
        ctypes.memset(ctypes.addressof(gpu), 0, len(saved))
        entry.is_open[0] = False
        try:
            yield
        finally:
            ctypes.memmove(ctypes.addressof(gpu), saved, len(saved))
            entry.is_open[0] = True


@pytest.mark.skipif(FAKE is None, reason="it would leave much real memory pinned")
@pytest.mark.parametrize(("job", "places"), [(transpose, _DOWN), (pages, _WITHIN)])
def test_each_call_of_the_first_copy_fails_in_turn(job, places, tiny_thresholds):
    arrays, failed = Arrays(*places), []
    with Driver() as calls, overridden(TUNING, preferred_route=routes.AUTO):
        while not failed or failed[-1]:
            with gpu_as_new():
                failed.append(attempt(job, arrays, calls, len(failed)))
    assert {"cuDevicePrimaryCtxRetain", "cuModuleLoadData", "cuMemHostAlloc", "cuEventCreate"} <= set(failed)


@pytest.mark.parametrize(
    "symbol", ["cuModuleLoadData", "cuMemHostAlloc", "cuStreamCreateWithPriority", "cuEventCreate"]
)
def test_slower_routes_serve_without_kernels_or_staging(symbol, tiny_thresholds):
    offload.to_device(np.zeros(1), device=GPU)
    refusal = intercepted(symbol, lambda *_: driver.CUDA_ERROR_OUT_OF_MEMORY)
    with gpu_as_new(), overridden(TUNING, preferred_route=routes.AUTO), refusal as calls:
        for places in (_UP, _DOWN, _WITHIN):
            check_random_copies(2, *places, count=20, items=500)
            for job in (transpose, pages, plan, fill, overlap):
                arrays = Arrays(*places)
                job(arrays)
                arrays.memory.check()
    assert calls
