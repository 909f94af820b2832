"""SYCL's 2-D operations. The layouts and types are those of the DPC++ end-to-end tests."""

import itertools

import numpy as np
import pytest
from blocks import Mirrored
from machine import DEVICES, GPU, HOST_DEVICES, OPAQUE_DEVICES, PLACES

import offload

PADDED = np.dtype([("a", "i4"), ("b", "i1")], align=True)
TYPES = ["i1", "i2", "i4", "i8", "f2", "f4", "f8", PADDED]
# In units of one block: the pitch, the blocks that the buffer holds, and where each call starts.
LAYOUTS = {
    "whole": (1, 1, [(0, 0)]),
    "stacked": (1, 2, [(0, 0), (1, 0)]),
    "side-by-side": (2, 2, [(0, 0), (0, 1)]),
    "grid": (2, 4, [(0, 0), (1, 1), (1, 0), (0, 1)]),
}
USM = ["host", "pinned", "managed", "gpu"]
PAIRS = [
    *itertools.product(USM, USM),
    *itertools.product(["host", "host-device"], ["host-device"]),
    *itertools.permutations(["host", "opaque"]),
    ("host-device", "host"),
    ("opaque", "opaque"),
]


def queue_for(*places):
    return offload.Queue(max(PLACES[place]["device"] for place in places))


