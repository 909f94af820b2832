"""Queues: results, order, lifetimes and failures."""

import concurrent.futures
import gc
import itertools
import time
import warnings
import weakref

import numpy as np
import pytest
from blocks import mirrored_array, random_dtype, random_shape, random_views
from exporters import Exporter
from gates import eventually, failing_copy, new_stream, stalled, stalled_plugin
from machine import FAKE, GPU, GPUS, PLACES, cuda, intercepted, overridden

import offload
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING

CUDA_ERROR_UNKNOWN = 999
QUEUES = {
    "host": lambda: offload.Queue(-1),
    "gpu": lambda: offload.Queue(GPU),
    "callers-stream": lambda: offload.Queue(stream=new_stream()),
}


def filled(place, value, shape=(64, 96)):
    array = offload.empty(shape, "u1", **PLACES[place])
    offload.fill(array, value)
    return array


def holds(array, value):
    return (offload.to_host(array) == value).all()


@pytest.mark.parametrize("kind", QUEUES)
@pytest.mark.parametrize("seed", range(3))
def test_a_block_passes_through_random_places_in_order(seed, kind, route, tiny_thresholds):
    rng = np.random.default_rng(seed)
    for _ in range(4):
        shape, dtype = random_shape(rng, 1500), random_dtype(rng)
        places = rng.choice([*PLACES, *["gpu", "pinned"] * 4], 8)
        stops = [random_views(rng, place, shape, dtype) for place in places]
        with QUEUES[kind]() as queue:
            for (_, src, expected_src), (_, dst, expected_dst) in itertools.pairwise(stops):
                queue.copy(dst, src)
                expected_dst[...] = expected_src
        for memory, _, _ in stops:
            memory.check()


@pytest.mark.parametrize("kind", QUEUES)
@pytest.mark.parametrize(
    ("dst_place", "src_place"), [("gpu", "host"), ("pinned", "gpu"), ("host-device", "gpu")]
)
@pytest.mark.parametrize(("pages", "items"), [(3, 10), (700, 10)])
def test_pages_plans_fills_and_overlap(pages, items, dst_place, src_place, kind):
    memory, dst, expected = mirrored_array(dst_place, (2 * pages, items), "i2")
    _, src, expected_src = mirrored_array(src_place, (pages, items), "i2")
    index, colour = np.random.default_rng(0).permutation(2 * pages)[:pages], np.array([1, 2], "i2")
    plan = offload.plan([(dst[:2, 1:3], src[1:3, :2]), (dst[3:5, 4:], dst[3:5, :-4])])
    with QUEUES[kind]() as queue:
        queue.copy_indexed(dst, src, dst_index=index)
        expected[index] = expected_src
        queue.run(plan)
        expected[:2, 1:3], expected[3:5, 4:] = expected_src[1:3, :2], expected[3:5, :-4].copy()
        queue.fill(dst[:, 7], 5)
        queue.fill(dst[::2, :2], colour)
        expected[:, 7], expected[::2, :2] = 5, colour
        queue.copy(dst[1:], dst[:-1])
        expected[1:] = expected[:-1].copy()
    memory.check()


def test_the_gaps_between_fields_are_left_alone():
    records = offload.to_device(np.zeros(4, "i4,i4,i4"), device=GPU)
    outer = np.ones(4, records.dtype)[["f0", "f2"]]
    with offload.Queue(GPU) as queue:
        queue.copy(records.view(outer.dtype), outer)
    assert offload.to_host(records).tolist() == [(1, 0, 1)] * 4


def test_values_and_indices_are_read_at_once():
    dst, value, index = filled("opaque", 0, (3, 2)), np.array([1, 2], "u1"), np.array([2])
    with offload.Queue(dst.device) as queue, stalled_plugin():
        queue.fill(dst, 9)
        queue.fill(dst[0], value)
        queue.fill2d(dst[1], 1, value, 1, 1)
        queue.copy_indexed(dst, np.array([[3, 4]], "u1"), dst_index=index)
        value[:], index[:] = 0, 0
    assert offload.to_host(dst).tolist() == [[1, 2], [1, 2], [3, 4]]


@pytest.mark.parametrize("columns", [np.s_[:], np.s_[:40], np.s_[::3]])
@pytest.mark.parametrize(
    ("dst_place", "src_place"), [("gpu", "host"), ("gpu", "pinned"), ("host", "gpu"), ("gpu", "gpu")]
)
def test_a_copy_returns_before_its_operands_stream_gets_to_it(dst_place, src_place, columns, route):
    dst, src, stream = filled(dst_place, 0), filled(src_place, 1), new_stream()
    produced = src if src_place == "gpu" else dst
    operands = [
        Exporter(each[:, columns], stream=stream) if each is produced else each[:, columns]
        for each in (dst, src)
    ]
    with offload.Queue(GPU) as queue, stalled(stream):
        cuda("cuMemsetD8Async", produced.ptr, 2, produced.nbytes, stream)
        event = queue.copy(*operands)
        time.sleep(0.02)
        assert not event.done()
    assert event.done()
    assert holds(dst[:, columns], 2 if produced is src else 1)


