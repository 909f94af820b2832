"""The driver's entry points, with the constants and structs of cuda.h that go with them."""

# mypy: disable-error-code="empty-body"

import ctypes
import inspect
from collections.abc import Callable
from errno import EIO, ENOMEM
from typing import Annotated

from offload.core.errors import OffloadError, OutOfMemoryError, fail
from offload.native import FunctionTable, HalfWord, Int32, Struct, Text, Word, compiled, helper, local, static

CUDA_SUCCESS = 0
CUDA_ERROR_INVALID_VALUE = 1
CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NOT_INITIALIZED = 3
CUDA_ERROR_PEER_ACCESS_UNSUPPORTED = 217
CUDA_ERROR_NOT_FOUND = 500
CUDA_ERROR_NOT_READY = 600
CUDA_ERROR_PEER_ACCESS_NOT_ENABLED = 705
CUDA_ERROR_CONTEXT_IS_DESTROYED = 709
CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712
CUDA_ERROR_NOT_SUPPORTED = 801
CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906
# By these the driver says that it will not make a copy, which may still be made in another way.
REFUSALS = (
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
    CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
    CUDA_ERROR_NOT_SUPPORTED,
)

CU_EVENT_DISABLE_TIMING = 2
CU_MEM_ALLOCATION_TYPE_PINNED = 1
CU_MEM_ATTACH_GLOBAL = 1
CU_MEM_LOCATION_TYPE_DEVICE = 1
CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE = 1
CU_MEMCPY_SRC_ACCESS_ORDER_STREAM = 1
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_MEMHOSTREGISTER_PORTABLE = 1
CU_MEMHOSTREGISTER_DEVICEMAP = 2
CU_MEMHOSTREGISTER_READ_ONLY = 8
CU_MEMORYTYPE_HOST = 1
CU_MEMORYTYPE_DEVICE = 2
CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES = 3
CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4
CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3
CU_POINTER_ATTRIBUTE_IS_MANAGED = 8
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11
CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12
CU_POINTER_ATTRIBUTE_ACCESS_FLAGS = 16
CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_CAPTURE_STATUS_NONE = 0
CU_STREAM_LEGACY = 1
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_PER_THREAD = 2

PINNED_FOR_EVERY_GPU = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
REGISTERED_FOR_EVERY_GPU = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
# Our kernels are brief, and should not queue up behind the rest of a long one. The driver clamps this.
TOP_PRIORITY = -100


class Side2D(Struct):
    x: int
    y: int
    memory_type: Int32
    host: int
    device: int
    array: int
    pitch: int


class CUDA_MEMCPY2D(Struct):
    src: Side2D
    dst: Side2D
    width: int
    height: int


class Side3D(Struct):
    x: int
    y: int
    z: int
    level_of_detail: int
    memory_type: Int32
    host: int
    device: int
    array: int
    reserved: int
    pitch: int
    height: int


class CUDA_MEMCPY3D(Struct):
    src: Side3D
    dst: Side3D
    width: int
    height: int
    depth: int


class CUmemLocation(Struct):
    type: Int32
    id: Int32


class CUmemcpyAttributes(Struct):
    src_access_order: Int32
    src_hint: CUmemLocation
    dst_hint: CUmemLocation
    flags: Int32


class CUmemPoolProps(Struct):
    allocation_type: Int32
    handle_types: Int32
    location: CUmemLocation
    security_attributes: int
    max_size: int
    reserved: Annotated[list[int], 7]


class _Features(Struct):
    """What only newer drivers have."""

    has_ids: bool  # for contexts and streams
    has_batches: bool


FEATURES = static(_Features)

# The prototypes. `int` is a handle, an address or a size, and each function returns a CUresult.
TABLE = FunctionTable(__name__)
_entry, _entry_v2 = TABLE.entry(), TABLE.entry("_v2")


