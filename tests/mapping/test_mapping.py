"""OpenMP's data environment: constructs, reference counts, and the routines that read the table."""

import concurrent.futures
import errno
import gc
import threading
import weakref

import numpy as np
import pytest
from gates import new_stream, opaque_copies, stalled_plugin
from machine import DEVICES, GPU, OPAQUE_DEVICES, OPAQUE_PLUGIN, cuda, needs_gpu

import offload
from offload import (
    mapped,
    omp_target_is_present,
    target_data,
    target_enter_data,
    target_exit_data,
    target_update,
)


@pytest.fixture(params=["gpu", "host-device", "opaque"])
def device(request):
    """It is the default device too."""
    before = offload.omp_get_default_device()
    offload.omp_set_default_device(DEVICES[request.param])
    yield DEVICES[request.param]
    offload.omp_set_default_device(before)


def on_device(view):
    return offload.to_host(mapped(view)).tolist()


def test_each_map_type_copies_its_own_way(device):
    to, from_, tofrom, alloc = arrays = [np.full(3, 1) for _ in range(4)]
    with target_data(to=[to], from_=[from_], tofrom=[tofrom], alloc=[alloc]):
        assert on_device(to) == on_device(tofrom) == [1, 1, 1]
        for array in arrays:
            offload.fill(mapped(array), 2)
    assert [array[0] for array in arrays] == [1, 2, 2, 1]
    assert not any(omp_target_is_present(array, device) for array in arrays)


def test_only_the_outermost_construct_copies_unless_always(device):
    array = np.zeros(2, int)
    with target_data(tofrom=[array]):
        array[:] = 1
        with target_data(tofrom=[array, array[:1]], present=True):
            assert on_device(array) == [0, 0]
            offload.fill(mapped(array), 2)
        assert array.tolist() == [1, 1]
        with target_data(tofrom=[array[:1]], always=True):
            assert on_device(array) == [1, 2]
            offload.fill(mapped(array), 3)
        assert array.tolist() == [3, 1]
    assert array.tolist() == [3, 3]


def test_an_array_and_its_section_may_be_listed_in_any_order(device):
    array = np.arange(6)
    with target_data(to=[array[:2]], from_=[array[4:]], alloc=[array]):
        assert on_device(array[:2]) == [0, 1]
        offload.fill(mapped(array), 9)
    assert array.tolist() == [0, 1, 2, 3, 9, 9]


@pytest.mark.parametrize("order", "CF")
def test_any_view_of_mapped_data(device, order):
    array = np.arange(60).reshape(3, 4, 5).copy(order)
    with target_data(to=array):
        for view in (
            array.T,
            array[::-1, 1, ::2],
            array[1:1],
            array[2, 3, 4, ...],
            np.broadcast_to(array[0], (2, 4, 5)),
        ):
            assert on_device(view) == view.tolist()
        kept = mapped(array[0, 0])
    assert offload.to_host(kept).tolist() == [0, 1, 2, 3, 4]


def test_updates_move_only_their_own_bytes(device):
    array = np.zeros((3, 4), int)
    with target_data(to=[array]):
        array[:] = 1
        target_update(to=[array[::-2, 1], np.ones(3)])
        assert on_device(array) == [[0, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0]]
        target_update(from_=[array[:, :2]], present=True)
    assert array.tolist() == [[0, 1, 1, 1], [0, 0, 1, 1], [0, 1, 1, 1]]


def test_records_with_gaps_and_read_only_views(device):
    records = np.zeros(3, "i4,i4,i4")
    with target_data(to=[records]):
        records[:] = 1
        target_update(to=[records[["f0", "f2"]][::2]])
        assert on_device(records) == [(1, 0, 1), (0, 0, 0), (1, 0, 1)]
        with pytest.raises(ValueError, match="read-only"):
            target_update(from_=[np.broadcast_to(records, 3)])


def test_a_sections_base_pointer_lies_outside_its_storage(device):
    array, result = np.arange(4000).reshape(1000, 4), np.zeros((2, 2), int)
    with target_data(to=[array[900:903]]):
        bias = array[900:].ctypes.data - array.ctypes.data
        base = offload.omp_get_mapped_ptr(array[900:], device) - bias
        lists = (2, 2), (0, 0), (901, 1), result.shape, array.shape
        assert offload.omp_target_memcpy_rect(result, base, 8, 2, *lists, -1, device) == 0
        edges = [array.ctypes.data + bias + distance for distance in (-1, 0, 95, 96)]
        assert [omp_target_is_present(edge, device) for edge in edges] == [0, 1, 1, 0]
        assert offload.omp_get_mapped_ptr(edges[2], device) == mapped(array[900]).ptr + 95
    assert np.array_equal(result, array[901:903, 1:3])


