"""Freeing memory, and knowing when no kernel can still be using it.

That takes a wait for the work on every stream of a context. Several of the driver's calls wait so, and they
differ in what else they do. On an H100 with driver 580:

================================ ========================== ===================================
Call                             Another thread's capture   Other threads' launches, meanwhile
================================ ========================== ===================================
`cuCtxSynchronize`               is spoilt, even if relaxed go on
`cuMemFree`, `cuModuleLoadData`  survives                   are held up
`cuModuleUnload`                 survives                   go on
================================ ========================== ===================================

So each GPU has a stock of empty modules, which are loaded only to be unloaded. NVIDIA does not promise that
unloading waits. The first use therefore tries it, and a driver that does not wait gets `cuCtxSynchronize`.
"""

import ctypes
from typing import Annotated

from offload.device.contract import DONE, FAILED, PINNED_MEMORY
from offload.native import HalfWord, Struct, Text, Word, compiled, helper, libc, local, static
from offload.native.waiting import now_ns
from offload.transfer.blocks import HOST

from . import driver
from .contexts import enter, is_alive, leave, retain_primary
from .driver import ok
from .gpus import GPUS, MAX_GPUS

_EMPTY_MODULE = ".version 6.0\n.target sm_50\n.address_size 64\n"
# Each takes 35 us to load, and 8 KiB of host memory. A kernel that starts meanwhile would hold up the
# launches after it, so the stock is refilled when the program seems quiet; or else on an idle GPU, once it is
# low.
FULL_STOCK, AMPLE_STOCK, _LOW_STOCK = 256, 224, 32
_IDLE_NS = 300_000  # if a call that waits for all work takes less, there was none
_UNTRIED, _UNLOAD_WAITS, _UNLOAD_RETURNS_EARLY = range(3)
_TRIAL_US = 3000


class _Stock(Struct):
    mutex: libc.Mutex  # never held during a driver call
    count: int
    modules: Annotated[list[int], FULL_STOCK]


class _Fence(Struct):
    trial: int
    usleep: int  # its address
    stocks: Annotated[list[_Stock], MAX_GPUS]


FENCE = static(_Fence)
FENCE.usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value or 0


@helper
def _load(image: Text) -> int:
    """A module in the current context, or 0."""
    module = local(Word)
    return module.value if ok(driver.cuModuleLoadData(module, image), "cuModuleLoadData") else 0


@helper
def _take(stock: _Stock) -> int:
    libc.pthread_mutex_lock(stock.mutex)
    module = stock.modules[stock.count - 1] if stock.count else 0
    stock.count = max(stock.count - 1, 0)
    libc.pthread_mutex_unlock(stock.mutex)
    return module or _load(_EMPTY_MODULE)


@compiled
def _refill(stock: _Stock, is_urgent: bool) -> None:
    """Unless it is urgent, this stops as soon as the GPU has work, since each load then holds up launches."""
    while stock.count < FULL_STOCK:
        began, module = now_ns(), _load(_EMPTY_MODULE)
        libc.pthread_mutex_lock(stock.mutex)
        is_kept = module != 0 and stock.count < FULL_STOCK
        if is_kept:
            stock.modules[stock.count] = module
            stock.count += 1
        libc.pthread_mutex_unlock(stock.mutex)
        if module and not is_kept:  # another thread has filled it
            driver.cuModuleUnload(module)
        if not is_kept or not (is_urgent or now_ns() - began < _IDLE_NS):
            return


@compiled
def fill_stock(ordinal: int) -> None:
    entered = enter(GPUS.by_ordinal[ordinal].primary_context)
    if entered:
        _refill(FENCE.stocks[ordinal], True)
        leave(entered, True)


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
def _wait_for_current_context(stock: _Stock, enough: int) -> bool:
    module = 0 if FENCE.trial == _UNLOAD_RETURNS_EARLY else _take(stock)
    if module and FENCE.trial == _UNLOAD_WAITS:
        began = now_ns()
        if not ok(driver.cuModuleUnload(module), "cuModuleUnload"):
            return False
        if stock.count == 0 or (stock.count < enough and now_ns() - began < _IDLE_NS):
            _refill(stock, stock.count == 0)
        return True
    if module and _unload_as_trial(module) and FENCE.trial == _UNLOAD_WAITS:
        return True
    return ok(driver.cuCtxSynchronize(), "cuCtxSynchronize")


@compiled
def _wait_for_gpu(ordinal: int, enough: int) -> bool:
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
    return entered != 0 and leave(entered, _wait_for_current_context(FENCE.stocks[ordinal], enough))


@compiled
def wait_for_all_work(ordinal: int) -> int:
    for each in range(GPUS.count):
        if ordinal in (each, HOST) and not _wait_for_gpu(each, _LOW_STOCK):
            return FAILED
    return DONE


@compiled
def prepare_to_wait() -> int:
    for ordinal in range(GPUS.count):
        if FENCE.trial == _UNLOAD_WAITS and 0 < FENCE.stocks[ordinal].count < AMPLE_STOCK:
            _wait_for_gpu(ordinal, AMPLE_STOCK)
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