@pytest.mark.parametrize("dst_place", ["host", "pinned"])
def test_the_default_stream_is_followed_as_it_was_at_the_call(dst_place, route):
    dst, src = filled(dst_place, 0), filled("gpu", 1)
    with offload.Queue(GPU) as queue, offload.Queue(GPU, sync_operands=False) as heedless:
        with stalled(0):
            cuda("cuMemsetD8Async", src.ptr, 2, src.nbytes, 0)
            heedless.copy(dst[:, :50], src[:, :50]).wait()
            assert (dst[:, :50] == 1).all()
            event = queue.copy(dst[:, :50], src[:, :50])
        with stalled(0):
            event.wait()
        cuda("cuStreamSynchronize", 0)
    assert (dst[:, :50] == 2).all()


def test_pinned_memory_never_blocks_on_a_callers_stream(route, tiny_thresholds):
    memory, dst, expected = mirrored_array("gpu", (64, 64), "u1")
    _, src, expected_src = mirrored_array("pinned", (64, 64), "u1")
    stream, index = new_stream(), np.arange(64)[::-1]
    with offload.Queue(stream=stream) as queue:
        queue.copy(dst, src.T)  # loading a kernel may wait
        queue.copy_indexed(dst, src, dst_index=index).wait()
        with stalled(stream):
            for _ in range(3):
                queue.copy_indexed(dst, src, dst_index=index)
            queue.copy(dst[:, ::2], src.T[:, ::2])
            assert not queue.copy(dst[:, 1], src[:, 5]).done()
    expected[index], expected[:, ::2], expected[:, 1] = (
        expected_src,
        expected_src.T[:, ::2],
        expected_src[:, 5],
    )
    memory.check()


@pytest.mark.parametrize("host_place", ["host", "pinned"])
def test_barriers_order_a_callers_kernels_both_ways(host_place):
    src, there, back, result = (
        filled(host_place, 7),
        filled("gpu", 0),
        filled("gpu", 0),
        filled(host_place, 0),
    )
    stream, slow = new_stream(), new_stream()
    with offload.Queue(GPU) as up, offload.Queue(stream=stream) as compute, offload.Queue(GPU) as down:
        with stalled(slow):
            uploaded = up.copy(there, src, depends_on=offload.Queue(stream=slow).barrier())
        compute.barrier(depends_on=[uploaded])
        with stalled(stream):
            cuda("cuMemcpyAsync", back.ptr, there.ptr, there.nbytes, stream)
            downloaded = down.copy(result, back, depends_on=[compute.barrier()])
        downloaded.wait()
        assert (result == 7).all()


def test_threads_work_is_complete_on_return_on_a_callers_stream():
    dst, src, stream = filled("host", 0), filled("gpu", 1), new_stream()
    with offload.Queue(stream=stream) as queue:
        cuda("cuMemsetD8Async", src.ptr, 2, src.nbytes, stream)
        queue.copy(dst, src)
        assert (dst == 2).all()


def test_very_many_tight_rows_go_to_threads_even_on_a_callers_stream():
    _, dst, expected = mirrored_array("pinned", (1 << 20, 4), "u1")
    _, src, expected_src = mirrored_array("gpu", (1 << 20, 3), "u1")
    expected[:, :3] = expected_src
    with overridden(TUNING, preferred_route=routes.AUTO), QUEUES["callers-stream"]() as queue:
        queue.copy(dst[:, :3], src)
        assert np.array_equal(dst, expected)


def test_a_waiting_queue_holds_up_no_other_copy():
    dst, src, stream = filled("gpu", 0, (2, 1 << 18)), filled("host", 1, 1 << 18), new_stream()
    offload.copy(dst[0], src)
    with offload.Queue(GPU) as waiting, offload.Queue(GPU) as other, stalled(stream):
        waiting.copy(dst[0], src, depends_on=offload.Queue(stream=stream).barrier())
        other.copy(dst[1], src).wait()
        assert holds(dst[1], 1)


@pytest.mark.parametrize("place", ["host", "pinned", "gpu"])
def test_operands_live_until_completion_and_no_longer(place):
    dst, src, stream = filled("gpu", 0), filled(place, 5), new_stream()
    queue, watch = offload.Queue(GPU), weakref.ref(src)
    with stalled(stream):
        queue.copy(dst, src, depends_on=offload.Queue(stream=stream).barrier())
        del src, queue
        time.sleep(0.05)
        assert watch() is not None
    assert eventually(lambda: watch() is None)
    assert holds(dst, 5)


def test_an_event_keeps_no_operand():
    src = filled("pinned", 5)
    queue, watch = offload.Queue(GPU), weakref.ref(src)
    event = queue.copy(filled("gpu", 0), src)
    del src
    event.wait()
    assert eventually(lambda: watch() is None)


