"""The NVPTX plugin: its routes, the ladder, and what it does when the driver refuses or fails."""

import contextlib
import itertools
import logging
import mmap
import threading

import numpy as np
import pytest
from blocks import check_random_copies, mirrored_array
from gates import eventually, new_stream, stalled
from machine import GPU, GPU_STATE, PLACES, cuda, intercepted, overridden, raw_cuda, registered

import offload
from offload.native import Word
from offload_plugins.nvptx import driver, routes
from offload_plugins.nvptx.driver import CUDA_ERROR_INVALID_VALUE, CUDA_MEMCPY2D, CUDA_MEMCPY3D
from offload_plugins.nvptx.tuning import TUNING

CUDA_ERROR_UNKNOWN = 999
LADDER = ["cuMemcpy3DAsync_v2", "cuMemcpy2DAsync_v2", "cuMemcpy2DUnaligned_v2", "cuMemcpyAsync"]
WINDOW = np.s_[1:4, 2:7, 3:10]
DIRECTIONS = [("gpu", "host"), ("host", "gpu"), ("gpu", "pinned"), ("pinned", "gpu"), ("gpu", "gpu")]
needs_two_gpus = pytest.mark.skipif("other-gpu" not in PLACES, reason="needs two GPUs")


def preferring(route):
    return overridden(TUNING, preferred_route=route)


@contextlib.contextmanager
def window_copy(dst_place, src_place, shape=(5, 8, 13), window=WINDOW):
    """Yields the copy to make, and checks the result afterwards."""
    memory, dst, expected_dst = mirrored_array(dst_place, shape, "u1")
    _, src, expected_src = mirrored_array(src_place, (*shape[:-1], shape[-1] + 2), "u1")
    yield lambda: offload.copy(dst[window], src[window])
    expected_dst[window] = expected_src[window]
    memory.check()


@pytest.mark.parametrize(("dst_place", "src_place"), DIRECTIONS)
@pytest.mark.parametrize(
    ("refused", "expected_calls"),
    [(0, [1, 0, 0, 0]), (1, [1, 3, 0, 0]), (2, [1, 1, 3, 0]), (3, [1, 1, 1, 15])],
)
def test_the_ladder_ends_at_one_copy_per_row(dst_place, src_place, refused, expected_calls, caplog):
    caplog.set_level(logging.DEBUG, "offload")
    with window_copy(dst_place, src_place) as copy, contextlib.ExitStack() as stack:
        stack.enter_context(preferring(routes.DRIVER))
        answers = [CUDA_ERROR_INVALID_VALUE] * refused + [None] * (4 - refused)
        calls = [
            stack.enter_context(intercepted(symbol, lambda *_, answer=answer: answer))
            for symbol, answer in zip(LADDER, answers, strict=True)
        ]
        copy()
    assert list(map(len, calls)) == expected_calls
    assert len(caplog.messages) == refused


def test_the_driver_gets_folded_pointers_and_sound_pitches():
    sides = []

    def note(struct):
        def answer(address, *_):
            copy = struct.from_address(address)
            sides.extend(
                (side.x + side.y + getattr(side, "z", 0), side.pitch >= copy.width)
                for side in (copy.dst, copy.src)
            )

        return answer

    with (
        preferring(routes.DRIVER),
        intercepted(LADDER[0], note(CUDA_MEMCPY3D)),
        intercepted(LADDER[1], note(CUDA_MEMCPY2D)),
    ):
        check_random_copies(14, "gpu", "host", count=60, items=200)
    assert set(sides) == {(0, True)}


def test_other_errors_are_reported_and_not_retried():
    with window_copy("gpu", "host") as copy, preferring(routes.DRIVER):
        with (
            intercepted(LADDER[0], lambda *_: CUDA_ERROR_UNKNOWN),
            intercepted(LADDER[1]) as planes,
            pytest.raises(offload.OffloadError, match="copy: cuMemcpy3DAsync failed with CUDA_ERROR_UNKNOWN"),
        ):
            copy()
        assert not planes
        copy()


