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

from . import kernels
from .graphs import GraphCalls
from .memory import Memory
from .memory_calls import CAPACITY, MemoryCalls
from .results import (
    CAPTURE_IMPLICIT,
    CAPTURE_UNSUPPORTED,
    ILLEGAL_ADDRESS,
    INVALID_CONTEXT,
    INVALID_HANDLE,
    NAMES,
    NOT_FOUND,
    NOT_INITIALIZED,
    NOT_READY,
    UNKNOWN,
    Refusal,
    put,
    require,
)
from .streams import NOT_YET, Capture, Context, Stream

GPU_COUNT = 2
_LEGACY, _PER_THREAD, _RELAXED = (0, 1), 2, 2
# While a graph is being captured, these spoil it unless their thread is in relaxed mode.
_UNSAFE_IN_CAPTURE = {
    *("cuEventQuery", "cuEventSynchronize", "cuStreamQuery", "cuStreamSynchronize", "cuModuleLoadData"),
    *("cuMemAlloc", "cuMemAllocManaged", "cuMemHostAlloc", "cuMemFree", "cuMemFreeHost", "cuModuleUnload"),
    *("cuMemHostRegister", "cuMemHostUnregister"),
}
# While another thread is freeing memory or loading a module, these wait until it has finished.
_HELD_UP = {"cuLaunchKernel", "cuEventRecord", "cuMemcpyAsync", "cuMemsetD8Async", "cuMemAlloc"}


