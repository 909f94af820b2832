"""Timeouts, and other libraries' events."""

import numpy as np
import pytest
from gates import new_stream, stalled, stalled_plugin
from graphs import ForeignEvent
from libraries import CYCLES
from machine import GPU, PLACES, cuda, needs_gpu

import offload


@pytest.mark.parametrize("place", ["gpu", "opaque"])
@pytest.mark.parametrize("timeout", [0, -1, 0.02])
def test_a_timeout_leaves_the_operation_running(place, timeout):
    array = offload.empty(9, "u1", **PLACES[place])
    with offload.Queue(array.device) as queue:
        queue.wait(timeout=timeout)
        with stalled(0) if place == "gpu" else stalled_plugin():
            event = queue.fill(array, 3)
            for waiter in (event, queue):
                with pytest.raises(TimeoutError, match="fill: not complete"):
                    waiter.wait(timeout=timeout)
            with pytest.raises(ValueError, match="NaN"):
                event.wait(timeout=float("nan"))
        event.wait(timeout=10)
        event.wait(timeout=0)
    assert offload.to_host(array).tolist() == [3] * 9


@pytest.mark.parametrize("kind", ["host", "private", "caller's"])
@pytest.mark.parametrize("place", ["host", "pinned"])
def test_a_foreign_event_is_followed_as_it_was_at_the_call(kind, place):
    src, result = offload.to_device(np.zeros(64, "u1"), device=GPU), offload.empty(64, "u1", **PLACES[place])
    producer, idle = new_stream(), new_stream()
    options = {"host": {"device": -1}, "private": {"device": GPU}, "caller's": {"stream": new_stream()}}[kind]
    with offload.Queue(**options, sync_operands=False) as queue, stalled(producer, briefly=True):
        assert cuda("cuMemsetD8Async", src.ptr, 7, 64, producer) == 0
        event = ForeignEvent(producer)
        copied = queue.copy(result, src, depends_on=[event, queue.barrier()])
        assert cuda("cuEventRecord", event.ptr, idle) == cuda("cuEventDestroy_v2", event.ptr) == 0
        copied.wait()
    assert (result == 7).all()


def test_a_foreign_event_holds_up_neither_the_caller_nor_earlier_work():
    array, producer = offload.empty(1 << 20, "u1", device=GPU), new_stream()
    with offload.Queue(GPU, sync_operands=False) as queue:
        queue.copy(array, np.zeros(1 << 20, "u1"), depends_on=ForeignEvent(producer)).wait()
        with stalled(producer):
            earlier = queue.copy(array, np.ones(1 << 20, "u1"))
            later = queue.fill(array, 2, depends_on=ForeignEvent(producer))
            earlier.wait()
            assert not later.done()


@pytest.mark.parametrize("given", [5, "event", np.zeros(2), offload.Queue(-1)])
def test_anything_else_is_refused(given):
    with offload.Queue(GPU) as queue, pytest.raises(TypeError, match="depends_on holds"):
        queue.barrier(depends_on=given)


@needs_gpu
@pytest.mark.parametrize("library", ["torch", "torch-generic", "cupy", "numba"])
def test_each_librarys_event(library, torch_on_gpu, cupy, numba_cuda):
    torch = torch_on_gpu
    src, result, side = torch.zeros(8, device="cuda"), np.zeros(8, "f4"), torch.cuda.Stream()
    event, stream = {
        "torch": lambda: (torch.cuda.Event(), side),
        "torch-generic": lambda: (torch.Event("cuda"), side),
        "cupy": lambda: (cupy.cuda.Event(), cupy.cuda.ExternalStream(side.cuda_stream)),
        "numba": lambda: (numba_cuda.event(), numba_cuda.external_stream(side.cuda_stream)),
    }[library]()
    with offload.Queue(GPU, sync_operands=False) as queue:
        queue.barrier(depends_on=event).wait()  # it has never been recorded
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(CYCLES)
            src.fill_(7)
        event.record(stream)
        queue.copy(result, src, depends_on=event)
    assert (result == 7).all()
