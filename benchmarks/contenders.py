"""Each library's quickest way to do a job. A method returns the call to time, or None if there is no way."""

import ctypes
import functools
import itertools

import numpy as np

import offload
from offload_plugins.nvptx.driver import (
    CU_MEMORYTYPE_DEVICE,
    CU_MEMORYTYPE_HOST,
    CUDA_MEMCPY2D,
    CUDA_MEMCPY3D,
)


def on_host(array):
    return isinstance(array, np.ndarray)


def address(array):
    return array.ctypes.data if on_host(array) else array.ptr


def device_of(array):
    return -1 if on_host(array) else array.device


def runs_backward(*arrays):
    return any(stride < 0 for array in arrays for stride in array.strides)


class Contender:
    """Its arguments are NumPy arrays and DeviceArrays, which it first wraps in its own type."""

    is_ours = False
    is_one_line = True

    def wrap(self, array):
        return array

    def copier(self, dst, src):
        """A function that copies between wrapped arrays that are laid out as these."""
        return None

    def copy(self, dst, src):
        copier = self.copier(dst, src)
        return copier and functools.partial(copier, self.wrap(dst), self.wrap(src))

    def rectangle(self, dst_array, src_array, dst_block, src_block):
        """`copy`, for an interface that wants the whole arrays."""
        return self.copy(dst_array[dst_block.index], src_array[src_block.index])

    def slice_and_copy(self, dst_array, src_array, dst_block, src_block):
        """The same, but each call makes its own views, as where the block changes."""
        to, from_ = dst_block.index, src_block.index
        copier = self.copier(dst_array[to], src_array[from_])
        dst, src = self.wrap(dst_array), self.wrap(src_array)
        return copier and (lambda: copier(dst[to], src[from_]))

    def batch(self, pairs):
        calls = [self.copy(dst, src) for dst, src in pairs]
        return None if None in calls else lambda: [call() for call in calls]

    def pages(self, dst, src, indices):
        return None

    def fill(self, dst, value):
        return None

    def new(self, src):
        """A new array on the other side of the bus."""
        return None


class Offload(Contender):
    is_ours = True

    def copier(self, dst, src):
        return offload.copy

    def batch(self, pairs):
        return offload.plan([(self.wrap(dst), self.wrap(src)) for dst, src in pairs])

    def pages(self, dst, src, indices):
        dst, src, turns = self.wrap(dst), self.wrap(src), itertools.cycle(indices)
        return lambda: offload.copy_indexed(dst, src, **next(turns))

    def fill(self, dst, value):
        return functools.partial(offload.fill, dst, value)

    def new(self, src):
        return functools.partial(offload.to_device if on_host(src) else offload.to_host, self.wrap(src))


class OffloadOnTensors(Offload):
    def __init__(self):
        self._torch = Torch()

    def wrap(self, array):
        return array if runs_backward(array) else self._torch.wrap(array)


class OffloadOnCupy(Offload):
    def __init__(self):
        self.wrap = Cupy().wrap


class OffloadOnNumba(Offload):
    def __init__(self):
        np.row_stack = np.vstack  # numba-cuda 0.30 wants this name, which NumPy 2.5 has dropped
        from numba import cuda

        self._as_cuda_array = cuda.as_cuda_array

    def wrap(self, array):
        return array if on_host(array) or runs_backward(array) else self._as_cuda_array(array)


class OffloadRect(Contender):
    is_ours = True
    routine = staticmethod(offload.omp_target_memcpy_rect)

    def rectangle(self, dst_array, src_array, dst_block, src_block):
        if not (dst_block.is_rectangle and src_block.is_rectangle):
            return None
        arrays = dst_array, src_array
        offsets = ([steps.start for steps in block.ranges] for block in (dst_block, src_block))
        lists = [len(steps) for steps in dst_block.ranges], *offsets, dst_block.shape, src_block.shape
        arguments = (
            *map(address, arrays),
            dst_array.itemsize,
            dst_array.ndim,
            *map(self.as_list, lists),
            *map(device_of, arrays),
        )
        return functools.partial(self.routine, *arguments)

    as_list = staticmethod(list)


