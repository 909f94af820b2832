"""What the dispatcher makes sure of before any byte moves.

`resolve` is for a Block, and asks nobody: it works out each side's Region. `validate` is for Regions, and has
their plugins confirm that the memory is there. That is the slow step, so a plan's blocks share their Regions.
"""

from errno import EINVAL

from ..core.errors import fail
from ..core.pages import has_been_readable
from ..device.allocation_table import end_in_table, validate_in_table
from ..device.cache import is_dropped
from ..device.contract import DONE, ELSEWHERE
from ..device.device_table import DEVICE_TABLE, entry_of, is_open, open_device
from ..native import Text, call, compiled, copy_struct, helper, local
from ..transfer.blocks import HOST, IN_GPU_REACH, ORDINARY, Block, Region, find_span, side_of
from ..transfer.builder import BlockBuilder
from ..transfer.layouts import DST, SRC
from .current_streams import find_libraries, gpu_that_may_use, library_count


@helper
def crosses_plugins(block: Block) -> bool:
    dst, src = block.dst.region.device, block.src.region.device
    return dst != HOST and src != HOST and entry_of(dst).plugin != entry_of(src).plugin


@helper
def _resolve_region(region: Region, is_written: bool, name: Text) -> bool:
    if not open_device(region.device):
        return False
    entry = entry_of(region.device)
    region.device, region.ordinal, region.space = entry.device, entry.ordinal, entry.space
    region.is_written, region.name, region.accessor, region.kind = is_written, name, entry.device, ORDINARY
    return True


@compiled
def resolve(builder: BlockBuilder) -> bool:
    """Give a normalised Block two Regions of its own, which cover just its bytes. It opens their devices."""
    block, dst, src = builder.block, builder.regions[DST], builder.regions[SRC]
    for side in range(2):
        region = builder.regions[side]
        copy_struct(region, side_of(block, side).region)
        find_span(region.span, block, side)
        side_of(block, side).region = region
    if not (_resolve_region(dst, True, "dst") and _resolve_region(src, False, "src")):
        return False
    if not crosses_plugins(block):
        dst.accessor = src.accessor = src.device if dst.device == HOST else dst.device
    return True


@helper
def _is_in_table(region: Region) -> bool:
    """An array on the host vouches for itself, and a plugin that validates knows its own memory."""
    if region.is_bare and region.space == HOST and is_dropped(region.span.first):
        template = "%s at %#lx is not in a live allocation on device %ld"
        return fail(EINVAL, template, region.name, region.span.first, region.device)
    if entry_of(region.device).operations.memory.validate or (region.device == HOST and not region.is_bare):
        return True
    return validate_in_table(region)


@helper
def _is_no_devices_memory(region: Region) -> bool:
    """An open plugin may know a bare host address as device memory, which the host must not touch."""
    asked = 0
    for device in range(DEVICE_TABLE.highest_open + 1):
        if is_open(device) and entry_of(device).operations.memory.validate not in (0, asked):
            asked = entry_of(device).operations.memory.validate
            if call(asked, region, 1, HOST) != DONE:
                return False
    return True


@helper
def _is_host_memory(region: Region) -> bool:
    """A freed device address, or an opaque device's, would pass for the host's and crash the process."""
    name, first, last = region.name, region.span.first, region.span.last
    if region.accessor == HOST and not _is_no_devices_memory(region):
        return False
    if not has_been_readable(first):
        return fail(EINVAL, "%s at %#lx is neither in host memory nor in a live allocation", name, first)
    template = "%s, of %ld bytes at %#lx, ends outside host memory"
    return has_been_readable(last) or fail(EINVAL, template, name, last + 1 - first, first)


@compiled
def validate(regions: Region, count: int) -> bool:
    """Fail unless all of each resolved Region lies in memory of its device's.

    Neighbours with the same accessor go to its plugin in one call, which saves a GPU its context switches.
    """
    start = 0
    if not find_libraries():
        return False
    for number in range(count):
        region = regions[number]
        # In a forked child, the devices of a plan from before the fork have yet to be opened.
        if not (open_device(region.device) and open_device(region.accessor) and _is_in_table(region)):
            return False
        if region.device == HOST and not entry_of(region.accessor).operations.memory.validate:
            region.kind = ORDINARY if gpu_that_may_use(region) == ELSEWHERE else IN_GPU_REACH
        if number + 1 == count or regions[number + 1].accessor != region.accessor:
            accessor = entry_of(region.accessor)
            ask_plugin = accessor.operations.memory.validate
            if ask_plugin and call(ask_plugin, regions[start], number + 1 - start, accessor.ordinal) != DONE:
                return False
            start = number + 1
    for number in range(count):
        if (
            regions[number].is_bare
            and regions[number].device == HOST
            and not _is_host_memory(regions[number])
        ):
            return False
    return True


@helper
def validate_block(builder: BlockBuilder) -> bool:
    return resolve(builder) and validate(builder.regions[0], 2)


@helper
def validate_source(region: Region, name: Text) -> bool:
    """For a Region that is only read, and belongs to no Block. Its device, span and `is_bare` are set."""
    return _resolve_region(region, False, name) and validate(region, 1)


@compiled
def validate_range(device: int, first: int, nbytes: int, is_bare: bool, name: Text) -> bool:
    """Fail unless the device can read these bytes where they are."""
    region = local(Region)
    region.device, region.span.first, region.span.last = device, first, first + nbytes - 1
    region.is_bare = is_bare
    return validate_source(region, name)


@helper
def look_for_pinning(region: Region) -> None:
    """Between two host arrays, `validate` does that only if PyTorch or CuPy may be using the memory."""
    if region.accessor != HOST or library_count():
        return
    for device in range(DEVICE_TABLE.highest_open + 1):
        if is_open(device) and entry_of(device).operations.memory.find_owner:
            is_known = call(entry_of(device).operations.memory.find_owner, region.span.first) != ELSEWHERE
            region.kind = IN_GPU_REACH if is_known else ORDINARY
            return


@helper
def lies_with(region: Region, previous: Region) -> bool:
    """Whether two Regions of one device, which were validated one after the other, are in one allocation."""
    if entry_of(region.accessor).operations.memory.validate:
        return region.continues != 0
    return previous.span.first <= region.span.first and region.span.last < end_in_table(
        region.space, previous.span.first
    )
