"""Making arrays, and what a DeviceArray can do."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from machine import DEVICES, GPU, HOST_DEVICES, OPAQUE_DEVICES, OPAQUE_PLUGIN

import offload

GRID = np.arange(120, dtype="i4").reshape(4, 5, 6)
on_every_device = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)


def test_empty_gives_the_right_kind_of_array():
    for options in ({"device": -1}, {"device": offload.omp_get_initial_device()}, {"kind": "pinned"}):
        assert type(offload.empty((2, 3), "f4", **options)) is np.ndarray
    for kind in ("device", "managed", "unified"):
        array = offload.empty((2, 3), "f4", kind=kind, order="F")
        assert (array.device, array.shape, array.strides, array.nbytes) == (0, (2, 3), (4, 8), 24)
    assert offload.empty((0, 3), "f4").ptr != 0


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"shape": -1}, ValueError),
        ({"shape": 1.5}, TypeError),
        ({"shape": (1,) * 65}, ValueError),
        ({"shape": (2**40, 2**40)}, ValueError),
        ({"shape": 2**55}, offload.OutOfMemoryError),
        ({"shape": 2**55, "device": -1}, offload.OutOfMemoryError),
        ({"shape": 2**55, "device": HOST_DEVICES[0]}, MemoryError),
        ({"dtype": object}, TypeError),
        ({"kind": "shared"}, ValueError),
        ({"order": "K"}, ValueError),
        ({"device": 99}, ValueError),
        ({"device": 0.0}, TypeError),
        ({"device": offload.omp_invalid_device}, offload.OffloadError),
    ],
)
def test_empty_refuses(arguments, error):
    with pytest.raises(error):
        offload.empty(**{"shape": 3, "dtype": "u1"} | arguments)


@on_every_device
def test_new_arrays_keep_fortran_order_only(device):
    for src, strides in ((GRID.T, (4, 24, 120)), (GRID.T[::2], (80, 16, 4)), (GRID[1, 2, 3, ...], ())):
        there = offload.to_device(src, device=device)
        back = offload.to_host(there)
        assert there.strides == back.strides == strides
        assert np.array_equal(back, src)
        assert not np.shares_memory(back, src)


def test_a_large_download_into_a_new_array():
    array = offload.empty((2100, 2100), "M8[s]", order="F")
    offload.fill(array, np.datetime64(77, "s"))
    result = offload.to_host(array)
    assert result.flags.f_contiguous
    assert (result == np.datetime64(77, "s")).all()


@pytest.mark.parametrize(
    "key",
    [
        1,
        -1,
        (),
        ...,
        np.s_[::-1],
        np.s_[1, 2, 3],
        np.s_[..., 1::2],
        np.s_[None, 2:, None, -9:9:3],
        np.s_[3:1],
        np.int8(2),
        np.s_[:: 2**70],
    ],
)
def test_slicing_is_numpys(key):
    result = offload.to_host(offload.to_device(GRID)[key])
    expected = GRID[:1] if key == np.s_[:: 2**70] else GRID[key]
    assert result.shape == expected.shape
    assert np.array_equal(result, expected)


@pytest.mark.parametrize(
    ("key", "error"),
    [(4, IndexError), ((0,) * 4, IndexError), ((..., ...), IndexError), ([0], TypeError), (True, TypeError)],
)
def test_bad_indices(key, error):
    with pytest.raises(error):
        offload.to_device(GRID)[key]


def test_transposes_views_and_assignment():
    array, expected = offload.to_device(GRID), GRID.copy()
    for each in (array, expected):
        each[0] = 9
        each.T[1:3, 0] = GRID[0, :2, :4]
        each.transpose(1, 0, -1)[4] = each.transpose((1, 0, 2))[3]
        each.view("u4")[3, 3] = [1, 2, 3, 4, 5, 2**31]
    assert np.array_equal(offload.to_host(array), expected)
    with pytest.raises(ValueError, match="axes"):
        array.transpose(0, 1)


def test_numpy_reads_only_host_memory():
    with pytest.raises(TypeError, match="to_host"):
        np.asarray(offload.to_device(GRID, device=GPU))
    array = offload.to_device(GRID, device=HOST_DEVICES[1])
    assert not hasattr(array, "__cuda_array_interface__")
    np.from_dlpack(array[1, ::-2])[...] = -1
    assert (offload.to_host(array) == -1).sum() == 18
    assert np.array_equal(np.from_dlpack(offload.to_device(GRID, device=GPU), device="cpu"), GRID)
    with pytest.raises(TypeError, match="to_host"):
        pickle.dumps(array)


def test_storage_lives_as_long_as_any_view_or_plan():
    before = len(OPAQUE_PLUGIN.blocks)
    view = offload.to_device(GRID, device=OPAQUE_DEVICES[0])[1]
    plan = offload.plan([(view, GRID[0])])
    del view
    assert len(OPAQUE_PLUGIN.blocks) == before + 1
    del plan
    assert len(OPAQUE_PLUGIN.blocks) == before


def test_exports_keep_the_owner_alive():
    owner = offload.to_device(GRID, device=HOST_DEVICES[0])
    alive = weakref.ref(owner)
    exported = np.from_dlpack(offload.from_pointer(owner.ptr, 120, "i4", device=owner.device, owner=owner))
    del owner
    gc.collect()
    assert alive() is not None
    assert exported[-1] == 119
    del exported
    assert alive() is None


@on_every_device
def test_from_pointer_checks_ownership(device):
    pointer = offload.omp_target_alloc(96, device)
    array = offload.from_pointer(pointer + 88, (3, 4), "i8", strides=(-32, -8), device=device)
    offload.fill(array, 5)
    assert offload.to_host(array).sum() == 60
    with pytest.raises(ValueError, match="past its allocation"):
        offload.from_pointer(pointer, 97, "u1", device=device)
    with pytest.raises(ValueError, match="not a valid address"):
        offload.from_pointer(0, 1, "u1", device=device)
    offload.omp_target_free(pointer, device)
    if device != -1:
        with pytest.raises(ValueError, match="not in a live allocation"):
            offload.fill(array, 1)
