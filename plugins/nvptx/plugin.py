"""Starting the driver, contexts, and allocation."""

import ctypes
import os
from collections.abc import Callable

from offload.core import settings
from offload.core.errors import OffloadError, OutOfMemoryError, last_exception
from offload.device.contract import DLPACK_CUDA, MemoryManager, Operations, Plugin, StreamManager
from offload.native import Word, address_of, libc
from offload.transfer.blocks import Block
from offload.transfer.layouts import SIZE_LIMIT

from . import driver, routes
from .copying import copy_blocks
from .gpus import GPUS, MAX_GPUS, current, synchronise
from .modules import load_rows_kernels, load_trickle_kernels
from .pointers import Attributes, memory_operations, read_attributes
from .ring import new_stream
from .streams import stream_operations
from .tuning import TUNING

_AFTER_FORK = "CUDA does not survive a fork; start processes with multiprocessing's 'spawn' method"
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _require_room(nbytes: int, room: int) -> None:
    """The driver would accept the request, and the system run out of memory, now or at the first write."""
    if nbytes > room:
        raise OutOfMemoryError(f"cannot allocate {nbytes} bytes: this machine has only {room}")


def _make(context: int, function: Callable[..., int], undo: Callable[..., int], *arguments: int) -> int:
    """The handle or address that `function` makes.

    Ctrl-C during a slow driver call is raised only after the call has succeeded. What it made would then
    leak, so it is given to `undo`.
    """
    made = Word()
    try:
        with current(context):
            driver.require(function, made, *arguments)
    except BaseException:
        if made.value:
            with current(context):
                undo(made.value)
        raise
    return made.value


