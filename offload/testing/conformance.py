"""The rules that every device keeps.

They go from the plugin's own four calls up to the front ends, so the first that fails names the fault.
"""

import concurrent.futures
import itertools
from collections.abc import Callable
from errno import EINVAL
from typing import Any

import numpy as np

from ..arrays.copying import copy, fill
from ..arrays.creation import empty
from ..arrays.duplicates import to_host
from ..arrays.indexed import copy_indexed
from ..arrays.plans import plan
from ..core.errors import last_error
from ..device import allocation, registry
from ..mapping.constructs import mapped, target_data, target_update
from ..openmp.routines import omp_target_memcpy, omp_target_memcpy_rect
from ..queues.queue import Queue
from ..transfer.blocks import HOST
from .mirrors import Mirrored, check_random_copies, mirrored_array, require_equal

_SIZES = (1, 2, 3, 7, 64, 255, 4096, 65_537, (1 << 20) + 1)
_GUARD = 4096  # bytes around a host range, so that a plugin that overruns it is caught and harms nothing
_ON_HOST = {"device": HOST}

RULES: dict[str, Callable[[int], None]] = {}


class ConformanceError(AssertionError):
    """A device breaks a rule."""


def _rule(wording: str) -> Callable[[Callable[[int], None]], None]:
    return lambda check: RULES.__setitem__(wording, check)


def _require(condition: bool, complaint: str | None) -> None:
    if not condition:
        raise AssertionError(complaint)


def _family(device: int) -> list[int]:
    """The device, and a few of the same plugin's."""
    plugin = registry.target(device).plugin
    return [device, *[each.number for each in registry.targets() if each.plugin is plugin][:4]]


def _guarded(nbytes: int, seed: int) -> np.ndarray:
    return np.random.default_rng([nbytes, seed]).integers(0, 256, nbytes + 2 * _GUARD, np.uint8)


def _upload(there: Any, seed: int) -> np.ndarray:
    """Fill a device array with random bytes, and return them."""
    host = _guarded(len(there), seed)
    copy(there, host[_GUARD:-_GUARD])
    require_equal(host, _guarded(len(there), seed), "an upload's source")
    return host[_GUARD:-_GUARD]


def _download(there: Any) -> np.ndarray:
    host = _guarded(len(there), 0)
    copy(host[_GUARD:-_GUARD], there)
    guards = np.r_[:_GUARD, -_GUARD:0]
    require_equal(host[guards], _guarded(len(there), 0)[guards], "the host memory around a download")
    return host[_GUARD:-_GUARD]


@_rule("allocate gives ranges that do not overlap, and free takes them back")
def _allocating(device: int) -> None:
    ranges: list[tuple[int, int]] = []
    try:
        for nbytes in _SIZES:
            start = allocation.allocate(device, nbytes)
            clashes = [other for other, end in ranges if other < start + nbytes and start < end]
            ranges.append((start, start + nbytes))
            _require(not clashes, f"{nbytes} bytes at {start:#x} overlap a live allocation")
    finally:
        for start in dict(ranges):
            allocation.free(device, start)


@_rule("a copy to the device and back gives exactly the same bytes")
def _round_trips(device: int) -> None:
    for nbytes in _SIZES:
        there = empty(nbytes, np.uint8, device=device)
        expected = _upload(there, 1)
        require_equal(_download(there), expected, f"a round trip of {nbytes} bytes")


@_rule("an address may point into an allocation, and a copy touches only its own bytes there")
def _inner_addresses(device: int) -> None:
    there = empty(1000, np.uint8, device=device)
    expected = _upload(there, 1)
    for start, nbytes in ((0, 1), (1, 1), (3, 7), (64, 256), (501, 499)):
        part = slice(start, start + nbytes)
        require_equal(_download(there[part]), expected[part], f"a download from offset {start}")
        expected[part] = _upload(there[part], 2)
        require_equal(_download(there), expected, f"after an upload of {nbytes} bytes to offset {start}")


@_rule("allocations keep their contents while others are made, written and freed")
def _independence(device: int) -> None:
    arrays = [empty(300, np.uint8, device=each) for each in _family(device) * 3]
    contents = [_upload(array, seed) for seed, array in enumerate(arrays, start=1)]
    del arrays[::2], contents[::2]
    _upload(empty(300, np.uint8, device=device), 0)
    for array, expected in zip(arrays, contents, strict=True):
        require_equal(_download(array), expected, "an earlier allocation")


@_rule("a copy within the device, or to or from another, is right or declined")
def _within_and_between_devices(device: int) -> None:
    for dst_device, src_device in {
        pair for each in _family(device) for pair in ((device, each), (each, device))
    }:
        dst, src = (empty(1000, np.uint8, device=each) for each in (dst_device, src_device))
        expected, source = _upload(dst, 1), _upload(src, 2)
        copy(dst[3:503], src[100:600])
        expected[3:503] = source[100:600]
        require_equal(_download(dst), expected, f"a copy from device {src_device} to device {dst_device}")
        require_equal(_download(src), source, "that copy's source")


@_rule("strided copies match NumPy's, and leave the bytes around them alone")
def _strided_copies(device: int) -> None:
    for dst, src in itertools.product([{"device": device}, _ON_HOST], repeat=2):
        check_random_copies(1, dst, src, count=15, items=300)


@_rule("overlapping copies, fills, plans and indexed copies match NumPy's")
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


@_rule("omp_target_memcpy_rect takes offsets, and an origin outside the allocation")
def _rectangles(device: int) -> None:
    memory, _, expected = mirrored_array({"device": device}, (2, 5, 6), "i4")
    src = np.arange(3 * 4 * 5, dtype="i4").reshape(3, 4, 5)
    origin, lists = (
        memory.address - 7 * expected[0].nbytes,
        ((2, 3, 4), (7, 1, 2), (1, 0, 1), (9, 5, 6), src.shape),
    )
    _require(omp_target_memcpy_rect(origin, src, 4, 3, *lists, device, HOST) == 0, last_error())
    expected[:, 1:4, 2:] = src[1:, :3, 1:]
    memory.check()


@_rule("a block past its allocation is refused, and nothing is written")
def _refusals(device: int) -> None:
    memory, src = Mirrored({"device": device}, 100), np.zeros(100 + _GUARD, np.uint8)
    dst = memory.actual if isinstance(memory.actual, np.ndarray) else memory.address
    _require(omp_target_memcpy(dst, src, src.nbytes, 0, 0, device, HOST) == EINVAL, "the copy was accepted")
    memory.check()


@_rule("copies are right from several threads at once, a queue's included")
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


@_rule("mapped data goes to the device, and comes back")
def _mapping(device: int) -> None:
    array = np.arange(24, dtype="u1").reshape(4, 6)
    with target_data(tofrom=[array], device=device):
        array[:, 1] = 99
        target_update(to=[array[:, 1]], device=device)
        fill(mapped(array[2], device), 77)
        expected = to_host(mapped(array, device))
    _require(array[0].tolist() == [0, 99, 2, 3, 4, 5], f"the first row came back as {array[0]}")
    require_equal(array.ravel(), expected.ravel(), "the array")


def check_device(n: int) -> None:
    """Run the conformance checks on a device. A ConformanceError names the first rule that it breaks."""
    target = registry.target(n)
    for rule, check in RULES.items():
        try:
            check(target.number)
        except Exception as error:
            where = f"device {n}, of the {target.plugin.name} plugin,"
            raise ConformanceError(f'{where} breaks the rule "{rule}": {error}') from error
