"""The GPU's kernels, written in Python and turned into PTX by llvmlite."""

from offload.native import helper

from .axes import UNITS
from .channels import CHANNEL_KERNELS
from .pages import PAGE_KERNELS, PAGE_UNITS
from .rows import FILL_KERNEL, ROWS_KERNEL, SINGLE_BLOCK_KERNELS, TRICKLE_KERNELS
from .tiles import TILE_KERNELS

# A group is loaded when a copy first wants it. Most programs never do, and would wait in vain.
OPTIONAL_GROUPS = (*(TILE_KERNELS[unit] + CHANNEL_KERNELS[unit] for unit in UNITS), PAGE_KERNELS)
OPTIONAL_KERNELS = tuple(kernel for group in OPTIONAL_GROUPS for kernel in group)
GROUP_STARTS = tuple(OPTIONAL_KERNELS.index(group[0]) for group in OPTIONAL_GROUPS)
CHECK_KERNEL_NUMBER = GROUP_STARTS[-1]


@helper
def page_kernel_number(unit: int) -> int:
    number = CHECK_KERNEL_NUMBER
    for each in PAGE_UNITS:
        number += each <= unit
    return number


__all__ = [
    "CHECK_KERNEL_NUMBER",
    "FILL_KERNEL",
    "GROUP_STARTS",
    "OPTIONAL_GROUPS",
    "OPTIONAL_KERNELS",
    "ROWS_KERNEL",
    "SINGLE_BLOCK_KERNELS",
    "TRICKLE_KERNELS",
    "page_kernel_number",
]
