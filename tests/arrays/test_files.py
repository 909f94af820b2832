"""Real files: HDF5, zarr, FITS, safetensors and plain mapped ones."""

import ctypes
import mmap
import os
import resource
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from gates import new_stream, stalled
from graphs import capturing
from machine import GPU, PLACES, overridden
from modes import UNCAPTURED

import offload
from offload.arrays import datasets
from offload.hostcopy import faults
from offload.hostcopy.tuning import HOST_TUNING
from offload.native.cpython import TEMPORARY_REFERENCES
from offload.transfer.blocks import Span

VOLUME = np.random.default_rng(0).integers(-999, 999, (13, 20, 30)).astype(">i2")


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(datasets, "SLAB_BYTES", 2000)


@pytest.fixture(params=["hdf5", "chunked hdf5", "zarr", "sharded zarr"])
def new_dataset(request, tmp_path):
    def options(shape):
        return {"chunks": tuple(max(min(length, 6), 1) for length in shape)} if all(shape) and shape else {}

    if "zarr" in request.param:
        group = pytest.importorskip("zarr").open_group(tmp_path / "store", mode="w")

        def make(name, shape, dtype):
            chosen = options(shape)
            if chosen and "sharded" in request.param:
                chosen["shards"] = tuple(2 * length for length in chosen["chunks"])
            return group.create_array(name, shape=shape, dtype=dtype, **chosen)

        yield make
    else:
        with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
            is_chunked = "chunked" in request.param
            yield lambda name, shape, dtype: file.create_dataset(
                name, shape, dtype, **options(shape) if is_chunked else {}
            )


@pytest.fixture
def stored(new_dataset):
    dataset = new_dataset("volume", VOLUME.shape, VOLUME.dtype)
    dataset[...] = VOLUME
    return dataset


@pytest.mark.parametrize("place", ["host", "gpu", "opaque"])
def test_a_dataset_is_converted_on_its_way_in_and_out(stored, new_dataset, place):
    array, result = (
        offload.empty((30, 20, 13), "f4", **PLACES[place]),
        new_dataset("result", VOLUME.shape, "f8"),
    )
    offload.copy(array.T[::-1], stored)
    assert (offload.to_host(array).T[::-1] == VOLUME).all()
    offload.copy(result, array.T)
    assert (result[...] == VOLUME[::-1]).all()


@pytest.mark.parametrize("mode", UNCAPTURED)
def test_datasets_in_every_mode(stored, mode):
    array = offload.empty(VOLUME.shape, "i4", device=GPU)
    mode("copy", array, stored)
    mode("copy", stored, array[::-1], casting="same_kind")
    assert (stored[...] == VOLUME[::-1]).all()


def test_a_dataset_follows_its_stream_and_is_refused_in_a_graph(stored):
    array, stream = offload.to_device(VOLUME, device=GPU), new_stream()
    offload.fill(array, 0, stream=stream)
    with stalled(stream, briefly=True):
        offload.fill(array, 5, stream=stream)
        offload.copy(stored, array, stream=stream)
    assert (stored[...] == 5).all()
    with capturing() as graph, pytest.raises(ValueError, match="captured"):
        offload.copy(array, stored, stream=graph.stream)


@pytest.mark.parametrize(
    ("dst_shape", "src_shape"),
    [
        ((), ()),
        ((0, 4), (0, 4)),
        ((3, 0), (1,)),
        ((5, 40, 30), (40, 1)),
        ((40, 30), (1, 1, 30)),
        ((7,), ()),
        ((), (1,)),
    ],
)
def test_datasets_broadcast(new_dataset, dst_shape, src_shape):
    values, expected = np.random.default_rng(1).random(src_shape), np.zeros(dst_shape)
    np.copyto(expected, values)
    src, dst, array = (
        new_dataset("src", src_shape, "f8"),
        new_dataset("dst", dst_shape, "f8"),
        np.zeros(dst_shape),
    )
    offload.copy(src, values)
    offload.copy(array, src)
    offload.copy(dst, src)
    assert array.tolist() == np.asarray(dst[...]).tolist() == expected.tolist()
    offload.copy(dst, 2)
    assert (np.asarray(dst[...]) == 2).all()


def test_bad_arguments_leave_a_dataset_and_an_array_alone(stored):
    array = np.zeros(VOLUME.shape, "i2")
    windows = np.lib.stride_tricks.as_strided(array, strides=(2, 60, 2))
    for dst, src, error in [
        (stored, array[:, :, 1:], ValueError),
        (stored, array.astype("f4"), TypeError),
        (array[1:], stored, ValueError),
        (array.view("u2"), stored, TypeError),
        (windows, stored, ValueError),
    ]:
        with pytest.raises(error):
            offload.copy(dst, src)
    with pytest.raises(TypeError, match="whole dataset"):
        offload.copy_many([array], [stored])
    if TEMPORARY_REFERENCES:
        with pytest.raises(ValueError, match="temporary"):
            offload.copy(array[[0]], stored)
    assert not array.any() and (stored[...] == VOLUME).all()


def test_a_dataset_takes_only_a_few_slabs_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "SLAB_BYTES", 100_000)
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        dataset, array = (
            file.create_dataset("long", (2, 500_000), "f8", chunks=(2, 999)),
            np.ones((2, 500_000)),
        )
        offload.copy(dataset, array)
        tracemalloc.start()
        offload.copy(dataset, array), offload.copy(array, dataset)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 500_000


