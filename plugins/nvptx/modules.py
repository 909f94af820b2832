"""Loading kernels into a GPU's context, and launching one."""

import ctypes
from collections.abc import Sequence

from offload.core.errors import OffloadError, logger
from offload.native import Word, address_of, cache, callback, compiled, helper, local

from . import driver
from .contexts import make_in
from .driver import ok
from .gpus import Gpu
from .kernels import (
    FILL_KERNEL,
    OPTIONAL_KERNEL_COUNT,
    ROWS_KERNEL,
    SINGLE_BLOCK_KERNELS,
    TRICKLE_KERNELS,
    group_at,
)
from .kernels.axes import THREADS
from .kernels.emitter import Kernel, to_ptx

UNLOADABLE = -1
_FIRST_KERNELS = [ROWS_KERNEL, FILL_KERNEL, *SINGLE_BLOCK_KERNELS.values()]


def _cached_ptx(kernels: Sequence[Kernel]) -> bytes:
    """No two kernels have the same name."""
    names = " ".join(kernel.name for kernel in kernels)
    return cache.read_or_make(_cached_ptx, lambda: to_ptx(kernels).encode(), names)


cache.PREPARATIONS.append(lambda: _cached_ptx(_FIRST_KERNELS))


def _load(gpu: Gpu, kernels: Sequence[Kernel]) -> list[int] | None:
    """Their handles in the GPU's context, or None: there is always a slower way without them."""
    image = ctypes.create_string_buffer(_cached_ptx(kernels))
    names = [ctypes.create_string_buffer(kernel.name.encode()) for kernel in kernels]
    try:
        module = make_in(gpu.context, driver.cuModuleLoadData, ctypes.addressof(image))
        return [
            make_in(gpu.context, driver.cuModuleGetFunction, module, ctypes.addressof(name)) for name in names
        ]
    except OffloadError as error:
        logger.debug("doing without the kernel %s: %s", kernels[0].name, error)
        return None


def load_rows_kernels(gpu: Gpu) -> None:
    if not address_of(gpu.optional_kernels):
        table = (Word * OPTIONAL_KERNEL_COUNT)()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # native threads outlive the modules
        gpu.optional_kernels = table[0]
    if not gpu.rows_kernel and (handles := _load(gpu, _FIRST_KERNELS)):
        rows_kernel, gpu.fill_kernel, *single_block = handles
        for unit, handle in zip(SINGLE_BLOCK_KERNELS, single_block, strict=True):
            gpu.single_block_kernels[unit] = handle
        gpu.rows_kernel = (
            rows_kernel  # last, since it vouches for the others, and Ctrl-C can come at any time
        )


def load_trickle_kernels(gpu: Gpu) -> None:
    if gpu.rows_kernel and not any(gpu.trickle_kernels):
        for unit, handle in zip(TRICKLE_KERNELS, _load(gpu, [*TRICKLE_KERNELS.values()]) or (), strict=False):
            gpu.trickle_kernels[unit] = handle


@callback
def load_optional_kernels(gpu: Gpu, first: int) -> None:
    """Load the group that starts there."""
    handles = _load(gpu, group_at(first)) or [UNLOADABLE]
    for place in reversed(range(len(handles))):  # the first vouches for the others
        gpu.optional_kernels[first + place].value = handles[place]


@helper
def optional_kernel(gpu: Gpu, number: int) -> int:
    """Its handle, if that is above 0."""
    return gpu.optional_kernels[number].value


@compiled
def launch_kernel(kernel: int, grid_x: int, grid_y: int, parameter: int, stream: int) -> bool:
    parameters = local(Word)
    parameters.value = parameter
    result = driver.cuLaunchKernel(kernel, grid_x, grid_y, 1, THREADS, 1, 1, 0, stream, parameters, 0)
    return ok(result, "cuLaunchKernel")
