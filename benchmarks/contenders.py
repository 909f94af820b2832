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


def runs_backward(*arrays):
    return any(stride < 0 for array in arrays for stride in array.strides)


class Contender:
    """Its arguments are NumPy arrays and DeviceArrays, which it first wraps in its own type."""

    is_ours = False

    def copy(self, dst, src):
        return None

    def rectangle(self, dst_array, src_array, dst_block, src_block):
        """`copy`, for an interface that wants the whole arrays."""
        return self.copy(dst_array[dst_block.index], src_array[src_block.index])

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

    def wrap(self, array):
        return array

    def copy(self, dst, src):
        return functools.partial(offload.copy, self.wrap(dst), self.wrap(src))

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


class OffloadRect(Contender):
    is_ours = True
    routine = staticmethod(offload.omp_target_memcpy_rect)

    def rectangle(self, dst_array, src_array, dst_block, src_block):
        if not (dst_block.is_rectangle and src_block.is_rectangle):
            return None
        arrays = dst_array, src_array
        offsets = ([steps.start for steps in block.ranges] for block in (dst_block, src_block))
        lists = [len(steps) for steps in dst_block.ranges], *offsets, dst_block.shape, src_block.shape
        devices = (-1 if on_host(array) else array.device for array in arrays)
        arguments = (
            *map(address, arrays),
            dst_array.itemsize,
            dst_array.ndim,
            *map(self.as_list, lists),
            *devices,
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
    def copy(self, dst, src):
        return functools.partial(np.copyto, dst, src) if on_host(dst) and on_host(src) else None

    def fill(self, dst, value):
        return functools.partial(dst.fill, value) if on_host(dst) else None


class Driver(Contender):
    """One cuMemcpy2D or cuMemcpy3D for the innermost axes, which is what libgomp's nvptx plugin does."""

    _MOST_CALLS = 2000

    def __init__(self):
        self._cuda = ctypes.CDLL("libcuda.so.1")

    def rectangle(self, dst_array, src_array, dst_block, src_block):
        dst, src = dst_array[dst_block.index], src_array[src_block.index]
        is_possible = (
            dst_block.is_rectangle and src_block.is_rectangle and not (on_host(dst) and on_host(src))
        )
        if not is_possible or np.prod(dst.shape[:-3]) > self._MOST_CALLS:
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

    def copy(self, dst, src):
        return None if runs_backward(dst, src) else functools.partial(self.wrap(dst).copy_, self.wrap(src))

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


class Cupy(Contender):
    def __init__(self):
        import cupy

        self._cupy = cupy

    def wrap(self, array):
        return array if on_host(array) else self._cupy.asarray(array)

    def copy(self, dst, src):
        cupy, dst, src = self._cupy, self.wrap(dst), self.wrap(src)
        if on_host(dst) == on_host(src):
            return None if on_host(dst) else functools.partial(cupy.copyto, dst, src)
        if dst.flags.c_contiguous and src.flags.c_contiguous:
            return functools.partial(src.get, out=dst) if on_host(dst) else functools.partial(dst.set, src)
        return (
            (lambda: np.copyto(dst, src.get()))
            if on_host(dst)
            else lambda: cupy.copyto(dst, cupy.asarray(src))
        )

    def new(self, src):
        return functools.partial(self._cupy.asarray, src) if on_host(src) else self.wrap(src).get


class Nvmath(Cupy):
    new = Contender.new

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
    "driver": Driver,
    "torch": Torch,
    "cupy": Cupy,
    "nvmath": Nvmath,
    "numpy": Numpy,
}
