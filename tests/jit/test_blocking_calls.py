"""`copy` and its relatives in `@njit` code give what they give in Python, errors included."""

import gc
import threading
import weakref

import ml_dtypes
import numba
import numpy as np
import pytest
from gates import stalled_plugin
from hypothesis import given
from hypothesis import strategies as st
from machine import GPU, HOST_DEVICES, OPAQUE_DEVICES, PLACES
from twins import agree, entries_only, outcome_of

import offload

GRID = np.arange(48.0).reshape(6, 8)


def placed(array, place):
    there = offload.empty(array.shape, array.dtype, **PLACES[place])
    offload.copy(there, array)
    return there


@numba.njit(nogil=True)
def copy(dst, src):
    offload.copy(dst, src)


@numba.njit
def fill(dst, value):
    offload.fill(dst, value)


@pytest.mark.parametrize("src_place", ["host", "pinned", "gpu", "opaque"])
@pytest.mark.parametrize("dst_place", PLACES)
def test_views_are_cut_and_copied_between_any_two_memories(dst_place, src_place):
    dst, expected = placed(np.zeros_like(GRID), dst_place), np.zeros_like(GRID)
    with entries_only():
        _copy_parts(dst, placed(GRID, src_place))
    _copy_parts.py_func(expected, GRID)
    assert np.array_equal(offload.to_host(dst), expected)


@numba.njit
def _copy_parts(dst, src):
    offload.copy(dst[1:4, ::-2], src[:4, 1:4].T)
    offload.copy(dst[4:], src[5])
    offload.fill(dst[0, 2:], 7)
    offload.copy(dst[1:, 0], dst[:-1, 0])


@numba.njit
def _same_kind(dst, src):
    offload.copy(dst, src, casting="same_kind")


@numba.njit
def _any_casting(dst, src, casting):
    offload.copy(dst, src, casting=casting)


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_items_are_converted_as_far_as_the_casting_allows(place):
    narrow = placed(np.zeros(GRID.shape, "f4"), place)
    with entries_only():
        copy(narrow, GRID.astype("u1"))
        _same_kind(narrow[::2], GRID[::2] / 3)
    assert np.array_equal(offload.to_host(narrow)[:2], [(GRID[0] / 3).astype("f4"), GRID[1]])
    assert "needs casting='same_kind'" in agree(copy, narrow, GRID)[1]
    for casting in ("unsafe", "safe", "none"):
        agree(_any_casting, narrow, GRID, casting)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", ">i4", "u1,f8"])
def test_a_device_array_may_have_a_dtype_that_numba_lacks(dtype):
    values = np.arange(48).reshape(6, 8).astype(dtype)
    dst, src = (offload.to_device(each, device=GPU) for each in (np.zeros_like(values), values))
    numba.njit(lambda dst, src: offload.copy(dst[:, 0], src[0, :6]))(dst, src)
    assert np.array_equal(offload.to_host(dst)[:, 0], values[0, :6])


def test_the_gaps_of_a_record_are_left_alone():
    records = np.zeros(3, "i4,i4,i4")
    copy(records[["f0", "f2"]], np.ones_like(records)[["f0", "f2"]])
    assert records.tolist() == [(1, 0, 1)] * 3


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u8", "i8", "f2", "f4", "f8", "c8", ml_dtypes.bfloat16])
def test_a_fill_value_is_judged_and_rounded_as_in_python(dtype):
    dst = offload.to_device(np.zeros(3, dtype), device=HOST_DEVICES[0])
    integers = 0, 1, -1, 255, 256, -32769, 65504, 65520, 2**24 + 1, 2**53 + 1, -(2**63), 2**63 - 1
    floats = 0.1, -0.0, 3.0, 65519.0, 1e39, 1e-320, float("inf"), float("nan")
    for value in (*integers, np.uint64(2**63), np.uint64(9), *floats):
        agree(fill, dst, value)


@pytest.mark.parametrize("value", [True, 1 + 2j, (1, 2, 3), np.arange(3.0)], ids=repr)
def test_other_fill_values(value):
    assert agree(fill, np.zeros((2, 3), complex), value)[0] is None


@numba.njit
def _gather(dst, src, index, axis):
    offload.copy_indexed(dst, src, src_index=index, axis=axis)


@numba.njit
def _scatter(dst, src, index):
    offload.copy_indexed(dst, src, dst_index=index, padding=-1)


