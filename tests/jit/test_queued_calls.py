"""Queues and OpenMP's tasks in `@njit` code, where consecutive small copies are sent together."""

import gc
import threading
import weakref

import numba
import numpy as np
import pytest
from gates import eventually, failing_copy, new_stream, stalled, stalled_plugin
from hypothesis import given
from hypothesis import strategies as st
from machine import DEVICES, GPU, OPAQUE_DEVICES, PLACES
from twins import agree, outcome_of, python_calls

import offload
from offload.jit.outboxes import MOST_COPIES

ROWS = np.arange(3000 * 4, dtype="f4").reshape(3000, 4)


@numba.njit(nogil=True)
def queue_rows(queue, dst, src):
    for row in range(len(src)):
        queue.copy(dst[row], src[row])


@numba.njit(nogil=True)
def spawn_rows(dst, src, dst_device, src_device):
    failures = 0
    for row in range(len(src)):
        failures += offload.omp_target_memcpy_async(dst, src, 16, 16 * row, 16 * row, dst_device, src_device)
    return failures


@pytest.mark.parametrize("place", DEVICES)
def test_consecutive_small_copies_go_as_a_few_batches(place):
    dst = offload.empty(ROWS.shape, "f4", **PLACES[place])
    with offload.Queue(DEVICES[place]) as queue, python_calls() as calls:
        queue_rows(queue, dst, ROWS)
    assert np.array_equal(offload.to_host(dst), ROWS)
    # PyTorch and CuPy may have started CUDA, and then only copies on a GPU are gathered.
    assert place != "gpu" or len(ROWS) // MOST_COPIES < len(calls) < 100


@numba.njit
def _queue_moves(queue, memories, moves):
    for dst_memory, dst, src_memory, src, length in moves:
        queue.copy(memories[dst_memory][dst : dst + length], memories[src_memory][src : src + length])
    queue.wait()


_PLACE = st.integers(0, 40)
_MOVES = st.lists(
    st.tuples(st.integers(0, 1), _PLACE, st.integers(0, 1), _PLACE, st.integers(0, 8)), max_size=40
)


@given(_MOVES)
def test_copies_that_depend_on_each_other_keep_their_order(moves):
    expected = np.arange(96, dtype="u1").reshape(2, 48)
    memories = offload.to_device(expected[0], device=GPU), offload.to_device(expected[1], device=GPU)
    for dst_memory, dst, src_memory, src, length in moves:
        expected[dst_memory, dst : dst + length] = expected[src_memory, src : src + length].copy()
    with offload.Queue(GPU) as queue:
        _queue_moves(queue, memories, np.array(moves, int).reshape(-1, 5))
    assert np.array_equal([offload.to_host(each) for each in memories], expected)


def test_a_blocking_call_follows_copies_that_are_still_being_gathered():
    @numba.njit
    def there_and_back(queue, there, src, back):
        queue_rows(queue, there, src)
        offload.copy(back, there)

    for device in GPU, -1:
        there, back = offload.empty((9, 4), "f4", device=device), np.zeros((9, 4), "f4")
        with offload.Queue(device) as queue:
            there_and_back(queue, there, ROWS[1:10], back)
            assert np.array_equal(back, ROWS[1:10])


def test_events_order_two_queues_and_come_back_to_python():
    @numba.njit
    def relay(uploads, downloads, there, src, back):
        event = None
        for row in range(len(src)):
            event = uploads.copy(there[row], src[row])
        last = downloads.copy(back, there, depends_on=event)
        return event, last, last.done()

    there, back = offload.empty((9, 4), "f4", device=GPU), np.zeros((9, 4), "f4")
    with offload.Queue(GPU) as uploads, offload.Queue(GPU) as downloads:
        with stalled(0):
            first, last, is_done = relay(uploads, downloads, there, ROWS[:9], back)
            assert not (is_done or first.done())
        numba.njit(lambda event: event.wait())(last)
        assert first.done() and np.array_equal(back, ROWS[:9])


