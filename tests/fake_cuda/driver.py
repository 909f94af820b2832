"""The fake's entry points."""

import collections
import ctypes
import functools
import inspect
import itertools
import mmap
import os
import threading
import traceback

from offload_plugins.nvptx.driver import CU_MEMORYTYPE_DEVICE, CUDA_MEMCPY2D, CUDA_MEMCPY3D

from . import kernels
from .memory import Memory, Region
from .streams import NOT_YET, Context, Stream

GPU_COUNT = 2
_CAPACITY = 16 << 30
_LEGACY = (0, 1, 2)
_NAMES = {
    1: b"CUDA_ERROR_INVALID_VALUE",
    2: b"CUDA_ERROR_OUT_OF_MEMORY",
    3: b"CUDA_ERROR_NOT_INITIALIZED",
    201: b"CUDA_ERROR_INVALID_CONTEXT",
    218: b"CUDA_ERROR_INVALID_PTX",
    400: b"CUDA_ERROR_INVALID_HANDLE",
    500: b"CUDA_ERROR_NOT_FOUND",
    700: b"CUDA_ERROR_ILLEGAL_ADDRESS",
    803: b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
    999: b"CUDA_ERROR_UNKNOWN",
}
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 1, 2, 3, 201
INVALID_HANDLE, NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS, UNKNOWN = 400, 500, 600, 700, 999


class _Refusal(Exception):
    pass


def _require(condition, error=INVALID_VALUE):
    if not condition:
        raise _Refusal(error)


def _put(address, value, ctype=ctypes.c_int64):
    ctype.from_address(address).value = value


