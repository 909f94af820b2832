"""`stream=`: ordered on that stream alone, with no wait where the memory allows, and holding its operands."""

import gc
import itertools
import sys
import threading
import weakref

import numpy as np
import pytest
from blocks import mirrored_array, random_dtype, random_shape, random_views
from gates import eventually, new_stream, stalled
from libraries import CYCLES
from machine import GPU, PLACES, cuda, intercepted, needs_gpu

import offload
from offload.inflight import reaper
from offload.native.cpython import TEMPORARY_REFERENCES

DIRECTIONS = [("gpu", "pinned"), ("pinned", "gpu"), ("gpu", "gpu")]


def finish(stream):
    assert cuda("cuStreamSynchronize", stream) == 0


def filled(place, value):
    array = offload.empty((64, 300), "i4", **PLACES[place])
    offload.fill(array, value)
    return array


@pytest.fixture
def stream():
    """Its first use loads kernels, which would wait for a gate."""
    stream, array = new_stream(), filled("gpu", 0)
    offload.fill(array, 0, stream=stream)
    yield stream
    finish(stream)


@pytest.mark.parametrize(
    ("dst_place", "src_place"),
    [*DIRECTIONS, ("gpu", "host"), ("host", "gpu"), ("host", "host"), ("opaque", "gpu")],
)
def test_random_views(dst_place, src_place, stream, tiny_thresholds):
    rng = np.random.default_rng(8)
    for _ in range(50):
        shape, dtype = random_shape(rng, 5000 if dst_place != "opaque" else 50), random_dtype(rng)
        memory, dst, expected_dst = random_views(rng, dst_place, shape, dtype)
        _, src, expected_src = random_views(rng, src_place, shape, dtype, may_broadcast=True)
        assert offload.copy(dst, src, stream=stream) is None
        expected_dst[...] = expected_src
        memory.check()  # a blocking call follows our own work on the same bytes


@pytest.mark.parametrize(("dst_place", "src_place"), DIRECTIONS)
@pytest.mark.parametrize("is_default", [False, True])
def test_every_call_returns_behind_a_kernel(dst_place, src_place, is_default, stream):
    memory, dst, expected = mirrored_array(dst_place, (90, 40_000), "u1")
    _, src, values = mirrored_array(src_place, (90, 40_000), "u1")
    plan, index = offload.plan([(dst[0], src[1]), (dst[1, ::2], src[0, ::2])]), np.arange(89, 9, -2)
    stream = 0 if is_default else stream
    with stalled(stream):
        offload.copy(dst[2:6, 7:], src[:4, :-7], stream=stream)
        offload.fill(dst[6:9, 5:], 3, stream=stream) if dst_place == "gpu" else dst[6:9, 5:].fill(3)
        offload.copy_indexed(dst, src, dst_index=index, src_index=index - 3, stream=stream)
        plan(stream=stream)
    finish(stream)
    expected[2:6, 7:], expected[6:9, 5:], expected[index] = values[:4, :-7], 3, values[index - 3]
    expected[0], expected[1, ::2] = values[1], values[0, ::2]
    memory.check()


@pytest.mark.parametrize("place", ["pinned", "host"])
def test_it_follows_that_stream_and_no_other(place, stream):
    result, src = filled(place, 0), filled("gpu", 1)
    offload.copy(result, src)
    with stalled(0), stalled(stream, briefly=True):
        assert cuda("cuMemsetD8Async", src.ptr, 0, src.nbytes, stream) == 0
        offload.copy(result, src, stream=stream)
        finish(stream)
    finish(0)
    assert not result.any()


def test_operands_are_held_until_the_copy_is_over(stream):
    dst, src, other = filled("gpu", 0), filled("pinned", 5), new_stream()
    brief = filled("pinned", 0)
    references = weakref.ref(src), weakref.ref(brief)
    with stalled(stream):
        offload.copy(dst, src, stream=stream)
        offload.copy(filled("gpu", 0)[:], brief, stream=other)
        del src, brief
        assert eventually(lambda: references[1]() is None)
        gc.collect()
        assert references[0]() is not None
    assert eventually(lambda: references[0]() is None)
    assert (offload.to_host(dst) == 5).all()


def test_a_long_line_lets_go_of_just_those_that_have_ended(stream):
    dst, sources = filled("gpu", 0), [filled("pinned", n) for n in range(70)]
    references = [weakref.ref(each) for each in sources]
    for _ in range(37):
        offload.copy(dst, sources.pop(0), stream=stream)
    with stalled(stream):
        while sources:
            offload.copy(dst, sources.pop(0), stream=stream)
        assert eventually(lambda: references[36]() is None)
        assert [each() is None for each in references] == [n < 37 for n in range(70)]
    assert eventually(lambda: not any(each() is not None for each in references))


def test_the_stream_may_be_destroyed_at_once(stream):
    dst, src, doomed = filled("gpu", 0), filled("pinned", 5), new_stream()
    offload.copy(dst, src, stream=doomed)
    assert cuda("cuStreamDestroy_v2", doomed) == 0
    assert (offload.to_host(dst) == 5).all()


def test_threads_share_nothing_but_the_list(stream):
    results, src = (
        [filled("pinned", 0) for _ in range(4)],
        offload.to_device(np.arange(64, dtype="i4"), device=GPU),
    )

    def work(result):
        own = new_stream()
        for row in range(64):
            offload.copy(result[row], src[row : row + 1], stream=own)
        finish(own)

    threads = [threading.Thread(target=work, args=(each,)) for each in results]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert all((each == np.arange(64)[:, None]).all() for each in results)


