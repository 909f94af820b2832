"""Inputs that other libraries have got wrong, in every kind of host memory and on every route.

The cases about size are in `test_sizes`, those about streams in `test_queue`, and forks in `test_lifetime`.
"""

import contextlib
import mmap

import ml_dtypes
import numpy as np
import pytest
from machine import DEVICES, GPU, MAPPED_EVERYWHERE, cuda, needs_gpu, registered
from numpy.lib.stride_tricks import sliding_window_view

import offload
from offload.native import Word

_PAGE = mmap.PAGESIZE
_READ_ONLY = 8
_REGISTERED = {  # the pages of four, and the flags
    "registered": (np.s_[:], MAPPED_EVERYWHERE),
    "start-registered": (np.s_[: 2 * _PAGE], MAPPED_EVERYWHERE),
    "end-registered": (np.s_[2 * _PAGE :], MAPPED_EVERYWHERE),
    "middle-registered": (np.s_[_PAGE : 3 * _PAGE], MAPPED_EVERYWHERE),
    "registered-for-reading": (np.s_[:], MAPPED_EVERYWHERE | _READ_ONLY),
}
RECORD = np.dtype([("tag", "u1"), ("value", "f8")])


def ar(*shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@pytest.fixture(params=["pageable", "pinned", "managed", "file", *_REGISTERED])
def host(request, tmp_path):
    """Four pages of host memory."""
    if request.param == "pinned":
        yield offload.empty(4 * _PAGE, "u1", device=GPU, kind="pinned")
    elif request.param == "managed":
        storage = offload.empty(4 * _PAGE, "u1", device=GPU, kind="managed")
        yield offload.from_pointer(storage.ptr, storage.shape, "u1", device=-1, owner=storage)
    elif request.param == "file":
        yield np.memmap(tmp_path / "pages", "u1", "w+", shape=4 * _PAGE)
    else:
        pages = np.frombuffer(mmap.mmap(-1, 4 * _PAGE, flags=mmap.MAP_PRIVATE), "u1")
        part, flags = _REGISTERED.get(request.param, (None, 0))
        with registered(pages[part], flags=flags) if part else contextlib.nullcontext():
            yield pages


@pytest.fixture(params=DEVICES)
def on_device(request):
    return lambda array: offload.to_device(array, device=DEVICES[request.param])


FORMS = {
    "whole": lambda a: a,
    "window": lambda a: a.reshape(4, -1)[1:, 100:],
    "steps": lambda a: a.view("i4").reshape(64, -1)[::3, 1::2],
    "negative strides": lambda a: a[2000:].reshape(8, -1)[::-1, ::-1],
    "axis order": lambda a: a.view("i2").reshape(8, 32, -1).transpose(2, 0, 1),
    "0-d": lambda a: a[2 * _PAGE - 4 :][:8].view("f8").reshape(()),
    "rank 64": lambda a: a.reshape(2, *[1] * 61, 4, -1)[..., ::2, 5:],
    "records": lambda a: a[3 : 3 + 9 * 1500].view(RECORD),
    "packed field": lambda a: a[: 9 * 1500].view(RECORD)["value"],
    "strings": lambda a: a[: 7 * 2000].view("S7")[::2],
    "datetimes": lambda a: a.view("M8[ns]")[5:],
    "byte-swapped": lambda a: a.view(">f8")[::-1],
    "bfloat16": lambda a: a.view(ml_dtypes.bfloat16)[1::3],
    "float8": lambda a: a.view(ml_dtypes.float8_e4m3fn)[1:],
}


def test_every_form_of_array_goes_there_and_back(host, route):
    rng = np.random.default_rng(0)
    for name, form in FORMS.items():
        host[:] = before = rng.integers(0, 256, host.size, "u1")
        there = offload.to_device(form(host), device=GPU)
        host[:] = expected = ~before
        offload.copy(form(host), there)
        as_bytes = f"V{there.itemsize}"
        form(expected).view(as_bytes)[...] = form(before).view(as_bytes)
        assert np.array_equal(host, expected), name


def test_repeated_source_bytes(host, route):
    host[:] = np.arange(host.size) % 251
    for view in (sliding_window_view(host, 5)[::3], np.broadcast_to(host, (3, host.size))):
        assert np.array_equal(offload.to_host(offload.to_device(view, device=GPU)), view)


def test_a_window_leaves_its_surroundings_alone(on_device, route):
    result = np.full((4, 5), -1)
    offload.copy(result[:2, :2], on_device(ar(4, 5))[2:, 3:])
    assert result[:2, :2].tolist() == [[13, 14], [18, 19]]
    assert (result == -1).sum() == 16

    there = on_device(np.full((3, 8), -1))
    offload.copy(there[:, :5], ar(3, 5))
    assert np.array_equal(offload.to_host(there), np.c_[ar(3, 5), np.full((3, 3), -1)])


def test_items_match_by_index(on_device, route):
    assert offload.to_host(on_device(np.broadcast_to(ar(3), (2, 3)))).tolist() == [[0, 1, 2]] * 2
    assert offload.to_host(on_device(ar(2, 3))[:, ::-1]).tolist() == [[2, 1, 0], [5, 4, 3]]
    there = on_device(np.zeros((2, 3), int, order="F"))
    offload.copy(there, ar(2, 3))
    assert offload.to_host(there).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_an_empty_array_may_have_a_null_pointer(device):
    nothing = offload.from_pointer(0, (0, 3), "f8", strides=(8, 800), device=device)
    offload.copy(nothing, np.empty((3, 0)).T)
    assert offload.to_host(nothing).shape == (0, 3)


def test_a_list_is_no_destination(on_device):
    values = [0, 0]
    with pytest.raises(TypeError, match="'list' is not an array"):
        offload.copy(values, on_device(ar(2)))
    assert values == [0, 0]


def test_only_the_block_of_a_file_is_read(on_device, tmp_path):
    """Reading past the file's end would crash."""
    path = tmp_path / "rows"
    path.write_bytes(bytes(range(256)) * (_PAGE // 32))
    rows = np.memmap(path, "u1", "r", shape=(8, _PAGE))
    with path.open("r+b") as file:
        file.truncate(2 * _PAGE)
    assert offload.to_host(on_device(rows[:2, -3:])).tolist() == [[253, 254, 255]] * 2
    with pytest.raises(ValueError, match="read-only"):
        offload.copy(rows[:2], np.uint8(0))


@needs_gpu
def test_stream_ordered_pool_memory(route):
    pointer = Word()
    assert cuda("cuMemAllocAsync", pointer, 8 * 24, 0) == 0
    there = offload.from_pointer(pointer.value, (2, 3, 4), int, device=GPU)
    offload.copy(there, ar(2, 3, 4))
    assert offload.to_host(there[:, :, 1]).tolist() == [[1, 5, 9], [13, 17, 21]]
    assert cuda("cuMemFreeAsync", pointer.value, 0) == 0