def pointer(memory, dtype, offset, is_address):
    """What SYCL's `pointer + offset` is."""
    size = np.dtype(dtype).itemsize
    if is_address:
        return memory.address + offset * size
    return memory.views(len(memory.expected) // size - offset, dtype, offset * size)[0]


def rows(memory, size, offset, pitch, width, height):
    return memory.views((height, width), f"V{size}", offset * size, (pitch * size, size))[1]


@pytest.mark.parametrize(("dst_place", "src_place"), PAIRS)
@pytest.mark.parametrize("is_address", [False, True])
@pytest.mark.parametrize("operation", ["copy2d", "memcpy2d"])
def test_copies(operation, is_address, dst_place, src_place):
    width, height = 30, 21
    cases = itertools.product(LAYOUTS.values(), (True, False))
    with queue_for(dst_place, src_place) as queue:
        for dtype, ((across, blocks, corners), is_to_grid) in zip(TYPES, cases, strict=True):
            size, pitch = np.dtype(dtype).itemsize, across * width
            grid = Mirrored(dst_place if is_to_grid else src_place, blocks * width * height * size)
            events, checks = [], [grid]
            for number, (row, column) in enumerate(corners):
                place, rng = src_place if is_to_grid else dst_place, np.random.default_rng(number)
                checks.append(Mirrored(place, width * height * size, rng))
                sides = [(grid, row * height * pitch + column * width, pitch), (checks[-1], 0, width)]
                (to, dst_at, dst_pitch), (from_, src_at, src_pitch) = sides[:: 1 if is_to_grid else -1]
                dst, src = pointer(to, dtype, dst_at, is_address), pointer(from_, dtype, src_at, is_address)
                if operation == "memcpy2d":
                    arguments = dst, dst_pitch * size, src, src_pitch * size, width * size, height
                    events.append(queue.memcpy2d(*arguments, depends_on=events))
                else:
                    sizes = {"src_pitch": src_pitch, "dst_pitch": dst_pitch, "width": width, "height": height}
                    named = dtype if is_address else None
                    events.append(queue.copy2d(src=src, dst=dst, **sizes, dtype=named, depends_on=events))
                expected = rows(from_, size, src_at, src_pitch, width, height)
                rows(to, size, dst_at, dst_pitch, width, height)[...] = expected
            events[-1].wait()
            for memory in checks:
                memory.check()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("is_address", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fills(layout, is_address, place):
    (across, blocks, corners), width, height = LAYOUTS[layout], 50, 21
    with queue_for(place) as queue:
        for dtype in ["u1", *TYPES]:
            size, pitch = np.dtype(dtype).itemsize, across * width
            memory = Mirrored(place, blocks * width * height * size)
            for number, (row, column) in enumerate(corners):
                offset = row * height * pitch + column * width
                dst = pointer(memory, dtype, offset, is_address)
                pattern = np.frombuffer(bytes(range(number, number + size)), dtype)[0]
                if dtype == "u1":
                    queue.memset2d(dst, pitch, 0x300 + number, width, height)
                else:
                    queue.fill2d(dst, pitch, pattern, width, height)
                rows(memory, size, offset, pitch, width, height)[...] = bytes(range(number, number + size))
            queue.wait()
            memory.check()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("size", [1, 3, 5, 16, 255, 257, 1024, 5000])
def test_patterns_of_any_size(size, place, route):
    pattern = np.random.default_rng(size).bytes(size)
    with queue_for(place) as queue:
        for width, height, as_item in ((7, 5, False), (1, 5, True), (1, 1, False), (9, 1, True)):
            memory = Mirrored(place, 1 + 9 * 5 * size)
            dst = memory.views(9 * 5, f"V{size}", 1)[0] if as_item else memory.address + 1
            queue.fill2d(dst, 9, pattern, width, height).wait()
            memory.views((height, width), f"V{size}", 1, (9 * size, size))[1][...] = pattern
            memory.check()


@pytest.mark.parametrize(
    ("dtype", "pattern", "element"),
    [
        ("f4", 1.5, np.float32(1.5).tobytes()),
        ("f4", np.float64(1.5), np.float32(1.5).tobytes()),
        ("u1", (255, 0, 7), b"\xff\0\7"),
        ("u1", b"abc", b"abc"),
        ("u1", np.void(b"abcde"), b"abcde"),
        ("S5", b"abc", b"abc\0\0"),
        ("i2,u1", (1, 2), b"\1\0\2"),
    ],
)
def test_what_a_pattern_means(dtype, pattern, element):
    dst = np.zeros(15, dtype)
    with offload.Queue(-1) as queue:
        queue.fill2d(dst, 3, pattern, 2, 1)
    assert dst.tobytes() == (2 * element).ljust(dst.nbytes, b"\0")


def test_a_window_stands_for_its_corner():
    grid, block = np.zeros((6, 8), "i2"), np.arange(6, dtype="i2")
    with offload.Queue(-1) as queue:
        queue.copy2d(src=block, src_pitch=3, dst=grid[1:, 4:], dst_pitch=16, width=3, height=2)
        for window, pitch, width, height in (
            (grid[1:, 4:], 8, 5, 1),
            (grid[1:, 4:], 7, 2, 2),
            (grid[1:, 4:], 8, 2, 6),
            (grid[:, ::2], 8, 2, 2),
            (grid[::-1], 8, 2, 2),
        ):
            with pytest.raises(ValueError, match="do not lie within it"):
                queue.fill2d(window, pitch, 9, width, height)
    expected = np.zeros_like(grid)
    expected[1:4:2, 4:7] = block.reshape(2, 3)
    assert np.array_equal(grid, expected)


@pytest.mark.parametrize("place", DEVICES)
def test_bad_arguments_raise_at_once_and_queue_nothing(place):
    memory, host = Mirrored(place, 64), np.zeros(64, "u1")
    dst, read_only = memory.actual, np.frombuffer(bytes(64), "u1")
    sizes = {"src_pitch": 2, "dst_pitch": 2, "width": 2, "height": 2}
    with queue_for(place) as queue:
        for message, bad_call in [
            ("pitch of dst", lambda: queue.memcpy2d(dst, 3, host, 3, 4, 0)),
            ("pitch of src", lambda: queue.memcpy2d(dst, 8, host, 3, 4, 1)),
            ("pitch of dst", lambda: queue.memset2d(dst, 3, 0, 4, 1)),
            ("pitch of dst", lambda: queue.fill2d(dst, -1, 0, 0, 1)),
            ("negative", lambda: queue.memcpy2d(dst, 8, host, 8, 4, -1)),
            ("too large", lambda: queue.memcpy2d(dst, 2**61, host, 8, 4, 2)),
            ("too large", lambda: queue.memset2d(dst, 2**70, 0, 4, 1)),
            ("byte 65 of dst", lambda: queue.memcpy2d(dst, 30, host, 5, 5, 3)),
            ("byte 65 of src", lambda: queue.memcpy2d(dst, 5, host, 30, 5, 3)),
            ("no address", lambda: queue.memcpy2d(dst, 8, None, 8, 4, 1)),
            ("neither in host memory nor", lambda: queue.memset2d(4096, 8, 0, 4, 1)),
            ("read-only", lambda: queue.memcpy2d(read_only, 8, dst, 8, 4, 1)),
            ("does not fit", lambda: queue.fill2d(dst, 8, 300, 4, 1)),
            ("pattern is empty", lambda: queue.fill2d(dst, 8, b"", 4, 1)),
            ("no whole number", lambda: queue.fill2d(dst.view("u1"), 2, b"abc", 2, 1, dtype="i2")),
        ]:
            with pytest.raises(ValueError, match=message):
                bad_call()
        for message, bad_call in [
            ("convert one first", lambda: queue.copy2d(src=host.view("i1"), dst=dst, **sizes)),
            ("pass `dtype`", lambda: queue.copy2d(src=host.ctypes.data, dst=memory.address, **sizes)),
            ("has no size", lambda: queue.fill2d(memory.address, 8, 1, 4, 1)),
            ("integer", lambda: queue.memset2d(dst, 8.0, 1, 4, 1)),
            ("references", lambda: queue.memset2d(np.zeros(8, object), 8, 1, 4, 1)),
            ("not an offload.Event", lambda: queue.memset2d(dst, 8, 1, 4, 1, depends_on=[None])),
        ]:
            with pytest.raises(TypeError, match=message):
                bad_call()
        queue.memcpy2d(None, 8, None, 8, 0, 3).wait()
        queue.memset2d(dst, 8, 1, 8, 0).wait()
    memory.check()


@pytest.mark.parametrize("device", [GPU, HOST_DEVICES[0], OPAQUE_DEVICES[0]])
def test_an_address_must_be_in_a_live_allocation(device):
    address = offload.omp_target_alloc(1 << 26, device)
    with offload.Queue(device) as queue:
        with pytest.raises(ValueError, match="past its allocation"):
            queue.memset2d(address + 1, 1 << 25, 0, 1 << 25, 2)
        queue.memset2d(address, 1 << 25, 0, 9, 2)
        offload.omp_target_free(address, device)
        with pytest.raises(ValueError, match="live allocation"):
            queue.memset2d(address, 8, 0, 8, 1)


def test_capability_queries():
    names = ("memcpy2d", "memset2d", "fill2d")
    for device, expected in ((GPU, [True] * 3), (-1, [True, False, False]), (OPAQUE_DEVICES[0], [False] * 3)):
        assert list(map(offload.Queue(device).supports, names)) == expected
    with pytest.raises(ValueError, match="not one of"):
        offload.Queue().supports("memcpy3d")