def test_an_hdf5_file_is_a_mapping_and_may_be_read_while_it_is_visited(tmp_path):
    h5py, visited = pytest.importorskip("h5py"), {}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["scan/volume"], file["count"] = VOLUME, 3
        loaded = offload.to_host(offload.to_device(file, device=GPU))
        file["scan"].visititems(
            lambda name, dataset: visited.update({name: offload.to_host(dataset, dtype="f4")})
        )
        file["names"] = ["a", "b"]
        with pytest.raises(TypeError, match=r"references.*\['names'\]"):
            offload.to_host(file)
    assert loaded["count"] == 3 and (loaded["scan"]["volume"] == VOLUME).all()
    assert (visited["volume"] == VOLUME).all()


def test_fits_images_and_tables(tmp_path):
    fits = pytest.importorskip("astropy.io.fits")
    table = np.array([(1.5, 7, b"ab", (1, 2)), (2.5, -8, b"cde", (3, 4))], "f8,i2,S3,2f4")
    fits.HDUList([fits.PrimaryHDU(VOLUME.astype("f4")), fits.BinTableHDU(table)]).writeto(tmp_path / "a.fits")
    with fits.open(tmp_path / "a.fits") as file:
        image, rows = offload.empty((13, 5, 30), "f4", device=GPU), offload.empty(2, table.dtype, device=GPU)
        assert not file[0].data.dtype.isnative
        offload.copy(image, file[0].data[:, 3:8])
        offload.copy(rows, file[1].data)
    assert (offload.to_host(image) == VOLUME[:, 3:8]).all()
    assert (offload.to_host(rows) == table).all()


def test_a_safetensors_checkpoint_goes_to_bfloat16(tmp_path):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    state = {"weight": torch.randn(40, 30), "half": torch.randn(7).half(), "steps": torch.tensor(100_001)}
    files.save_file(state, tmp_path / "a.safetensors")
    there = offload.to_device(files.load_file(tmp_path / "a.safetensors"), device=GPU, dtype=torch.bfloat16)
    back = offload.to_host(there, xp=torch)
    assert back["steps"].dtype == torch.int64 and back["steps"] == 100_001
    for name in ("weight", "half"):
        assert back[name].dtype == torch.bfloat16 and back[name].equal(state[name].bfloat16())


def test_safetensors_without_pytorch(tmp_path):
    files, weight = pytest.importorskip("safetensors.numpy"), VOLUME.astype("f4")
    files.save_file({"weight": weight}, tmp_path / "a.safetensors")
    there = offload.to_device(files.load_file(tmp_path / "a.safetensors"), device=GPU, dtype="bfloat16")
    assert (offload.to_host(there["weight"]) == weight.astype(ml_dtypes.bfloat16)).all()


def resident_pages(array):
    flags = np.zeros(array.nbytes // mmap.PAGESIZE, "u1")
    arguments = map(ctypes.c_void_p, (array.ctypes.data, array.nbytes, flags.ctypes.data))
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return flags & 1


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_only_the_wanted_rows_of_an_uncached_file_are_read(tmp_path, place, is_indexed):
    frames = np.random.default_rng(2).integers(0, 256, (64, 256, 1024), "u1")
    with open(tmp_path / "frames", "wb") as file:
        file.write(frames), file.flush(), os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    mapped, dst = (
        np.memmap(tmp_path / "frames", "u1", "r", shape=frames.shape),
        offload.empty((64, 8, 1024), "f4", **PLACES[place]),
    )
    if resident_pages(mapped).any():
        pytest.skip("this file system keeps its files in memory")
    mapped._mmap.madvise(mmap.MADV_RANDOM)  # so that a fault reads one page, whatever the disk's read-ahead
    order = np.random.default_rng(3).permutation(64) if is_indexed else np.arange(64)
    offload.copy_indexed(dst, frames[:, 100:108], src_index=order)  # it loads all the code
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
    with overridden(HOST_TUNING, disk_nanoseconds=0):
        offload.copy_indexed(dst, mapped[:, 100:108], src_index=order)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_majflt - faults < 64
    assert resident_pages(mapped).sum() * mmap.PAGESIZE <= 64 * max(8 * 1024, mmap.PAGESIZE)
    assert (offload.to_host(dst) == frames[order, 100:108]).all()


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_a_large_copy_into_memory_that_is_new(place, dtype):
    count = (26 << 20) // np.dtype(dtype).itemsize + 5
    values = np.resize(np.arange(1, 252, dtype="u1"), count)
    whole = np.frombuffer(mmap.mmap(-1, 28 << 20, mmap.MAP_PRIVATE), dtype)
    offload.copy(whole[3 : 3 + count], offload.to_device(values, **PLACES[place]))
    assert (whole[3 : 3 + count] == values).all()
    assert not whole[:3].any() and not whole[3 + count :].any()


def test_new_memory_is_faulted_in_for_writing():
    """Reading would map only the system's page of zeros, and each write would still fault."""
    memory, span = np.frombuffer(mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE), "u1"), Span()
    span.first = first = memory.ctypes.data + (2 << 20) - 1 & -(2 << 20)
    span.last, pages = first + (2 << 20) - 1, memory[first - memory.ctypes.data :][: 2 << 20 : mmap.PAGESIZE]
    pages[0] = 7
    faults.fault_in_next(span)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    pages[1:] = 1
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 8
    assert (pages[0], span.first) == (7, span.last + 1)
