"""PyTorch, CuPy and numba's CUDA target: the real ones on a GPU, and stand-ins on the fake driver.

A stand-in has the little of its library that the tests and our readers use: arrays, streams, a current stream
for each thread, and a few kernels. Those are queued on the fake's streams, and so run only once something
waits for them. Any copy that fails to follow a stream therefore sees the old values.
"""

import contextlib
import ctypes
import struct
import sys
import threading
import types

import numpy as np
import pytest
from gates import new_stream
from machine import FAKE, GPU, cuda

import offload
from offload.dispatch import current_streams
from offload.interop import readers, storages, tensor_fields, tensors
from offload.interop.dlpack import DLTensor
from offload.interop.readers import describe
from offload.interop.views import addresses_of
from offload_plugins.nvptx.driver import CUDA_ERROR_NOT_READY

CYCLES = 200_000_000  # a tenth of a second
# These keep their arrays, as a caching allocator would. Freeing one from inside a stream would wait for it.
_launched = []


class _Current(threading.local):
    stream = 0


class _Stream:
    def __init__(self, handle=None, non_blocking=True):
        self._handle = new_stream() if handle is None else handle

    def __enter__(self):
        self._outer, self.current.stream = self.current.stream, self._handle
        return self

    def __exit__(self, *_):
        self.current.stream = self._outer

    def query(self):
        return cuda("cuStreamQuery", self._handle) != CUDA_ERROR_NOT_READY

    def synchronize(self):
        assert cuda("cuStreamSynchronize", self._handle) == 0


class _Array:
    """It wraps a DeviceArray, or a NumPy array in pinned memory."""

    def __init__(self, memory):
        self._memory, self.shape = memory, memory.shape
        self._is_on_gpu = isinstance(memory, offload.DeviceArray)
        self._address = memory.ptr if self._is_on_gpu else memory.ctypes.data

    def __getitem__(self, index):
        return type(self)(self._memory[index])

    def _values(self):
        """What a kernel sees."""
        address, memory = FAKE.memory.translate(self._address, 1), self._memory
        fields = {"shape": self.shape, "strides": memory.strides, "typestr": memory.dtype.str}
        interface = fields | {"version": 3, "data": (address, False)}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    def _launch(self, kernel):
        if self._is_on_gpu:
            _launched.append(kernel)
            FAKE.launch(self.current.stream, kernel)
        else:
            kernel()
        return self

    def fill_(self, value):
        return self._launch(lambda: self._values().fill(value))


class _TorchStream(_Stream):
    current = _Current()
    cuda_stream = stream_id = property(lambda self: self._handle)
    device_index = 0


class _Storage:
    """`resize_(0)` hands the memory to a next user, who overwrites it once the recorded streams allow."""

    def __init__(self, tensor):
        _, start, stop = addresses_of(describe(tensor._memory))
        self._inside = tensor_fields.StorageImpl(references=2, data=start, nbytes=stop - start)
        self._cdata, self._memory, self.recorded = ctypes.addressof(self._inside), tensor._memory, set()
        self.device = tensor.device

    def data_ptr(self):
        return self._inside.data

    def nbytes(self):
        return self._inside.nbytes

    def resize_(self, nbytes):
        backing, size = FAKE.memory.translate(self._inside.data, 1), self._inside.nbytes
        self._inside.data = self._inside.nbytes = nbytes
        _launched.append(self)
        if self.recorded:
            FAKE.launch(*self.recorded, lambda: ctypes.memset(backing, 0xEE, size))
        else:
            ctypes.memset(backing, 0xEE, size)


class _Tensor(_Array, float):
    """It is a float so that, as in a real tensor, a word of the object holds the address of a TensorImpl."""

    def __new__(cls, memory, storage=None):
        impl = tensor_fields.TensorImpl()
        self = float.__new__(cls, *struct.unpack("d", struct.pack("q", ctypes.addressof(impl))))
        self._impl, self._cdata, self._version = impl, ctypes.addressof(impl), 0
        return self

    def __init__(self, memory, storage=None):
        super().__init__(memory)
        self._storage = storage or _Storage(self)
        self._impl.storage = self._storage._cdata

    def __getitem__(self, index):
        return type(self)(self._memory[index], self._storage)

    def untyped_storage(self):
        return self._storage

    def record_stream(self, stream):
        self._storage.recorded.add(stream.cuda_stream)

    def detach(self):
        return self

    def requires_grad_(self, requires_grad):
        return self

    _base = "a base, so that it never counts as a temporary"
    device = property(lambda self: "cuda" if self._is_on_gpu else "cpu")
    current = _TorchStream.current
    requires_grad = is_quantized = is_nested = False
    layout = "strided"
    is_cuda = property(lambda self: self._is_on_gpu)
    is_cpu = property(lambda self: not self._is_on_gpu)
    dtype = property(lambda self: self._memory.dtype)

    def is_conj(self):
        return False

    is_neg = is_conj

    def get_device(self):
        return 0 if self._is_on_gpu else -1

    def data_ptr(self):
        return self._address

    def stride(self):
        return tuple(step // self.dtype.itemsize for step in self._memory.strides)

    def pin_memory(self):
        return self

    def add_(self, value):
        return self._launch(lambda: np.add(self._values(), value, out=self._values()))

    def add(self, value):
        result = type(self)(offload.empty(self.shape, self.dtype, device=GPU))
        return result._launch(lambda: np.add(self._values(), value, out=result._values()))

    def __eq__(self, value):
        _TorchStream(self.current.stream).synchronize()
        return self._values() == value


_OBJECT_TO_DLTENSOR = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
_CURRENT_STREAM = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int64))


