"""Dropped arrays: nothing waits, no kernel meets reused memory, and the cache is bounded."""

import gc
import sys
import threading
import time

import numpy as np
import pytest
from gates import eventually, new_stream, paused_reclaimer, stalled, unrelated_kernel
from machine import FAKE, GPU, PLACES, cuda, intercepted, overridden

import offload
from offload.device import cache
from offload.fortran import Descriptor, device_descriptor
from offload.interop.operand import as_operand
from offload.interop.readers import describe
from offload_plugins.nvptx import driver, freeing

MiB = 1 << 20
CUDA_ERROR_UNKNOWN = 999


def peek(array):
    """Its address, without saying that anybody has it."""
    return as_operand(describe(array)).address


@pytest.fixture(autouse=True)
def empty_cache():
    offload.to_device(np.zeros(1), device=GPU)
    gc.collect()
    offload.trim()


def test_memory_that_only_we_have_used_is_reused_at_once_but_counts_as_freed():
    with paused_reclaimer():
        address = peek(offload.to_device(np.zeros(1234), device=GPU))
        assert offload.omp_target_memset(address, 1, 8, GPU) == 0
        assert "not in a live allocation" in offload.last_error()
        array = offload.empty(1234, "f8", device=GPU)
    assert offload.omp_target_memset(address, 1, 8, GPU) == peek(array)


WAYS_OUT = {
    "ptr": lambda array: array.ptr,
    "a view's ptr": lambda array: array[1:].T.view("i1").ptr,
    "DLPack": lambda array: array.__dlpack__(),
    "CUDA array interface": lambda array: array.__cuda_array_interface__,
    "omp_target_memset": lambda array: offload.omp_target_memset(array, 0, 1, GPU),
    "base_address": lambda array: Descriptor(array).base_address,
    "device_descriptor": lambda array: device_descriptor(Descriptor(array)),
}


def check_no_early_reuse(make, holder):
    """The one array in `holder` is dropped while another stream has yet to write it."""
    stream, address = new_stream(), peek(holder[0])
    with stalled(stream):
        cuda("cuMemsetD8Async", address, 9, MiB, stream)
        holder.clear()
        time.sleep(0.02)
        successor = make()
        assert peek(successor) != address
        offload.fill(successor, 1)
    cuda("cuStreamSynchronize", stream)
    assert (offload.to_host(successor) == 1).all()
    assert eventually(lambda: not cache.CACHE.unsettled.length)
    assert peek(make()) == address


@pytest.mark.parametrize("way_out", WAYS_OUT)
def test_memory_that_others_have_seen_is_reused_only_after_every_stream(way_out):
    holder = [offload.empty(MiB, "u1", device=GPU)]
    WAYS_OUT[way_out](holder[0])
    check_no_early_reuse(lambda: offload.empty(MiB, "u1", device=GPU), holder)


def test_so_is_pinned_memory():
    def make():
        return offload.empty(MiB, "u1", **PLACES["pinned"])

    check_no_early_reuse(make, [make()])


def test_so_is_mapped_memory():
    host = np.zeros(MiB, "u1")
    with offload.target_data(alloc=[host], device=GPU):
        holder = [offload.mapped(host, GPU)]
        offload.omp_get_mapped_ptr(host, GPU)
    check_no_early_reuse(lambda: offload.empty(MiB, "u1", device=GPU), holder)


def test_the_real_driver_waits_when_it_unloads_a_module():
    assert offload.empty(1, "u1", device=GPU).ptr
    offload.trim()
    assert freeing.FENCE.trial == freeing._UNLOAD_WAITS


def test_the_stock_of_modules_never_runs_out():
    for _ in range(freeing.FULL_STOCK + 10):
        offload.omp_target_free(offload.omp_target_alloc(1, GPU), GPU)
        assert freeing.FENCE.stocks[0].count


@pytest.mark.skipif(not FAKE, reason="only the fake driver can be made not to wait")
def test_a_driver_that_does_not_is_found_out():
    with overridden(FAKE, unload_waits=False), overridden(freeing.FENCE, trial=freeing._UNTRIED):
        test_so_is_pinned_memory()
        assert freeing.FENCE.trial == freeing._UNLOAD_RETURNS_EARLY
        offload.trim()


