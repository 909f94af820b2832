"""The devices that the tests run on. Import it before offload uses any.

GPUs are the real ones if there are any, else the fake driver's two. After them come two of the host
plugin's devices, and two of a plain-Python plugin that has only the required calls.
"""

import contextlib
import ctypes
import itertools
import os
from pathlib import Path

import pytest

import offload
from offload.device.device_table import require_open
from offload.native import Word
from offload.native.signatures import call_c
from offload_plugins.nvptx import NvptxPlugin, driver
from offload_plugins.nvptx.gpus import GPUS as GPU_STATE


class OpaquePlugin(offload.plugin.Plugin):
    """Both devices hand out the same small addresses, and it declines copies between them."""

    name = "opaque"

    def __init__(self):
        self.blocks = {}
        self.numbers = [itertools.count(1), itertools.count(1)]

    def device_count(self):
        return 2

    def allocate(self, ordinal, nbytes):
        number = next(self.numbers[ordinal])
        self.blocks[ordinal, number] = bytearray(nbytes)
        return number << 32

    def free(self, ordinal, address):
        del self.blocks[ordinal, address >> 32]

    def _bytes(self, ordinal, address, nbytes):
        if ordinal == -1:
            return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
        return memoryview(self.blocks[ordinal, address >> 32])[address % 2**32 :][:nbytes]

    def copy(self, dst_ordinal, dst, src_ordinal, src, nbytes):
        if {dst_ordinal, src_ordinal} == {0, 1}:
            return NotImplemented
        self._bytes(dst_ordinal, dst, nbytes)[:] = self._bytes(src_ordinal, src, nbytes)


def _real_driver():
    with contextlib.suppress(OSError):
        library = ctypes.CDLL("libcuda.so.1")
        if library.cuInit(0) == 0:
            return library
    return None


LIBCUDA = _real_driver()
FAKE = None
if LIBCUDA is None:
    from fake_cuda import FakeCuda

    LIBCUDA = FAKE = FakeCuda()
    offload.plugin.register(NvptxPlugin(FAKE))
OPAQUE_PLUGIN = OpaquePlugin()
offload.plugin.register(OPAQUE_PLUGIN)

os.environ["OFFLOAD_HOST_DEVICES"] = "2"
GPUS, HOST_DEVICES, OPAQUE_DEVICES = (
    [device.number for device in offload.devices() if device.plugin == name]
    for name in ("nvptx", "host", "opaque")
)
del os.environ["OFFLOAD_HOST_DEVICES"]
GPU = GPUS[0]

# Every kind of memory, as arguments to `offload.empty`.
PLACES = {
    "host": {"device": -1},
    "pinned": {"device": GPU, "kind": "pinned"},
    "managed": {"device": GPU, "kind": "managed"},
    "gpu": {"device": GPU},
    **({"other-gpu": {"device": GPUS[1]}} if len(GPUS) > 1 else {}),
    "host-device": {"device": HOST_DEVICES[0]},
    "opaque": {"device": OPAQUE_DEVICES[0]},
    "other-opaque": {"device": OPAQUE_DEVICES[1]},
}
DEVICES = {name: place["device"] for name, place in PLACES.items() if "kind" not in place}
MAPPED_EVERYWHERE = 3  # cuMemHostRegister's flags for every context, and for kernels
needs_gpu = pytest.mark.skipif(FAKE is not None, reason="needs a real GPU")


def cuda(symbol, *arguments):
    """Call the driver, real or fake, as another library would: in the first GPU's primary context."""
    require_open(GPU)
    assert raw_cuda("cuCtxPushCurrent_v2", GPU_STATE.by_ordinal[0].primary_context.handle) == 0
    try:
        return raw_cuda(symbol, *arguments)
    finally:
        raw_cuda("cuCtxPopCurrent_v2", Word())


def raw_cuda(symbol, *arguments):
    address = ctypes.cast(getattr(LIBCUDA, symbol), ctypes.c_void_p).value
    return call_c(address, arguments, ctypes.c_int32)


@contextlib.contextmanager
def registered(*arrays, flags=MAPPED_EVERYWHERE):
    """Pin whole pages of host memory where they are, as another library would."""
    for array in arrays:
        assert cuda("cuMemHostRegister_v2", array.ctypes.data, array.nbytes, flags) == 0
    try:
        yield
    finally:
        for array in arrays:
            assert cuda("cuMemHostUnregister", array.ctypes.data) == 0


_ANY_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 11)  # surplus arguments do no harm
_ENTRIES = []  # never freed, since another thread may be inside one


def thread_names():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text().strip())
    return names


def _is_reclaimer(get_name=ctypes.CDLL(None).prctl, PR_GET_NAME=16):  # noqa: B008
    name = ctypes.create_string_buffer(16)
    get_name(PR_GET_NAME, name)
    return name.value == b"offload reclaim"


@contextlib.contextmanager
def intercepted(symbol, answer=lambda *_: None, reclaimer_too=False):
    """Put `answer` in front of a driver function; None lets the call through. Yields the list of calls."""
    slot, calls = driver.TABLE.addresses[symbol], []
    original = slot.value

    @_ANY_FUNCTION
    def entry(*arguments):
        if not reclaimer_too and _is_reclaimer():  # it comes at any time, for earlier tests' arrays
            return call_through(original, *arguments)
        calls.append(arguments)
        return answer(*arguments) or call_through(original, *arguments)

    _ENTRIES.append(entry)
    slot.value = ctypes.cast(entry, ctypes.c_void_p).value
    try:
        yield calls
    finally:
        slot.value = original


def call_through(address, *arguments):
    return _ANY_FUNCTION(address)(*arguments)


@contextlib.contextmanager
def overridden(struct, **values):
    before = {name: getattr(struct, name) for name in values}
    for name, value in values.items():
        setattr(struct, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(struct, name, value)