@_OBJECT_TO_DLTENSOR
def _describe_tensor(tensor, address):
    tensor.lists = shape, strides = np.array(tensor.shape), np.array(tensor.stride())
    fields = DLTensor(tensor.data_ptr(), 2 if tensor.is_cuda else 1, 0, len(shape))
    fields.shape, fields.strides = shape.ctypes.data, strides.ctypes.data
    ctypes.memmove(address, ctypes.addressof(fields), ctypes.sizeof(fields))
    return 0


@_CURRENT_STREAM
def _current_stream(device_type, ordinal, result):
    result[0] = _Tensor.current.stream
    return 0


_FUNCTIONS = [ctypes.cast(each, ctypes.c_void_p).value for each in (_describe_tensor, _current_stream)]
_EXCHANGE_API, _EXCHANGE_NAME = (ctypes.c_int64 * 7)(1, 0, 0, 0, 0, *_FUNCTIONS), b"dlpack_exchange_api"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _ExchangingTensor(_Tensor):
    """As in newer releases of PyTorch, whose tensors `copy` reads from compiled code."""

    __dlpack_c_exchange_api__ = _new_capsule(_EXCHANGE_API, _EXCHANGE_NAME, None)


def _stand_in_torch(tensor_class):
    def full(shape, value, dtype=np.float32, device="cpu", pin_memory=True):
        place = {"kind": "pinned"} if device == "cpu" else {}
        return tensor_class(offload.empty(shape, dtype, device=GPU, **place)).fill_(value)

    torch = types.ModuleType("torch")
    vars(torch).update(
        nn=types.SimpleNamespace(Parameter=tensor_class),
        is_grad_enabled=lambda: True,
        Tensor=tensor_class,
        strided=tensor_class.layout,
        int32=np.dtype("i4"),
        float32=np.dtype("f4"),
        from_dlpack=tensor_class,
        full=full,
        zeros=lambda shape, **options: full(shape, 0, **options),
        empty=lambda shape, **options: full(shape, 0, **options),
        _C=types.SimpleNamespace(
            _increment_version=lambda tensors: None,
            _cuda_getCurrentRawStream=lambda ordinal: tensor_class.current.stream,
        ),
        cuda=types.SimpleNamespace(
            Stream=_TorchStream,
            ExternalStream=_TorchStream,
            _lazy_call=lambda function: function(),
            default_stream=lambda: _TorchStream(0),
            stream=lambda stream: stream or contextlib.nullcontext(),
            synchronize=lambda: cuda("cuCtxSynchronize"),
            _sleep=lambda cycles: FAKE.launch(tensor_class.current.stream, lambda: None),
        ),
    )
    return torch


class _CupyStream(_Stream):
    current = _Current()
    ptr = property(lambda self: self._handle)


_CupyStream.ptds = _CupyStream(2)


class _CupyArray(_Array):
    current = _CupyStream.current
    dtype = property(lambda self: self._memory.dtype)
    strides = property(lambda self: self._memory.strides)
    base = "a base, so that it never counts as a temporary"
    data = property(lambda self: types.SimpleNamespace(ptr=self._address, device_id=0))


class _NumbaStream(_Stream):
    def __cuda_stream__(self):
        return 0, self._handle


def _forget_libraries():
    """What we know of PyTorch is learnt at the first tensor of each class, and its streams at an import."""
    tensors.TORCH.tensor_class = tensors.TORCH.parameter_class = 0
    for cached in (readers.reader_for, storages.torch_stream):
        cached.cache_clear()
    current_streams.look_again()


@pytest.fixture(params=["stand-in", "stand-in with the exchange API"] if FAKE else ["real"])
def torch_on_gpu(request):
    if not FAKE:
        torch = pytest.importorskip("torch")
        torch.cuda.init()
        yield torch
        return
    torch = _stand_in_torch(_Tensor if request.param == "stand-in" else _ExchangingTensor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch)
        _forget_libraries()
        readers.reader_for(torch.Tensor)
        yield torch
        torch.cuda.synchronize()
    _launched.clear()
    _forget_libraries()


@pytest.fixture
def cupy():
    if not FAKE:
        yield pytest.importorskip("cupy")
        return
    streams = types.SimpleNamespace(
        Stream=_CupyStream, get_current_stream=lambda ordinal: _CupyStream(_CupyStream.current.stream)
    )
    stand_in = types.SimpleNamespace(ndarray=_CupyArray, asarray=_CupyArray, cuda=streams)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", stand_in)
        patch.setitem(sys.modules, "cupy.cuda", streams)
        readers.reader_for.cache_clear()
        current_streams.look_again()
        yield stand_in
    current_streams.look_again()


@pytest.fixture
def slow_cupy_fill(cupy):
    """Sets the first `count` items of an int32 array to 7, on CuPy's current stream, after a long time."""
    if FAKE:
        return lambda array, count: array._launch(lambda: array._values().reshape(-1)[:count].fill(7))
    kernel = cupy.RawKernel(
        'extern "C" __global__ void f(int* a) {'
        f"long t = clock64(); while (clock64() - t < {CYCLES}); a[threadIdx.x] = 7; }}",
        "f",
    )
    kernel.compile()
    return lambda array, count: kernel((1,), (count,), (array,))


@pytest.fixture
def numba_cuda():
    return types.SimpleNamespace(stream=_NumbaStream) if FAKE else pytest.importorskip("numba.cuda")
