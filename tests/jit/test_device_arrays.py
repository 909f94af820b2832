"""A DeviceArray in compiled code: as an argument, a view and a result, and in a numba.cuda kernel."""

import gc
import types
import weakref

import numba
import numpy as np
import pytest
from gates import stalled_plugin
from hypothesis import given
from hypothesis import strategies as st
from machine import GPU, HOST_DEVICES, needs_gpu
from twins import agree, outcome_of

import offload

CUBE = np.arange(120, dtype="i4").reshape(4, 5, 6)


@pytest.fixture(scope="module")
def cube():
    return offload.to_device(CUBE, device=GPU)


def form(outcome):
    kind, view = outcome
    return (kind, view) if kind else (view.ptr, view.shape, view.strides, view.dtype, view.device)


def same_view(function, *arguments):
    assert form(outcome_of(function, *arguments)) == form(outcome_of(function.py_func, *arguments))


def test_attributes(cube):
    @numba.njit
    def describe(d):
        sizes = d.ndim, d.size, d.itemsize, d.nbytes, len(d)
        return d.shape, d.strides, sizes, d.ptr, d.device, np.zeros(1, d.dtype).itemsize, d[0, 0, 0].shape

    assert agree(describe, cube[1:, ::-2])[0] is None


_select = numba.njit(lambda d, i, a, b, c: d[a:b:c, i, None, b:])
_BOUNDS = st.one_of(st.integers(-8, 8), st.sampled_from([-(2**62), 2**62]))


@given(st.integers(-7, 7), _BOUNDS, _BOUNDS, _BOUNDS)
def test_indices_select_or_fail_as_in_python(cube, i, a, b, c):
    same_view(_select, cube, i, a, b, c)


@pytest.mark.parametrize(
    "function",
    [
        lambda d: d[..., 1],
        lambda d: d[1, ..., ::-1, None],
        lambda d: d[3, 4, 5],
        lambda d: d[3, 4, 5][()],
        lambda d: d[np.uint8(4)],
        lambda d: d[np.uint64(2**64 - 1)],
        lambda d: d[1:].T[2],
        lambda d: d.transpose(),
        lambda d: d[1:].reshape(-1, 6),
        lambda d: d[:, 1:].reshape((-1,)),
    ],
)
def test_other_views(cube, function):
    same_view(numba.njit(function), cube)


def test_transposes(cube):
    together, apart = numba.njit(lambda d, axes: d.transpose(axes)), numba.njit(lambda d, a: d.transpose(*a))
    for axes in (1, 2, 0), (-1, 0, -2), (0, 0, 1), (0, 1, 3):
        same_view(together, cube, axes)
        same_view(apart, cube, axes)


@pytest.mark.parametrize("parallel", [False, True])
def test_assignment(parallel):
    @numba.njit(parallel=parallel)
    def assign(d, row, value):
        for plane in numba.prange(len(d)):
            view = d[plane].T
            view[plane] = row
        d[0, 0, 0] = value
        d[-1] = d[0]

    for value in 7, 7.5:
        agree(assign, offload.to_device(CUBE, device=GPU), -CUBE[0, :, 0], value)


def test_a_view_keeps_its_memory_alive_and_then_lets_it_go():
    @numba.njit
    def rows_of(d):
        rows = numba.typed.List()
        for row in range(len(d)):
            rows.append(d[row])
        return rows

    whole = offload.to_device(CUBE, device=HOST_DEVICES[0])
    assert numba.njit(lambda d: d[:])(whole) is whole
    memory, rows = weakref.ref(whole), rows_of(whole)
    del whole
    gc.collect()
    assert np.array_equal(offload.to_host(rows[2]), CUBE[2])
    del rows
    gc.collect()
    assert memory() is None


def test_the_openmp_routines_take_one(cube):
    @numba.njit
    def download(dst, d, device):
        return offload.omp_target_memcpy_rect(dst, d, 4, 1, (2,), (0,), (1,), (0,), (0,), -1, device)

    for view, device, result in (cube[1], GPU, 0), (cube.T, GPU, 22), (cube[1], -1, 22):
        assert agree(download, np.zeros(2, "i4"), view, device) == (None, result)
    assert agree(download, np.zeros(2, "i4"), cube, offload.omp_invalid_device)[0] is not None