@needs_two_gpus
def test_a_refused_pair_of_gpus_goes_through_the_host(caplog):
    caplog.set_level(logging.DEBUG, "offload")
    with window_copy("gpu", "other-gpu", (5, 400), np.s_[:, :300]) as copy, contextlib.ExitStack() as stack:
        stack.enter_context(preferring(routes.AUTO))
        stack.enter_context(overridden(TUNING, small_bytes=0))
        for symbol in LADDER:
            stack.enter_context(intercepted(symbol, lambda *_: driver.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED))
        copy()
    assert "through the host" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("dst_place", "src_place", "columns", "route"),
    [
        ("gpu", "host", np.s_[:500], "staged"),
        ("host", "gpu", np.s_[:], "staged"),
        ("gpu", "pinned", np.s_[:], "driver"),
        ("gpu", "pinned", np.s_[:512], "driver"),
        ("gpu", "pinned", np.s_[:16], "driver"),
        ("gpu", "pinned", np.s_[:32:4], "kernel"),
        ("pinned", "gpu", np.s_[:512], "driver"),
        ("pinned", "gpu", np.s_[::2], "staged"),
        ("gpu", "managed", np.s_[::2], "kernel"),
        ("gpu", "host-device", np.s_[:], "relay"),
        ("opaque", "host", np.s_[:9], "rows"),
    ],
)
def test_the_route_follows_the_memory_and_the_shape(dst_place, src_place, columns, route):
    dst, src = (
        offload.empty((512, 1024), "u1", **PLACES[place])[:, columns] for place in (dst_place, src_place)
    )
    with preferring(routes.AUTO):
        assert offload.explain(dst, src).route == route


@pytest.mark.parametrize(
    ("shape", "dtype", "upload"),
    [((30, 4, 391), "u1", "staged"), ((4, 5, 6), "u1", "kernel"), ((96, 96), "f8", "kernel")],
)
def test_a_transposing_upload_does_not_read_many_items_one_by_one(shape, dtype, upload):
    pinned, gpu = (
        offload.empty(shape, dtype, **PLACES["pinned"]),
        offload.empty(shape[::-1], dtype, device=GPU),
    )
    with preferring(routes.AUTO):
        assert (offload.explain(gpu.T, pinned).route, offload.explain(pinned, gpu.T).route) == (
            upload,
            "kernel",
        )


def test_the_driver_never_gets_many_narrow_rows():
    """Its pitched copy is hundreds of times slower than a kernel on them, even if one side is dense."""
    for dense, sparse in itertools.permutations(["host", "pinned", "gpu"], 2):
        arrays = (
            offload.empty((50 << 20, 1), "u1", **PLACES[dense]),
            offload.empty((50 << 20, 2), "u1", **PLACES[sparse])[:, :1],
        )
        with preferring(routes.AUTO):
            assert "driver" not in (offload.explain(*arrays).route, offload.explain(*arrays[::-1]).route)


def test_the_callers_context_is_left_as_it_was(route):
    before, after = Word(), Word()
    raw_cuda("cuCtxGetCurrent", before)
    check_random_copies(15, "gpu", "host", count=5, items=200)
    raw_cuda("cuCtxGetCurrent", after)
    assert before.value == after.value


def test_the_custom_context(run_python):
    script = """
        import machine, numpy as np, offload
        from blocks import check_random_copies
        from offload.native import Word
        for places in [("gpu", "host"), ("pinned", "gpu"), ("gpu", "gpu")]:
            check_random_copies(1, *places, count=10, items=5000)
        theirs = Word()
        machine.cuda("cuMemAlloc_v2", theirs, 1 << 20)
        machine.cuda("cuMemsetD8Async", theirs.value, 3, 1 << 20, 0)
        gpu = machine.GPU_STATE.by_ordinal[0]
        columns = offload.from_pointer(theirs.value, (1024, 1024), "u1")[:, 5:9]
        assert offload.to_host(columns).sum() == 3 * 4096
        result = offload.empty(columns.shape, "u1", kind="pinned")
        with offload.Queue() as queue:
            machine.cuda("cuMemsetD8Async", theirs.value, 5, 1 << 20, 0)
            queue.copy(result, columns)
        print(gpu.context.handle != gpu.primary_context.handle, result.sum())
    """
    assert run_python(script, OFFLOAD_CUDA_CONTEXT="custom") == f"True {5 * 4096}"


