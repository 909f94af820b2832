"""Starting the driver, contexts, and allocation."""

import contextlib
import ctypes
import os
from collections.abc import Callable

from offload.core import settings
from offload.core.errors import OffloadError, OutOfMemoryError, last_exception
from offload.device.contract import (
    DEVICE_MEMORY,
    DLPACK_CUDA,
    DONE,
    MANAGED_MEMORY,
    PINNED_MEMORY,
    UNANSWERED,
    MemoryManager,
    Operations,
    Plugin,
    StreamIdentity,
    StreamManager,
)
from offload.native import Word, address_of, with_gil
from offload.transfer.blocks import Block

from . import driver, freeing, routes
from .contexts import Context, adopt, call_in, is_alive, make_in, require_in, retain_primary
from .copying import copy_blocks
from .gpus import GPUS, MAX_GPUS
from .memory_pool import create_pool
from .modules import load_rows_kernels, load_trickle_kernels
from .pointers import Attributes, find_user, memory_operations, read_attributes
from .streams import identify_stream, stream_operations
from .tuning import TUNING

_AFTER_FORK = "CUDA does not survive a fork; start processes with multiprocessing's 'spawn' method"
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_ALLOCATORS: dict[int, tuple[Callable[..., int], int]] = {
    DEVICE_MEMORY: (driver.cuMemAlloc, 0),
    MANAGED_MEMORY: (driver.cuMemAllocManaged, driver.CU_MEM_ATTACH_GLOBAL),
    PINNED_MEMORY: (driver.cuMemHostAlloc, driver.PINNED_FOR_EVERY_GPU),
}

_identify_stream = with_gil(identify_stream)


def _new_stream(context: Context) -> int:
    return make_in(
        context, driver.cuStreamCreateWithPriority, driver.CU_STREAM_NON_BLOCKING, driver.TOP_PRIORITY
    )


def _require_room(nbytes: int, room: int) -> None:
    """The driver would accept the request, and the system run out of memory, now or at the first write."""
    if nbytes > room:
        raise OutOfMemoryError(f"cannot allocate {nbytes} bytes: this machine has only {room}")