class FakeCuda:
    """Has libcuda's functions as attributes, like a `ctypes.CDLL`."""

    def __init__(self):
        self.memory = Memory()
        self._handles = {}
        # Real handles point at something.
        self._handle_space = mmap.mmap(-1, 1 << 26)
        self._handle_numbers = itertools.count(
            ctypes.addressof(ctypes.c_char.from_buffer(self._handle_space))
        )
        self._contexts = [Context(gpu) for gpu in range(GPU_COUNT)]
        self._primaries = list(map(self._handle, self._contexts))
        self._stacks = collections.defaultdict(list)
        self._lock = threading.Condition()
        self._process = None

    @functools.cache  # noqa: B019  (the callbacks must never be freed)
    def __getattr__(self, symbol):
        method = object.__getattribute__(self, "_" + symbol.removesuffix("_v2"))

        def entry(*arguments):
            if self._process != os.getpid() and symbol not in ("cuInit", "cuGetErrorName"):
                return NOT_INITIALIZED
            try:
                with self._lock:
                    method(*arguments)
            except _Refusal as refusal:
                return refusal.args[0]
            except Exception:
                traceback.print_exc()
                return UNKNOWN
            return 0

        return ctypes.CFUNCTYPE(
            ctypes.c_int32, *[ctypes.c_int64] * len(inspect.signature(method).parameters)
        )(entry)

    def _handle(self, thing):
        handle = next(self._handle_numbers)
        self._handles[handle] = thing
        return handle

    def _stack(self):
        return self._stacks[threading.get_ident()]

    def _context(self):
        _require(self._stack(), INVALID_CONTEXT)
        context = self._handles[self._stack()[-1]]
        _require(not context.is_ruined, ILLEGAL_ADDRESS)
        return context

    def _stream(self, handle):
        stream = self._context().streams[0] if handle in _LEGACY else self._handles.get(handle)
        _require(isinstance(stream, Stream) and stream.context is self._context(), INVALID_HANDLE)
        return stream

    def _run_until(self, stream, mark):
        while not stream.advance(mark):
            self._lock.wait(0.001)

    def launch(self, handle, kernel):
        """Queue a Python function as another library's kernel, on a stream of the first GPU."""
        with self._lock:
            stream = self._contexts[0].streams[0] if handle in _LEGACY else self._handles[handle]
            stream.work.append(kernel)

    def pending_work(self):
        return sum(len(stream.work) for context in self._contexts for stream in context.streams)

    def live_streams(self):
        return sum(isinstance(thing, Stream) for thing in list(self._handles.values()))

    # Devices and contexts

    def _cuInit(self, flags):
        self._process = self._process or os.getpid()
        _require(self._process == os.getpid(), NOT_INITIALIZED)

    def _cuGetErrorName(self, error, out):
        _require(error in _NAMES)
        _put(out, _NAMES[error], ctypes.c_char_p)

    def _cuDeviceGetCount(self, out):
        _put(out, GPU_COUNT, ctypes.c_int32)

    def _cuDeviceGet(self, out, ordinal):
        _require(0 <= ordinal < GPU_COUNT)
        _put(out, ordinal, ctypes.c_int32)

    def _cuDeviceGetName(self, out, length, device):
        (ctypes.c_char * length).from_address(out).value = b"Fake GPU %d" % device

    def _cuDeviceTotalMem(self, out, device):
        _put(out, _CAPACITY)

    def _cuDevicePrimaryCtxRetain(self, out, device):
        _put(out, self._primaries[device])

    def _cuCtxCreate(self, out, flags, device):
        self._contexts.append(Context(device))
        self._stack().append(self._handle(self._contexts[-1]))
        _put(out, self._stack()[-1])

    def _cuCtxPushCurrent(self, context):
        _require(isinstance(self._handles.get(context), Context), INVALID_CONTEXT)
        self._stack().append(context)

    def _cuCtxPopCurrent(self, out):
        _require(self._stack(), INVALID_CONTEXT)
        _put(out, self._stack().pop())

    def _cuCtxGetCurrent(self, out):
        _put(out, self._stack()[-1] if self._stack() else 0)

    def _cuCtxGetDevice(self, out):
        _put(out, self._context().gpu, ctypes.c_int32)

    def _cuCtxSynchronize(self):
        for stream in list(self._context().streams):
            self._run_until(stream, stream.mark())

    # Streams and events

    def _cuStreamCreate(self, out, flags):
        _require(flags == 1)  # only non-blocking streams are modelled
        self._context().streams.append(Stream(self._context()))
        _put(out, self._handle(self._context().streams[-1]))

    def _cuStreamCreateWithPriority(self, out, flags, priority):
        self._cuStreamCreate(out, flags)

    def _cuStreamDestroy(self, handle):
        stream = self._stream(handle)
        del self._handles[handle]
        if not stream.work:
            stream.context.streams.remove(stream)

    def _cuStreamGetCtx(self, handle, out):
        context = self._handles[handle].context
        _put(out, next(number for number, thing in list(self._handles.items()) if thing is context))

    def _cuStreamBeginCapture(self, handle, mode):
        self._stream(handle).is_capturing = True

    def _cuStreamEndCapture(self, handle, graph):
        self._stream(handle).is_capturing = False

    def _cuStreamIsCapturing(self, handle, out):
        _put(out, self._stream(handle).is_capturing, ctypes.c_int32)

    def _cuStreamWaitEvent(self, handle, event, flags):
        other, mark = self._handles[event]
        self._stream(handle).work.append(lambda: other.advance(mark) or NOT_YET)

    def _cuStreamWaitValue32(self, handle, address, value, flags):
        word = ctypes.c_int32.from_address(address)
        self._stream(handle).work.append(lambda: word.value >= value or NOT_YET)

    def _cuStreamQuery(self, handle):
        _require(not self._stream(handle).work, NOT_READY)

    def _cuStreamSynchronize(self, handle):
        stream = self._stream(handle)
        self._run_until(stream, stream.mark())
        self._context()

    def _cuEventCreate(self, out, flags):
        _put(out, self._handle([self._stream(0), 0]))

    def _cuEventRecord(self, event, handle):
        _require(self._handles[event][0].context is self._context(), INVALID_HANDLE)
        self._handles[event] = [self._stream(handle), self._stream(handle).mark()]

    def _cuEventDestroy(self, event):
        del self._handles[event]

    def _cuEventQuery(self, event):
        stream, mark = self._handles[event]
        _require(stream.advance(mark), NOT_READY)
        self._context()

    def _cuEventSynchronize(self, event):
        stream, mark = self._handles[event]
        self._run_until(stream, mark)
        self._context()

    # Memory

    def _allocate(self, out, size, kind):
        _require(size > 0)
        _require(size <= _CAPACITY, OUT_OF_MEMORY)
        _put(out, self.memory.allocate(size, kind, self._context().gpu))

    def _release(self, address, kinds):
        region = self.memory.find(address)
        _require(region and region.start == address and region.kind in kinds)
        self.memory.remove(region)  # the header does not promise to wait for work that uses it

    def _cuMemGetInfo(self, free, total):
        _put(free, _CAPACITY - self.memory.bytes_in_use("device"))
        _put(total, _CAPACITY)

    def _cuMemAlloc(self, out, size):
        self._allocate(out, size, "device")

    def _cuMemAllocManaged(self, out, size, flags):
        self._allocate(out, size, "managed")

    def _cuMemHostAlloc(self, out, size, flags):
        self._allocate(out, size, "pinned")

    def _cuMemHostRegister(self, address, size, flags):
        self.memory.add(
            Region(address, size, "pinned", self._context().gpu, address, access=1 if flags & 8 else 3)
        )

    def _cuMemAddressReserve(self, out, size, alignment, address, flags):
        _put(out, self.memory.reserve(size))

    def _cuMemCreate(self, out, size, properties, flags):
        _put(out, self._handle(None))

    def _cuMemMap(self, address, size, offset, handle, flags):
        self.memory.allocate(size, "device", self._context().gpu, at=address)

    def _cuMemSetAccess(self, address, size, access, count):
        self.memory.find(address).access = (ctypes.c_int32 * 3).from_address(access)[2]

    def _cuMemFree(self, address):
        self._release(address, ("device", "managed"))

    def _cuMemFreeHost(self, address):
        self._release(address, ("pinned",))

    _cuMemHostUnregister = _cuMemFreeHost

    def _cuMemGetAddressRange(self, start, size, address):
        region = self.memory.find(address)
        _require(region and region.access, NOT_FOUND)
        _put(start, region.start)
        _put(size, region.size)

    def _cuPointerGetAttribute(self, out, code, address):
        region = self.memory.find(address)
        _require(region and code == 16)
        _put(out, region.access, ctypes.c_int32)

    def _cuPointerGetAttributes(self, count, codes, places, address):
        region = self.memory.find(address)
        answers = collections.defaultdict(int)
        if region:
            gpu = self._context().gpu if self._stack() else None
            is_mapped = region.access > 0 and (region.kind != "device" or region.gpu == gpu)
            answers.update(
                {2: 1 if region.kind == "pinned" else 2, 3: address * is_mapped, 8: region.kind == "managed"}
            )
            reserved = self.memory.reservation_of(region)
            answers.update({9: region.gpu, 11: reserved.start, 12: len(reserved)})
        asked = zip(
            (ctypes.c_int32 * count).from_address(codes),
            (ctypes.c_int64 * count).from_address(places),
            strict=True,
        )
        for code, place in asked:
            _put(place, answers[code], ctypes.c_int32 if code in (2, 8, 9) else ctypes.c_int64)

    # Copies

    def _copy(self, stream, width, dst_rows, src_rows, dst_is_device=False, src_is_device=False):
        """The rows are each side's addresses, in rising order."""
        dst = self.memory.translate(dst_rows[0], dst_rows[-1] + width - dst_rows[0], dst_is_device)
        src = self.memory.translate(src_rows[0], src_rows[-1] + width - src_rows[0], src_is_device)
        _require(dst and src and getattr(self.memory.find(dst_rows[0]), "access", 3) == 3)
        sources = [src + row - src_rows[0] for row in src_rows]
        if not self.memory.find(src_rows[0]):  # pageable memory is read before the call returns
            sources = [ctypes.string_at(source, width) for source in sources]

        def move():
            for row, source in zip(dst_rows, sources, strict=True):
                ctypes.memmove(dst + row - dst_rows[0], source, width)

        stream.work.append(move)
        if not self.memory.find(dst_rows[0]):
            self._run_until(stream, stream.mark())

    def _cuMemcpyAsync(self, dst, src, size, stream):
        if size:
            self._copy(self._stream(stream), size, [dst], [src])

    def _cuMemsetD8Async(self, dst, value, size, stream):
        backing = self.memory.translate(dst, size, must_be_known=True)
        _require(backing)
        self._stream(stream).work.append(lambda: ctypes.memset(backing, value, size))

    def _pitched(self, copy, depth, stream):
        if 0 in (copy.width, copy.height, depth):
            return
        rows, is_device = [], []
        for side in (copy.dst, copy.src):
            is_device.append(side.memory_type == CU_MEMORYTYPE_DEVICE)
            base = side.device if is_device[-1] else side.host
            plane_rows, z = getattr(side, "height", 0), getattr(side, "z", 0)
            _require(self.memory.find(base) or not is_device[-1])  # the bias fault
            _require(side.pitch == 0 or side.x + copy.width <= side.pitch)
            _require(depth == 1 or side.y + copy.height <= plane_rows)
            numbers = (
                (z + plane) * plane_rows + side.y + row
                for plane in range(depth)
                for row in range(copy.height)
            )
            rows.append([base + side.x + number * side.pitch for number in numbers])
        self._copy(self._stream(stream), copy.width, *rows, *is_device)

    def _cuMemcpy2DAsync(self, copy, stream):
        self._pitched(CUDA_MEMCPY2D.from_address(copy), 1, stream)

    def _cuMemcpy2DUnaligned(self, copy):
        self._cuMemcpy2DAsync(copy, 0)
        if CUDA_MEMCPY2D.from_address(copy).dst.memory_type != CU_MEMORYTYPE_DEVICE:
            self._cuStreamSynchronize(0)

    def _cuMemcpy3DAsync(self, address, stream):
        copy = CUDA_MEMCPY3D.from_address(address)
        self._pitched(copy, copy.depth, stream)

    # Kernels

    def _cuModuleLoadData(self, out, image):
        _put(out, self._handle((self._context(), ctypes.string_at(image).decode())))

    def _cuModuleGetFunction(self, out, module, name_address):
        context, ptx = self._handles[module]
        name = ctypes.string_at(name_address).decode()
        _require(f".entry {name}(" in ptx, NOT_FOUND)
        _put(out, self._handle((context, name)))

    def _cuLaunchKernel(
        self, function, x, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra
    ):
        context, name = self._handles[function]
        _require(context is self._context(), INVALID_HANDLE)
        _require(0 < x < 2**31 and 0 < y < 2**16 and 0 < threads <= 1024 and z == threads_y == threads_z == 1)
        parameter = ctypes.string_at(
            ctypes.c_int64.from_address(parameters).value, kernels.KERNELS[name].parameter_bytes
        )

        def run():
            if kernels.run(name, parameter, x, y, threads, self.memory.reachable_from(context.gpu)):
                context.is_ruined = True

        self._stream(stream).work.append(run)
