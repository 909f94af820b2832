"""`pin` locks exactly what it is given, for as long as any Pin holds it."""

import gc
import itertools
import mmap
import pickle
import weakref
from multiprocessing import shared_memory

import numpy as np
import pytest
from blocks import random_layout, random_shape
from gates import eventually, new_stream, stalled, unrelated_kernel
from machine import GPU, PLACES, cuda, intercepted, overridden, registered

import offload
from offload.device import registry
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING


def locked(array):
    """For each item, whether the driver has it pinned."""
    memory = registry.target(GPU).memory
    return [bool(memory.reachable_end(array[n:].ctypes.data)) for n in range(len(array))]


def test_pins_nest_and_overlap_in_any_order():
    rng, array, pins = np.random.default_rng(0), np.zeros(40, "V300"), []
    for _ in range(60):
        if pins and rng.random() < 0.45:
            pins.pop(rng.integers(len(pins)))[0].close()
        else:
            start, stop = sorted(rng.integers(0, 41, 2))
            pins.append((offload.pin(array[start:stop]), range(start, stop)))
        now = locked(array)
        assert all(now[n] for _, items in pins for n in items)
    for handle, _ in pins * 2:
        handle.close()
    assert not any(locked(array))


def test_neighbours_in_the_same_page_stay_pageable():
    array = np.zeros(8, "i8")
    with offload.pin(array[2:4]), offload.pin(array[6:4:-1]):
        assert locked(array) == [False, False, True, True, False, True, True, False]


def test_memory_that_others_pinned_stays_theirs():
    array, theirs = np.zeros(16, "V4096"), offload.empty(4, "i4", **PLACES["pinned"])
    with registered(array[5:7]):
        with offload.pin(array), offload.pin(theirs):
            assert all(locked(array))
        assert locked(array) == [5 <= n < 7 for n in range(16)] and all(locked(theirs))


def test_it_keeps_the_array_alive_until_the_last_pin_has_gone():
    array = np.zeros(1000)
    outer, inner, reference = (
        offload.pin(array),
        offload.pin(np.ctypeslib.as_array(np.ctypeslib.as_ctypes(array))),
        weakref.ref(array),
    )
    del array
    outer.close()
    assert reference() is not None
    inner.close()
    gc.collect()
    assert reference() is None


def test_dropping_a_pin_returns_at_once_and_later_copies_do_not_rely_on_it():
    array, there = np.ones((64, 64), "i4"), offload.empty((64, 32), "i4", device=GPU)
    offload.copy(there, array[:, ::2])
    handle = offload.pin(array)
    with unrelated_kernel(), overridden(TUNING, preferred_route=routes.KERNEL):
        assert offload.explain(there, array[:, ::2]).route == "kernel"
        del handle
        assert offload.explain(there, array[:, ::2]).route == "staged"
    assert eventually(lambda: not any(locked(array)))


def test_closing_waits_for_the_copies():
    array, there, stream = np.full(5000, 3), offload.empty(2500, int, device=GPU), new_stream()
    with offload.Queue(GPU) as queue, offload.Queue(stream=stream) as gate, stalled(stream, briefly=True):
        with offload.pin(array):
            event = queue.copy(there, array[::2], depends_on=gate.barrier())
        assert event.done()
    assert (offload.to_host(there) == 3).all()


@pytest.mark.parametrize("is_upload", [True, False])
def test_random_views_of_a_pool_in_pieces(is_upload, route, tiny_thresholds):
    rng, pool, stream = np.random.default_rng(3), np.zeros(1 << 18, "u1"), new_stream()
    borders = [0, *sorted(rng.integers(0, 20_000, 12)), len(pool)]
    pins = [offload.pin(pool[start:stop]) for start, stop in itertools.pairwise(borders)]
    for _ in range(40):
        shape, dtype = random_shape(rng, 200), np.dtype(f"V{rng.choice([4, 40, 100])}")
        nbytes, offset, strides = random_layout(rng, shape, dtype.itemsize)
        if nbytes <= len(pool):
            pool[:] = rng.integers(0, 256, len(pool))
            expected, values = (
                pool.copy(),
                np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape),
            )
            view, there = (
                np.ndarray(shape, dtype, pool, offset, strides),
                offload.to_device(values, device=GPU),
            )
            offload.copy(*((there, view) if is_upload else (view, there)), stream=stream)
            assert cuda("cuStreamSynchronize", stream) == 0
            if not is_upload:
                np.ndarray(shape, dtype, expected, offset, strides)[...] = values
            assert offload.to_host(there).tobytes() == view.tobytes() and np.array_equal(pool, expected)
    for handle in pins:
        handle.close()


def test_a_pool_in_pieces_stays_on_the_copy_engine():
    pool, there = np.ones((8, 64, 1024), "u1"), offload.empty((8, 60, 1000), "u1", device=GPU)
    with (
        offload.pin(pool.reshape(-1)[:200_003]),
        offload.pin(pool),
        overridden(TUNING, preferred_route=routes.AUTO),
        intercepted("cuLaunchKernel") as launches,
        intercepted("cuMemcpy3DAsync_v2") as volumes,
    ):
        offload.copy(there, pool[:, :60, :1000])
    assert (len(launches), len(volumes)) == (0, 2) and offload.to_host(there).all()


def test_shared_and_read_only_memory():
    shared = shared_memory.SharedMemory(create=True, size=8192)
    frozen = np.frombuffer(mmap.mmap(-1, 8192, prot=mmap.PROT_READ), "V4096")
    with offload.pin(shared.buf), offload.pin(frozen):
        assert all(locked(np.frombuffer(shared.buf, "V4096")) + locked(frozen))
        assert not offload.to_host(offload.to_device(frozen.view("u1"), device=GPU)).any()
    shared.close()
    shared.unlink()


def test_a_failure_leaves_nothing_pinned():
    array, answers = np.zeros(10, "V4096"), iter([None, 2])
    with offload.pin(array[4:6]):
        with (
            intercepted("cuMemHostRegister_v2", lambda *_: next(answers)),
            pytest.raises(MemoryError, match="pin: "),
        ):
            offload.pin(array)
        assert locked(array) == [4 <= n < 6 for n in range(10)]


def test_bad_arguments():
    with pytest.raises(ValueError, match="only host memory"):
        offload.pin(offload.empty(3, "u1", device=GPU))
    with pytest.raises(TypeError, match="not an array"):
        offload.pin([1, 2])
    with offload.pin(np.zeros(0)) as handle, pytest.raises(TypeError, match="pickled"):
        pickle.dumps(handle)


def test_without_a_gpu_it_only_checks(run_python):
    script = """
        import numpy as np, offload
        with offload.pin(a := np.ones(3)):
            print(offload.to_host(a).sum())
    """
    assert run_python(script, OMP_TARGET_OFFLOAD="disabled") == "3.0"