class NvptxPlugin(Plugin, MemoryManager, StreamManager):
    name = "nvptx"
    capabilities = frozenset({"strided", "batch", "fill", "managed", "pinned"})
    dlpack_device_type = DLPACK_CUDA

    def __init__(self, library: ctypes.CDLL | None = None) -> None:
        """`library` stands in for libcuda."""
        self._library = library
        self._process, self._is_bound = os.getpid(), False

    def _bind(self) -> None:
        if not self._is_bound:
            try:
                driver.bind(self._library or ctypes.CDLL("libcuda.so.1"))
            except OSError as error:
                raise OffloadError(f"the NVIDIA driver is not installed ({error})") from None
            self._is_bound = True

    def device_count(self) -> int:
        TUNING.preferred_route = routes.BY_NAME[settings.choice("OFFLOAD_NVPTX_ROUTE", *routes.BY_NAME)]
        self._wants_custom_context = settings.choice("OFFLOAD_CUDA_CONTEXT", "primary", "custom") == "custom"
        self._bind()
        self._process = os.getpid()
        if driver.cuInit(0) == driver.CUDA_ERROR_NOT_INITIALIZED:  # another library started it in our parent
            raise OffloadError(f"cuInit failed with CUDA_ERROR_NOT_INITIALIZED; {_AFTER_FORK}")
        driver.require(driver.cuInit, 0)
        GPUS.count = min(driver.query(driver.cuDeviceGetCount), MAX_GPUS)
        return GPUS.count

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

    def _primary_context(self, ordinal: int) -> Context:
        self._refuse_forked_child()
        context = GPUS.by_ordinal[ordinal].primary_context
        if not retain_primary(context, ordinal):
            raise last_exception(f"opening GPU {ordinal}")
        return context

    def open(self, ordinal: int) -> Operations:
        """The contexts stay until the process ends."""
        gpu, handle = GPUS.by_ordinal[ordinal], self._primary_context(ordinal).handle
        if self._wants_custom_context and not gpu.context.handle:
            handle = driver.query(driver.cuCtxCreate, 0, self._device(ordinal))
            driver.query(driver.cuCtxPopCurrent)  # creating it made it current
        if not (gpu.context.handle or adopt(gpu.context, handle)):
            raise last_exception(f"opening GPU {ordinal}")
        load_rows_kernels(gpu)
        freeing.fill_stock(ordinal)
        with contextlib.suppress(OffloadError):
            gpu.side_stream = gpu.side_stream or _new_stream(gpu.context)
            for ring in gpu.rings:
                ring.stream = ring.stream or _new_stream(gpu.context)
        if not gpu.scratch_pool:
            create_pool(gpu, ordinal)
        GPUS.last_opened = ordinal
        return Operations(address_of(copy_blocks), memory_operations(), stream_operations())

    def explain_route(self, block: Block) -> tuple[str | None, str]:
        return routes.explain(block)

    def _attributes_of(self, address: int) -> Attributes:
        self._refuse_forked_child()
        attributes = Attributes()
        if not read_attributes(attributes, address):
            raise last_exception("reading an array")
        return attributes

    def owner(self, address: int) -> int | None:
        attributes = self._attributes_of(address)
        return attributes.ordinal if attributes.memory_type else None

    def reachable_end(self, address: int) -> int:
        attributes = self._attributes_of(address)
        return attributes.range_start + attributes.range_size if attributes.memory_type else 0

    def pin(self, ordinal: int, address: int, nbytes: int, is_writable: bool) -> bool:
        context, flags = GPUS.by_ordinal[ordinal].context, driver.REGISTERED_FOR_EVERY_GPU
        result = call_in(context, driver.cuMemHostRegister, address, nbytes, flags)
        if result == driver.CUDA_ERROR_INVALID_VALUE and not is_writable:  # its pages may be read-only too
            flags |= driver.CU_MEMHOSTREGISTER_READ_ONLY
            result = call_in(context, driver.cuMemHostRegister, address, nbytes, flags)
        if result != driver.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED:
            driver.check(result, driver.cuMemHostRegister)
        return result == driver.CUDA_SUCCESS

    def unpin(self, ordinal: int, address: int) -> None:
        require_in(GPUS.by_ordinal[ordinal].context, driver.cuMemHostUnregister, address)

    def trim(self) -> None:
        for gpu in GPUS.by_ordinal[: GPUS.count if os.getpid() == self._process else 0]:
            if gpu.scratch_pool and is_alive(gpu.context):
                require_in(gpu.context, driver.cuMemPoolTrimTo, gpu.scratch_pool, 0)

    def host_memory_probe(self) -> int:
        try:
            self._bind()
        except OffloadError:
            return 0
        return address_of(find_user)

    def allocate_into(self, address: Word, ordinal: int, nbytes: int, kind: int) -> None:
        if kind != DEVICE_MEMORY and nbytes > _HOST_BYTES:
            gpus = map(self._device, range(GPUS.count if kind == MANAGED_MEMORY else 0))
            _require_room(
                nbytes, _HOST_BYTES + sum(driver.query(driver.cuDeviceTotalMem, gpu) for gpu in gpus)
            )
        function, flags = _ALLOCATORS[kind]
        try:
            require_in(GPUS.by_ordinal[ordinal].context, function, address, nbytes, flags)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes for GPU {ordinal}: {error}") from None

    def allocate(self, ordinal: int, nbytes: int) -> int:
        """Ctrl-C during the slow driver call is raised only after that has succeeded, and must not leak."""
        address = Word()
        try:
            self.allocate_into(address, ordinal, nbytes, DEVICE_MEMORY)
        except BaseException:
            if address.value:
                freeing.free(address.value, ordinal, DEVICE_MEMORY)
            raise
        return address.value

    def free(self, ordinal: int, address: int) -> None:
        if os.getpid() == self._process:  # a forked child only inherited it
            freeing.wait_for_all_work(ordinal)  # freeing would wait too, but hold up other threads meanwhile
            if freeing.free(address, ordinal, DEVICE_MEMORY) != DONE:
                raise last_exception("free")

    def prepare_for_queues(self, ordinal: int) -> None:
        load_trickle_kernels(GPUS.by_ordinal[ordinal])

    def create_stream(self, ordinal: int) -> int:
        return _new_stream(self._primary_context(ordinal))

    def stream_owner(self, stream: int) -> int:
        self._refuse_forked_child()
        identity = StreamIdentity()
        return identity.ordinal if _identify_stream(identity, stream) == DONE else UNANSWERED
