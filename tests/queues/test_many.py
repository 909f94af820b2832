"""Very many queues and tasks at once."""

import concurrent.futures
import itertools
import threading

import numpy as np
import pytest
from gates import eventually, new_stream, opaque_copies, stalled, stalled_plugin
from machine import GPU, OPAQUE_DEVICES, thread_names

import offload
from offload import depobj, omp_target_memcpy_async, omp_target_memset_async
from offload.dispatch.workers import MOST_WORKERS
from offload.queues.task_queue import TaskQueue

OPAQUE = OPAQUE_DEVICES[0]


def test_queues_that_wait_for_each_other_share_a_few_threads():
    cells, slow, other = np.arange(1001), offload.empty(1, "u1", device=OPAQUE), np.zeros(1 << 21, "u1")
    queues = [offload.Queue(-1) for _ in range(1000)]
    with stalled_plugin():
        event = offload.Queue(-1).fill(slow, 0)
        for number, queue in enumerate(queues):
            event = queue.copy(cells[number + 1 : number + 2], cells[number : number + 1], depends_on=event)
        assert eventually(offload.Queue(-1).fill(other, 1).done)
        assert thread_names().count("offload queue") <= MOST_WORKERS
    event.wait()
    assert not cells.any()


def test_queues_that_wait_for_the_gpu_leave_threads_for_the_others():
    src, results = (
        offload.to_device(np.arange(40 * 100).reshape(40, 100), device=GPU),
        np.zeros((41, 100), int),
    )
    *queues, free = (offload.Queue(GPU) for _ in range(41))
    with stalled(stream := new_stream()):
        gate = offload.Queue(stream=stream).barrier()
        events = [queue.copy(results[row], src[row], depends_on=gate) for row, queue in enumerate(queues)]
        assert eventually(free.copy(results[40], src[0]).done)
        assert not any(event.done() for event in events)
    assert eventually(lambda: all(event.done() for event in events))
    assert results.ravel().tolist() == [*range(4000), *range(100)]


def test_threads_that_wait_for_small_copies_keep_the_order():
    def count(cell):
        for value in range(2000):
            queue.fill(cell[:20_000], value)
            queue.copy(cell[20_000:], cell[:20_000]).wait()
            wrong.extend(cell[[20_000, -1]] != value)

    wrong, queue = [], offload.Queue(-1)
    threads = [threading.Thread(target=count, args=[cell]) for cell in np.zeros((3, 40_000), "i2")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(wrong) == 12_000 and not any(wrong)


PATTERNS = {  # of n tasks, as a kind and a slice of n cells
    "rows, then the whole": lambda k, n: (
        ("out", np.s_[2 * k : 2 * k + 2]) if k < n // 2 else ("in", np.s_[:])
    ),
    "the whole, then rows": lambda k, n: ("in", np.s_[:]) if k < n // 2 else ("out", np.s_[k : k + 1]),
    "in turn": lambda k, n: ("in", np.s_[:]) if k % 2 else ("out", np.s_[k : k + 1]),
    "rows, then windows": lambda k, n: (
        ("out", np.s_[k : k + 1]) if k < n // 2 else ("in", np.s_[k - n // 2 : k])
    ),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_dependencies_grow_no_faster_than_the_tasks(pattern, monkeypatch):
    count, listed, add = 2000, [], TaskQueue._add_dependencies
    cells, slow = np.zeros(count, "u1"), offload.empty(1, "u1", device=OPAQUE)
    monkeypatch.setattr(
        TaskQueue, "_add_dependencies", lambda *given: (listed.append(len(given[2])), add(*given))[1]
    )
    with stalled_plugin():
        for number in range(count):
            kind, part = PATTERNS[pattern](number, count)
            omp_target_memset_async(slow, 0, 1, OPAQUE, 1, [depobj(kind, cells[part])])
    offload.taskwait()
    assert 0 < sum(listed) < 40 * count


@pytest.mark.parametrize("seed", range(4))
def test_random_ranges_are_ordered_as_if_each_task_ran_at_once(seed, monkeypatch):
    """Each thread has its own queue, so only the dependences order these."""
    monkeypatch.setattr("offload.openmp.dependences._MOST_TO_LIST", 4)
    rng, slow = np.random.default_rng(seed), offload.empty(1, "u1", device=OPAQUE)
    cells = rng.integers(256, size=120, dtype="u1")
    expected, threads = cells.copy(), [concurrent.futures.ThreadPoolExecutor(1) for _ in range(6)]
    with stalled_plugin():
        omp_target_memset_async(slow, 0, 1, OPAQUE, 1, [depobj("out", cells)])
        for _ in range(400):
            length = int(rng.choice([1, 1, 2, 5, 40]))
            dst, src = (np.s_[start : start + length] for start in rng.integers(len(cells) - length, size=2))
            objects = [depobj("in", cells[src]), depobj("out", cells[dst])]
            spawn = rng.choice(threads).submit(
                omp_target_memcpy_async, cells[dst], cells[src], length, 0, 0, -1, -1, 2, objects
            )
            assert spawn.result() == 0
            expected[dst] = expected[src].copy()
    for thread in threads:
        thread.submit(offload.taskwait).result()
        thread.shutdown()
    offload.taskwait()
    assert cells.tolist() == expected.tolist()


def test_a_failure_among_many_writers_still_cancels_the_readers():
    cells, results, broken = np.zeros(100), np.zeros(2, "u1"), offload.empty(1, "u1", device=OPAQUE)
    gate, calls = threading.Event(), itertools.count()
    with opaque_copies(lambda: gate.wait() and next(calls) == 50 and 1 / 0):
        for row in range(100):
            omp_target_memset_async(broken, 0, 1, OPAQUE, 1, [depobj("out", cells[row:][:1])])
        for row in range(2):
            omp_target_memset_async(results[row:], 1, 1, -1, 1, [depobj("in", cells)])
        gate.set()
        with pytest.raises(offload.OffloadError, match="ZeroDivisionError"):
            offload.taskwait()
    assert not results.any()