class NvptxPlugin(Plugin, MemoryManager, StreamManager):
    name = "nvptx"
    capabilities = frozenset({"strided", "batch", "fill", "managed", "pinned"})
    dlpack_device_type = DLPACK_CUDA

    def __init__(self, library: ctypes.CDLL | None = None) -> None:
        """`library` stands in for libcuda."""
        self._library = library
        self._process = os.getpid()

    def device_count(self) -> int:
        TUNING.preferred_route = routes.BY_NAME[settings.choice("OFFLOAD_NVPTX_ROUTE", *routes.BY_NAME)]
        self._wants_custom_context = settings.choice("OFFLOAD_CUDA_CONTEXT", "primary", "custom") == "custom"
        try:
            driver.bind(self._library or ctypes.CDLL("libcuda.so.1"))
        except OSError as error:
            raise OffloadError(f"the NVIDIA driver is not installed ({error})") from None
        self._process = os.getpid()
        if driver.cuInit(0) == driver.CUDA_ERROR_NOT_INITIALIZED:  # another library started it in our parent
            raise OffloadError(f"cuInit failed with CUDA_ERROR_NOT_INITIALIZED; {_AFTER_FORK}")
        driver.require(driver.cuInit, 0)
        return min(driver.query(driver.cuDeviceGetCount), MAX_GPUS)

    def _device(self, ordinal: int) -> int:
        self._refuse_forked_child()
        return driver.query(driver.cuDeviceGet, ordinal)

    def _refuse_forked_child(self) -> None:
        if os.getpid() != self._process:
            raise OffloadError(f"the parent process had started the GPU, and {_AFTER_FORK}")

    def device_name(self, ordinal: int) -> str:
        name = ctypes.create_string_buffer(256)
        driver.require(driver.cuDeviceGetName, ctypes.addressof(name), len(name), self._device(ordinal))
        return name.value.decode()

    def _primary_context(self, ordinal: int) -> int:
        gpu, device = GPUS.by_ordinal[ordinal], self._device(ordinal)
        gpu.primary_context = gpu.primary_context or driver.query(driver.cuDevicePrimaryCtxRetain, device)
        return gpu.primary_context

    def open(self, ordinal: int) -> Operations:
        """The contexts stay until the process ends."""
        gpu, device = GPUS.by_ordinal[ordinal], self._device(ordinal)
        primary_context = self._primary_context(ordinal)
        if self._wants_custom_context and not gpu.context:
            gpu.context = driver.query(driver.cuCtxCreate, 0, device)
            driver.query(driver.cuCtxPopCurrent)  # creating it made it current
        gpu.context = gpu.context or primary_context
        with current(gpu.context):
            load_rows_kernels(gpu)
            gpu.side_stream = gpu.side_stream or new_stream()
        GPUS.last_opened = ordinal
        address_of(synchronise)  # finalisers call it, and must not wait for the lock that loading takes
        return Operations(address_of(copy_blocks), memory_operations(), stream_operations())

    def explain_route(self, block: Block) -> tuple[str | None, str]:
        return routes.explain(block)

    def owner(self, address: int) -> int | None:
        self._refuse_forked_child()
        attributes = Attributes()
        if not read_attributes(attributes, address):
            raise last_exception("reading an array")
        return attributes.ordinal if attributes.memory_type else None

    def _allocate(
        self, ordinal: int, function: Callable[..., int], undo: Callable[..., int], nbytes: int, *flags: int
    ) -> int:
        try:
            return _make(GPUS.by_ordinal[ordinal].context, function, undo, nbytes, *flags)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes for GPU {ordinal}: {error}") from None

    def _free(self, ordinal: int, function: Callable[..., int], address: int) -> None:
        if os.getpid() != self._process:  # a forked child only inherited it
            return
        try:
            self.synchronise(ordinal)  # the driver need not wait for kernels that still use it
        finally:
            with current(GPUS.by_ordinal[ordinal].context):
                driver.require(function, address)

    def allocate(self, ordinal: int, nbytes: int) -> int:
        return self._allocate(ordinal, driver.cuMemAlloc, driver.cuMemFree, nbytes)

    def allocate_managed(self, ordinal: int, nbytes: int) -> int:
        if nbytes > _HOST_BYTES:
            gpus = map(self._device, range(driver.query(driver.cuDeviceGetCount)))
            _require_room(
                nbytes, _HOST_BYTES + sum(driver.query(driver.cuDeviceTotalMem, gpu) for gpu in gpus)
            )
        flags = driver.CU_MEM_ATTACH_GLOBAL
        return self._allocate(ordinal, driver.cuMemAllocManaged, driver.cuMemFree, nbytes, flags)

    def allocate_pinned(self, ordinal: int, nbytes: int) -> int:
        _require_room(nbytes, _HOST_BYTES)
        flags = driver.PINNED_FOR_EVERY_GPU
        return self._allocate(ordinal, driver.cuMemHostAlloc, driver.cuMemFreeHost, nbytes, flags)

    def synchronise(self, ordinal: int) -> bool:
        return os.getpid() == self._process and bool(synchronise(GPUS.by_ordinal[ordinal]))

    def free(self, ordinal: int, address: int) -> None:
        self._free(ordinal, driver.cuMemFree, address)

    def free_pinned(self, ordinal: int, address: int) -> None:
        self._free(ordinal, driver.cuMemFreeHost, address)

    def prepare_for_queues(self, ordinal: int) -> None:
        with current(GPUS.by_ordinal[ordinal].context):
            load_trickle_kernels(GPUS.by_ordinal[ordinal])

    def create_stream(self, ordinal: int) -> int:
        context, options = (
            self._primary_context(ordinal),
            (driver.CU_STREAM_NON_BLOCKING, driver.TOP_PRIORITY),
        )
        return _make(context, driver.cuStreamCreateWithPriority, driver.cuStreamDestroy, *options)

    def destroy_stream(self, ordinal: int, stream: int) -> None:
        if os.getpid() == self._process:
            with current(GPUS.by_ordinal[ordinal].primary_context):
                driver.require(driver.cuStreamDestroy, stream)

    def stream_owner(self, stream: int) -> int | None:
        if stream in (0, driver.CU_STREAM_LEGACY, driver.CU_STREAM_PER_THREAD):
            return None
        # A handle is a pointer, and the driver would crash on a wild one.
        if not 0 < stream < SIZE_LIMIT or libc.is_unreadable(stream):
            raise ValueError(f"Queue: {stream:#x} is not a stream's handle")
        context = Word()
        driver.require(driver.cuStreamGetCtx, stream, context)
        with current(context.value):
            ordinal = driver.query(driver.cuCtxGetDevice)
        if context.value != self._primary_context(ordinal):
            raise ValueError(f"Queue: the stream is not in the primary context of GPU {ordinal}")
        return ordinal
