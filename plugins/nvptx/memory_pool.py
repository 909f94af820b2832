"""The plugin's working memory on a GPU: a bounded pool of the driver's stream-ordered allocator.

No call here waits, and no stream waits for another's memory.
"""

import contextlib

from offload.core.errors import OffloadError
from offload.device.contract import FAILED
from offload.hostcopy.tuning import MiB
from offload.native import Word, address_of, helper, local

from . import driver
from .contexts import make_in, require_in
from .driver import made, ok
from .gpus import Gpu

POOL_BYTES = 192 * MiB  # with the rings' 40 MiB and the page lists' 16, staging stays below 256


def create_pool(gpu: Gpu, ordinal: int) -> None:
    """Without a pool, which takes a driver for CUDA 12.2, kernels cross the bus."""
    properties = driver.CUmemPoolProps(driver.CU_MEM_ALLOCATION_TYPE_PINNED, max_size=POOL_BYTES)
    properties.location.type, properties.location.id = driver.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
    settings = {
        driver.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: Word(POOL_BYTES),
        # It would make one caller's stream wait for another's kernels, to take over its memory.
        driver.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: Word(0),
    }
    with contextlib.suppress(OffloadError):
        pool = make_in(gpu.context, driver.cuMemPoolCreate, properties)
        for attribute, value in settings.items():
            require_in(gpu.context, driver.cuMemPoolSetAttribute, pool, attribute, address_of(value))
        gpu.scratch_pool = pool


@helper
def allocate_on_stream(gpu: Gpu, nbytes: int, stream: int) -> int:
    """0 means that there is none to be had."""
    new = local(Word)
    return gpu.scratch_pool and made(
        driver.cuMemAllocFromPoolAsync(new, nbytes, gpu.scratch_pool, stream), new
    )


@helper
def free_on_stream(scratch: int, stream: int, outcome: int) -> int:
    """Returns the outcome of the work that used it, unless this fails."""
    result = driver.cuMemFreeAsync(scratch, stream)
    return outcome if outcome == FAILED or ok(result, "cuMemFreeAsync") else FAILED