@pytest.mark.parametrize(
    ("place", "nbytes"), [("gpu", 1024), ("pinned", 1024), ("managed", 1024), ("gpu", cache.MOST_BYTES + 1)]
)
def test_a_drop_waits_for_no_kernel_and_holds_up_no_launch(place, nbytes):
    array, other = offload.empty(nbytes, "u1", **PLACES[place]), offload.empty((8, 8), "u1", device=GPU)
    getattr(array, "ptr", None)
    with unrelated_kernel():
        del array
        time.sleep(0.05)
        offload.fill(other[:, ::2], 3)
        assert (offload.to_host(other[:, ::2]) == 3).all()


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize("items", [1000, 10 * MiB])
def test_an_overlapping_copy_waits_for_no_other_stream(items, is_queued):
    numbers = np.arange(items, dtype="i4")
    array = offload.to_device(numbers, device=GPU)
    with offload.Queue(GPU) as queue, unrelated_kernel():
        queue.copy(array[1:], array[:-1]).wait() if is_queued else offload.copy(array[1:], array[:-1])
    assert np.array_equal(offload.to_host(array[1:]), numbers[:-1])


@pytest.mark.parametrize(
    ("count", "nbytes"), [(20, 20 * MiB), (cache.MOST_ALLOCATIONS + 40, 100), (1, 300 * MiB)]
)
def test_the_cache_is_bounded_and_trim_empties_it(count, nbytes):
    with intercepted("cuMemFree_v2", reclaimer_too=True) as freed:
        for extra in range(count):
            offload.empty(nbytes + extra, "u1", device=GPU)
        kept = min(cache.MOST_BYTES // (nbytes + count), cache.MOST_ALLOCATIONS)
        assert eventually(lambda: len(freed) == count - kept)
        offload.trim()
        assert len(freed) == count


def test_a_program_that_outruns_the_gpu_is_made_to_wait():
    """Otherwise its dropped arrays would pile up without bound."""
    most = 0
    with intercepted("cuModuleUnload", lambda *_: time.sleep(1), reclaimer_too=True):
        for _ in range(1600):
            assert offload.empty(1, "u1", device=GPU).ptr
            most = max(most, cache.CACHE.unsettled.length)
    assert most <= cache.MOST_ALLOCATIONS + 1030


@pytest.mark.parametrize("symbol", ["cuMemAlloc_v2", "cuMemHostAlloc"])
def test_an_allocation_that_fails_empties_the_cache_and_tries_again(symbol):
    assert offload.empty(999, "u1", device=GPU).ptr
    place = PLACES["gpu" if symbol == "cuMemAlloc_v2" else "pinned"]
    with (
        intercepted("cuMemFree_v2") as freed,
        intercepted(symbol, lambda *_: None if freed else driver.CUDA_ERROR_OUT_OF_MEMORY),
    ):
        assert offload.empty(4321, "u1", **place).nbytes == 4321


@pytest.mark.skipif(getattr(sys.flags, "context_aware_warnings", 0), reason="it is another thread's warning")
def test_memory_is_not_reused_if_the_wait_fails_and_a_failed_free_is_a_warning():
    with (
        intercepted("cuModuleUnload", lambda *_: CUDA_ERROR_UNKNOWN, reclaimer_too=True),
        intercepted("cuMemFree_v2", lambda *_: CUDA_ERROR_UNKNOWN, reclaimer_too=True) as freed,
        pytest.warns(RuntimeWarning, match="memory could not be freed: cuMemFree failed") as caught,
    ):
        address = offload.empty(100, "u1", device=GPU).ptr
        assert eventually(lambda: len(caught))
    assert freed[0][0] == address
    assert cuda("cuMemFree_v2", address) == 0


def test_threads_never_get_the_same_memory():
    def work(number):
        for _ in range(150):
            array = offload.empty(64, "u1", **PLACES["pinned" if number % 2 else "gpu"])
            offload.fill(array, number)
            intact.append((offload.to_host(array) == number).all())

    intact, threads = [], [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert intact == [True] * 600


def test_a_reset_of_the_context_is_a_clear_error(run_python):
    script = """
        import os, warnings, machine, numpy as np, offload
        from offload.native import Word
        warnings.simplefilter("ignore")
        there, queue = offload.to_device(np.zeros(1 << 20)), offload.Queue()
        offload.empty(1000, "u1", kind="pinned")
        offload.empty(1000, "u1")
        machine.raw_cuda("cuDevicePrimaryCtxReset_v2", 0)
        for _ in range(2):
            for attempt in (
                lambda: offload.to_host(there),
                lambda: offload.empty(1000, "u1", kind="pinned"),
                lambda: offload.empty(1000, "u1"),
                lambda: queue.fill(there, 1),
            ):
                try:
                    attempt()
                except offload.OffloadError as error:
                    print("context was reset" in str(error))
            machine.raw_cuda("cuDevicePrimaryCtxRetain", Word(), 0)
    """
    assert run_python(script).split() == ["True"] * 8
