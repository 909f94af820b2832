"""What the plugin keeps for each GPU, and making its context current for a while."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

from offload.device.contract import FAILED
from offload.native import Struct, Word, compiled, helper, libc, local, static
from offload.transfer.blocks import Block

from . import driver
from .driver import CU_STREAM_LEGACY, ok
from .kernels import OPTIONAL_KERNELS, SINGLE_BLOCK_KERNELS
from .ring import Ring

MAX_GPUS = 64
CACHED_EVENTS = 4096


class _EventCache(Struct):
    """Events that nobody uses now. Making one for each queued copy would slow its submission."""

    mutex: libc.Mutex
    handles: int  # the address of room for CACHED_EVENTS
    count: int


class Gpu(Struct):
    """It is filled in when the device is opened. The rings and the event cache have their own mutexes."""

    context: int
    primary_context: int  # where callers' streams are; the same as `context` unless that is a custom one
    rows_kernel: int  # 0 if kernels cannot be loaded
    fill_kernel: int
    single_block_kernels: Annotated[list[int], max(SINGLE_BLOCK_KERNELS) + 1]  # by unit
    trickle_kernels: Annotated[list[int], max(SINGLE_BLOCK_KERNELS) + 1]
    optional_kernels: Annotated[list[int], len(OPTIONAL_KERNELS)]
    side_stream: int  # for queued copies that a worker waits for; 0, the default, if none could be made
    event_cache: _EventCache
    upload: Ring
    download: Ring
    page_lists: Ring


class _Gpus(Struct):
    last_opened: int
    by_ordinal: Annotated[list[Gpu], MAX_GPUS]


GPUS = static(_Gpus)


@helper
def gpu_for(block: Block) -> Gpu:
    """The GPU that makes the copy: the destination's, or else the source's."""
    dst, src = block.dst.region.ordinal, block.src.region.ordinal
    return GPUS.by_ordinal[dst if dst >= 0 else src]


@helper
def enter(context: int) -> bool:
    """Make a CUDA context current on this thread, until `leave`."""
    return ok(driver.cuCtxPushCurrent(context), "cuCtxPushCurrent")


@helper
def leave(succeeded: bool) -> bool:
    """Give the caller its own context back. An earlier failure stays the one that is reported."""
    result = driver.cuCtxPopCurrent(local(Word))
    return succeeded and ok(result, "cuCtxPopCurrent")


@helper
def outcome_on_leaving(outcome: int) -> int:
    return outcome if leave(outcome != FAILED) else FAILED


@helper
def finish(stream: int, succeeded: bool) -> bool:
    """Wait for a stream, after a failure too: the caller may free the memory as soon as we return."""
    result = driver.cuStreamSynchronize(stream)
    return succeeded and ok(result, "cuStreamSynchronize")


@helper
def wait_for(gpu: Gpu, stream: int = CU_STREAM_LEGACY) -> bool:
    """Wait for one of the caller's streams."""
    return enter(gpu.primary_context) and leave(finish(stream, True))


@compiled
def synchronise(gpu: Gpu) -> bool:
    """Wait for everything that callers have queued. Our own queues keep their arrays alive."""
    return enter(gpu.primary_context) and leave(ok(driver.cuCtxSynchronize(), "cuCtxSynchronize"))


@contextlib.contextmanager
def current(context: int) -> Iterator[None]:
    driver.require(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        driver.query(driver.cuCtxPopCurrent)
