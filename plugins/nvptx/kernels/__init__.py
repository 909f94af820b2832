"""The GPU's kernels, written in Python and turned into PTX by llvmlite."""

from .axes import UNITS
from .channels import CHANNEL_KERNELS
from .rows import FILL_KERNEL, PAGES_KERNEL, ROWS_KERNEL, SINGLE_BLOCK_KERNELS, TRICKLE_KERNELS
from .tiles import TILE_KERNELS

# A group is loaded when a copy first wants it. Most programs never do, and would wait in vain.
OPTIONAL_GROUPS = (*(TILE_KERNELS[unit] + CHANNEL_KERNELS[unit] for unit in UNITS), [PAGES_KERNEL])
OPTIONAL_KERNELS = tuple(kernel for group in OPTIONAL_GROUPS for kernel in group)
GROUP_STARTS = tuple(OPTIONAL_KERNELS.index(group[0]) for group in OPTIONAL_GROUPS)
PAGES_KERNEL_NUMBER = OPTIONAL_KERNELS.index(PAGES_KERNEL)

__all__ = [
    "FILL_KERNEL",
    "GROUP_STARTS",
    "OPTIONAL_GROUPS",
    "OPTIONAL_KERNELS",
    "PAGES_KERNEL_NUMBER",
    "ROWS_KERNEL",
    "SINGLE_BLOCK_KERNELS",
    "TRICKLE_KERNELS",
]