def test_every_operation_of_a_queue():
    @numba.njit
    def operations(queue, plan, there, src, back):
        offsets = np.array([[0, 0], [4, 2]])
        queue.fill(there, 1)
        queue.run(plan)
        queue.copy_indexed(there, src[:2], dst_index=(7, 8))
        queue.copy_rects(there, src, volume=(2, 2), dst_offsets=offsets, src_offsets=offsets[::-1])
        queue.copy_many((there[2], there[3]), (src[0], src[1]))
        queue.memset2d(there[6], 4, 0, 4, 2)
        queue.fill2d(there[6:, 3:], 4, 2.5, 1, 3)
        for row in range(4):
            queue.memcpy2d(there.ptr + np.uint64(16 * row + 12), 16, src[8 - row], 16, 4, 1)
        queue.copy2d(src=there, src_pitch=4, dst=back, dst_pitch=4, width=4, height=9)
        queue.barrier().wait(timeout=60.0)
        return queue.device, queue.supports("memcpy2d")

    there, src = offload.empty((9, 4), "f4", device=GPU), ROWS[:9].copy()
    with offload.Queue(GPU) as queue:
        plan = offload.plan([(there[5], src[0])])
        assert agree(operations, queue, plan, there, src, np.zeros_like(src)) == (None, (GPU, True))


def test_a_bad_argument_raises_at_once_and_the_copies_before_it_run():
    there = offload.to_device(np.zeros((5, 4), "f4"), device=GPU)
    with offload.Queue(GPU) as queue:
        assert agree(queue_rows, queue, there, ROWS[:6])[0] is IndexError
        queue.wait()
        assert np.array_equal(offload.to_host(there), ROWS[:5])
        assert agree(queue_rows, queue, there, ROWS[:5, :3])[0] is ValueError
    assert agree(queue_rows, queue, there, ROWS[:5]) == (ValueError, "copy: the queue is closed")


def test_memory_that_is_found_freed_fails_the_queue_from_there_on():
    address = offload.omp_target_alloc(16, GPU)
    freed = offload.from_pointer(address, 4, "f4", device=GPU)
    there = offload.to_device(np.zeros((4, 4), "f4"), device=GPU)
    offload.omp_target_free(address, GPU)

    @numba.njit
    def one_is_freed(queue, there, freed, src):
        for row in range(4):
            queue.copy(freed if row == 2 else there[row], src[row])
        queue.wait()

    with offload.Queue(GPU) as queue, pytest.raises(Exception, match="dst at 0x"):
        one_is_freed(queue, there, freed, ROWS[1:5])
    assert not offload.to_host(there)[2:].any()


def test_a_later_failure_is_raised_by_wait():
    wait = numba.njit(lambda queue: queue.wait())
    with offload.Queue(OPAQUE_DEVICES[0]) as queue:
        wait(queue)
        with failing_copy(queue, offload.empty(4, "u1", device=OPAQUE_DEVICES[0])):
            pass
        with pytest.raises(offload.OffloadError, match="the cable fell out"):
            wait(queue)


def test_arrays_that_compiled_code_has_dropped_last_until_their_copies_are_over():
    @numba.njit
    def upload_temporaries(queue, there):
        for row in range(len(there)):
            queue.copy(there[row], np.full(64, row, np.float64))

    device = OPAQUE_DEVICES[0]
    there = offload.empty((50, 64), float, device=device)
    reference = weakref.ref(there)
    with offload.Queue(device) as queue:
        upload_temporaries(queue, there)
        with stalled_plugin():
            upload_temporaries(queue, there[::-1])
            scribbles = [np.full(64, -1.0) for _ in range(500)]
    assert scribbles and offload.to_host(there)[:, 0].tolist() == list(range(50))[::-1]
    del there
    assert eventually(lambda: (gc.collect(), reference() is None)[1])


def test_a_callers_stream_gets_each_copy_at_once():
    there, pinned = offload.empty((9, 4), "f4", device=GPU), offload.empty((9, 4), "f4", **PLACES["pinned"])
    with offload.Queue(stream=new_stream()) as queue, python_calls() as calls:
        queue_rows(queue, there, pinned)
    assert len(calls) == 9


def test_each_copy_follows_the_current_stream(torch_on_gpu):
    torch, there = torch_on_gpu, offload.to_device(np.zeros((9, 4), "f4"), device=GPU)
    stream, pinned = torch.cuda.Stream(), offload.empty((9, 4), "f4", **PLACES["pinned"])
    pinned[:] = 0
    assert spawn_rows(there, pinned, GPU, -1) == 0
    offload.taskwait()
    offload.copy(there, np.float32(0), stream=stream)
    with stalled(stream.cuda_stream, briefly=True):
        spawn_rows(there, pinned[:1], GPU, -1)
        offload.copy(pinned, offload.to_device(ROWS[:9], device=GPU), stream=stream)
        with torch.cuda.stream(stream):
            numba.njit(lambda *a: offload.omp_target_memcpy_async(*a))(there, pinned, 16, 16, 16, GPU, -1)
        offload.taskwait()
    assert np.array_equal(offload.to_host(there)[1], ROWS[1])


