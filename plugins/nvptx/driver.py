"""The table of driver entry points, with the constants and structs of cuda.h that go with them."""

import ctypes
from collections.abc import Callable
from errno import EIO, ENOMEM

from offload.core.errors import OffloadError, OutOfMemoryError, fail
from offload.native import FunctionTable, Int32, Struct, Text, Word, compiled, local

TABLE = FunctionTable(__name__)

cuCtxCreate = TABLE.entry("cuCtxCreate_v2")
cuCtxGetDevice = TABLE.entry("cuCtxGetDevice")
cuCtxPopCurrent = TABLE.entry("cuCtxPopCurrent_v2")
cuCtxPushCurrent = TABLE.entry("cuCtxPushCurrent_v2")
cuCtxSynchronize = TABLE.entry("cuCtxSynchronize")
cuDeviceGet = TABLE.entry("cuDeviceGet")
cuDeviceGetCount = TABLE.entry("cuDeviceGetCount")
cuDeviceGetName = TABLE.entry("cuDeviceGetName")
cuDevicePrimaryCtxRetain = TABLE.entry("cuDevicePrimaryCtxRetain")
cuDeviceTotalMem = TABLE.entry("cuDeviceTotalMem_v2")
cuEventCreate = TABLE.entry("cuEventCreate")
cuEventDestroy = TABLE.entry("cuEventDestroy_v2")
cuEventQuery = TABLE.entry("cuEventQuery")
cuEventRecord = TABLE.entry("cuEventRecord")
cuEventSynchronize = TABLE.entry("cuEventSynchronize")
cuGetErrorName = TABLE.entry("cuGetErrorName")
cuInit = TABLE.entry("cuInit")
cuLaunchKernel = TABLE.entry("cuLaunchKernel")
cuMemAlloc = TABLE.entry("cuMemAlloc_v2")
cuMemAllocManaged = TABLE.entry("cuMemAllocManaged")
cuMemFree = TABLE.entry("cuMemFree_v2")
cuMemFreeHost = TABLE.entry("cuMemFreeHost")
cuMemGetAddressRange = TABLE.entry("cuMemGetAddressRange_v2")
cuMemHostAlloc = TABLE.entry("cuMemHostAlloc")
cuMemcpy2DAsync = TABLE.entry("cuMemcpy2DAsync_v2")
cuMemcpy2DUnaligned = TABLE.entry("cuMemcpy2DUnaligned_v2")
cuMemcpy3DAsync = TABLE.entry("cuMemcpy3DAsync_v2")
cuMemcpyAsync = TABLE.entry("cuMemcpyAsync")
cuModuleGetFunction = TABLE.entry("cuModuleGetFunction")
cuModuleLoadData = TABLE.entry("cuModuleLoadData")
cuPointerGetAttribute = TABLE.entry("cuPointerGetAttribute")
cuPointerGetAttributes = TABLE.entry("cuPointerGetAttributes")
cuStreamCreateWithPriority = TABLE.entry("cuStreamCreateWithPriority")
cuStreamDestroy = TABLE.entry("cuStreamDestroy_v2")
cuStreamGetCtx = TABLE.entry("cuStreamGetCtx")
cuStreamIsCapturing = TABLE.entry("cuStreamIsCapturing")
cuStreamSynchronize = TABLE.entry("cuStreamSynchronize")
cuStreamWaitEvent = TABLE.entry("cuStreamWaitEvent")

CUDA_SUCCESS = 0
CUDA_ERROR_INVALID_VALUE = 1
CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NOT_INITIALIZED = 3
CUDA_ERROR_PEER_ACCESS_UNSUPPORTED = 217
CUDA_ERROR_NOT_FOUND = 500
CUDA_ERROR_NOT_READY = 600
CUDA_ERROR_PEER_ACCESS_NOT_ENABLED = 705
CUDA_ERROR_NOT_SUPPORTED = 801

CU_EVENT_DISABLE_TIMING = 2
CU_MEM_ATTACH_GLOBAL = 1
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_MEMORYTYPE_HOST = 1
CU_MEMORYTYPE_DEVICE = 2
CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3
CU_POINTER_ATTRIBUTE_IS_MANAGED = 8
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11
CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12
CU_POINTER_ATTRIBUTE_ACCESS_FLAGS = 16
CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ = 1
CU_STREAM_CAPTURE_STATUS_NONE = 0
CU_STREAM_LEGACY = 1
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_PER_THREAD = 2

PINNED_FOR_EVERY_GPU = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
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


def bind(library: ctypes.CDLL) -> None:
    """Point the table at libcuda, or at anything else with its functions as attributes."""
    for symbol, slot in TABLE.addresses.items():
        function = getattr(library, symbol, None)
        if function is None:
            raise OffloadError(f"the NVIDIA driver has no {symbol}; install a newer one")
        slot.value = ctypes.cast(function, ctypes.c_void_p).value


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


def require(function: Callable[..., int], *arguments: object) -> None:
    """Call the driver from Python, and raise if it fails."""
    result, name = function(*arguments), Word()
    if result != CUDA_SUCCESS:
        is_known = cuGetErrorName(result, name) == CUDA_SUCCESS
        error = ctypes.string_at(name.value).decode() if is_known else f"CUDA error {result}"
        kind = OutOfMemoryError if result == CUDA_ERROR_OUT_OF_MEMORY else OffloadError
        raise kind(f"{function.__name__.removesuffix('_v2')} failed with {error}")


def query(function: Callable[..., int], *arguments: object) -> int:
    """`require`, for a function whose first parameter takes its result."""
    result = Word()
    require(function, result, *arguments)
    return result.value
