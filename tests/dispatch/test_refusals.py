"""Bad input never reaches the GPU: nothing is started, nothing is written, and the context still works."""

import contextlib
import ctypes
import errno
import functools
import struct

import numpy as np
import pytest
from blocks import check_random_copies, mirrored_array
from exporters import Exporter
from gates import new_stream
from machine import GPU, cuda, intercepted

import offload
from offload.fortran import assign
from offload.native import Word

_STARTERS = (
    "cuLaunchKernel",
    "cuMemcpyAsync",
    "cuMemcpy2DAsync_v2",
    "cuMemcpy2DUnaligned_v2",
    "cuMemcpy3DAsync_v2",
)
_PIECE = 2 << 20
HOST = np.ones((64, 64), "u1")


@contextlib.contextmanager
def nothing_started():
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(intercepted(symbol, lambda *_: 999)) for symbol in _STARTERS]
        yield
    assert not any(calls)
    assert cuda("cuCtxSynchronize") == 0
    check_random_copies(0, "gpu", "gpu", count=2, items=100)


def openmp(routine, *arguments):
    if routine(*arguments) == (0 if routine is offload.omp_target_memset else errno.EINVAL):
        raise ValueError(offload.last_error())


def queued(operation, *arguments):
    with offload.Queue(GPU) as queue:
        getattr(queue, operation)(*arguments)


def freed_array():
    pointer = offload.omp_target_alloc(64 * 64, GPU)
    array = offload.from_pointer(pointer, (64, 64), "u1", device=GPU)
    offload.omp_target_free(pointer, GPU)
    return array


def rect(d, offsets, dimensions, routine=offload.omp_target_memcpy_rect):
    openmp(routine, d.ptr, HOST, 1, 2, (64, 8), offsets, (0, 0), dimensions, (64, 64), GPU, -1)


