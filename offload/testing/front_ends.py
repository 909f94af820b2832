"""Checks of offload's other front ends on one device. OpenMP says nothing of these, so they are no rules."""

import concurrent.futures
import itertools
from collections.abc import Callable

import numpy as np

from ..arrays.copying import copy, fill
from ..arrays.duplicates import to_host
from ..arrays.indexed import copy_indexed
from ..arrays.plans import plan
from ..device import allocation
from ..mapping.constructs import mapped, target_data, target_update
from ..queues.queue import Queue
from ..transfer.blocks import HOST
from .mirrors import check_random_copies, mirrored_array, require_equal

_ON_HOST = {"device": HOST}

CHECKS: dict[str, Callable[[int], None]] = {}


def _check(statement: str) -> Callable[[Callable[[int], None]], None]:
    return lambda check: CHECKS.__setitem__(statement, check)


@_check("free takes back what allocate gave")
def _freeing(device: int) -> None:
    """The rules cannot see this fail, since `omp_target_free` has no result."""
    for nbytes in (1, 4096, 2**20 + 1):
        allocation.free(device, allocation.allocate(device, nbytes))


@_check("strided copies match NumPy's, and leave the bytes around them alone")
def _strided_copies(device: int) -> None:
    for dst, src in itertools.product([{"device": device}, _ON_HOST], repeat=2):
        check_random_copies(1, dst, src, count=15, items=300)


@_check("overlapping copies, fills, plans and indexed copies match NumPy's")
def _overlap_fills_and_batches(device: int) -> None:
    memory, grid, expected = mirrored_array({"device": device}, (9, 40), "S3")
    _, pages, expected_pages = mirrored_array(_ON_HOST, (3, 40), "S3")
    copy(grid[1:, 2:], grid[:-1, :-2])
    expected[1:, 2:] = expected[:-1, :-2].copy()
    fill(grid[2:5, 1:38], b"abc")
    expected[2:5, 1:38] = b"abc"
    plan([(grid[0], grid[8]), (grid[1, ::2], pages[0, :20])])()
    expected[0], expected[1, ::2] = expected[8], expected_pages[0, :20]
    copy_indexed(grid, pages, dst_index=[7, 3, 6])
    expected[[7, 3, 6]] = expected_pages
    memory.check()


@_check("copies are right from several threads at once, a queue's included")
def _threads_and_queues(device: int) -> None:
    memory, grid, expected = mirrored_array({"device": device}, (6, 50), "u1")
    src = np.arange(120, dtype="u1").reshape(4, 30)
    with Queue(device) as queue, concurrent.futures.ThreadPoolExecutor(4) as threads:
        queue.memset2d(grid, 50, 7, 45, 6)
        queue.memcpy2d(grid[1:, 3:], 50, src, 30, 20, 4)
        list(
            threads.map(
                lambda seed: check_random_copies(seed, {"device": device}, _ON_HOST, 5, 200), range(4)
            )
        )
    expected[:, :45] = 7
    expected[1:5, 3:23] = src[:, :20]
    memory.check()


@_check("mapped data goes to the device, and comes back")
def _mapping(device: int) -> None:
    array = np.arange(24, dtype="u1").reshape(4, 6)
    with target_data(tofrom=[array], device=device):
        array[:, 1] = 99
        target_update(to=[array[:, 1]], device=device)
        fill(mapped(array[2], device), 77)
        expected = to_host(mapped(array, device))
    require_equal(array[0], np.array([0, 99, 2, 3, 4, 5], "u1"), "the first row")
    require_equal(array.ravel(), expected.ravel(), "the array")