def test_a_failure_cancels_what_follows_or_depends_on_it():
    broken, after, dependent, free = (
        filled("opaque", 1),
        filled("host", 0),
        filled("gpu", 0),
        filled("gpu", 0),
    )
    queue, other = offload.Queue(broken.device), offload.Queue(GPU)
    with failing_copy(queue, broken) as failed:
        follower = queue.fill(after, 1)
        other.fill(free, 1)
        depender = other.fill(dependent, 1, depends_on=[follower])
    late = queue.fill(after, 2)
    for event, message in (
        (failed, r"^fill: the opaque plugin failed: OSError\('the cable"),
        (follower, "cancelled.*the cable"),
        (late, "cancelled.*the cable"),
        (depender, "cancelled, because work that it depends on.*the cable"),
        (failed, "the cable"),
        (queue, "^fill: the opaque plugin"),
        (other, "depends on"),
    ):
        with pytest.raises(offload.OffloadError, match=message):
            event.wait()
    assert list(map(holds, (after, dependent, free), (0, 0, 1))) == [True] * 3
    with queue, other:
        queue.fill(after, 3, depends_on=other.fill(dependent, 3))
    assert holds(after, 3)


def test_closing_raises_only_a_failure_that_is_news():
    broken = filled("opaque", 1)
    with (
        pytest.raises(offload.OffloadError, match="the cable"),
        offload.Queue(-1) as queue,
        failing_copy(queue, broken),
    ):
        pass
    queue.close()
    with pytest.raises(ValueError, match="closed"):
        queue.barrier()
    with offload.Queue(-1) as queue:
        with failing_copy(queue, broken) as event:
            pass
        with pytest.raises(offload.OffloadError):
            event.wait()


def test_a_failure_that_nobody_waits_for_is_warned_about():
    broken = filled("opaque", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with failing_copy(offload.Queue(-1), broken):
            pass
        gc.collect()
        assert eventually(lambda: caught)
    assert "nobody waited for queued work that failed: fill: the opaque" in str(caught[0].message)
    with (
        pytest.warns(RuntimeWarning, match="the cable"),
        pytest.raises(KeyError),
        offload.Queue(-1) as queue,
        failing_copy(queue, broken),
    ):
        raise KeyError


@pytest.mark.parametrize(
    "symbol", ["cuLaunchKernel", "cuEventRecord", "cuStreamWaitEvent", "cuEventSynchronize"]
)
def test_a_driver_failure_reaches_wait_and_the_queue_recovers(symbol):
    dst, src = filled("gpu", 0), filled("gpu", 1)
    with offload.Queue(GPU, sync_operands=False) as queue:
        before = queue.barrier()
        with (
            overridden(TUNING, preferred_route=routes.AUTO),
            intercepted(symbol, lambda *_: CUDA_ERROR_UNKNOWN),
            intercepted("cuEventQuery", lambda *_: 600),  # so that the reaper does not see it end first
        ):
            queue.copy(dst[:, ::2], src[:, ::2], depends_on=[before])
            with pytest.raises(offload.OffloadError, match=f"copy: {symbol} failed with CUDA_ERROR_UNKNOWN"):
                queue.wait()
        queue.copy(dst, src)
    assert holds(dst, 1)


@pytest.mark.parametrize("kind", ["gpu", "callers-stream"])
def test_a_refused_copy_takes_the_ladder(kind):
    memory, dst, expected = mirrored_array("pinned", (8, 600), "u1")
    _, src, expected_src = mirrored_array("gpu", (8, 512), "u1")
    with intercepted("cuMemcpy2DAsync_v2", lambda *_: 1), QUEUES[kind]() as queue:
        queue.copy(dst[:, :512], src)
    expected[:, :512] = expected_src
    memory.check()


def test_threads_share_a_queue():
    arrays = [(filled("gpu", 0, 8), filled(place, 0, 8)) for place in ("host", "pinned") * 2]

    def count(there, back):
        for value in range(40):
            queue.fill(there, value)
            queue.copy(back, there).wait()
            assert (back == value).all()

    with offload.Queue(GPU) as queue, concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(count, *zip(*arrays, strict=True)))


@pytest.mark.skipif(not FAKE, reason="only the fake driver counts its streams")
def test_streams_are_given_back():
    offload.Queue(GPU).close()
    before = FAKE.live_streams()
    offload.Queue(GPU).barrier()
    closed = offload.Queue(GPU)
    closed.close()
    assert eventually(lambda: FAKE.live_streams() <= before)


def test_bad_streams():
    with pytest.raises(ValueError, match="not a GPU"):
        offload.Queue(-1, stream=new_stream())
    with pytest.raises(ValueError, match="not a stream's handle"):
        offload.Queue(stream=12345)
    for not_a_stream in ("default", 1.0, filled("gpu", 0)):
        with pytest.raises(TypeError, match="not a numba, CuPy or PyTorch stream"):
            offload.Queue(stream=not_a_stream)
    if len(GPUS) > 1:
        with pytest.raises(ValueError, match="belongs to device 0"):
            offload.Queue(GPUS[1], stream=new_stream())
