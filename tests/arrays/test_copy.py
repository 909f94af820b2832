"""`copy`, `fill` and `explain`: their rules, and arrays as users bring them."""

import array
import ctypes
import itertools
import mmap

import ml_dtypes
import numpy as np
import pytest
from blocks import Mirrored, mirrored_array, random_dtype, random_shape, random_views
from machine import DEVICES, GPU, PLACES
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import offload

everywhere = pytest.mark.parametrize("place", PLACES)
on_every_device = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)


def ar(*shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@everywhere
@pytest.mark.parametrize("src", [ar(3), ar(2, 1), ar(1, 1, 2, 3), np.int64(7), sliding_window_view(ar(4), 3)])
def test_the_source_broadcasts(place, src):
    memory, dst, expected = mirrored_array(place, (2, 3), "i8")
    offload.copy(dst, src)
    np.copyto(expected, src)
    memory.check()


@everywhere
def test_empty_arrays_copy_nothing(place):
    memory, dst, _ = mirrored_array(place, (4, 3), "i8")
    offload.copy(dst[:0], np.empty((3, 0), "i8").T)
    offload.copy(dst[:, 3:], ar(4, 1))
    memory.check()
    assert offload.explain(dst[:0], dst[:0]).route == "none"


@everywhere
@pytest.mark.parametrize(
    ("src", "error", "message"),
    [
        (np.zeros((2, 3), "c8"), TypeError, "float64 but src has complex64"),
        (np.zeros((2, 3), "i8"), TypeError, "casting='safe'"),
        (np.zeros((3, 2)), ValueError, "axis -1 has length 2 in src and 3 in dst"),
        (np.zeros((2, 2, 3)), ValueError, "cannot broadcast"),
        (np.zeros((0, 3)), ValueError, "cannot broadcast"),
        (np.ma.masked_all((2, 3)), TypeError, "filled"),
        (np.zeros((2, 3), object), TypeError, "references"),
        ({1.0, 2.0, 3.0}, TypeError, "'set' is not an array"),
        (None, TypeError, "not an array"),
    ],
)
def test_a_bad_source_writes_nothing(place, src, error, message):
    memory, dst, _ = mirrored_array(place, (2, 3), "f8")
    for operation in (offload.copy, offload.explain):
        with pytest.raises(error, match=message):
            operation(dst, src)
    memory.check()


@everywhere
@pytest.mark.parametrize("strides", [(0, 8), (8, 8), (20, 8), (16, 4)])
def test_a_destination_may_not_overlap_itself(place, strides):
    memory = Mirrored(place, 100)
    with pytest.raises(ValueError, match="overlaps itself"):
        offload.copy(memory.views((2, 3), "i8", 0, strides)[0], ar(2, 3))
    memory.check()


def test_self_overlap_is_decided_exactly():
    for strides in itertools.product(range(1, 9), repeat=3):
        dst = as_strided(np.zeros(64, "u1"), (2, 3, 2), strides)
        if len({np.dot(index, strides) for index in np.ndindex(dst.shape)}) == dst.size:
            offload.copy(dst, ar(2, 3, 2).astype("u1"))
            assert (dst == ar(2, 3, 2)).all()
        else:
            with pytest.raises(ValueError, match="overlaps itself"):
                offload.copy(dst, np.uint8(1))


def test_overlap_is_decided_as_numpy_does():
    rng, grid = np.random.default_rng(0), np.zeros((12, 12, 12), "i2")

    def view():
        index = [
            slice(start, None, step)
            for start, step in zip(rng.integers(0, 4, 3), rng.integers(1, 4, 3), strict=True)
        ]
        return grid[tuple(index)][:3, :3, :2].transpose(*rng.permutation(2), 2)[:: rng.choice([1, -1])]

    for _ in range(500):
        dst, src = view(), view()
        assert ("temporary" in offload.explain(dst, src).reason) == np.shares_memory(dst, src)


@pytest.mark.parametrize("dst", [b"abcd", np.broadcast_to(np.zeros(4, "u1"), 4), np.uint8(1)])
def test_a_read_only_destination_is_refused(dst):
    with pytest.raises(ValueError, match="copy: dst is read-only"):
        offload.copy(dst, np.zeros((), "u1"))


def test_objects_are_refused():
    for dtype in (object, [("a", "i4"), ("b", object)], np.dtypes.StringDType()):
        values = np.zeros(3, dtype)
        with pytest.raises(TypeError, match="references"):
            offload.copy(values, values[::-1])


@on_every_device
@pytest.mark.parametrize(
    "dtype", ["?", ">f8", "c16", "g", "S5", "U3", "M8[ms]", "u1,f8", "(2,)i2,u1", ml_dtypes.bfloat16]
)
def test_item_types_travel_as_bytes(device, dtype):
    _, src, _ = mirrored_array("host", (5, 7), dtype)
    back = offload.to_host(offload.to_device(src[::2, 1:], device=device))
    assert back.dtype == src.dtype
    assert back.tobytes() == src[::2, 1:].tobytes()


@everywhere
@pytest.mark.parametrize("fields", ["y", ["x", "z"], ["y"], ["w", "x"]])
def test_other_fields_of_a_record_stay(place, fields):
    record = np.dtype([("x", "u1"), ("y", "f8"), ("z", "i2", 2), ("w", "u1")])
    memory, _, expected = mirrored_array(place, (9,), record)
    src = mirrored_array("host", (10,), record)[1][1:][fields]
    offset = record.fields[fields][1] if fields == "y" else 0
    offload.copy(memory.views((9,), src.dtype, offset, (record.itemsize,))[0], src)
    expected[fields] = src
    memory.check()


def test_buffers_subclasses_and_files(tmp_path):
    np.save(tmp_path / "a.npy", ar(3, 4))
    device = offload.to_device(np.load(tmp_path / "a.npy", mmap_mode="r")[1:, ::2], device=GPU)
    numbers = array.array("q", [0, 0])
    offload.copy(numbers, device[1])
    assert numbers.tolist() == [8, 10]
    text = bytearray(b"......")
    offload.copy(memoryview(text)[::2], b"abc")
    assert text == b"a.b.c."


@pytest.mark.parametrize("rows", [32, 33, 64, 65, 100])
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("width", "pitch"),
    [(3, 4), (5, 16), (7, 8), (12, 16), (15, 16), (1, 2), (1, 3), (1, 4), (1, -1), (2, 3), (2, 4), (2, -2)],
)
def test_wide_moves_stay_within_both_arrays(width, pitch, rows, at_end):
    """One end of each side touches a page that cannot be read or written."""
    arrays, size = [], mmap.PAGESIZE
    for nbytes in (rows * width, (rows - 1) * abs(pitch) + width):
        pages = np.frombuffer(mmap.mmap(-1, 3 * size), "u1")
        for guard in (0, 2 * size):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + guard), size, 0) == 0
        arrays.append(pages[2 * size - nbytes : 2 * size] if at_end else pages[size : size + nbytes])
    arrays[1][:] = np.arange(arrays[1].size) % 251
    dst = arrays[0].reshape(rows, width)
    src = as_strided(arrays[1], (rows, width), (abs(pitch), 1))[:: np.sign(pitch)]
    offload.copy(dst, src)
    assert np.array_equal(dst, src)