@numba.njit
def _rects(dst, src, volume, dst_offsets, src_offsets):
    offload.copy_rects(dst, src, volume=volume, dst_offsets=dst_offsets, src_offsets=src_offsets)


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_pages_and_rectangles(place):
    dst, offsets = placed(np.zeros_like(GRID), place), np.array([[0, 0], [3, 4]], "u2")
    with entries_only():
        _gather(dst[:, :3], GRID, placed(np.array([7, -2, 0], "i4"), place), 1)
    assert np.array_equal(offload.to_host(dst)[:, :3], GRID[:, [7, -2, 0]])
    for function, *arguments in [
        (_gather, dst[:2], GRID, (5, 1), 0),
        (_gather, dst[:2], GRID, (5, 6), 0),
        (_gather, dst[:2], GRID, (5, 1), 2),
        (_gather, dst[:2], GRID, np.array([5.0, 1.0]), 0),
        (_scatter, dst, GRID[:3], np.array([4, -1, 0])),
        (_scatter, dst, GRID[:3], np.array([4, 4, 0])),
        (_rects, dst, GRID, (2, 3), offsets, offsets[::-1]),
        (_rects, dst, GRID, (4, 3), offsets, offsets[::-1]),
        (_rects, dst, GRID, (-2, 3), offsets, offsets[::-1]),
        (_rects, dst, GRID, (2, 3), offsets[:0, :1], offsets[:0]),
    ]:
        agree(function, *arguments)


def test_lists_of_indices_layers_and_pairs():
    @numba.njit
    def batches(there, a, b):
        offload.copy_indexed(there, a, dst_index=[5, 4, 3, 2, 1, 0])
        offload.copy_indexed([a, b], (there, there), dst_index=[0], src_index=[1])
        offload.copy_many([a[1], b[1]], [there[0], there[5]])

    agree(batches, placed(GRID, "gpu"), GRID.copy(), -GRID)


@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")
def test_a_list_from_python_counts_as_compiled_code_has_changed_it():
    @numba.njit
    def gather(dsts, srcs, extra):
        dsts.append(extra)
        srcs.append(srcs[0])
        offload.copy_many(dsts, srcs)

    first, extra = np.zeros((2, 4))
    gather([first], [np.ones(4)], extra)
    assert first.sum() == extra.sum() == 4


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_a_plan_is_called(place):
    @numba.njit(nogil=True)
    def repeat(plan, src):
        for _ in range(3):
            src += 1
            plan()
        return len(plan)

    dst, src = placed(np.zeros_like(GRID), place), GRID.copy()
    assert repeat(offload.plan([(dst[0], src[1]), (dst[1:, 0], src[0, :5])]), src) == 2
    assert np.array_equal(offload.to_host(dst[0]), GRID[1] + 3)


def test_a_plan_of_tensors_still_notices_their_changes():
    torch = pytest.importorskip("torch")
    tensor, run = torch.zeros(4), numba.njit(lambda plan: plan())
    plan = offload.plan([(tensor, np.ones(4, "f4"))])
    run(plan)
    assert tensor.sum() == 4 and tensor._version == 1
    tensor.data = torch.zeros(2)
    with pytest.raises(ValueError, match="a tensor has changed its shape"):
        run(plan)


def test_failures_have_pythons_type_and_message():
    read_only = np.broadcast_to(0.0, GRID.shape)
    assert agree(copy, np.zeros((6, 7)), GRID)[0] is ValueError
    assert agree(copy, read_only, GRID) == (ValueError, "copy: dst is read-only")
    assert offload.last_error() == "copy: dst is read-only"
    address = offload.omp_target_alloc(GRID.nbytes, GPU)
    freed = offload.from_pointer(address, GRID.shape, GRID.dtype, device=GPU)
    plan = offload.plan([(freed, GRID)])
    offload.omp_target_free(address, GPU)
    for function, *arguments in (copy, freed, GRID), (numba.njit(lambda plan: plan()), plan):
        assert outcome_of(function, *arguments) == outcome_of(function.py_func, *arguments) != (None, None)


