"""Freeing memory, and knowing when no kernel can still be using it.

That takes a wait for the work on every stream of a context, and the driver's ways to wait differ. On an H100
with driver 580:

=================== ============================= ====================================
Call                Another thread's capture      Other threads' launches, meanwhile
=================== ============================= ====================================
`cuCtxSynchronize`  is spoilt, even if relaxed    go on
`cuMemFree`         survives                      are held up
`cuModuleUnload`    survives                      go on
=================== ============================= ====================================

So we load an empty module, only to unload it. NVIDIA does not promise that this waits. The first use therefore
tries it, and a driver that does not wait gets `cuCtxSynchronize`.
"""

import ctypes

from offload.device.contract import DONE, FAILED, PINNED_MEMORY
from offload.native import HalfWord, Struct, Text, Word, compiled, helper, local, static
from offload.transfer.blocks import HOST

from . import driver
from .contexts import enter, is_alive, leave, retain_primary
from .driver import ok
from .gpus import GPUS

_UNTRIED, _UNLOAD_WAITS, _UNLOAD_RETURNS_EARLY = range(3)
_TRIAL_US = 3000
_EMPTY_MODULE = ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n"


class _Fence(Struct):
    trial: int
    usleep: int  # its address


FENCE = static(_Fence)
FENCE.usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value or 0


@helper
def _load(module: Word, image: Text) -> bool:
    return ok(driver.cuModuleLoadData(module, image), "cuModuleLoadData")


@helper
def _unload_as_trial(module: int) -> bool:
    """See whether unloading outlasts a stream that sleeps for a moment."""
    stream = local(Word)
    result = driver.cuStreamCreateWithPriority(stream, driver.CU_STREAM_NON_BLOCKING, 0)
    has_stream = ok(result, "cuStreamCreateWithPriority")
    is_asleep = has_stream and ok(
        driver.cuLaunchHostFunc(stream.value, FENCE.usleep, _TRIAL_US), "cuLaunchHostFunc"
    )
    is_tried = ok(driver.cuModuleUnload(module), "cuModuleUnload") and is_asleep
    if is_tried:
        result = driver.cuStreamQuery(stream.value)
        is_tried = result == driver.CUDA_ERROR_NOT_READY or ok(result, "cuStreamQuery")
    if is_tried:
        FENCE.trial = _UNLOAD_WAITS if result == driver.CUDA_SUCCESS else _UNLOAD_RETURNS_EARLY
    if has_stream:
        driver.cuStreamDestroy(stream.value)
    return is_tried


@helper
def _wait_for_current_context() -> bool:
    module = local(Word)
    if FENCE.trial != _UNLOAD_RETURNS_EARLY and _load(module, _EMPTY_MODULE):
        if FENCE.trial == _UNLOAD_WAITS:
            return ok(driver.cuModuleUnload(module.value), "cuModuleUnload")
        if _unload_as_trial(module.value) and FENCE.trial == _UNLOAD_WAITS:
            return True
    return ok(driver.cuCtxSynchronize(), "cuCtxSynchronize")


@helper
def _wait_for_gpu(ordinal: int) -> bool:
    """Callers' kernels are all in the primary context. Asking for one that nobody uses would start it."""
    context, device, is_active = GPUS.by_ordinal[ordinal].primary_context, local(HalfWord), local(HalfWord)
    if not context.handle:
        if not ok(driver.cuDeviceGet(device, ordinal), "cuDeviceGet"):
            return False
        result = driver.cuDevicePrimaryCtxGetState(device.value, local(HalfWord), is_active)
        if not ok(result, "cuDevicePrimaryCtxGetState"):
            return False
        if not is_active.value:
            return True
    entered = enter(context) if retain_primary(context, ordinal) else 0
    return entered != 0 and leave(entered, _wait_for_current_context())


@compiled
def wait_for_all_work(ordinal: int) -> int:
    for each in range(GPUS.count):
        if ordinal in (each, HOST) and not _wait_for_gpu(each):
            return FAILED
    return DONE


@compiled
def free(address: int, ordinal: int, kind: int) -> int:
    entered = enter(GPUS.by_ordinal[ordinal].context)
    if not entered:
        return FAILED
    if kind == PINNED_MEMORY:
        is_freed = ok(driver.cuMemFreeHost(address), "cuMemFreeHost")
    else:
        is_freed = ok(driver.cuMemFree(address), "cuMemFree")
    return DONE if leave(entered, is_freed) else FAILED


@compiled
def check_device(ordinal: int) -> int:
    return DONE if is_alive(GPUS.by_ordinal[ordinal].context) else FAILED