class FakeCuda(MemoryCalls, GraphCalls):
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
        self._process, self._holding_up, self._retained = None, 0, set()
        self._capture_modes = collections.defaultdict(int)
        self.unload_waits = True

    @functools.cache  # noqa: B019  (the callbacks must never be freed)
    def __getattr__(self, symbol):
        name = symbol.removesuffix("_v2")
        method = object.__getattribute__(self, "_" + name)

        def entry(*arguments):
            if self._process != os.getpid() and symbol not in ("cuInit", "cuGetErrorName"):
                return NOT_INITIALIZED
            try:
                with self._lock:
                    self._admit(name)
                    method(*arguments)
            except Refusal as refusal:
                return refusal.args[0]
            except Exception:
                traceback.print_exc()
                return UNKNOWN
            return 0

        return ctypes.CFUNCTYPE(
            ctypes.c_int32, *[ctypes.c_int64] * len(inspect.signature(method).parameters)
        )(entry)

    def _admit(self, name):
        if name in _UNSAFE_IN_CAPTURE and self._capture_modes[threading.get_ident()] != _RELAXED:
            self._spoil(
                [each for context in self._contexts for each in context.captures()], CAPTURE_UNSUPPORTED
            )
        while name in _HELD_UP and self._holding_up:
            self._lock.wait(0.001)

    def _spoil(self, captures, error):
        for stream in captures:
            stream.capture.is_spoilt = True
        require(not captures, error)

    def _handle(self, thing):
        handle = next(self._handle_numbers)
        self._handles[handle] = thing
        return handle

    def _stack(self):
        return self._stacks[threading.get_ident()]

    def _context(self):
        require(self._stack(), INVALID_CONTEXT)
        context = self._handles[self._stack()[-1]]
        require(not context.is_ruined, ILLEGAL_ADDRESS)
        return context

    def _find_stream(self, handle, context):
        if handle == _PER_THREAD and threading.current_thread() not in context.per_thread_streams:
            context.streams.append(
                context.per_thread_streams.setdefault(threading.current_thread(), Stream(context))
            )
        if handle == _PER_THREAD:
            return context.per_thread_streams[threading.current_thread()]
        stream = context.streams[0] if handle in _LEGACY else self._handles.get(handle)
        require(isinstance(stream, Stream) and stream.context is context, INVALID_HANDLE)
        return stream

    def _blocking_captures(self):
        return [stream for stream in self._context().captures() if stream.is_blocking]

    def _stream(self, handle):
        """One that is about to be given work."""
        stream, legacy = self._find_stream(handle, self._context()), self._context().streams[0]
        if stream is legacy:
            self._spoil(self._blocking_captures(), CAPTURE_IMPLICIT)
        elif stream.is_blocking and legacy.work and not stream.capture:
            stream.follow(legacy, legacy.mark())
        return stream

    def _awaited_stream(self, handle):
        stream = self._stream(handle) if handle in _LEGACY else self._find_stream(handle, self._context())
        self._spoil([stream] if stream.is_capturing else [], CAPTURE_UNSUPPORTED)
        return stream

    def _wait_for_all_streams(self):
        for stream, mark in [
            (each, each.mark()) for each in self._context().streams if not each.is_capturing
        ]:
            self._run_until(stream, mark)

    def _wait_holding_up_others(self):
        self._holding_up += 1
        try:
            self._wait_for_all_streams()
        finally:
            self._holding_up -= 1

    def _run_until(self, stream, mark):
        while not stream.advance(mark):
            self._lock.wait(0.001)

    def launch(self, handle, kernel):
        """Queue a Python function as another library's kernel, on a stream of the first GPU."""
        with self._lock:
            self._find_stream(handle, self._contexts[0]).add(kernel)

    def pending_work(self):
        return sum(len(stream.work) for context in self._contexts for stream in context.streams)

    def live_streams(self):
        return sum(isinstance(thing, Stream) for thing in list(self._handles.values()))

    # Devices and contexts

    def _cuInit(self, flags):
        self._process = self._process or os.getpid()
        require(self._process == os.getpid(), NOT_INITIALIZED)

    def _cuGetErrorName(self, error, out):
        require(error in NAMES)
        put(out, NAMES[error], ctypes.c_char_p)

    def _cuDeviceGetCount(self, out):
        put(out, GPU_COUNT, ctypes.c_int32)

    def _cuDeviceGet(self, out, ordinal):
        require(0 <= ordinal < GPU_COUNT)
        put(out, ordinal, ctypes.c_int32)

    def _cuDeviceGetName(self, out, length, device):
        (ctypes.c_char * length).from_address(out).value = b"Fake GPU %d" % device

    def _cuDeviceTotalMem(self, out, device):
        put(out, CAPACITY)

    def _cuDevicePrimaryCtxRetain(self, out, device):
        self._retained.add(device)
        put(out, self._primaries[device])

    def _cuDevicePrimaryCtxGetState(self, device, flags, is_active):
        put(is_active, device in self._retained, ctypes.c_int32)

    def _cuDevicePrimaryCtxReset(self, device):
        self._contexts[device].reset()

    def _cuCtxGetId(self, context, out):
        put(out, self._handles[context].life)

    def _cuThreadExchangeStreamCaptureMode(self, address):
        mode, thread = ctypes.c_int32.from_address(address), threading.get_ident()
        self._capture_modes[thread], mode.value = mode.value, self._capture_modes[thread]

    def _cuCtxCreate(self, out, flags, device):
        self._contexts.append(Context(device))
        self._stack().append(self._handle(self._contexts[-1]))
        put(out, self._stack()[-1])

    def _cuCtxPushCurrent(self, context):
        require(isinstance(self._handles.get(context), Context), INVALID_CONTEXT)
        self._stack().append(context)

    def _cuCtxPopCurrent(self, out):
        require(self._stack(), INVALID_CONTEXT)
        put(out, self._stack().pop())

    def _cuCtxGetCurrent(self, out):
        put(out, self._stack()[-1] if self._stack() else 0)

    def _cuCtxGetDevice(self, out):
        put(out, self._context().gpu, ctypes.c_int32)

    def _cuCtxSynchronize(self):
        self._spoil(self._context().captures(), CAPTURE_UNSUPPORTED)
        self._wait_for_all_streams()

    # Streams and events

    def _cuStreamCreate(self, out, flags):
        self._context().streams.append(Stream(self._context(), is_blocking=flags == 0))
        put(out, self._handle(self._context().streams[-1]))

    def _cuStreamCreateWithPriority(self, out, flags, priority):
        self._cuStreamCreate(out, flags)

    def _cuStreamDestroy(self, handle):
        stream = self._stream(handle)
        del self._handles[handle]
        if not stream.work:
            stream.context.streams.remove(stream)

    def _cuStreamGetId(self, handle, out):
        put(out, handle)  # the fake never reuses one

    def _cuStreamGetCtx(self, handle, out):
        context = self._handles[handle].context
        put(out, next(number for number, thing in list(self._handles.items()) if thing is context))

    def _cuStreamWaitEvent(self, handle, event, flags):
        stream, (other, mark) = self._stream(handle), self._handles[event]
        if isinstance(mark, Capture) or stream.capture:
            self._wait_in_capture(stream, other, mark)
        else:
            stream.follow(other, mark)

    def _cuLaunchHostFunc(self, handle, function, argument):
        self._stream(handle).add(lambda: ctypes.CFUNCTYPE(None, ctypes.c_int64)(function)(argument))

    def _cuStreamWaitValue32(self, handle, address, value, flags):
        word = ctypes.c_int32.from_address(address)
        self._stream(handle).add(lambda: word.value >= value or NOT_YET)

    def _cuStreamQuery(self, handle):
        stream = self._awaited_stream(handle)
        was_idle = not stream.work
        stream.advance(stream.mark())  # so that whoever keeps asking sees it finish
        require(was_idle, NOT_READY)

    def _cuStreamSynchronize(self, handle):
        stream = self._awaited_stream(handle)
        self._run_until(stream, stream.mark())
        self._context()

    def _cuEventCreate(self, out, flags):
        put(out, self._handle([self._context().streams[0], 0]))

    def _cuEventRecord(self, event, handle):
        require(self._handles[event][0].context is self._context(), INVALID_HANDLE)
        stream = self._stream(handle)
        self._handles[event] = [stream, stream.capture or stream.mark()]

    def _cuEventDestroy(self, event):
        del self._handles[event]

    def _cuEventQuery(self, event):
        stream, mark = self._uncaptured(event)
        require(stream.advance(mark), NOT_READY)
        self._context()

    def _cuEventSynchronize(self, event):
        stream, mark = self._uncaptured(event)
        self._run_until(stream, mark)
        self._context()

    # Kernels

    def _cuModuleLoadData(self, out, image):
        self._wait_holding_up_others()
        put(out, self._handle((self._context(), ctypes.string_at(image).decode())))

    def _cuModuleUnload(self, module):
        del self._handles[module]
        if self.unload_waits:
            self._wait_for_all_streams()

    def _cuModuleGetFunction(self, out, module, name_address):
        context, ptx = self._handles[module]
        name = ctypes.string_at(name_address).decode()
        require(f".entry {name}(" in ptx, NOT_FOUND)
        put(out, self._handle((context, name)))

    def _cuLaunchKernel(
        self, function, x, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra
    ):
        context, name = self._handles[function]
        require(context is self._context(), INVALID_HANDLE)
        require(0 < x < 2**31 and 0 < y < 2**16 and 0 < threads <= 1024 and z == threads_y == threads_z == 1)
        parameter = ctypes.string_at(
            ctypes.c_int64.from_address(parameters).value, kernels.named(name).parameter_bytes
        )

        def run():
            if kernels.run(name, parameter, x, y, threads, self.memory.reachable_from(context.gpu)):
                context.is_ruined = True

        self._stream(stream).add(run)
