"""Other libraries' arrays. Those that need a real GPU, or are not installed, are skipped."""

import ctypes
import importlib.util
import sys
import types

import ml_dtypes
import numpy as np
import pytest
from exporters import Exporter, by_dlpack
from machine import FAKE, GPU, GPUS, cuda, needs_gpu

import offload
from offload.interop.cuda_arrays import ARRAY_CLASSES
from offload.native import Word

GRID = np.arange(60, dtype="f4").reshape(6, 10)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("wrap", [by_dlpack, lambda array: Exporter(array, "__cuda_array_interface__")])
def test_protocols_find_the_device_and_layout(wrap, device):
    array, result = offload.to_device(GRID, device=device), np.zeros((3, 5), "f4")
    offload.fill(wrap(array[4, ::2]), -1)
    offload.copy(result, wrap(array[::-2, ::2]))
    assert np.array_equal(result, GRID[::-2, ::2])
    assert offload.to_host(array)[4].tolist() == [-1, 41, -1, 43, -1, 45, -1, 47, -1, 49]


def test_protocols_carry_types_and_flags():
    records = np.array([(1, 2.5), (3, 4.5)], "u1,f8")
    assert np.array_equal(
        offload.to_host(Exporter(offload.to_device(records), "__cuda_array_interface__")), records
    )
    halves = GRID.astype(ml_dtypes.bfloat16)
    result = np.zeros_like(halves)
    offload.copy(result, by_dlpack(offload.to_device(halves)))
    assert np.array_equal(result, halves)

    array = offload.to_device(GRID)
    for read_only in (Exporter(array, data=(array.ptr, True)), by_dlpack(np.broadcast_to(GRID, GRID.shape))):
        with pytest.raises(ValueError, match="read-only"):
            offload.copy(read_only, GRID)
    with pytest.raises(TypeError, match="mask"):
        offload.to_host(Exporter(array, mask=array))
    with pytest.raises(ValueError, match="not live GPU memory"):
        offload.to_host(Exporter(array, data=(GRID.ctypes.data, False)))
    assert offload.to_host(Exporter(array[:0], data=(0, False))).shape == (0, 10)


@pytest.mark.parametrize("is_default_stream", [False, True])
def test_a_copy_follows_the_operands_stream(is_default_stream, route):
    stream, array = Word(), offload.to_device(np.zeros((2048, 1024), "u1"))
    if not is_default_stream:
        assert cuda("cuStreamCreate", stream, 1) == 0
    column, result = Exporter(array[:, :9], stream=stream.value or None), np.zeros((2048, 9), "u1")
    for value, run in enumerate(
        (lambda: offload.copy(result, column), offload.plan([(result, column)])), start=1
    ):
        assert cuda("cuMemsetD8Async", array.ptr, value, array.nbytes, stream.value) == 0
        run()
        assert (result == value).all()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def tensor(request, torch):
    return torch.tensor(GRID, device=request.param)


def test_tensors_are_operands(tensor):
    array = offload.to_device(tensor.T[1::2], device=GPU)
    offload.copy(tensor[:5, 4:], array)
    expected = GRID.copy()
    expected[:5, 4:] = GRID.T[1::2]
    assert np.array_equal(tensor.cpu(), expected)


def test_types_that_numpy_lacks(tensor, torch):
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        src = tensor.to(dtype)
        array, back = offload.to_device(src), torch.empty_like(src)
        offload.fill(array[0], 1.5)
        offload.copy(back, array)
        assert (back[0].float() == 1.5).all()
        assert torch.equal(back[1:].float(), src[1:].float())
    with pytest.raises(TypeError, match="float16 but src has bfloat16"):
        offload.copy(tensor.half(), tensor.bfloat16())


def test_tensors_that_are_not_plain_memory(tensor, torch):
    complex_tensor = tensor.to(torch.complex64)
    for remedy, bad in {
        "resolve_conj": complex_tensor.conj(),
        "resolve_neg": complex_tensor.conj().imag,
        "to_dense": tensor.to_sparse(),
        "only CPU and CUDA": tensor.to("meta"),
    }.items():
        with pytest.raises(TypeError, match=remedy):
            offload.to_host(bad)
        with pytest.raises(TypeError, match=remedy):
            offload.copy(torch.empty(bad.shape, dtype=bad.dtype), bad)


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int16", "int64", "float16", "float64", "complex64", "bfloat16"]
)
def test_every_type_of_tensor_copies_to_tensors_and_arrays(name, tensor, torch):
    src = tensor.to(getattr(torch, name))
    dst = torch.zeros_like(src)
    for part in (np.s_[1, 2], np.s_[:0], np.s_[2:, ::3]):
        offload.copy(dst[part], src[part])
        assert torch.equal(dst[part], src[part])
    result = np.zeros((10, 6), name)
    offload.copy(result, src.T)
    assert np.array_equal(result, GRID.T.astype(name))
    with pytest.raises(TypeError, match="no `casting` converts"):
        offload.copy(dst, torch.empty_like(src, dtype=torch.uint4))


def test_a_plan_notices_moved_storage(tensor):
    result = np.zeros_like(GRID)
    plan = offload.plan([(result, tensor)])
    tensor.set_(tensor + 1)
    plan()
    assert np.array_equal(result, GRID + 1)


