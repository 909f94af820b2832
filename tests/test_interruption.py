"""Ctrl-C at any moment arrives as KeyboardInterrupt, and leaves everything usable."""

import _thread
import itertools
import linecache
import sys
import threading

import numpy as np
import pytest
from gates import stalled
from machine import DEVICES, FAKE, GPU

import offload
from offload.native import finaliser, prepare_finalisers

# It sends a signal at a random moment of each loop over `step()`, and says what went wrong, if anything.
_STORM = """
    import collections, gc, random, signal, sys, time, machine, numba, numpy as np, offload
    from offload.native import Word
    sys.stderr, faults, rng = sys.stdout, collections.Counter(), random.Random(0)
    device, a, b = machine.DEVICES[sys.argv[1]], np.zeros(64), np.ones(64)
    there, queue = offload.to_device(a, device=device), offload.Queue(device)

    def mapping():
        with offload.target_data(tofrom=[a], to=[b], device=device):
            with offload.target_data(to=[a[:9]], device=device):
                offload.copy(offload.mapped(a, device), offload.mapped(b, device))

    def queues():
        queue.copy(there, b, depends_on=offload.Queue(device).fill(there, 2)).wait()
        offload.omp_target_memcpy_async(a, there, 8, 0, 0, -1, device, 1, [offload.depobj("out", a)])
        offload.taskwait()

    def arrays():
        offload.plan([(offload.to_device(b, device=device), a)])()
        offload.omp_target_memcpy(a, a, 8, 8, 0, -1, 99)

    def batches():
        layers = list(offload.to_device({"a": a, "b": b}, device=device).values())
        offload.copy_many(layers, [memoryview(b), a])
        offload.copy_indexed(layers, [a, b], dst_index=[1, 0], src_index=index)
        queue.copy_rects(there, b, volume=[2], dst_offsets=[[0], [3]], src_offsets=index[:, None]).wait()

    @numba.njit
    def queue_items(queue, there, a, b):
        for place in range(8):
            event = queue.copy(there[place : place + 1], b[place : place + 1])
        queue.copy_many((a[:2], a[2:4]), (there[:2], there[2:4]), depends_on=event)
        offload.copy(a[8:], there[8:])

    def compiled():
        queue_items(queue, there, a, b)

    index = offload.to_device(np.array([5, 2]), device=device)
    step = globals()[sys.argv[2]]
    step()
    began = time.perf_counter()
    step()
    duration, context = time.perf_counter() - began, Word()
    gc.collect()  # numba leaves garbage with finalisers in Python, which would swallow a signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(400):
        try:
            deadline = time.monotonic() + 2
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + 2 * duration * rng.random())
            while time.monotonic() < deadline:
                step()
            faults["lost"] += 1
        except KeyboardInterrupt:
            faults["mapped"] += sum(offload.omp_target_is_present(each, device) for each in (a, b))
        machine.raw_cuda("cuCtxGetCurrent", context)
        faults["context"] += context.value != 0
    step()
    print(dict(+faults))
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="a signal can make its `with` keep a lock")
@pytest.mark.parametrize("step", ["mapping", "queues", "arrays", "batches", "compiled"])
@pytest.mark.parametrize("place", ["host-device", "gpu"])
def test_a_storm_of_signals(run_python, place, step):
    if place == "gpu" and FAKE:
        pytest.skip("the fake driver is Python too, and would itself be interrupted")
    assert run_python(_STORM, place, step) == "{}"


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_interruption_at_each_line_of_a_construct_leaves_the_count_as_it_was(is_nested):
    array, device = np.zeros(8), DEVICES["host-device"]

    def block():
        with offload.target_data(tofrom=[array], device=device):
            pass

    def interrupt(frame, event, _):
        if "/mapping/" not in frame.f_code.co_filename:
            return None
        # Python runs no handler as a function returns, nor between a `with` block's end and its C `__exit__`.
        is_with = "with " in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event != "return" and not is_with and next(steps) == doomed:
            raise KeyboardInterrupt
        return interrupt

    block()
    for doomed in itertools.count():
        steps, tracer = itertools.count(), sys.gettrace()
        offload.target_enter_data(to=[array] * is_nested, device=device)
        try:
            sys.settrace(interrupt)
            block()
            break
        except KeyboardInterrupt:
            assert offload.omp_target_is_present(array, device) == is_nested
        finally:
            sys.settrace(tracer)
            offload.target_exit_data(release=[array], device=device)
        assert not offload.omp_target_is_present(array, device), doomed
    assert doomed > 50


def test_a_finaliser_finishes_its_work_and_passes_the_interruption_on():
    tries = []

    class Resource:
        @finaliser
        def __del__(self):
            tries.append(len(tries))
            if tries == [0]:
                raise KeyboardInterrupt

    prepare_finalisers()
    with pytest.raises(KeyboardInterrupt):
        Resource()
        for _ in range(1000):
            pass
    assert tries == [0, 1]


@pytest.mark.skipif(FAKE is not None, reason="the signal could land inside the fake driver")
def test_a_wait_for_a_small_copy_behind_a_kernel_can_be_interrupted():
    there, result = offload.to_device(np.arange(8), device=GPU), np.zeros(8, int)
    with offload.Queue(GPU) as queue:
        queue.copy(result, there).wait()
        with stalled(0), pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, _thread.interrupt_main).start()
            queue.copy(result, there[::-1]).wait()
    assert result[0] == 7
