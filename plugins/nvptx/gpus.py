"""What the plugin keeps for each GPU."""

from typing import Annotated

from offload.native import Pointer, Struct, Word, helper, libc, static
from offload.transfer.blocks import Block

from .contexts import Context
from .kernels import SINGLE_BLOCK_KERNELS
from .page_lists import PageLists
from .reports import Reports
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

    context: Context
    primary_context: Context  # where callers' streams are; the same as `context` unless that is a custom one
    rows_kernel: int  # 0 if kernels cannot be loaded
    fill_kernel: int
    single_block_kernels: Annotated[list[int], max(SINGLE_BLOCK_KERNELS) + 1]  # by unit
    trickle_kernels: Annotated[list[int], max(SINGLE_BLOCK_KERNELS) + 1]
    optional_kernels: Pointer[Word]  # by their numbers in `kernels`; 0 until one has been loaded
    side_stream: int  # for queued copies that a worker waits for; 0, the default, if none could be made
    event_cache: _EventCache
    rings: Annotated[list[Ring], 4]  # see `staging.ring_for`
    page_lists: PageLists
    reports: Reports
    scratch_pool: int  # 0 if the driver could not make one


class _Gpus(Struct):
    count: int
    last_opened: int
    by_ordinal: Annotated[list[Gpu], MAX_GPUS]


GPUS = static(_Gpus)


@helper
def gpu_for(block: Block) -> Gpu:
    """The GPU that makes the copy: the destination's, or else the source's, or else that of a capture."""
    return GPUS.by_ordinal[block.dst.region.accessor]  # GPUs come first, so their numbers are their ordinals


@helper
def has_custom_context(gpu: Gpu) -> bool:
    return gpu.context.handle != gpu.primary_context.handle
