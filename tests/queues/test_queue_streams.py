"""Queues beside other libraries' streams and slow kernels."""

import numpy as np
import pytest
from gates import stalled
from libraries import CYCLES
from machine import GPU, PLACES

import offload

SHAPE, BLOCK = (512, 1024), np.s_[:, 100:700]
on_the_host = pytest.mark.parametrize("place", ["host", "pinned"])


def filled(place, value):
    array = offload.empty(SHAPE, "i4", **PLACES[place])
    offload.fill(array, value)
    return array


@pytest.fixture
def torch(torch_on_gpu):
    """With its kernels loaded, which would otherwise wait for the slow one."""
    torch = torch_on_gpu
    torch.cuda._sleep(1)
    torch.zeros(SHAPE, dtype=torch.int32, device="cuda").fill_(1).add_(1).add(1)
    for dst, src in (("gpu", "host"), ("host", "gpu")):
        result = filled(dst, 0)
        offload.Queue(GPU).copy(result[BLOCK], filled(src, 0)[BLOCK]).wait()
    return torch


@on_the_host
def test_a_copy_returns_before_a_slow_kernel_ends(place, torch):
    dst, src = filled("gpu", 0), filled(place, 1)
    with offload.Queue(GPU) as queue:
        with stalled(0):
            torch.cuda._sleep(CYCLES)
            event = queue.copy(dst[BLOCK], src[BLOCK])
            assert not event.done()
        event.wait()
        assert torch.cuda.default_stream().query()
    assert offload.to_host(dst[BLOCK]).all()


@on_the_host
@pytest.mark.parametrize("by_plan", [False, True])
def test_data_from_a_pytorch_side_stream_is_waited_for(by_plan, place, torch):
    result, tensor, side = filled(place, 0), torch.from_dlpack(filled("gpu", 0)), torch.cuda.Stream()
    plan = offload.plan([(result[BLOCK], tensor[BLOCK])])
    with offload.Queue(GPU) as queue, torch.cuda.stream(side), stalled(side.cuda_stream):
        torch.cuda._sleep(CYCLES)
        tensor.fill_(7)
        queue.run(plan) if by_plan else queue.copy(result[BLOCK], tensor[BLOCK])
    assert (result[BLOCK] == 7).all()


@on_the_host
def test_data_from_a_cupy_side_stream_is_waited_for(place, cupy, slow_cupy_fill):
    result, array = filled(place, 0), cupy.asarray(filled("gpu", 0))
    with offload.Queue(GPU) as queue, cupy.cuda.Stream(non_blocking=True) as side, stalled(side.ptr):
        slow_cupy_fill(array, 1024)
        queue.copy2d(src=array, src_pitch=1024, dst=result, dst_pitch=1024, width=1000, height=2)
    assert (result[0, :1000] == 7).all()


def test_a_dropped_pinned_tensor_is_not_reused_too_early(torch):
    dst, src = filled("gpu", 0), torch.full(SHAPE, 5, dtype=torch.int32).pin_memory()
    with offload.Queue(GPU) as queue:
        torch.cuda._sleep(CYCLES)
        queue.copy(dst[BLOCK], src[BLOCK])
        del src
        other = torch.empty(SHAPE, dtype=torch.int32, pin_memory=True)
        other.fill_(9)
    assert (offload.to_host(dst[BLOCK]) == 5).all()


@on_the_host
def test_a_kernel_after_a_barrier_sees_the_data(place, torch):
    src, tensor = filled(place, 3), torch.from_dlpack(filled("gpu", 0))
    slow, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    with offload.Queue(GPU) as uploads, offload.Queue(stream=consumer) as compute:
        with torch.cuda.stream(consumer):
            tensor.add(1)  # so that the allocator has a block for the result
        with torch.cuda.stream(slow):
            torch.cuda._sleep(CYCLES)
            uploaded = uploads.copy(tensor[BLOCK], src[BLOCK])
        compute.barrier(depends_on=[uploaded])
        with torch.cuda.stream(consumer):
            result = tensor.add(1)
    consumer.synchronize()
    assert (result[BLOCK] == 4).all()


@pytest.mark.parametrize("library", ["torch", "torch-default", "cupy", "cupy-per-thread", "numba", "handle"])
def test_a_queue_runs_on_the_callers_stream(library, torch, cupy, numba_cuda):
    side, cupy_stream, numba_stream = (
        torch.cuda.Stream(),
        cupy.cuda.Stream(non_blocking=True),
        numba_cuda.stream(),
    )
    stream, handle = {
        "torch": (side, side.cuda_stream),
        "torch-default": (torch.cuda.default_stream(), 0),
        "cupy": (cupy_stream, cupy_stream.ptr),
        "cupy-per-thread": (cupy.cuda.Stream.ptds, 2),
        "numba": (numba_stream, numba_stream.__cuda_stream__()[1]),
        "handle": (side.cuda_stream, side.cuda_stream),
    }[library]
    result, tensor = filled("pinned", 0), torch.from_dlpack(filled("gpu", 0))
    with offload.Queue(stream=stream, sync_operands=False) as queue, stalled(handle):
        with torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else None):
            torch.cuda._sleep(CYCLES)
            tensor.fill_(7)
        assert not queue.copy(result[BLOCK], tensor[BLOCK]).done()
    assert (result[BLOCK] == 7).all()