def test_each_librarys_stream(torch_on_gpu, cupy, numba_cuda, stream):
    dst, src = torch_on_gpu.from_dlpack(filled("gpu", 0)), filled("pinned", 0)
    streams = torch_on_gpu.cuda.Stream(), cupy.cuda.Stream(), numba_cuda.stream(), cupy.cuda.Stream.ptds
    for value, each in enumerate((*streams, torch_on_gpu.cuda.default_stream()) * 2):
        src[:] = value
        offload.copy(dst, src, stream=each)
        assert (offload.to_host(dst) == value).all()


@pytest.mark.parametrize(
    ("given", "error"), [("0", TypeError), (True, TypeError), (0x5000, ValueError), (-4, ValueError)]
)
@pytest.mark.parametrize("place", ["gpu", "host"])
def test_a_bad_stream_moves_nothing(given, error, place):
    array = filled(place, 1)
    with pytest.raises(error, match=r"fill: .*stream"):
        offload.fill(array, 2, stream=given)
    assert (offload.to_host(array) == 1).all()


def test_a_failure_at_the_launch_is_raised(stream):
    array = filled("gpu", 0)
    with (
        intercepted("cuLaunchKernel", lambda *_: 999),
        intercepted("cuMemcpy2DAsync_v2", lambda *_: 999),
        pytest.raises(offload.OffloadError, match=r"copy: cu\w+ failed with CUDA_ERROR_UNKNOWN"),
    ):
        offload.copy(array[:9, ::2], array[9:18, ::2], stream=stream)
    offload.fill(array, 4, stream=stream)
    assert (offload.to_host(array) == 4).all()


def test_a_later_failure_is_a_warning(stream, recwarn):
    array = filled("gpu", 0)
    reaper.finish_everything()
    with intercepted("cuEventQuery", lambda *_: 999):
        offload.fill(array, 1, stream=stream)
        assert eventually(lambda: recwarn.list)
    assert "nobody waited for queued work that failed: fill" in str(recwarn.pop(RuntimeWarning).message)


@needs_gpu
@pytest.mark.parametrize("is_handle", [False, True])
def test_a_storage_that_is_resized_keeps_its_bytes_for_the_copy(is_handle, torch_on_gpu, stream):
    torch, result = torch_on_gpu, filled("pinned", 0)
    src, side = torch.full((64, 300), 5, dtype=torch.int32, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(CYCLES)
    offload.copy(result, src, stream=side.cuda_stream if is_handle else side)
    src.untyped_storage().resize_(0)
    others = [torch.full((64, 300), 9, dtype=torch.int32, device="cuda") for _ in range(8)]
    side.synchronize()
    assert (result == 5).all() and others


def test_no_reference_is_lost_or_kept(torch_on_gpu, cupy, stream):
    ours, pinned, side = filled("gpu", 0), filled("pinned", 1), torch_on_gpu.cuda.Stream()
    arrays = ours, pinned, torch_on_gpu.from_dlpack(filled("gpu", 0)), cupy.asarray(filled("gpu", 0))

    def references_after(rounds):
        for _ in range(rounds):
            for dst, src in itertools.permutations(arrays, 2):
                offload.copy(dst, src, stream=side)
                with pytest.raises(ValueError, match="shape"):
                    offload.copy(dst, src[:3], stream=side)
                with pytest.raises(ValueError, match="handle"):
                    offload.copy(dst, src, stream=0x5000)
        reaper.finish_everything()
        gc.collect()
        return [sys.getrefcount(each) for each in (*arrays, side)]

    assert references_after(1) == references_after(4)


@pytest.mark.skipif(not TEMPORARY_REFERENCES, reason="a temporary cannot be told from a variable")
def test_a_temporary_destination_is_refused(stream):
    host, src = np.zeros((64, 300), "i4"), filled("gpu", 1)
    for call in (
        lambda: offload.copy(host[[0, 2]], src[:2], stream=stream),
        lambda: offload.fill(host[[0, 2]], 1, stream=stream),
        lambda: offload.copy_indexed(host[[0, 2]], src, src_index=[4, 1], stream=stream),
    ):
        with pytest.raises(ValueError, match="temporary"):
            call()


def test_exit_waits_for_the_copies(run_python):
    script = """
        import atexit
        atexit.register(lambda: print(result.sum()))  # before offload's, so it runs after
        import machine, gates, numpy as np, offload
        result, stream = offload.empty(5, "i4", kind="pinned"), gates.new_stream()
        src = offload.to_device(np.ones(5, "i4"))
        offload.copy(result, src, stream=stream)
    """
    assert run_python(script) == "5"


def test_host_tensors_do_not_start_cuda_in_pytorch(run_python):
    pytest.importorskip("torch")
    script = """
        import machine, gates, offload, torch
        there, first, second = offload.empty(5, "f4"), torch.zeros(5), torch.zeros(5)
        with offload.Queue() as queue:
            queue.copy(there, torch.ones(5))
            queue.copy(first, there)
        with offload.pin(second):
            offload.copy(second, there, stream=gates.new_stream())
        print(int(first.sum() + second.sum()), torch.cuda.is_initialized())
    """
    assert run_python(script) == "10 False"