@_entry_v2
def cuCtxCreate(context: Word, flags: Int32, device: Int32) -> int: ...
@_entry
def cuCtxGetCurrent(context: Word) -> int: ...
@_entry
def cuCtxGetDevice(device: HalfWord) -> int: ...
@_entry
def cuCtxGetId(context: int, life: Word) -> int: ...
@_entry_v2
def cuCtxPopCurrent(context: Word) -> int: ...
@_entry_v2
def cuCtxPushCurrent(context: int) -> int: ...
@_entry
def cuCtxSynchronize() -> int: ...
@_entry
def cuDeviceGet(device: HalfWord, ordinal: Int32) -> int: ...
@_entry
def cuDeviceGetCount(count: HalfWord) -> int: ...
@_entry
def cuDeviceGetName(name: int, length: Int32, device: Int32) -> int: ...
@_entry
def cuDevicePrimaryCtxGetState(device: Int32, flags: HalfWord, is_active: HalfWord) -> int: ...
@_entry
def cuDevicePrimaryCtxRetain(context: Word, device: Int32) -> int: ...
@_entry_v2
def cuDeviceTotalMem(nbytes: Word, device: Int32) -> int: ...
@_entry
def cuEventCreate(event: Word, flags: Int32) -> int: ...
@_entry_v2
def cuEventDestroy(event: int) -> int: ...
@_entry
def cuEventQuery(event: int) -> int: ...
@_entry
def cuEventRecord(event: int, stream: int) -> int: ...
@_entry
def cuEventSynchronize(event: int) -> int: ...
@_entry
def cuGetErrorName(error: Int32, name: Word) -> int: ...
@_entry
def cuInit(flags: Int32) -> int: ...
@_entry
def cuLaunchHostFunc(stream: int, function: int, argument: int) -> int: ...
@_entry
def cuLaunchKernel(
    kernel: int,
    grid_x: Int32,
    grid_y: Int32,
    grid_z: Int32,
    threads_x: Int32,
    threads_y: Int32,
    threads_z: Int32,
    shared_bytes: Int32,
    stream: int,
    parameters: Word,
    extra: int,
) -> int: ...
@_entry_v2
def cuMemAlloc(address: Word, nbytes: int) -> int: ...
@_entry
def cuMemAllocFromPoolAsync(address: Word, nbytes: int, pool: int, stream: int) -> int: ...
@_entry
def cuMemAllocManaged(address: Word, nbytes: int, flags: Int32) -> int: ...
@_entry_v2
def cuMemFree(address: int) -> int: ...
@_entry
def cuMemFreeAsync(address: int, stream: int) -> int: ...
@_entry
def cuMemFreeHost(address: int) -> int: ...
@_entry_v2
def cuMemGetAddressRange(start: Word, nbytes: Word, address: int) -> int: ...
@_entry
def cuMemHostAlloc(address: Word, nbytes: int, flags: Int32) -> int: ...
@_entry_v2
def cuMemHostRegister(address: int, nbytes: int, flags: Int32) -> int: ...
@_entry
def cuMemHostUnregister(address: int) -> int: ...
@_entry
def cuMemPoolCreate(pool: Word, properties: CUmemPoolProps) -> int: ...
@_entry
def cuMemPoolSetAttribute(pool: int, attribute: Int32, value: int) -> int: ...
@_entry
def cuMemPoolTrimTo(pool: int, nbytes: int) -> int: ...
@_entry_v2
def cuMemcpy2DAsync(copy: CUDA_MEMCPY2D, stream: int) -> int: ...
@_entry_v2
def cuMemcpy2DUnaligned(copy: CUDA_MEMCPY2D) -> int: ...
@_entry_v2
def cuMemcpy3DAsync(copy: CUDA_MEMCPY3D, stream: int) -> int: ...
@_entry
def cuMemcpyAsync(dst: int, src: int, nbytes: int, stream: int) -> int: ...
@_entry
def cuMemcpyBatchAsync(
    dsts: int,
    srcs: int,
    sizes: int,
    count: int,
    attributes: CUmemcpyAttributes,
    attributes_from: Word,
    attribute_count: int,
    failed: Word,
    stream: int,
) -> int: ...
@_entry
def cuMemsetD8Async(dst: int, value: Int32, nbytes: int, stream: int) -> int: ...
@_entry
def cuModuleGetFunction(kernel: Word, module: int, name: int) -> int: ...
@_entry
def cuModuleLoadData(module: Word, image: int) -> int: ...
@_entry
def cuModuleUnload(module: int) -> int: ...
@_entry
def cuPointerGetAttribute(answer: int, attribute: Int32, address: int) -> int: ...
@_entry
def cuPointerGetAttributes(count: Int32, attributes: int, answers: int, address: int) -> int: ...
@_entry
def cuStreamCreateWithPriority(stream: Word, flags: Int32, priority: Int32) -> int: ...
@_entry_v2
def cuStreamDestroy(stream: int) -> int: ...
@_entry_v2
def cuStreamGetCaptureInfo(
    stream: int, status: HalfWord, capture: Word, graph: int, nodes: int, node_count: int
) -> int: ...
@_entry
def cuStreamGetCtx(stream: int, context: Word) -> int: ...
@_entry
def cuStreamGetId(stream: int, serial: Word) -> int: ...
@_entry
def cuStreamIsCapturing(stream: int, status: HalfWord) -> int: ...
@_entry
def cuStreamQuery(stream: int) -> int: ...
@_entry
def cuStreamSynchronize(stream: int) -> int: ...
@_entry
def cuStreamWaitEvent(stream: int, event: int, flags: Int32) -> int: ...
@_entry
def cuThreadExchangeStreamCaptureMode(mode: HalfWord) -> int: ...


