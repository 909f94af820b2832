"""The kinds of memory that the plugin tells apart. `pointers` finds out which a Region is."""

from offload.native import helper
from offload.transfer.blocks import ORDINARY, Block
from offload.transfer.layouts import DST, SRC

# The values of `Region.kind`. Kernels can reach PINNED_IN_PIECES to DEVICE; all below DEVICE is the host's.
PAGEABLE = ORDINARY
CPU_ONLY = 1  # partly pinned, or not mapped here for this use: the driver or a kernel would trip over it
PINNED_IN_PIECES = 2  # by several registrations, and the driver's own copies cannot cross their borders
PINNED = 3
DEVICE = 4  # or managed
DEVICE_UNMAPPED = 5  # another context's, which only the driver's own copies reach


@helper
def farther_kind(block: Block) -> int:
    """The kind of the side that is farther from the GPU, which is what decides a route."""
    return min(block.dst.region.kind, block.src.region.kind)


@helper
def host_side(block: Block) -> int:
    """For a block that crosses the bus."""
    return DST if block.dst.region.kind < DEVICE else SRC


@helper
def crosses_bus(block: Block) -> bool:
    return (block.dst.region.kind < DEVICE) != (block.src.region.kind < DEVICE)
