"""Every road leads through the one executor, and a plan's memory is validated once for each allocation."""

import contextlib
import mmap

import numpy as np
import pytest
from blocks import mirrored_array
from gates import new_stream, opaque_copies, stalled
from machine import GPU, HOST_DEVICES, OPAQUE_DEVICES, cuda, intercepted, overridden, registered

import offload
from offload.fortran import assign
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING

ITEMS = 100_000


def queued(operation, *arguments):
    with offload.Queue(-1) as queue:
        getattr(queue, operation)(*arguments)


def beside_another_pair(dst, src):
    offload.plan([(np.zeros(3), np.ones(3)), (dst, src)])()


def as_a_task(dst, src):
    offload.omp_target_memset_async(dst, 7, dst.nbytes, dst.device)
    offload.taskwait()


ROADS = {
    "copy": offload.copy,
    "fill": offload.fill,
    "plan": lambda dst, src: offload.plan([(dst, src)])(),
    "a plan of two": beside_another_pair,
    "copy_indexed": lambda dst, src: offload.copy_indexed(dst, src.reshape(1)),
    "a queued copy": lambda dst, src: queued("copy", dst, src),
    "a queued plan": lambda dst, src: queued("run", offload.plan([(dst, src)])),
    "memset2d": lambda dst, src: queued("memset2d", dst, 1000, 7, 1000, ITEMS // 1000),
    "omp_target_memset": lambda dst, src: offload.omp_target_memset(dst, 7, dst.nbytes, dst.device),
    "a task": as_a_task,
    "assign": lambda dst, src: assign(dst, src[()]),
    "from another plugin": lambda dst, src: offload.copy(dst, offload.to_device(src, device=HOST_DEVICES[0])),
}


@pytest.mark.parametrize("road", ROADS)
def test_a_broadcast_takes_the_same_plugin_calls_by_every_road(road):
    dst, calls = offload.to_device(np.zeros(ITEMS, "u1"), device=OPAQUE_DEVICES[0]), []
    with opaque_copies(lambda: calls.append(None)):
        ROADS[road](dst, np.array(7, "u1"))
    assert len(calls) == 7  # six runs of 16 KiB, and the rest
    assert (offload.to_host(dst) == 7).all()


@pytest.mark.parametrize("road", ["copy", "plan", "a queued copy", "a queued plan"])
def test_a_broadcast_on_the_drivers_route_is_not_copied_item_by_item(road):
    dst = offload.to_device(np.zeros(ITEMS, "f4"), device=GPU)
    with overridden(TUNING, preferred_route=routes.DRIVER), intercepted("cuMemcpyAsync") as calls:
        ROADS[road](dst, np.array(7, "f4"))
    assert len(calls) == 25
    assert (offload.to_host(dst) == 7).all()


def test_a_pattern_in_pinned_memory_is_read_after_the_default_stream(route):
    pattern = offload.empty(1, "i4", device=GPU, kind="pinned")
    dst, later = offload.empty(1000, "i4", device=GPU), offload.to_device(np.array([7], "i4"), device=GPU)
    pattern[0] = 1
    assert cuda("cuMemcpyAsync", pattern.ctypes.data, later.ptr, 4, 0) == 0
    offload.copy(dst, pattern)
    assert (offload.to_host(dst) == 7).all()


@contextlib.contextmanager
def counting_questions():
    """Yields the driver's calls about addresses, and its context switches."""
    symbols = "cuPointerGetAttributes", "cuPointerGetAttribute", "cuMemGetAddressRange_v2"
    with contextlib.ExitStack() as stack:
        yield (
            [stack.enter_context(intercepted(symbol)) for symbol in symbols],
            stack.enter_context(intercepted("cuCtxGetCurrent")),
        )


@pytest.mark.parametrize("src_place", ["host", "pinned", "gpu"])
@pytest.mark.parametrize("pairs", [2, 64])
def test_running_a_plan_costs_the_same_questions_however_many_pairs(pairs, src_place):
    memory, dst, expected = mirrored_array("gpu", (64, 100), "u1")
    _, src, values = mirrored_array(src_place, (64, 100), "u1")
    plan = offload.plan([(dst[row, 1:70:2], src[63 - row, 3:38]) for row in range(pairs)])
    with overridden(TUNING, preferred_route=routes.AUTO), counting_questions() as (questions, switches):
        plan()
    # Up to three for each side. Once PyTorch or CuPy has started, there is one more: on which GPU they would
    # use the pinned memory.
    assert 3 <= sum(map(len, questions)) <= 6 + (src_place == "pinned") and len(switches) == 2
    expected[:pairs, 1:70:2] = values[::-1][:pairs, 3:38]
    memory.check()


def test_building_a_plan_asks_about_each_allocation_once():
    arrays = [offload.empty((32, 8), "u1", device=GPU) for _ in range(4)]
    pairs = [(arrays[row % 2][row], arrays[2 + row % 2][row]) for row in range(32)]
    with counting_questions() as ((attributes, _, ranges), _):
        offload.plan(pairs)
    assert len(arrays) == len(ranges) <= len(attributes) <= 2 * len(arrays)


@pytest.mark.parametrize("device", [GPU, HOST_DEVICES[0], OPAQUE_DEVICES[0]])
@pytest.mark.parametrize("freed", range(3))
def test_a_plan_notices_which_ever_of_its_allocations_is_freed(freed, device):
    pointers, result = (
        sorted(offload.omp_target_alloc(512, device) for _ in range(3)),
        np.ones((3, 2, 256), "u1"),
    )
    arrays = [offload.from_pointer(pointer, (2, 256), "u1", device=device) for pointer in pointers]
    plan = offload.plan([(result[n, row], arrays[n][row]) for row in range(2) for n in range(3)])
    offload.omp_target_free(pointers.pop(freed), device)
    with pytest.raises(ValueError, match="not in a live allocation"):
        plan()
    assert result.all()
    for pointer in pointers:
        offload.omp_target_free(pointer, device)


def pageable_rows(count):
    rows = np.frombuffer(mmap.mmap(-1, count * 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), "u1")
    rows[:] = np.random.default_rng(0).integers(0, 256, rows.size)
    return rows.reshape(count, -1)


def test_a_plan_whose_arrays_are_pinned_later_stays_on_a_callers_stream():
    src, stream = pageable_rows(3), new_stream()
    dst = offload.to_device(np.zeros_like(src), device=GPU)
    plan = offload.plan(list(zip(dst, src, strict=True)))
    with registered(*src), offload.Queue(stream=stream) as queue, stalled(stream):
        assert not queue.run(plan).done()
    assert np.array_equal(offload.to_host(dst), src)


def test_a_plan_whose_middle_array_is_half_pinned_later(route):
    src = pageable_rows(3)
    dst = offload.to_device(np.zeros_like(src), device=GPU)
    plan = offload.plan(list(zip(dst, src, strict=True)))
    with registered(src[1, : mmap.PAGESIZE]):
        plan()
    assert np.array_equal(offload.to_host(dst), src)
