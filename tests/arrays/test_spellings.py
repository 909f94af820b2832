"""Other libraries' types, devices and arrays, as arguments and as results."""

import copy
import importlib.metadata
import sys

import ml_dtypes
import numpy as np
import pytest
from blocks import mirrored_array
from machine import GPU, GPUS, HOST_DEVICES, OPAQUE_DEVICES, needs_gpu

import offload


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_the_version_is_the_distributions():
    assert offload.__version__ == importlib.metadata.version("omp-offload")


def test_devices_by_name():
    assert offload.empty(1, "u1", device="cuda").device == offload.Queue("cuda:0").device == GPU
    assert offload.to_device([1], device=f"cuda:{len(GPUS) - 1}").device == GPUS[-1]
    assert type(offload.empty(1, "u1", device="cpu")) is np.ndarray
    with offload.target_data(to=[array := np.ones(2)], device="cuda:0"):
        assert offload.mapped(array, "cuda:0").device == GPU
    for bad in (f"cuda:{len(GPUS)}", "cuda:-1", "mps", "0", ""):
        with pytest.raises(ValueError, match="there is no device"):
            offload.empty(1, "u1", device=bad)
    with pytest.raises(TypeError, match="not a device"):
        offload.empty(1, "u1", device=0.0)


def test_pytorchs_devices_and_dtypes(torch):
    with offload.Queue(torch.device("cuda:0")) as queue:
        assert queue.device == GPU
    assert offload.empty(2, torch.float32, device=torch.device("cpu")).dtype == np.float32
    array = offload.empty(2, torch.bfloat16, device=torch.device("cuda"))
    assert array.dtype == copy.deepcopy(array.dtype)
    assert str(array.dtype) == str(offload.empty(1, "bfloat16", device=GPU).dtype) == "bfloat16"
    assert array.view(torch.int16).dtype == np.int16


def test_bfloat16_comes_to_the_host_as_ml_dtypes_or_as_a_tensor(torch, monkeypatch):
    tensor = torch.tensor([1.5, -3], dtype=torch.bfloat16)
    assert offload.to_host(tensor).dtype == ml_dtypes.bfloat16
    assert offload.to_host(tensor).tolist() == offload.to_host(tensor, dtype="f4").tolist() == [1.5, -3]
    assert offload.to_host(offload.to_device(tensor, device=GPU), xp=torch).equal(tensor)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(TypeError, match="install ml_dtypes"):
        offload.to_host(tensor)


def test_xp_keeps_channels_last_and_gives_the_machines_byte_order(torch):
    tensor = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    result = offload.to_device(tensor, device="cpu", dtype=torch.float64, xp=torch)
    assert result.stride() == tensor.stride() and result.equal(tensor.double())
    assert offload.to_host(tensor, xp=torch, order="C").is_contiguous()
    assert offload.to_device(tensor, device=GPU).strides == (240, 80, 20, 4)
    assert offload.to_device(tensor, device=GPU, order="K").strides == tensor.numpy().strides
    assert offload.to_host(np.array([1, 2], ">i4"), xp=torch).equal(torch.tensor([1, 2], dtype=torch.int32))
    assert offload.empty((2, 3), "f2", device=HOST_DEVICES[0], order="F", xp=torch).stride() == (1, 2)


def test_what_a_library_cannot_make_is_refused(torch):
    for error, options in [
        (TypeError, {"dtype": "S3", "device": -1, "xp": torch}),
        (TypeError, {"dtype": ">f4", "device": -1, "xp": torch}),
        (ValueError, {"dtype": "f4", "device": OPAQUE_DEVICES[0], "xp": torch}),
        (ValueError, {"dtype": "f4", "device": GPU, "kind": "managed", "xp": torch}),
        (TypeError, {"dtype": "f4", "xp": "torch"}),
    ]:
        with pytest.raises(error, match="empty: "):
            offload.empty(3, **options)


def test_a_mapping_keeps_its_ties_and_its_counters(torch):
    weight = torch.nn.Parameter(torch.rand(3, 4))
    state = {
        "a": weight,
        "inner": {"b": weight.detach(), "pixels": np.arange(3, dtype="u1")},
        "step": np.array(257),
    }
    result = offload.to_host(state, dtype=torch.bfloat16, xp=torch)
    assert result["a"] is result["inner"]["b"] and result["a"].equal(weight.bfloat16())
    assert (result["inner"]["pixels"].dtype, result["step"].item()) == (torch.bfloat16, 257)