_GLOBAL = offload.empty(1, float, device=HOST_DEVICES[0])


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda d: d[np.arange(2)], "see `offload.copy_indexed`"),
        (lambda d: d[0, 0, 0, 0], "too many indices"),
        (lambda d: [len(row) for row in d], "loop over `range"),
        (lambda d: offload.copy(np.zeros((9, 6))[np.arange(5)], d[0]), "dst is a temporary copy"),
        (lambda d: offload.fill(value=1, dst=np.zeros((9, 6))[:, np.arange(5)]), "dst is a temporary copy"),
        (lambda d: d.sum(), "read its items with `offload.copy`"),
        (lambda d: d[0, 0, 0] + 1, "DeviceArray"),
        (lambda d: np.sum(d), "DeviceArray"),
        (lambda d: offload.to_host(d), "use `offload.copy` into an array from `numpy.empty`"),
        (lambda d: offload.empty(3, np.float64), "call it in Python, and pass the result"),
        (lambda d: offload.Queue(), "call it in Python, and pass the result"),
        (lambda d: offload.copy(d, d, stream=0), "offload.Queue"),
        (lambda d: offload.copy(d), "missing a required argument: 'src'"),
        (lambda d: offload.omp_target_memset(d.ptr + len(d) / 1, 0, 1, 0), "must be an integer"),
        (lambda d: offload.fill(_GLOBAL, 0), "pass it as an argument"),
    ],
)
def test_what_cannot_be_compiled_says_what_to_use(cube, function, advice):
    with pytest.raises(numba.TypingError, match=advice):
        numba.njit(function)(cube)


def test_a_fancy_index_may_make_a_source_or_a_named_destination(cube):
    @numba.njit
    def pick(queue, a, d):
        picked = a[np.array([0, 1])]
        offload.copy(picked, d[:2])
        queue.copy(a[:2], picked[np.array([1, 0])]).wait()

    result = np.zeros_like(CUBE)
    with offload.Queue(-1) as queue:
        pick(queue, result, cube)
        with pytest.raises(numba.TypingError, match="dst is a temporary copy"):
            numba.njit(lambda queue, a: queue.copy(a[np.array([0])], a[:1]))(queue, result)
    assert np.array_equal(result[:2], CUBE[1::-1])


def test_each_public_function_is_compiled_or_has_advice():
    from offload.jit import overloads

    public = [getattr(offload, name) for name in offload.__all__]
    functions = {each for each in public if isinstance(each, types.FunctionType)}
    assert functions <= overloads._FUNCTIONS.keys() | overloads._ADVICE.keys()


def _asked_by(module, expression, array):
    return eval(expression, {"__name__": module, "array": array})


def test_only_numba_cuda_is_told_of_an_array_type(cube):
    question = "getattr(array, '_numba_type_', None)"
    for _ in range(2):
        assert not isinstance(_asked_by("program", question, cube), numba.types.Array)
        answers = [_asked_by("numba.cuda.dispatcher", question, each) for each in (cube, cube.T, cube[:, 1:])]
        assert answers == [numba.types.Array(numba.int32, 3, layout) for layout in "CFA"]
    assert _asked_by("numba.cuda.dispatcher", question, _GLOBAL) is None
    assert _asked_by("numba_cuda_mlir.typing", question, cube) is None
    assert not cube.__cuda_memory__


@needs_gpu
def test_kernels_take_views_and_follow_queued_work(numba_cuda):
    np.row_stack = np.vstack  # numba-cuda 0.30 wants this name, which NumPy 2.5 has dropped

    @numba_cuda.jit
    def negate(plane):
        row, column = numba_cuda.grid(2)
        if row < plane.shape[0] and column < plane.shape[1]:
            plane[row, column] = -plane[row, column]

    cube, expected = offload.empty_like(CUBE, device=GPU), CUBE.copy()
    slow = offload.empty(4, "u1", device=-1 + len(offload.devices()))
    with offload.Queue(GPU) as queue, offload.Queue(slow.device) as before, stalled_plugin(briefly=True):
        queue.copy(cube, CUBE, depends_on=before.fill(slow, 0))
        for key in 1, (..., 2), (slice(None, None, -2), 3):
            for _ in range(2):
                negate[1, (8, 8)](cube[key])
            negate[1, (8, 8)](cube[key].T)
            expected[key] *= -1
    assert np.array_equal(offload.to_host(cube), expected)
    assert np.array_equal(numba_cuda.to_device(cube).copy_to_host(), expected)
    with offload.target_data(tofrom=[expected], device=GPU):
        negate[1, (8, 8)](offload.mapped(expected[0, 1:], GPU))
    assert expected[0, 1, 0] == -CUBE[0, 1, 0]