BAD_CALLS = {
    "rows past the end": lambda d: rect(d, (1, 0), (64, 64)),
    "rows far before the start": lambda d: offload.to_host(Exporter(d, strides=(-(2**30), 1))),
    "a pitch too long": lambda d: rect(d, (0, 0), (64, 65)),
    "a task past the end": lambda d: rect(d, (0, 57), (64, 64), offload.omp_target_memcpy_rect_async),
    "a memset past the end": lambda d: openmp(offload.omp_target_memset, d.ptr + 1, 0, 4096, GPU),
    "host memory as the GPU's": lambda d: openmp(
        offload.omp_target_memcpy, d, HOST.ctypes.data, 9, 0, 0, GPU, GPU
    ),
    "a wild address": lambda d: openmp(offload.omp_target_memcpy, d, 1 << 50, 9, 0, 0, GPU, GPU),
    "a wild host address": lambda d: openmp(offload.omp_target_memcpy, d, 1 << 50, 9, 0, 0, GPU, -1),
    "a freed source": lambda d: offload.copy(d, freed_array().T),
    "a fill of freed memory": lambda d: offload.fill(freed_array()[:, ::2], 1),
    "freed memory in a plan": lambda d: offload.plan([(d[0], d[1]), (d[2], freed_array()[0])])(),
    "an interface with too long a shape": lambda d: offload.copy(Exporter(d, shape=(65, 64)), HOST[0]),
    "an interface with too long a stride": lambda d: offload.fill(Exporter(d, strides=(65, 1)), 0),
    "a view past the end": lambda d: offload.from_pointer(d.ptr + 1, (64, 64), "u1", device=GPU),
    "a page past the end": lambda d: offload.copy_indexed(d, HOST[:2], dst_index=[0, 64]),
    "a page before the start": lambda d: offload.copy_indexed(d[:2], d, src_index=[3, -65]),
    "pages of too long an interface": lambda d: offload.copy_indexed(
        Exporter(d, shape=(99, 64)), HOST[:1], dst_index=[0, 98]
    ),
    "a queued copy from freed memory": lambda d: queued("copy", d, freed_array()),
    "memcpy2d past the end": lambda d: queued("memcpy2d", d.ptr, 65, HOST, 64, 8, 64),
    "memset2d past the end": lambda d: queued("memset2d", d.ptr + 60, 64, 0, 8, 64),
    "fill2d past the end": lambda d: queued("fill2d", d.ptr, 33, b"ab", 4, 64),
    "an assignment past the end": lambda d: assign(d.ptr + 1, HOST, device=GPU),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_starts_nothing(name, route):
    memory, array, _ = mirrored_array("gpu", (64, 64), "u1")
    with nothing_started(), pytest.raises(ValueError, match=r"allocation|holds|host memory"):
        BAD_CALLS[name](array)
    memory.check()


@functools.cache
def pieces():
    """A reserved range of five pieces: two ordinary ones, a hole, another, and one for reading only."""
    start, handle = Word(), Word()
    properties = ctypes.create_string_buffer(struct.pack("iiii16x", 1, 0, 1, 0))  # pinned, on GPU 0
    assert cuda("cuMemAddressReserve", start, 5 * _PIECE, 0, 0, 0) == 0
    for number, rights in ((0, 3), (1, 3), (3, 3), (4, 1)):
        address, access = start.value + number * _PIECE, (ctypes.c_int32 * 3)(1, 0, rights)
        assert cuda("cuMemCreate", handle, _PIECE, ctypes.addressof(properties), 0) == 0
        assert cuda("cuMemMap", address, _PIECE, 0, handle.value, 0) == 0
        assert cuda("cuMemSetAccess", address, _PIECE, ctypes.addressof(access), 1) == 0
    return start.value


def test_a_hole_in_a_reserved_range_is_refused():
    assert offload.from_pointer(pieces(), 2 * _PIECE, "u1", device=GPU).ptr == pieces()
    with nothing_started():
        assert offload.omp_target_memset(pieces(), 0, 4 * _PIECE, GPU) == 0
        assert f"has a hole at {pieces() + 2 * _PIECE:#x}" in offload.last_error()
        with pytest.raises(ValueError, match="has a hole"):
            offload.from_pointer(pieces(), 4 * _PIECE, "u1", device=GPU)


def test_read_only_gpu_memory_is_a_source_only(route):
    both = offload.from_pointer(pieces() + 3 * _PIECE, (2, _PIECE), "u1", device=GPU)
    assert offload.to_host(both[1, :600:2]).shape == (300,)
    for dst in (both[1, :600:2], both[:, :8]):
        with nothing_started(), pytest.raises(ValueError, match="dst is read-only"):
            offload.fill(dst, 1)


def test_a_plan_takes_each_piece_of_a_reserved_range_for_an_allocation():
    rows = [offload.from_pointer(pieces() + number * _PIECE, 64, "u1", device=GPU) for number in (0, 1, 3, 4)]
    offload.plan([(row, HOST[0] * value) for value, row in enumerate(rows[:3])])()
    assert [offload.to_host(row).max() for row in rows[:3]] == [0, 1, 2]
    with nothing_started(), pytest.raises(ValueError, match="dst is read-only"):
        offload.plan([(row, HOST[0]) for row in rows])
    in_the_hole = Exporter(rows[1], shape=(2, 64), strides=(_PIECE, 1))
    with nothing_started(), pytest.raises(ValueError, match="allocation"):
        offload.plan([(HOST[0], rows[0]), (HOST[1:3], in_the_hole), (HOST[3], rows[2])])


def test_an_arrays_stream_that_is_being_captured_is_refused():
    relaxed, stream = 2, new_stream()
    memory, array, _ = mirrored_array("gpu", (64, 64), "u1")
    operand = Exporter(array, stream=stream)
    with offload.Queue(GPU) as private, nothing_started():
        assert cuda("cuStreamBeginCapture_v2", stream, relaxed) == 0
        try:
            for call in (
                lambda: private.fill(operand, 0),
                lambda: offload.copy(operand, HOST),
            ):
                with pytest.raises(ValueError, match="being captured in a graph"):
                    call()
        finally:
            assert cuda("cuStreamEndCapture", stream, Word()) == 0  # the capture is still valid
    memory.check()