@pytest.mark.parametrize(
    ("change", "is_accepted"),
    [
        ({}, True),
        ({"width": 7, "pitch": 13, "base": 3}, True),
        ({"pitch": 0}, True),
        ({"height": 0}, True),
        ({"base": 65536 - 7 * 512 - 64}, True),
        ({"base": 65536 - 7 * 512 - 63}, False),
        ({"width": 600}, False),
        ({"x": 480}, False),
        ({"base": -100 * 512 * 2**20, "y": 100 * 2**20}, False),
    ],
)
def test_the_driver_refuses_what_the_fake_does(change, is_accepted):
    given = {"width": 64, "height": 8, "pitch": 512, "base": 0, "x": 0, "y": 0} | change
    array, host = offload.empty(65536, "u1", device=GPU), np.zeros(8 * 600, "u1")
    copy = CUDA_MEMCPY2D(width=given["width"], height=given["height"])
    copy.dst.memory_type, copy.dst.host, copy.dst.pitch = driver.CU_MEMORYTYPE_HOST, host.ctypes.data, 600
    copy.src.memory_type, copy.src.device = driver.CU_MEMORYTYPE_DEVICE, array.ptr + given["base"]
    copy.src.pitch, copy.src.x, copy.src.y = given["pitch"], given["x"], given["y"]
    assert cuda("cuMemcpy2DAsync_v2", copy, 0) == (0 if is_accepted else CUDA_ERROR_INVALID_VALUE)


def test_kernels_are_loaded():
    offload.to_device(np.zeros(1), device=GPU)
    assert GPU_STATE.by_ordinal[0].rows_kernel


@pytest.mark.parametrize("is_upload", [True, False])
def test_a_pool_that_was_registered_in_two_halves_is_copied_without_a_wait(is_upload, route):
    pool = np.frombuffer(mmap.mmap(-1, 8 << 12), "u1").reshape(8, 4096)
    pool[:] = np.arange(8)[:, None]
    there, stream, index = offload.to_device(pool[::-1] + 10, device=GPU), new_stream(), [6, 1, 4, 3]
    (dst, src), expected = (
        (there, pool) if is_upload else (pool, there),
        offload.to_host(pool if is_upload else there),
    )
    with registered(pool[:4], pool[4:]):
        with offload.Queue(stream=stream) as queue, stalled(stream):
            queue.copy_indexed(dst, src, dst_index=index, src_index=index)
            assert not queue.copy(dst[3:5], src[3:5]).done()
        assert np.array_equal(offload.to_host(dst)[index], expected[index])
        offload.copy(dst, src)
    assert np.array_equal(offload.to_host(dst), expected)


@pytest.mark.parametrize("nbytes", [256 << 10, 12 << 20])
def test_a_long_staged_copy_lets_another_pass(nbytes):
    """The long one goes at a crawl until the other is complete, or else nearly to its end."""
    slots, has_passed = 40, threading.Event()
    long, other = (offload.empty(size, "u1", device=GPU) for size in (slots * (4 << 20), nbytes))
    caller, sources = threading.get_ident(), [np.full(each.shape, 3, "u1") for each in (long, other)]

    def crawl(*_):
        if threading.get_ident() != caller:
            has_passed.wait(0.03)

    with (
        overridden(TUNING, preferred_route=routes.AUTO),
        offload.Queue(GPU, sync_operands=False) as queue,
        intercepted("cuEventRecord", crawl) as records,
    ):
        queue.copy(long, sources[0])
        assert eventually(lambda: records)
        offload.copy(other, sources[1])
        assert len(records) < slots - 8
        has_passed.set()
    assert (offload.to_host(long[:: 1 << 16]) == 3).all() and (offload.to_host(other[::999]) == 3).all()