def bind(library: ctypes.CDLL) -> None:
    """Point the table at libcuda, or at anything else with its functions as attributes."""
    FEATURES.has_ids = hasattr(library, "cuCtxGetId")
    FEATURES.has_batches = hasattr(library, "cuMemcpyBatchAsync")
    for symbol, slot in TABLE.addresses.items():
        function = getattr(library, symbol, None)
        if function is None and symbol not in ("cuCtxGetId", "cuStreamGetId", "cuMemcpyBatchAsync"):
            raise OffloadError(f"the NVIDIA driver has no {symbol}; install a newer one")
        slot.value = ctypes.cast(function or 0, ctypes.c_void_p).value


@compiled
def ok(result: int, function: Text) -> bool:
    """Whether a driver call succeeded. If not, it records why."""
    if result == CUDA_SUCCESS:
        return True
    name = local(Word)
    code = ENOMEM if result == CUDA_ERROR_OUT_OF_MEMORY else EIO
    if cuGetErrorName(result, name) != CUDA_SUCCESS:
        return fail(code, "%s failed with CUDA error %ld", function, result)
    return fail(code, "%s failed with %s", function, name.value)


@helper
def noted(result: int, function: Text) -> int:
    """`ok`, for a caller that passes the result on, since a refusal may yet be got round."""
    ok(result, function)
    return result


@helper
def made(result: int, handle: Word) -> int:
    """The handle, or 0 if the driver could not make it: for what there are slower ways without."""
    return handle.value if result == CUDA_SUCCESS else 0


def check(result: int, function: Callable[..., int]) -> None:
    if result != CUDA_SUCCESS:
        name = Word()
        is_known = cuGetErrorName(result, name) == CUDA_SUCCESS
        error = ctypes.string_at(name.value).decode() if is_known else f"CUDA error {result}"
        kind = OutOfMemoryError if result == CUDA_ERROR_OUT_OF_MEMORY else OffloadError
        raise kind(f"{function.__name__} failed with {error}")


def require(function: Callable[..., int], *arguments: object) -> None:
    """Call the driver from Python, and raise if it fails."""
    check(function(*arguments), function)


def query(function: Callable[..., int], *arguments: object) -> int:
    """`require`, for a function whose first parameter takes its result."""
    result = next(iter(inspect.get_annotations(function).values()))()
    require(function, result, *arguments)
    return int(result.value)