def test_a_bad_address_among_gathered_tasks_is_refused_by_its_own_call():
    @numba.njit
    def spawn(address, src, device, results):
        for row in range(len(results)):
            if row == len(results) - 1:
                offload.omp_target_free(address, device)
            offset = 16 * row if row != 5 else 4090
            results[row] = offload.omp_target_memcpy_async(address, src, 16, offset, 0, device, -1)

    results = np.zeros(9, int)
    spawn(offload.omp_target_alloc(4096, GPU), ROWS, GPU, results)
    offload.taskwait()
    assert results.tolist() == [0, 0, 0, 0, 0, 22, 0, 0, 22]


@pytest.mark.parametrize("place", ["gpu", "host-device", "opaque"])
def test_tasks(place):
    device, back = DEVICES[place], np.zeros_like(ROWS)
    there = offload.empty(ROWS.shape, "f4", device=device)
    with python_calls() as calls:
        assert spawn_rows(there.ptr, ROWS, device, -1) == 0
    offload.taskwait()
    assert place != "gpu" or len(calls) < 100
    assert spawn_rows(back, there, -1, device) == 0
    assert eventually(lambda: np.array_equal(back, ROWS) or place == "gpu")  # the reaper sends the last ones
    offload.taskwait()
    assert np.array_equal(back, ROWS)
    assert spawn_rows(there[:2], ROWS[:4], device, -1) == 2 * 22
    assert offload.last_error().startswith("omp_target_memcpy: the block ends at byte 64")
    offload.taskwait()


def test_tasks_with_dependences_and_the_mapping_routines():
    @numba.njit
    def pipeline(array, back, device):
        there = offload.omp_get_mapped_ptr(array, device)
        writes, reads = offload.depobj("out", there), offload.depobj("in", there)
        offload.omp_target_memset_async(there, 1, 8, device, 1, [writes])
        offload.omp_target_memcpy_rect_async(
            back, there, 1, 2, (2, 2), (0, 0), (0, 1), (2, 2), (2, 4), -1, device, depobj_list=(reads,)
        )
        offload.taskwait()
        return offload.omp_target_is_present(array, device), offload.omp_target_is_present(back, device)

    array, back = np.zeros(8, "u1"), np.zeros(4, "u1")
    with offload.target_data(to=[array], device=GPU):
        assert outcome_of(pipeline, array, back, GPU) == (None, (1, 0))
    assert back.tolist() == [1] * 4


def test_threads_share_a_queue():
    there = offload.empty(ROWS.shape, "f4", device=GPU)
    with offload.Queue(GPU) as queue:
        threads = [
            threading.Thread(target=queue_rows, args=(queue, there[n::3], ROWS[n::3])) for n in range(3)
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    assert np.array_equal(offload.to_host(there), ROWS)


def test_queues_and_tasks_in_a_parallel_loop(run_python):
    script = """
        import machine, numba, numpy as np, offload

        @numba.njit(parallel=True)
        def relay(queue, there, pointer, back, device):
            src = np.arange(there.size).reshape(there.shape)  # numba frees it after the first loop
            for row in numba.prange(len(there)):
                queue.copy(there[row], src[row])
            scribble = np.full(there.shape, -1)
            queue.wait()
            for row in numba.prange(len(there)):
                offload.omp_target_memcpy_async(pointer, there, 64, 64 * row, 64 * row, device, device)
            offload.taskwait()
            offload.omp_target_memcpy(back, pointer, back.nbytes, 0, 0, -1, device)
            return scribble[0, 0]

        for device in machine.GPU, machine.OPAQUE_DEVICES[0]:
            there, back = offload.empty((40, 8), int, device=device), np.zeros(320, int)
            relay(offload.Queue(device), there, offload.omp_target_alloc(2560, device), back, device)
            print((back == np.arange(320)).all())
    """
    assert run_python(script, NUMBA_NUM_THREADS="2") == "True\nTrue"
