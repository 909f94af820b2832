"""Sizes past 32 bits, and those that must be refused. A real GPU needs 20 GiB free."""

import mmap
import os

import numpy as np
import pytest
from machine import DEVICES, FAKE, GPU, PLACES, intercepted, needs_gpu, overridden

import offload
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING

GiB = 1 << 30
pytestmark = pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE < 15 * GiB, reason="needs 16 GiB of memory"
)


@pytest.fixture
def not_item_by_item():
    """With OFFLOAD_NVPTX_ROUTE=driver, billions of scattered items would take a driver call each."""
    preferred = TUNING.preferred_route
    with overridden(TUNING, preferred_route=routes.AUTO if preferred == routes.DRIVER else preferred):
        yield


def sparse(place, nbytes):
    """Only the pages that are written take any of the host's memory."""
    if place == "host":
        return np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), "u1")
    return offload.empty(nbytes, "u1", **PLACES[place])


def reshaped(memory, shape, dtype="u1", strides=None):
    address, device = (
        (memory.ctypes.data, -1) if isinstance(memory, np.ndarray) else (memory.ptr, memory.device)
    )
    return offload.from_pointer(address, shape, dtype, strides=strides, device=device, owner=memory)


@pytest.mark.parametrize("pitch", [2 * GiB - 1, 2 * GiB + 512, 4 * GiB + 8])
@pytest.mark.parametrize(
    ("dst_place", "src_place"), [("gpu", "host"), ("host", "gpu"), ("gpu", "gpu"), ("host", "host")]
)
def test_pitches_and_spans_past_32_bits(dst_place, src_place, pitch, route):
    dst, src = (
        reshaped(sparse(each, 2 * pitch + 2400), (3, 4, 600), "u1", (pitch, 600, 1))
        for each in (dst_place, src_place)
    )
    expected, values = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 600), "u1")
    offload.copy(dst, expected)
    offload.copy(src, values)
    for to, start in [
        (np.s_[:, 0, 8:520],) * 2,
        (np.s_[:, 1:, 3:9],) * 2,
        (np.s_[::-1, 2], np.s_[:, 3, ::-1]),
    ]:
        offload.copy(dst[to], src[start])
        expected[to] = values[start]
    offload.fill(dst[:, 3, 100:], 7)
    offload.copy_indexed(dst[..., 590:], src[..., 590:], dst_index=[2, 0], src_index=[1, 2])
    expected[:, 3, 100:], expected[[2, 0], :, 590:] = 7, values[[1, 2], :, 590:]
    assert np.array_equal(offload.to_host(dst), expected)


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_openmps_offsets_pass_32_bits(place, route):
    memory, result = reshaped(sparse(place, 6 * GiB), (2, 3 * GiB)), np.zeros(4, "u1")
    lists = (2, 2), (0, 3 * GiB - 2), (0, 0), memory.shape, (2, 2)
    assert (
        offload.omp_target_memcpy_rect(memory, np.arange(1, 5, dtype="u1"), 1, 2, *lists, DEVICES[place], -1)
        == 0
    )
    assert offload.omp_target_memcpy(result, memory, 2, 1, 6 * GiB - 2, -1, DEVICES[place]) == 0
    assert result.tolist() == [0, 3, 4, 0]


@pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=needs_gpu)])
def test_more_than_2_to_the_32_items(place, not_item_by_item):
    """A prime width makes a position that wraps around land on another value."""
    row = np.random.default_rng(0).integers(1, 256, 65_521, "u1")
    rows = offload.empty((65_600, len(row)), "u1", **PLACES[place])
    offload.copy(rows, row[::-1])
    assert rows.size > 2**32
    for start in range(0, len(rows), 4100):
        assert (offload.to_host(rows[start : start + 4100]) == row[::-1]).all()


@needs_gpu
@pytest.mark.parametrize("step", [1, -1])
def test_one_axis_of_more_than_2_to_the_32_items_on_a_gpu(step, not_item_by_item):
    cupy = pytest.importorskip("cupy")
    src = cupy.random.default_rng(0).integers(0, 2**32, 2**30 + 5, "u4").view("u1")
    dst, host = cupy.zeros_like(src), np.zeros(src.size, "u1")
    offload.copy(host, src[::step])
    offload.copy(dst[::step], host)
    assert (dst == src).all()
    offload.fill(dst[1:], 9)
    assert (dst[1:] == 9).all()
    offload.copy(dst, src[::step])
    assert (dst == src[::step]).all()
    del src, dst
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=needs_gpu)])
def test_few_items_with_a_long_span(place, not_item_by_item):
    """The real parts of complex numbers: their count fits in 31 bits, but their offsets do not."""
    count = 2**28 + 1
    real = reshaped(offload.empty(8 * count, "u1", **PLACES[place]), count, "u4", (8,))
    offload.copy(real, np.arange(count, dtype="u4"))
    assert np.array_equal(offload.to_host(real), np.arange(count, dtype="u4"))


def test_a_large_upload_takes_a_bounded_amount_of_memory(run_python):
    script = f"""
        import resource, machine, numpy as np, offload
        src = np.ones(({2000 if FAKE else 40_000}, 100_000), "u1")
        offload.to_device(src[:100, ::-1])
        there = offload.empty(src.shape, "u1")
        offload.fill(there, 0)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        offload.copy(there, src[::-1])
        grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        print(offload.to_host(there[-1]).all(), grown_kib < 64 << 10)
    """
    assert run_python(script) == "True True"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ((1,) * 65, ValueError),
        ((2**40, 2**40), ValueError),
        (2**62, ValueError),
        (2**64, ValueError),
        (2**50, offload.OutOfMemoryError),
    ],
)
def test_impossible_arrays_are_refused(place, shape, error):
    """Asked for that much, the driver would pin or promise memory until there is none."""
    with (
        intercepted("cuMemHostAlloc", lambda *_: 999),
        intercepted("cuMemAllocManaged", lambda *_: 999),
        pytest.raises(error),
    ):
        offload.empty(shape, "u1", **PLACES[place])


def test_a_huge_broadcast_source_is_refused_before_it_is_read():
    with pytest.raises(offload.OutOfMemoryError, match="to_device: cannot allocate"):
        offload.to_device(np.broadcast_to(np.uint8(1), (2**25, 2**25)), device=GPU)
