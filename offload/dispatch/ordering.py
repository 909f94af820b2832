"""What a copy follows, so that it sees what a sequential program would.

1. The default stream of each GPU that can touch an operand, and any stream that an operand names.
2. On those GPUs, the current streams of PyTorch and CuPy.
3. If it is blocking, our own queued work on the same bytes; see `pending`.

A blocking copy waits for these here. A Task only notes the streams, and `scheduler` records their events.
"""

from ..device.contract import ELSEWHERE, ExecutionPolicy
from ..device.device_table import entry_of, open_device
from ..device.events import check_stream, has_streams, synchronise_stream
from ..native import Word, compiled, helper, local
from ..native.waiting import begin_long_wait, end_long_wait
from ..transfer.batches import Batch
from ..transfer.blocks import HOST, ORDINARY, Region
from .current_streams import gpu_that_may_use, library_count, read_current_stream
from .tasks import add_operand_stream, as_task


@compiled
def follow_any_stream(policy: ExecutionPolicy, device: int, stream: int) -> bool:
    if not open_device(device):
        return False
    if not has_streams(device):
        return True
    if policy.is_deferred:
        return add_operand_stream(as_task(policy), device, stream)
    thread = begin_long_wait()
    is_followed = check_stream(device, stream) and synchronise_stream(device, stream)
    end_long_wait(thread)
    return is_followed


@helper
def follow_stream(policy: ExecutionPolicy, device: int, stream: int) -> bool:
    """Order the copy after the work that is on an operand's stream.

    Stream 0, the default, is followed without being named: by the plugin, or for a Task by `add_batch`.
    """
    return stream == 0 or follow_any_stream(policy, device, stream)


@helper
def _gpu_of(region: Region) -> int:
    if region.device != HOST:
        return region.device if has_streams(region.device) else ELSEWHERE
    # GPUs come first among the devices, so their ordinals are their numbers.
    return ELSEWHERE if region.kind == ORDINARY else gpu_that_may_use(region)


@helper
def _follow_libraries(policy: ExecutionPolicy, gpu: int) -> bool:
    stream = local(Word)
    for library in range(library_count()):
        if not read_current_stream(stream, library, entry_of(gpu).ordinal):
            return False
        if not follow_stream(policy, gpu, stream.value):
            return False
    return True


@compiled
def follow_current_streams(batch: Batch, policy: ExecutionPolicy) -> bool:
    """For a batch that has just been validated."""
    visited = defaults_followed = 0  # a bit for each GPU
    for number in range(batch.region_count if library_count() else 0):
        region = batch.regions[number]
        gpu = _gpu_of(region)
        if gpu == ELSEWHERE:
            continue
        # A plugin follows the default stream by itself, but pinned memory may be copied without it.
        if gpu != region.accessor and not defaults_followed >> gpu & 1:
            defaults_followed |= 1 << gpu
            if not follow_any_stream(policy, gpu, 0):
                return False
        if not visited >> gpu & 1:
            visited |= 1 << gpu
            if not _follow_libraries(policy, gpu):
                return False
    return True