def test_pytorch_side_stream(torch_on_gpu, route):
    torch = torch_on_gpu
    tensor, result = torch.zeros((512, 512), device="cuda"), np.zeros((512, 100), "f4")
    plan = offload.plan([(result, tensor[:, :100])])
    torch.cuda.synchronize()
    for value, run in enumerate((lambda: offload.copy(result, tensor[:, :100]), plan), start=1):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            tensor.fill_(value)
            run()
        assert (result == value).all()


def test_cupy_side_stream(cupy, slow_cupy_fill, route):
    array = cupy.asarray(offload.to_device(np.zeros((2, 3, 4), "i4"), device=GPU))
    with cupy.cuda.Stream(non_blocking=True):
        slow_cupy_fill(array, 24)
        assert offload.to_host(array[:, :, 1]).tolist() == [[7] * 3] * 2


@needs_gpu
def test_cupy_side_stream_and_pool_memory(cupy, slow_cupy_fill, route):
    with cupy.cuda.Stream(non_blocking=True), cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        array = cupy.zeros((2, 3, 4), "i4")
        slow_cupy_fill(array, 24)
        assert offload.to_host(array[:, :, 1]).tolist() == [[7] * 3] * 2
    assert offload.to_host(cupy.empty((0, 3))).shape == (0, 3)


@needs_gpu
def test_cupy_and_pytorch_share_our_memory(torch):
    cupy = pytest.importorskip("cupy")
    array = offload.to_device(GRID)
    cupy.asarray(array[0])[...] = 1
    cupy.from_dlpack(array[1])[...] = 2
    torch.from_dlpack(array.T[3:4, 2:]).fill_(3)
    torch.as_tensor(array[5, 9:], device="cuda").fill_(4)
    expected = GRID.copy()
    expected[0], expected[1], expected[2:, 3], expected[5, 9] = 1, 2, 3, 4
    assert np.array_equal(offload.to_host(array), expected)


@needs_gpu
def test_numba_device_arrays():
    numba_cuda = pytest.importorskip("numba.cuda")
    stream = numba_cuda.stream()
    array = numba_cuda.to_device(GRID, stream=stream)
    offload.copy(array[1:3, 2:4], np.float32(-1))
    assert (array.copy_to_host() == -1).sum() == 4
    records = np.array([(1, 2.5)], "u1,f8")
    assert np.array_equal(offload.to_host(numba_cuda.to_device(records)), records)


@pytest.fixture
def numba_arrays(monkeypatch):
    """Makes GRID on the GPU, as numba's array that owns its memory and as one that is a view."""
    if not FAKE:
        whole = pytest.importorskip("numba.cuda").to_device(GRID)
        return whole, whole[:]

    class DeviceNDArray:
        def __init__(self, **memory):
            self.shape, self.strides, self.dtype, self.stream = GRID.shape, GRID.strides, GRID.dtype, 0
            self.gpu_data = types.SimpleNamespace(**memory)

        __cuda_array_interface__ = property(lambda self: there.__cuda_array_interface__)

    there, module = offload.to_device(GRID, device=GPU), types.SimpleNamespace(DeviceNDArray=DeviceNDArray)
    monkeypatch.setitem(sys.modules, "numba.cuda.cudadrv.devicearray", module)
    monkeypatch.setattr(ARRAY_CLASSES, "numba", 0)  # the class will not outlive this test
    owner = DeviceNDArray(device_ctypes_pointer=ctypes.c_size_t(there.ptr))
    return owner, DeviceNDArray(device_pointer=there.ptr)


def test_numbas_arrays_are_read_without_python(numba_arrays, monkeypatch):
    for array in numba_arrays:  # the first copies load the code, and meet the class
        offload.copy(array, GRID)
    monkeypatch.delattr("offload.arrays.copying.describe_pair")
    for number, array in enumerate(numba_arrays):
        src, back = GRID + number, np.zeros_like(GRID)
        offload.copy(array, src)
        offload.copy(back, numba_arrays[1 - number])
        assert np.array_equal(back, src)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_jax_is_a_source_only(run_python):
    script = """
        import jax.numpy as jnp, numpy as np, offload
        array = jnp.arange(6.0).reshape(2, 3) * 2
        print(offload.to_host(array).sum())
        try:
            offload.fill(array, 0)
        except ValueError as error:
            print(error)
    """
    assert run_python(script, XLA_PYTHON_CLIENT_PREALLOCATE="false") == "30.0\nfill: dst is read-only"


@needs_gpu
def test_pytorchs_expandable_segments(run_python, torch):
    script = """
        import torch, offload
        tensor = torch.arange(30_000_000, device="cuda").reshape(3000, -1)
        print(offload.to_host(tensor[:, -1])[-1])
        try:
            offload.from_pointer(tensor.data_ptr(), 2**32, "u1")
        except ValueError:
            print("refused")
    """
    assert run_python(script, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") == "29999999\nrefused"


def test_ctypes_arrays():
    numbers = (ctypes.c_float * 10)()
    offload.copy(numbers, offload.to_device(GRID)[2])
    assert list(numbers) == GRID[2].tolist()
