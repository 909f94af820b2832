"""OpenMP's asynchronous routines, depend objects and `taskwait`."""

import concurrent.futures
import dataclasses
import errno
import itertools
import time

import numpy as np
import pytest
from blocks import Mirrored
from gates import eventually, opaque_copies, stalled, stalled_plugin
from machine import DEVICES, GPU, OPAQUE_DEVICES

import offload
from offload import depobj, omp_target_memcpy_async, omp_target_memcpy_rect_async, omp_target_memset_async

OPAQUE = OPAQUE_DEVICES[0]


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize(
    ("volume", "expected"),
    [
        ([1, 2, 3], {0: 1, 1: 2, 2: 3, 3: 0, 4: 0, 5: 5, 6: 6, 7: 7, 20: 0}),
        ([2, 2, 3], {20: 13, 21: 14, 22: 15, 23: 0, 25: 17, 26: 18, 27: 19}),
    ],
)
def test_the_blocks_of_libgomps_tests(volume, expected, place):
    """The block follows two writers of dst and one of src, and goes before a reader of dst."""
    device, numbers, src, result = (
        DEVICES[place],
        np.arange(1, 129, dtype="i4"),
        np.zeros(128, "i4"),
        np.ones(130, "i4"),
    )
    dst, volume = offload.omp_target_alloc(520, device), list(volume)
    writes_dst, writes_src, reads_src = depobj("inout", dst), depobj("out", src), depobj("in", src)
    assert omp_target_memset_async(dst, 0xFF, 520, device, 1, [writes_dst]) == dst
    assert omp_target_memset_async(dst, 0, 520, device, 1, [writes_dst]) == dst
    assert omp_target_memcpy_async(src, numbers, 512, 0, 0, -1, -1, 1, [writes_src]) == 0
    lists = volume, [0] * 3, [0] * 3, [3, 4, 5], [2, 3, 4]
    assert omp_target_memcpy_rect_async(dst, src, 4, 3, *lists, device, -1, 2, [writes_dst, reads_src]) == 0
    volume[:] = 0, 0, 0
    assert omp_target_memcpy_async(result, dst, 520, 0, 0, -1, device, 1, [depobj("in", dst)]) == 0
    offload.taskwait()
    offload.omp_target_free(dst, device)
    assert {index: result[index] for index in expected} == expected


@pytest.mark.parametrize(
    ("first", "second", "is_ordered"),
    [
        (("out", np.s_[:]), ("in", np.s_[:]), True),
        (("in", np.s_[:]), ("out", np.s_[:]), True),
        (("inout", np.s_[:9]), ("inout", np.s_[8:]), True),
        (("out", np.s_[4:5]), ("in", np.s_[::-1]), True),
        (("in", np.s_[:]), ("in", np.s_[:]), False),
        (("out", np.s_[:8]), ("out", np.s_[8:]), False),
    ],
)
def test_tasks_are_ordered_by_their_storage(first, second, is_ordered):
    storage, slow, result = np.zeros(16), offload.empty(1, "u1", device=OPAQUE), np.zeros(1, "u1")
    with stalled_plugin():
        omp_target_memset_async(slow, 1, 1, OPAQUE, 1, [depobj(first[0], storage[first[1]])])
        omp_target_memset_async(result, 1, 1, -1, 1, [depobj(second[0], storage[second[1]])])
        deadline = time.monotonic() + (0.05 if is_ordered else 5)
        while not result[0] and time.monotonic() < deadline:
            time.sleep(0.001)
        assert result[0] != is_ordered
    offload.taskwait()
    assert result[0] == 1