class OffloadNjit(OffloadRect):
    as_list = staticmethod(np.array)

    def __init__(self):
        import numba

        @numba.njit
        def routine(
            dst, src, size, rank, volume, dst_at, src_at, dst_shape, src_shape, dst_device, src_device
        ):
            return offload.omp_target_memcpy_rect(
                dst, src, size, rank, volume, dst_at, src_at, dst_shape, src_shape, dst_device, src_device
            )

        self.routine = routine


class Numpy(Contender):
    def copier(self, dst, src):
        return np.copyto if on_host(dst) and on_host(src) else None

    def fill(self, dst, value):
        return functools.partial(dst.fill, value) if on_host(dst) else None


class Libgomp(Contender):
    """One cuMemcpy2D or cuMemcpy3D for the innermost axes, which is what libgomp's nvptx plugin does."""

    _MOST_CALLS = 2000

    def __init__(self):
        self._cuda = ctypes.CDLL("libcuda.so.1")

    def arrange(self, dst, src):
        return dst, src

    def rectangle(self, dst_array, src_array, dst_block, src_block):
        if not (dst_block.is_rectangle and src_block.is_rectangle):
            return None
        dst, src = self.arrange(dst_array[dst_block.index], src_array[src_block.index])
        if (on_host(dst) and on_host(src)) or np.prod(dst.shape[:-3]) > self._MOST_CALLS:
            return None
        if dst.ndim == 1:
            return functools.partial(
                self._cuda.cuMemcpy, *map(ctypes.c_int64, (address(dst), address(src), dst.nbytes))
            )
        function = self._cuda.cuMemcpy2D_v2 if dst.ndim == 2 else self._cuda.cuMemcpy3D_v2
        copies = [ctypes.pointer(self.describe(dst[at], src[at])) for at in np.ndindex(dst.shape[:-3])]
        return (
            functools.partial(function, copies[0])
            if len(copies) == 1
            else lambda: list(map(function, copies))
        )

    @staticmethod
    def describe(dst, src):
        copy = CUDA_MEMCPY2D() if dst.ndim == 2 else CUDA_MEMCPY3D(depth=dst.shape[0])
        copy.width, copy.height = dst.shape[-1] * dst.itemsize, dst.shape[-2]
        for side, array in ((copy.dst, dst), (copy.src, src)):
            side.memory_type = CU_MEMORYTYPE_HOST if on_host(array) else CU_MEMORYTYPE_DEVICE
            side.host = side.device = address(array)
            side.pitch = array.strides[-2]
            if array.ndim == 3:
                side.height = array.strides[0] // array.strides[1]
        return copy


class Driver(Libgomp):
    """The same calls, after merging the axes that are adjacent on both sides, as anyone would by hand."""

    def arrange(self, dst, src):
        axes = [[dst.shape[-1], dst.itemsize, src.itemsize]]  # the innermost first
        for extent, *strides in list(zip(dst.shape, dst.strides, src.strides, strict=True))[-2::-1]:
            if strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
                axes[-1][0] *= extent
            elif extent > 1:
                axes.append([extent, *strides])
        shape, *strides = zip(*reversed(axes), strict=True)
        return [
            offload.from_pointer(address(array), shape, array.dtype, strides=each, device=device_of(array))
            for array, each in zip((dst, src), strides, strict=True)
        ]

    def fill(self, dst, value):
        """The same number of bytes, whatever the item; `value` has one byte throughout."""
        if on_host(dst):
            return None
        arguments = dst.ptr, dst.strides[0], value.tobytes()[0], dst.shape[1] * dst.itemsize, dst.shape[0]
        return functools.partial(self._cuda.cuMemsetD2D8_v2, *map(ctypes.c_int64, arguments))


class Torch(Contender):
    def __init__(self):
        import torch

        self._torch = torch

    def wrap(self, array):
        return self._torch.from_numpy(array) if on_host(array) else self._torch.from_dlpack(array)

    def copier(self, dst, src):
        return None if runs_backward(dst, src) else self._torch.Tensor.copy_

    def fill(self, dst, value):
        """`value` has one byte throughout, so an item that PyTorch lacks can be filled as bytes."""
        if not on_host(dst):
            return None
        items = dst.view("u1") if dst.dtype.kind == "S" else dst
        return functools.partial(self.wrap(items).fill_, np.frombuffer(value, items.dtype)[0].item())

    def pages(self, dst, src, indices):
        dst, src, turns = self.wrap(dst), self.wrap(src), itertools.cycle(indices)

        def call():
            dst_index, src_index = map(self._torch.from_numpy, next(turns).values())
            dst[dst_index] = src[src_index].to(dst.device)

        return call

    def new(self, src):
        return (
            None
            if runs_backward(src)
            else functools.partial(self.wrap(src).to, "cuda" if on_host(src) else "cpu")
        )


