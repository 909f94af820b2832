"""The copy engine crosses the bus, and kernels stay within the GPU."""

import contextlib

import numpy as np
import pytest
from blocks import check_random_copies, mirrored_array
from gates import eventually, new_stream, stalled
from machine import GPU, cuda, intercepted, overridden

import offload
from offload_plugins.nvptx import driver, routes
from offload_plugins.nvptx.tuning import TUNING

ACROSS_THE_BUS = [("gpu", "host"), ("host", "gpu"), ("gpu", "pinned"), ("pinned", "gpu")]
MiB = 1 << 20


@pytest.fixture(autouse=True)
def automatic_routes():
    with overridden(TUNING, preferred_route=routes.AUTO):
        yield


@contextlib.contextmanager
def copier(how):
    if how == "blocking":
        yield offload
    else:
        with offload.Queue(GPU) if how == "queued" else offload.Queue(stream=new_stream()) as queue:
            yield queue


each_way = pytest.mark.parametrize("how", ["blocking", "queued", "on a stream"])


@each_way
@pytest.mark.parametrize(("dst_place", "src_place"), ACROSS_THE_BUS)
@pytest.mark.parametrize(("rows", "width"), [(1, 200_000), (300, 256), (12_000, 256), (5, MiB)])
def test_wide_rows_need_no_kernel(dst_place, src_place, rows, width, how):
    memory, dst, expected = mirrored_array(dst_place, (rows, width + 64), "u1")
    _, src, values = mirrored_array(src_place, (rows, width + 32), "u1")
    with intercepted("cuLaunchKernel") as launches, copier(how) as way:
        way.copy(dst[:, 64:], src[:, :width])
    expected[:, 64:] = values[:, :width]
    memory.check()
    assert not launches


@each_way
@pytest.mark.parametrize(("dst_place", "src_place"), ACROSS_THE_BUS[2:])
@pytest.mark.parametrize(
    ("page_bytes", "batches"),
    [(32 << 10, "used"), (256 << 10, "used"), (256 << 10, "missing"), (256 << 10, "refused")],
)
def test_large_pages_need_no_kernel(dst_place, src_place, page_bytes, batches, how):
    memory, dst, expected = mirrored_array(dst_place, (48, page_bytes), "u1")
    _, src, values = mirrored_array(src_place, (48, page_bytes), "u1")
    to, from_ = (np.random.default_rng(seed).permutation(48)[:40] for seed in range(2))
    answer = driver.CUDA_ERROR_NOT_SUPPORTED if batches == "refused" else None
    with (
        overridden(driver.FEATURES, has_batches=batches != "missing"),
        intercepted("cuMemcpyBatchAsync", lambda *_: answer) as calls,
        intercepted("cuLaunchKernel") as launches,
        copier(how) as way,
    ):
        way.copy_indexed(dst, src, dst_index=to, src_index=from_)
    expected[to] = values[from_]
    memory.check()
    if how == "blocking" and page_bytes == 32 << 10:  # a call that waits for so few is sooner with a kernel
        assert (len(launches), len(calls)) == (1, 0)
    else:
        assert (len(launches), len(calls)) == (0, 0 if batches == "missing" else 2)


@each_way
@pytest.mark.parametrize(("dst_place", "src_place"), ACROSS_THE_BUS)
def test_small_pages_are_rearranged_by_one_kernel_in_scratch_memory(dst_place, src_place, how):
    memory, dst, expected = mirrored_array(dst_place, (2, 900, 4096), "u1")
    _, src, values = mirrored_array(src_place, (2, 900, 4096), "u1")
    scattered, adjacent = np.random.default_rng(0).permutation(900)[:800], np.arange(50, 850)
    to, from_ = (scattered, adjacent) if dst_place == "gpu" else (adjacent, scattered)
    with (
        intercepted("cuLaunchKernel") as launches,
        intercepted("cuMemAllocFromPoolAsync") as allocations,
        intercepted("cuMemFreeAsync") as frees,
        copier(how) as way,
    ):
        way.copy_indexed(dst, src, dst_index=to, src_index=from_, axis=1)
    expected[:, to] = values[:, from_]
    memory.check()
    assert len(launches) == 1
    assert len(allocations) == len(frees) == 2  # for the pages, and for their positions