def test_a_construct_that_fails_changes_nothing(device):
    held, fresh, grid = np.zeros(8), np.zeros(8), np.zeros((4, 4))
    read_only = np.frombuffer(bytes(8), "u1")
    with target_data(to=[held[:4]]):
        held[:] = 1
        for message, bad in [
            ("partly mapped", {"alloc": [held]}),
            ("partly mapped", {"alloc": [grid[:2], grid[1:]]}),
            ("not contiguous; map the array around it", {"alloc": [grid[:, 1]]}),
            ("not mapped.*map them first", {"present": True}),
            ("read-only", {"tofrom": [read_only]}),
            ("pass the host's array", {"alloc": [mapped(held[:4])]}),
            ("references", {"alloc": [np.zeros(2, object)]}),
            ("not an array", {"alloc": [[1, 2]]}),
        ]:
            with (
                pytest.raises((ValueError, TypeError), match=message),
                target_data(to=[held[:4], fresh], always=True, **bad),
            ):
                pass
        for message, bad_call in [
            ("partly mapped", lambda: target_exit_data(from_=[held[:4]], release=[held[2:]])),
            ("not mapped", lambda: target_exit_data(from_=[held[:4], fresh], present=True)),
            ("partly mapped", lambda: target_update(to=[held[:4]], from_=[held[::2]])),
            ("not mapped", lambda: target_update(to=[held[:4], fresh], present=True)),
            ("overlaps itself", lambda: target_update(to=[held[:4], np.broadcast_to(held[:1], 2)])),
            ("not mapped", lambda: mapped(fresh)),
            ("partly mapped", lambda: mapped(held)),
        ]:
            with pytest.raises(ValueError, match=message):
                bad_call()
        assert on_device(held[:4]) == [0] * 4
        assert held.all()
    assert not any(omp_target_is_present(array, device) for array in (held, fresh, grid[1]))


@pytest.mark.parametrize("when", ["entering", "in the block", "leaving"])
def test_a_failure_releases_everything_and_copies_nothing_back(when):
    gc.collect()
    arrays, device, blocks, now = (
        [np.zeros(4), np.zeros(4)],
        OPAQUE_DEVICES[0],
        len(OPAQUE_PLUGIN.blocks),
        "entering",
    )

    def maybe_fail():
        if now == when:
            raise offload.OffloadError("the cable fell out")

    with (
        opaque_copies(maybe_fail),
        pytest.raises(offload.OffloadError),
        target_data(tofrom=arrays, device=device),
    ):
        offload.fill(mapped(arrays[0], device), 1)
        now = "in the block"
        maybe_fail()
        now = "leaving"
    gc.collect()
    assert not any(omp_target_is_present(array, device) or array.any() for array in arrays)
    assert len(OPAQUE_PLUGIN.blocks) == blocks


def test_a_block_may_delete_its_items(device):
    array, other = np.zeros(4), np.zeros(4)
    with target_data(tofrom=[array]):
        offload.fill(mapped(array), 1)
        target_exit_data(delete=[array])
    with pytest.raises(ValueError, match="partly mapped"), target_data(tofrom=[array, other]):
        target_exit_data(delete=[array])
        target_enter_data(alloc=[array[:2]])
    assert [omp_target_is_present(each, device) for each in (array, other)] == [1, 0]
    target_exit_data(release=[array[:2]])
    assert not array.any()


def test_an_empty_item_only_joins_a_mapping(device):
    array = np.zeros(4)
    with target_data(tofrom=[array[:0]]):
        assert not omp_target_is_present(array, device)
        target_enter_data(to=[array])
    target_enter_data(to=[array[:0]])
    for is_present in (1, 0):
        target_exit_data(release=[array])
        assert omp_target_is_present(array, device) == is_present


def test_an_item_lives_while_it_is_mapped(device):
    array = np.ones(4)
    watch = weakref.ref(array)
    target_enter_data(to=[array])
    del array
    target_exit_data(release=[watch()])
    assert watch() is None


def test_results_on_any_stream_come_back():
    array, stream = np.zeros(1 << 22, "u1"), new_stream()
    with target_data(tofrom=[array], device=GPU):
        cuda("cuMemsetD8Async", mapped(array, GPU).ptr, 3, array.nbytes, stream)
    assert (array == 3).all()