class TunedTorch(Torch):
    """What an expert writes for pageable memory: threads fill or empty a pinned buffer that is kept."""

    is_one_line = False
    chunks = 1
    pages, fill, new = Contender.pages, Contender.fill, Contender.new

    def copier(self, dst, src):
        if on_host(dst) == on_host(src) or runs_backward(dst, src):
            return None
        host = self.wrap(dst if on_host(dst) else src)
        if host.is_pinned():
            return None
        # The buffer keeps the host's axis order, and is cut along the slowest axis that is long enough.
        pinned = self._buffer(host.shape, host.dtype, tuple(np.argsort(host.stride())[::-1].tolist()))
        axis = max(range(host.ndim), key=lambda axis: (host.shape[axis] >= self.chunks, host.stride(axis)))
        parts = pinned.chunk(self.chunks, axis)
        events = [self._torch.cuda.Event() for _ in parts]

        def cut(tensor):
            return tensor.chunk(self.chunks, axis) if self.chunks > 1 else (tensor,)

        def upload(dst, src):
            for to, part, from_ in zip(cut(dst), parts, cut(src), strict=True):
                part.copy_(from_)
                to.copy_(part, non_blocking=True)

        def download(dst, src):
            for part, from_, event in zip(parts, cut(src), events, strict=True):
                part.copy_(from_, non_blocking=True)
                event.record()
            for to, part, event in zip(cut(dst), parts, events, strict=True):
                event.synchronize()
                to.copy_(part)

        return download if on_host(dst) else upload

    @functools.lru_cache(maxsize=1)  # noqa: B019 (a contender lives as long as its process)
    def _buffer(self, shape, dtype, order):
        return self._torch.empty_permuted(shape, order, dtype=dtype, pin_memory=True)


class ChunkedTorch(TunedTorch):
    """The same in chunks, so that the threads and the bus work at once."""

    chunks = 8


class Cupy(Contender):
    def __init__(self):
        import cupy

        self._cupy = cupy

    def wrap(self, array):
        return array if on_host(array) else self._cupy.asarray(array)

    def copier(self, dst, src):
        cupy = self._cupy
        if on_host(dst) == on_host(src):
            return None if on_host(dst) else cupy.copyto
        if self.wrap(dst).flags.c_contiguous and self.wrap(src).flags.c_contiguous:
            return (lambda dst, src: src.get(out=dst)) if on_host(dst) else cupy.ndarray.set
        if on_host(dst):
            return lambda dst, src: np.copyto(dst, src.get())
        return lambda dst, src: cupy.copyto(dst, cupy.asarray(src))

    def new(self, src):
        return functools.partial(self._cupy.asarray, src) if on_host(src) else self.wrap(src).get


class Nvmath(Cupy):
    copier, new = Contender.copier, Contender.new

    def __init__(self):
        from cuda.core import Device
        from nvmath.internal.ndbuffer import NDBuffer

        super().__init__()
        Device().set_current()
        self._buffer, self._stream = NDBuffer, Device().default_stream

    def copy(self, dst, src):
        if on_host(dst) and on_host(src):
            return None  # it calls NumPy
        dst, src = (
            self._buffer.from_numpy(array) if on_host(array) else self._buffer.from_cupy(self.wrap(array))
            for array in (dst, src)
        )
        return functools.partial(dst.copy_, src, stream=self._stream)


CONTENDERS = {
    "offload": Offload,
    "offload-rect": OffloadRect,
    "offload-njit": OffloadNjit,
    "offload-tensors": OffloadOnTensors,
    "offload-cupy": OffloadOnCupy,
    "offload-numba": OffloadOnNumba,
    "libgomp": Libgomp,
    "driver": Driver,
    "torch": Torch,
    "tuned-torch": TunedTorch,
    "chunked-torch": ChunkedTorch,
    "cupy": Cupy,
    "nvmath": Nvmath,
    "numpy": Numpy,
}