@pytest.mark.parametrize(("dst_place", "src_place"), ACROSS_THE_BUS)
@pytest.mark.parametrize("symbol", ["cuMemAllocFromPoolAsync", "cuMemcpy2DAsync_v2"])
def test_kernels_serve_when_the_driver_refuses(dst_place, src_place, symbol, tiny_thresholds):
    memory, dst, expected = mirrored_array(dst_place, (200, 40), "u1")
    _, src, values = mirrored_array(src_place, (200, 40), "u1")
    with intercepted(symbol, lambda *_: driver.CUDA_ERROR_INVALID_VALUE) as calls:
        offload.copy(dst[:, 1:], src[:, :-1])
        check_random_copies(6, dst_place, src_place, count=50, items=3000)
    expected[:, 1:] = values[:, :-1]
    memory.check()
    assert calls


def test_scratch_memory_is_bounded_and_no_stream_waits_for_it():
    memory, dst, expected = mirrored_array("gpu", (256, 512), "u1")
    _, src, values = mirrored_array("pinned", (512, 256), "u1")
    stuck, streams = new_stream(), [new_stream() for _ in range(2)]
    other = offload.empty(dst.shape, "u1", device=GPU)
    offload.copy(other.T, src, stream=stuck)
    with (
        overridden(TUNING, scratch_bytes=1 << 15),
        intercepted("cuMemAllocFromPoolAsync") as calls,
        stalled(stuck),
    ):
        offload.copy(other.T, src, stream=stuck)
        for half, stream in zip((np.s_[:256], np.s_[256:]), streams, strict=True):
            offload.copy(dst.T[half], src[half], stream=stream)
            assert cuda("cuStreamSynchronize", stream) == 0
    assert [call[1] for call in calls] == [1 << 15] * 3 and offload.to_host(other[0, 0]) == values[0, 0]
    expected[...] = values.T
    memory.check()


def test_a_kernel_that_must_cross_the_bus_leaves_most_of_the_gpu_to_the_caller():
    memory, dst, expected = mirrored_array("gpu", (1 << 17, 16), "u1")
    _, src, values = mirrored_array("pinned", (1 << 17, 32), "u1")
    with intercepted("cuLaunchKernel") as launches, copier("on a stream") as queue:
        queue.copy(dst, src[:, :16])
    assert 0 < max(call[1] % 2**32 * (call[2] % 2**32) for call in launches) <= 64
    expected[...] = values[:, :16]
    memory.check()


def test_the_next_upload_packs_while_the_last_crosses():
    """The gate stands for a slow bus."""
    dst, sources = offload.empty(MiB, "u1", device=GPU), [np.full(MiB, n, "u1") for n in (1, 2)]
    with offload.Queue(GPU, sync_operands=False) as queue:
        for src in sources * 3:
            last = queue.copy(dst, src)
        last.wait()
        with stalled(queue._tasks.scheduler.stream), intercepted("cuMemcpyAsync") as transfers:
            events = [queue.copy(dst, src) for src in sources]
            assert eventually(lambda: len(transfers) == 2) and not events[0].done()
    assert (offload.to_host(dst) == 2).all()


def test_queued_uploads_to_the_same_bytes_keep_their_order(tiny_thresholds):
    rng, (memory, dst, expected) = np.random.default_rng(2), mirrored_array("gpu", (60, 200), "u1")
    _, pinned, pinned_values = mirrored_array("pinned", (60, 200), "u1")
    with offload.Queue(GPU) as queue:
        for _ in range(150):
            block = np.s_[rng.integers(30) : rng.integers(30, 61), rng.integers(100) :: rng.integers(1, 3)]
            src = pinned if rng.random() < 0.2 else rng.integers(0, 256, dst.shape, "u1")
            queue.copy(dst[block], src[block])
            expected[block] = (pinned_values if src is pinned else src)[block]
    memory.check()