def test_on_the_host_nothing_moves():
    array = np.ones(3)
    with target_data(from_=[array], device=-1, present=True):
        target_update(to=[array[::2]], device=-1, present=True)
        assert mapped(array, -1) is array
    assert array.all()
    assert [omp_target_is_present(each, -1) for each in (array, None)] == [1, 0]
    assert offload.omp_get_mapped_ptr(array, offload.omp_get_initial_device()) == array.ctypes.data
    assert omp_target_is_present(array, 99) == offload.omp_get_mapped_ptr(array, 99) == 0
    assert "no device 99" in offload.last_error()


def test_associated_pointers(device):
    array, storage = np.ones(4, "u1"), offload.to_device(np.arange(8, dtype="u1"))
    for _ in range(2):
        assert offload.omp_target_associate_ptr(array, storage.ptr, 4, 2, device) == 0
    with target_data(tofrom=[array]):
        assert on_device(array) == [2, 3, 4, 5]
    target_exit_data(delete=[array])
    target_exit_data(from_=[array[:1]], always=True)
    target_update(to=[array[2:]])
    assert (array.tolist(), on_device(array)) == ([2, 1, 1, 1], [2, 3, 1, 1])

    other = np.ones(9, "u1")
    for arguments, reason in [
        ((array, storage, 4, 0, device), "mapped already"),
        ((array.ctypes.data + 1, storage, 4, 3, device), "partly mapped"),
        ((other, storage.ptr, 9, 0, device), "past its allocation"),
        ((other, storage, 8, 1, device), "only 8 bytes"),
        ((other[::2], storage, 2, 0, device), "not contiguous"),
        ((other, storage, 0, 0, device), "at least 1"),
        ((None, storage, 1, 0, device), "NULL"),
        ((other, other, 1, 0, -1), "the host"),
    ]:
        assert offload.omp_target_associate_ptr(*arguments) == errno.EINVAL
        assert reason in offload.last_error()
    with target_data(to=[other]):
        results = [
            offload.omp_target_disassociate_ptr(each, device) for each in (other, array[1:], array, array)
        ]
    assert results == [errno.EINVAL, errno.EINVAL, 0, errno.EINVAL]
    assert not omp_target_is_present(array, device)


def test_threads_share_mappings(device):
    shared = np.arange(2000)

    def work(number):
        for _ in range(15):
            own = np.zeros(5, int)
            with target_data(to=[shared], from_=[own], device=device):
                offload.copy(mapped(own, device), mapped(shared[number::400], device))
            assert np.array_equal(own, shared[number::400])

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert not omp_target_is_present(shared, device)


def test_a_slow_construct_holds_up_only_those_who_need_its_data():
    slow, other, device, started = np.ones(3), np.ones(3), OPAQUE_DEVICES[0], threading.Event()
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        with stalled_plugin(started.set):
            threads.submit(target_enter_data, to=[slow], device=device)
            started.wait()
            view = threads.submit(mapped, slow, device)
            with target_data(alloc=[other], device=device):
                assert not concurrent.futures.wait([view], 0.05).done
        assert offload.to_host(view.result()).all()
    target_exit_data(release=[slow], device=device)


@needs_gpu
@pytest.mark.skipif(not hasattr(np, "row_stack"), reason="numba-cuda compiles no kernel with this NumPy")
def test_numba_kernels_run_on_our_arrays():
    numba_cuda = pytest.importorskip("numba.cuda")

    @numba_cuda.jit
    def double(dst, src):
        i, j = numba_cuda.grid(2)
        dst[i, j] = 2 * src[i, j]

    src, dst = np.arange(48.0).reshape(6, 8), np.zeros((6, 8), order="F")
    with target_data(to=[src], tofrom=[dst], device=GPU):
        double[1, (3, 4)](mapped(dst[::2, 4:], GPU), mapped(src[3:, ::-2], GPU))
    assert np.array_equal(dst[::2, 4:], 2 * src[3:, ::-2])
    assert dst.sum() == dst[::2, 4:].sum()

    address = offload.omp_target_alloc(96, GPU)
    result = offload.from_pointer(address, (3, 4), "f8", device=GPU)
    double[1, (3, 4)](result, offload.to_device(src, device=GPU)[1:4, 2:6])
    assert np.array_equal(offload.to_host(result), 2 * src[1:4, 2:6])
    offload.omp_target_free(address, GPU)