def test_compiled_code_can_catch_a_failure():
    @numba.njit
    def attempt(dst, src):
        try:
            offload.copy(dst, src)
        except Exception:
            offload.fill(dst, -1)
        return dst.sum()

    assert [attempt(np.zeros(3), np.ones(length)) for length in (3, 2)] == [3, -3]


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_a_failure_in_a_parallel_loop_is_raised_once(run_python, layer):
    script = """
        import numba, numpy as np, offload

        @numba.njit
        def copy_row(dst, src, row, is_bad):
            offload.copy(dst[row], src[row, int(is_bad) :])

        @numba.njit(parallel=True)
        def copy_rows(dst, src, bad, through_helper, queue):
            for row in numba.prange(len(src)):
                if through_helper:
                    copy_row(dst, src, row, bad[row])
                else:
                    offload.copy(dst[row], src[row, int(bad[row]) :])

        src = np.random.rand(8, 5)
        for through_helper in (False, True):
            for rows in ([0], [7], slice(None), []):
                dst, bad = offload.empty(src.shape, float, device=0), np.zeros(8, bool)
                bad[rows] = True
                try:
                    copy_rows(dst, src, bad, through_helper, offload.Queue(0))
                    print((offload.to_host(dst) == src).all())
                except ValueError as error:
                    print(str(error)[:22])
    """
    output = run_python(script, NUMBA_NUM_THREADS="2", NUMBA_THREADING_LAYER=layer, OFFLOAD_HOST_DEVICES="1")
    assert output.splitlines() == (["copy: cannot broadcast"] * 3 + ["True"]) * 2


def test_a_function_that_holds_the_gil_lets_it_go_to_wait_for_queued_work():
    there, result = offload.empty(4, float, device=OPAQUE_DEVICES[0]), np.zeros(4)
    download = numba.njit(lambda dst, src: offload.copy(dst, src))
    download(result, there)
    with offload.Queue(OPAQUE_DEVICES[0]) as queue, stalled_plugin(briefly=True):
        queue.fill(there, 5)
        download(result, there)
    assert result.tolist() == [5] * 4


def test_a_small_host_copy_needs_no_gil():
    @numba.njit(nogil=True)
    def copy_on_signal(dst, src, flags):
        offload.copy(dst, src)
        flags[0] = 1
        while not flags[1]:
            offload.copy(dst[:1], src[:1])
        offload.copy(dst, src)
        offload.fill(flags[2:], 1)

    @numba.njit
    def signal_and_spin(flags):  # it holds the GIL throughout
        offload.fill(flags[1:2], 1)
        for _ in range(200_000_000):
            offload.copy(flags[3:], flags[2:3])
            if flags[3]:
                break
        return flags[3]

    dst, flags = np.zeros(4), np.array([0, 1, 0, 0])
    copy_on_signal(dst, dst + 1, flags)
    signal_and_spin(flags)
    flags[:] = 0
    thread = threading.Thread(target=copy_on_signal, args=(dst, dst + 1, flags))
    thread.start()
    while not flags[0]:
        pass
    assert signal_and_spin(flags)
    thread.join()


def test_a_call_keeps_no_array_alive():
    dst, src = placed(GRID, "gpu"), GRID.astype("u1,u1")
    references = [weakref.ref(dst), weakref.ref(src)]
    fill(dst, 1)
    fill(dst, (1, 2, 3, 4, 5, 6, 7, 8))
    assert outcome_of(copy, dst, src)[0] is TypeError
    del dst, src
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@st.composite
def _small_views(draw):
    """Of one buffer each, with any order and direction of axes, and a source that may broadcast."""
    shape = draw(st.lists(st.integers(1, 5), max_size=4))

    def view_of(buffer, shape):
        steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
        order = draw(st.one_of(st.just(list(range(len(shape)))), st.permutations(range(len(shape)))))
        stored = [shape[axis] * abs(steps[axis]) + draw(st.integers(0, 1)) for axis in order]
        whole = buffer[draw(st.integers(0, 40)) :][: np.prod(stored, dtype=int)].reshape(stored)
        view = whole.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
        return view[(*map(slice, shape), ...)]

    dtype = draw(st.sampled_from(["u1", "u2", "S3", "f8", "c16"]))
    buffer = np.random.default_rng(0).integers(1, 0x40, 30_000 * np.dtype(dtype).itemsize, "u1").view(dtype)
    src_shape = [draw(st.sampled_from([n, n, n, 1])) for n in shape[draw(st.integers(0, 1)) :]]
    return buffer, view_of(buffer, shape), view_of(buffer[draw(st.sampled_from([0, 15_000])) :], src_shape)


@given(_small_views())
def test_the_short_cut_for_small_copies_writes_what_numpy_would(views):
    buffer, dst, src = views
    before = buffer.copy()
    dst[...] = src.copy()
    expected, buffer[:] = buffer.copy(), before
    offload.copy(dst, src)
    assert buffer.tobytes() == expected.tobytes()
