"""Nothing that we do spoils somebody's graph capture."""

import concurrent.futures
import time

import numpy as np
import pytest
from gates import eventually, new_stream, stalled
from graphs import capturing
from machine import GPU, PLACES, cuda, needs_gpu

import offload
from offload.device import cache

SHAPE = (300, 700)


def filled(place, value):
    array = offload.empty(SHAPE, "u1", **PLACES[place])
    offload.fill(array, value)
    return array


def drop_arrays():
    for place in ("gpu", "pinned", "managed"):
        getattr(filled(place, 1), "ptr", None)
    assert eventually(lambda: not cache.CACHE.unsettled.length and not cache.CACHE.surplus.length)
    offload.trim()


def copy_every_way(copier=offload):
    host, pinned, gpu, result = filled("host", 7), filled("pinned", 0), filled("gpu", 0), filled("host", 0)
    copier.copy(gpu, host)
    copier.copy(gpu[1:], gpu[:-1])
    copier.copy(pinned[:, ::2], gpu[:, ::2])
    copier.copy(gpu[:, 1::2], pinned[:, ::2])
    copier.copy(result, gpu)
    assert (offload.to_host(result) == 7).all()


def use_a_queue():
    with offload.Queue(GPU) as queue:
        copy_every_way(queue)


def use_openmp():
    address, result = offload.omp_target_alloc(8, GPU), np.zeros(8, "u1")
    offload.omp_target_memset_async(address, 5, 8, GPU)
    assert offload.omp_target_memcpy(result, address, 8, 0, 0, -1, GPU) == 0
    offload.taskwait()
    offload.omp_target_free(address, GPU)
    with offload.target_data(tofrom=[result], device=GPU):
        offload.omp_target_memset(offload.omp_get_mapped_ptr(result, GPU), 6, 4, GPU)
    assert result.tolist() == [6] * 4 + [5] * 4


JOBS = [drop_arrays, copy_every_way, use_a_queue, use_openmp]


@pytest.mark.parametrize("is_blocking", [False, True], ids=["non-blocking", "blocking"])
@pytest.mark.parametrize("is_other_thread", [False, True], ids=["same thread", "other thread"])
@pytest.mark.parametrize("job", JOBS)
def test_a_capture_survives(job, is_other_thread, is_blocking):
    with concurrent.futures.ThreadPoolExecutor(1) as thread, capturing(new_stream(is_blocking)):
        thread.submit(job).result() if is_other_thread else job()


@pytest.mark.parametrize("symbol", ["cuCtxSynchronize", "cuStreamSynchronize"])
def test_these_calls_would_spoil_it(symbol):
    arguments = [new_stream()] if symbol == "cuStreamSynchronize" else []
    with pytest.raises(AssertionError, match="spoilt"), capturing(new_stream()):
        filled("gpu", 0)  # and it leaves the thread's capture mode as it was
        cuda(symbol, *arguments)


def test_a_copy_that_nobody_waited_for_succeeds_during_a_capture():
    dst, src, stream = filled("gpu", 0), filled("pinned", 4), new_stream()
    with offload.Queue(GPU) as queue:
        queue.copy(dst, src)
        with capturing(stream):
            time.sleep(0.1)  # the reaper asks about it meanwhile
    assert (offload.to_host(dst) == 4).all()


@pytest.mark.parametrize("is_queued", [False, True])
def test_the_default_stream_is_followed_though_a_capture_forbids_its_use(is_queued):
    src, result, stream = filled("gpu", 1), filled("host", 0), new_stream(is_blocking=True)
    with offload.Queue(GPU) as queue, stalled(0, briefly=True):
        cuda("cuMemsetD8Async", src.ptr, 2, src.nbytes, 0)
        with capturing(stream):
            queue.copy(result, src).wait() if is_queued else offload.copy(result, src)
    assert (result == 2).all()


@needs_gpu
@pytest.mark.parametrize("job", JOBS)
def test_a_pytorch_graph_replays(job, torch_on_gpu):
    torch = torch_on_gpu
    counter, graph, dropped = (
        torch.zeros(1, device="cuda").add_(0),
        torch.cuda.CUDAGraph(),
        filled("pinned", 0),
    )
    with concurrent.futures.ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        counter.add_(1)
        del dropped
        thread.submit(job).result()
    graph.replay()
    graph.replay()
    assert counter.item() == 2