@pytest.mark.parametrize("order", "CFAK")
@pytest.mark.parametrize("device", [-1, GPU])
def test_order_is_numpys(order, device):
    whole = np.arange(120, dtype="i2").reshape(2, 3, 4, 5)
    for array in (whole, whole.T, whole.transpose(2, 0, 3, 1)[::-1, :, ::2], whole[1, 1, 1, 1, ...]):
        result, expected = (
            offload.to_device(array, device=device, dtype="f8", order=order),
            array.astype("f8", order),
        )
        assert (
            result.strides
            == offload.empty_like(array, "f8", device=device, order=order).strides
            == expected.strides
        )
        assert (offload.to_host(result) == expected).all()
    with pytest.raises(ValueError, match="order"):
        offload.to_host(whole, order="k")


def test_empty_like_keeps_the_device_the_type_and_the_order():
    array = offload.empty((3, 4), ">u2", device=HOST_DEVICES[1]).T
    like = offload.empty_like(array)
    assert (like.device, like.dtype, like.shape, like.strides) == (array.device, ">u2", (4, 3), (2, 8))
    assert like.ptr != array.ptr
    assert type(offload.empty_like([1.0])) is type(offload.empty_like(array, kind="pinned")) is np.ndarray


@pytest.mark.parametrize("place", ["gpu", "opaque"])
def test_reshape_view_and_fields_are_numpys(place):
    record = np.dtype([("id", "u2"), ("point", "i4", 2), ("inner", "u1,u1")])
    memory, array, mirror = mirrored_array(place, (4, 6), record)
    for change in (
        lambda a: a.reshape(2, -1, 3),
        lambda a: a[::2].reshape((2, 3, 2)),
        lambda a: a.T.reshape(24, order="F"),
        lambda a: a[:0].reshape(0, 5),
        lambda a: a[1:, :4].view("u4"),
        lambda a: a[::-1].view("u1")[:, 8:].view("i8"),
        lambda a: a["point"][1:, :, 1],
        lambda a: a[::-1]["inner"]["f1"],
        lambda a: a[["id", "inner"]],
    ):
        ours, theirs = change(array), change(mirror)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (offload.to_host(ours) == theirs).all()
    array["id"] = mirror["id"] = 7
    memory.check()
    for error, change in [
        (ValueError, lambda a: a.T.reshape(24)),
        (ValueError, lambda a: a.reshape(5, -1)),
        (ValueError, lambda a: a[:, ::2].view("u1")),
        (ValueError, lambda a: a["nothing"]),
        (IndexError, lambda a: a["id"]["id"]),
        (TypeError, lambda a: a["point"].view(object)),
    ]:
        with pytest.raises(error):
            change(array)


@needs_gpu
def test_pytorch_allocates_on_the_gpu_and_pinned(torch):
    tensor = torch.rand(2, 3, 40, 50).to(memory_format=torch.channels_last)
    with torch.cuda.stream(torch.cuda.Stream()):
        there = offload.to_device(tensor, device="cuda", dtype=torch.bfloat16, xp=torch)
        assert there.stride() == tensor.stride() and there.equal(tensor.cuda().bfloat16())
    pinned = offload.empty_like(there, kind="pinned", xp=torch)
    assert pinned.is_pinned() and pinned.dtype == torch.bfloat16 and pinned.stride() == tensor.stride()


@needs_gpu
def test_cupy_allocates():
    cupy, values = pytest.importorskip("cupy"), np.arange(12, dtype=">i2").reshape(3, 4).T
    there = offload.to_device(values, device=cupy.cuda.Device(0), xp=cupy)
    assert type(there) is cupy.ndarray and there.flags.f_contiguous and (there.get() == values).all()
    assert offload.empty((0, 3), "f4", xp=cupy).shape == (0, 3)
    assert offload.empty(3, "f4", kind="managed", xp=cupy).sum().shape == ()
    assert offload.to_device(there, dtype="f2", xp=cupy).get().tolist() == values.tolist()
    with pytest.raises(ValueError, match="only on GPUs"):
        offload.to_host(there, xp=cupy)