def test_explain_shows_the_normal_form():
    dst, src = np.zeros((5, 1, 6, 8), "f4"), np.zeros((5, 1, 6, 3), "f4")
    explanation = offload.explain(dst[::-1, :, :, 1:4], src[::-1])
    assert (explanation.route, explanation.row_bytes, explanation.shape) == ("host", 12, (30,))
    assert (explanation.dst_strides, explanation.src_strides) == ((32,), (12,))
    assert str(explanation).startswith("30 x 12 bytes")


@everywhere
def test_fill_of_random_views(place):
    rng = np.random.default_rng(7)
    for _ in range(40):
        dtype = random_dtype(rng)
        memory, dst, expected = random_views(rng, place, random_shape(rng, 300), dtype)
        expected[...] = value = rng.bytes(dtype.itemsize)
        offload.fill(dst, value)
        memory.check()


@pytest.mark.parametrize("place", ["host", "gpu", "opaque"])
@pytest.mark.parametrize("itemsize", [1, 2, 3, 8, 13, 16, 255, 256, 257, 1024, 1025])
def test_fill_of_wide_rows(place, itemsize, route):
    memory, dst, expected = mirrored_array(place, (3, 40_000 // itemsize), f"V{itemsize}")
    for window in (np.s_[:, 1:-2], np.s_[1]):
        expected[window] = value = np.random.default_rng(itemsize).bytes(itemsize)[
            :: -1 if window == 1 else 1
        ]
        offload.fill(dst[window], value)
        memory.check()


@everywhere
def test_fill_broadcasts_a_colour(place):
    memory, image, expected = mirrored_array(place, (20, 30, 3), "u1")
    offload.fill(image[2:9, 5:], (255, 128, 0))
    expected[2:9, 5:] = (255, 128, 0)
    memory.check()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("i4", 2.0),
        ("u8", 2**64 - 1),
        ("f2", 0.1),
        ("f4", -0.0),
        ("f4", 0.0),
        ("f8", np.nan),
        ("f4", np.float64(np.inf)),
        (">i2", 258),
        ("?", 1),
        ("c8", 1 + 2j),
        ("U3", "ab"),
        ("S3", "abc"),
        ("M8[s]", "2020-01-02"),
        ("M8[s]", np.datetime64("NaT", "s")),
        ("i4,f8", (1, 2.5)),
        ("i2", np.array([1, 2, 3])),
        (ml_dtypes.bfloat16, 1.5),
    ],
)
def test_fill_converts_its_value(dtype, value):
    dst, expected = offload.empty(3, dtype, device=GPU), np.empty(3, dtype)
    offload.fill(dst, value)
    expected[...] = value
    assert offload.to_host(dst).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("i4", 1.5),
        ("i4", np.nan),
        ("u1", 300),
        ("u1", -1),
        ("u1", np.int64(300)),
        ("i8", np.uint64(2**63)),
        ("?", 2),
        ("f4", 1e300),
        ("f8", 1j),
        ("f8", "1"),
        ("f8", None),
        ("f8", [1, None, 2]),
        ("S2", b"abc"),
        ("U2", "abc"),
        ("S2", 12345),
        ("V2", b"abc"),
        ("M8[D]", np.datetime64("2020-01-02T03")),
        ("i4,f8", (1.5, 2)),
        ("i4", [1, 2]),
    ],
)
def test_fill_refuses_a_value_that_would_change(dtype, value):
    memory, dst, _ = mirrored_array("host", (3,), dtype)
    with pytest.raises((TypeError, ValueError), match=r"^fill: "):
        offload.fill(dst, value)
    memory.check()