def test_many_tasks_on_shared_tokens():
    rng, places = np.random.default_rng(0), [*DEVICES, "gpu"]
    cells, tokens = [Mirrored(place, 8, rng) for place in places], [object() for _ in places]
    for _ in range(400):
        dst, src = rng.choice(len(cells), 2, replace=False)
        dst_at, src_at = rng.integers(8, size=2)
        objects = [depobj("out", tokens[dst]), depobj("in", tokens[src])]
        devices = DEVICES[places[dst]], DEVICES[places[src]]
        assert (
            omp_target_memcpy_async(
                cells[dst].address, cells[src].address, 1, dst_at, src_at, *devices, 2, objects
            )
            == 0
        )
        cells[dst].expected[dst_at] = cells[src].expected[src_at]
    offload.taskwait()
    for cell in cells:
        cell.check()


def test_a_task_returns_before_the_gpu_is_free():
    there, src = offload.empty(1 << 18, "u1", device=GPU), np.ones(1 << 18, "u1")
    offload.copy(there, src * 0)
    with stalled(0):
        assert omp_target_memcpy_async(there, src, src.nbytes, 0, 0, GPU, -1) == 0
        del src
    offload.taskwait()
    assert offload.to_host(there).all()


def test_bad_arguments_make_no_task():
    dst, src = np.zeros(8, "u1"), np.ones(8, "u1")
    for arguments, reason in [
        ((9, 0, 0, -1, -1), "ends at byte 9"),
        ((8, 0, 0, 99, -1), "no device 99"),
        ((8, 0, 0, -1, -1, 1, None), "depobj_count is 1"),
        ((8, 0, 0, -1, -1, -1, []), "depobj_count is -1"),
        ((8, 0, 0, -1, -1, 2, [depobj("in", src)]), "depobj_count is 2"),
        ((8, 0, 0, -1, -1, 1, [src]), "results of `depobj`"),
    ]:
        assert omp_target_memcpy_async(dst, src, *arguments) == errno.EINVAL
        assert reason in offload.last_error()
    assert omp_target_memset_async(dst, 1, 9, -1) == 0
    assert omp_target_memcpy_async(dst, src, 0, 0, 0, -1, -1, 0, "ignored") == 0
    with pytest.raises(ValueError, match="use one of in, out, inout"):
        depobj("source", dst)
    offload.taskwait()
    assert not dst.any()


def test_taskwait_raises_the_first_failure_of_its_own_thread():
    broken, results, attempts = offload.empty(1, "u1", device=OPAQUE), np.zeros(2, "u1"), itertools.count()

    def fail():
        raise OSError(f"fault {next(attempts)}")

    with opaque_copies(fail):
        omp_target_memset_async(broken, 1, 1, OPAQUE, 1, [depobj("out", broken)])
        omp_target_memset_async(broken, 1, 1, OPAQUE)
        omp_target_memset_async(results[:1], 1, 1, -1, 1, [depobj("in", broken)])
        omp_target_memset_async(results[1:], 1, 1, -1)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(offload.taskwait).result()
        with pytest.raises(offload.OffloadError, match=r"omp_target_memset_async: .*fault 0"):
            offload.taskwait()
    assert results.tolist() == [0, 1]
    omp_target_memset_async(results, 2, 2, -1, 1, [depobj("in", broken)])
    offload.taskwait()
    assert results.tolist() == [2, 2]


@dataclasses.dataclass
class Key:
    """It has no hash."""

    number: int


@pytest.mark.parametrize(
    "token", [lambda n: f"buffer {n}", lambda n: ("buffer", n), lambda n: b"%d" % n, np.float32, Key]
)
def test_equal_tokens_are_one_token_and_a_list_needs_no_count(token):
    slow, result, free = offload.empty(1, "u1", device=OPAQUE), np.zeros(1, "u1"), np.zeros(1, "u1")
    with stalled_plugin():
        omp_target_memset_async(slow, 1, 1, OPAQUE, depobj_list=[depobj("out", token(1000))])
        if token is not Key:
            omp_target_memset_async(free, 1, 1, -1, depobj_list=[depobj("in", token(1001))])
            assert eventually(free.any)
        omp_target_memset_async(result, 1, 1, -1, depobj_list=iter([depobj("in", token(1000))]))
        time.sleep(0.05)
        assert not result.any()
    offload.taskwait()
    assert result.all()
