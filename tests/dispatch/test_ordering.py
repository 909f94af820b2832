"""A blocking call sees what a sequential program would, and waits for nothing else."""

import concurrent.futures
import contextlib
import threading
import time

import numba
import numpy as np
import pytest
from gates import new_stream, opaque_copies, stalled, stalled_plugin
from machine import DEVICES, GPU, PLACES, cuda, needs_gpu, registered

import offload
from offload.fortran import assign

SHAPE = (8, 512)
NBYTES = SHAPE[0] * SHAPE[1]


def filled(place, value, shape=SHAPE):
    array = offload.empty(shape, "u1", **PLACES[place])
    offload.fill(array, value)
    return array


def address_of(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.ptr


@numba.njit
def memcpy_with_the_gil(dst, src, nbytes, device):
    return offload.omp_target_memcpy(dst, src, nbytes, 0, 0, -1, device)


def device_of(array):
    return -1 if isinstance(array, np.ndarray) else array.device


READERS = {
    "copy": offload.copy,
    "plan": lambda dst, src: offload.plan([(dst[:4], src[:4]), (dst[4:], src[4:])])(),
    "copy_indexed": lambda dst, src: offload.copy_indexed(dst, src, src_index=range(len(src))),
    "fill": lambda dst, src: offload.fill(dst, src[0, :1]),
    "omp": lambda dst, src: offload.omp_target_memcpy(dst, address_of(src), NBYTES, 0, 0, -1, device_of(src)),
    "njit": lambda dst, src: memcpy_with_the_gil(dst, address_of(src), NBYTES, device_of(src)),
    "assign": assign,
}


@pytest.fixture(scope="module", autouse=True)
def compiled_beforehand():
    """So that no gate opens while a reader is still being compiled."""
    result = filled("host", 0)
    for read in READERS.values():
        read(result, filled("pinned", 0))
    offload.Queue(GPU).barrier().wait()


@contextlib.contextmanager
def held_queue(briefly=True):
    """A queue whose work cannot start, on a GPU's stream or on a worker."""
    with offload.Queue(GPU) as queue, stalled(stream := new_stream(), briefly):
        queue.barrier(depends_on=offload.Queue(stream=stream).barrier())
        yield queue


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("place", ["host", "pinned", "gpu", "opaque"])
def test_a_read_follows_a_queued_write(place, reader):
    array, result, src = filled(place, 0), filled("host", 0), filled("gpu", 5)
    with held_queue() as queue:
        queue.copy(array, src)
        READERS[reader](result, array)
        assert (result == 5).all()


@pytest.mark.parametrize("reader", READERS)
def test_it_gives_up_the_gil_that_the_queued_work_needs(reader):
    array, result, src = filled("host", 0), filled("host", 0), filled("opaque", 5)
    with offload.Queue(-1) as queue, stalled_plugin(briefly=True):
        queue.copy(array, src)
        READERS[reader](result, array)
        assert (result == 5).all()


@pytest.mark.parametrize("place", ["host", "pinned", "gpu"])
def test_a_write_follows_queued_reads_and_writes(place):
    read, written, result = filled(place, 1), filled(place, 0), filled("gpu", 0)
    with held_queue() as queue:
        queue.copy(result, read)
        offload.fill(read, 2)
    with held_queue() as queue:
        queue.copy(written, result)
        offload.fill(written[0], 3)
    assert offload.to_host(written[:2, 0]).tolist() == [3, 1]


def test_a_task_is_followed_too():
    there = filled("opaque", 0)
    with stalled_plugin(briefly=True):
        offload.omp_target_memset_async(there.ptr, 4, NBYTES, there.device)
        assert (offload.to_host(there) == 4).all()
    offload.taskwait()


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_other_bytes_and_two_reads_do_not_wait(place):
    array, src = filled(place, 0), filled(place, 1)
    with held_queue(briefly=False) as queue:
        queue.copy(array[:, ::2], src[:, ::2])
        offload.copy(array[:, 1::2], src[:, ::2])
        assert offload.to_host(array[:, 1::2]).all()
        getattr(array[:, 1::2], "__cuda_array_interface__", None)


def test_only_the_conflicting_few_of_many_tasks_are_awaited():
    rng, array = np.random.default_rng(0), filled("host", 0, (500, 8))
    early, late = np.split(rng.permutation(len(array)), 2)
    with held_queue(briefly=False) as stuck, held_queue() as slow:
        for first, second in zip(early, late, strict=True):
            slow.fill(array[first], 1)
            stuck.fill(array[second], 2)
        assert [offload.to_host(array[row]).min() for row in early] == [1] * len(early)
    assert (array[late] == 2).all()


def test_an_index_and_a_fill_value_are_read_after_their_queued_writes():
    index, value, result = np.zeros(2, int), np.zeros(1, "i2"), np.zeros(2, int)
    with held_queue() as queue:
        queue.copy(index, np.array([2, 1]))
        offload.copy_indexed(result, np.array([10, 11, 12]), src_index=index)
    assert result.tolist() == [12, 11]
    with held_queue() as queue:
        queue.fill(value, 7)
        offload.fill(result, value)
    assert result.tolist() == [7, 7]


@pytest.mark.parametrize("export", [lambda d: d.__dlpack__(), lambda d: d.__cuda_array_interface__])
@pytest.mark.parametrize("is_written", [False, True])
def test_an_export_follows_queued_work(export, is_written):
    array, other = filled("gpu", 0), filled("pinned", 1)
    with held_queue() as queue:
        event = queue.copy(array, other) if is_written else queue.copy(other, array)
        export(array[2:3])
        assert event.done()


def test_numpy_sees_queued_work_through_dlpack():
    array = filled("host-device", 0)
    with held_queue() as queue:
        queue.fill(array, 6)
        assert (np.from_dlpack(array) == 6).all()


@needs_gpu
def test_pytorch_and_cupy_see_queued_work(torch_on_gpu, cupy):
    array = filled("gpu", 0)
    for value, take in enumerate((torch_on_gpu.from_dlpack, cupy.asarray, cupy.from_dlpack), start=1):
        assert take(array).max() == value - 1
        with held_queue() as queue:
            queue.copy(array, np.full(SHAPE, value, "u1"))
            assert take(array).min() == value


@pytest.mark.parametrize("place", ["gpu", "host-device"])
def test_mapping_follows_queued_work(place):
    device, host, src = DEVICES[place], filled("host", 0), filled("pinned", 5)
    with held_queue() as queue, offload.target_data(tofrom=[host], device=device):
        queue.copy(offload.mapped(host, device), src)
    assert (host == 5).all()
    with held_queue() as queue:
        queue.fill(host, 6)
        with offload.target_data(to=[host], device=device):
            assert (offload.to_host(offload.mapped(host, device)) == 6).all()


def test_a_mapping_outlasts_a_task_that_has_only_its_address():
    host, result, device = filled("host", 3), filled("host", 0), DEVICES["opaque"]
    with contextlib.ExitStack() as stack, offload.target_data(to=[host], device=device):
        stack.enter_context(stalled_plugin(briefly=True))
        offload.omp_target_memcpy_async(
            result, offload.omp_get_mapped_ptr(host, device), NBYTES, 0, 0, -1, device
        )
    offload.taskwait()
    assert (result == 3).all()


def test_a_plugin_may_call_us_on_the_bytes_of_its_own_task():
    src, dst, seen = filled("host", 1), filled("opaque", 0), []
    with offload.Queue(-1) as queue, opaque_copies(lambda: seen.append(offload.fill(src, 1))):
        queue.copy(dst, src).wait()
    assert seen


def test_many_threads_wait_for_one_task():
    array = filled("gpu", 0)
    with concurrent.futures.ThreadPoolExecutor(6) as threads, held_queue() as queue:
        queue.fill(array, 8)
        assert all((result == 8).all() for result in threads.map(offload.to_host, [array] * 6))


@pytest.fixture(params=["torch", "cupy"])
def side_stream(request, torch_on_gpu, cupy):
    """The handle of a stream that is current in one library, while both have started."""
    stream = torch_on_gpu.cuda.Stream() if request.param == "torch" else cupy.cuda.Stream(non_blocking=True)
    with torch_on_gpu.cuda.stream(stream) if request.param == "torch" else stream:
        yield stream.cuda_stream if request.param == "torch" else stream.ptr


def queued(dst, src):
    offload.Queue(GPU).copy(dst, src).wait()


def queued_on_the_host(dst, src):
    offload.Queue(-1).copy(dst, src).wait()


@pytest.mark.parametrize("place", ["gpu", "pinned"])
def test_the_current_stream_is_followed_for_all_that_a_gpu_can_touch(place, side_stream):
    array, result = filled(place, 0), filled("host", 0)
    for value, read in enumerate([*READERS.values(), queued, queued_on_the_host], start=1):
        with stalled(side_stream, briefly=True):
            cuda("cuMemsetD8Async", address_of(array), value, NBYTES, side_stream)
            read(result, array)
            assert (result == value).all(), read


@pytest.mark.parametrize("is_default", [False, True])
def test_host_memory_that_the_gpu_is_writing_is_followed(is_default, side_stream):
    stream, page = 0 if is_default else side_stream, np.zeros(4 * NBYTES, "u1")
    page = page[-page.ctypes.data % 4096 :][:NBYTES]
    managed = offload.from_pointer((owner := filled("managed", 0)).ptr, NBYTES, "u1", device=-1, owner=owner)
    with registered(page):
        for array in (page, managed):
            with stalled(stream, briefly=True):
                cuda("cuMemsetD8Async", array.ctypes.data, 9, NBYTES, stream)
                assert (offload.to_host(array) == 9).all()


def test_mapped_data_follows_the_current_stream(side_stream):
    host = filled("host", 0)
    with offload.target_data(to=[host], device=GPU), stalled(side_stream, briefly=True):
        cuda("cuMemsetD8Async", offload.mapped(host, GPU).ptr, 4, NBYTES, side_stream)
        offload.target_update(from_=[host], device=GPU)
        assert (host == 4).all()


def test_pageable_memory_and_heedless_queues_ignore_the_current_stream(side_stream):
    host, gpu = filled("host", 1), filled("gpu", 0)
    with offload.Queue(GPU, sync_operands=False) as queue, stalled(side_stream):
        assert offload.to_host(host).all()
        queue.fill(gpu, 1).wait()


@needs_gpu
def test_pytorchs_pinned_copy_is_followed_before_we_have_opened_the_gpu(run_python):
    script = """
        import numpy as np, offload, torch
        offload.to_host(np.zeros(3))
        assert not torch.cuda.is_initialized()
        pinned, ones = torch.zeros(1 << 20).pin_memory(), torch.ones(1 << 20, device="cuda")
        for value in (1, 2):
            ones.fill_(value)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(400_000_000)
                pinned.copy_(ones, non_blocking=True)
                print(offload.to_host(pinned).min())
    """
    assert run_python(script).split() == ["1.0", "2.0"]


def test_a_queue_on_the_per_thread_stream_keeps_its_order_across_threads():
    array, result, sevens, handle = filled("gpu", 0), filled("pinned", 0), filled("gpu", 7), 2
    with offload.Queue(GPU, stream=handle, sync_operands=False) as queue, stalled(handle):
        queue.copy(array, sevens)
        thread = threading.Thread(target=queue.copy, args=[result, array])
        thread.start()
        thread.join()
        time.sleep(0.05)
    assert (result == 7).all()
