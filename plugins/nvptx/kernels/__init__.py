"""The GPU's kernels, written in Python and turned into PTX by llvmlite."""

from .rows import FILL_KERNEL, PAGES_KERNEL, ROWS_KERNEL, SINGLE_BLOCK_KERNELS, TRICKLE_KERNELS
from .tiles import TILE_KERNELS

# Loaded when a copy first wants them. Most programs never do, and would wait for them in vain.
OPTIONAL_KERNELS = (*TILE_KERNELS, PAGES_KERNEL)
PAGES_KERNEL_NUMBER = OPTIONAL_KERNELS.index(PAGES_KERNEL)

__all__ = [
    "FILL_KERNEL",
    "OPTIONAL_KERNELS",
    "PAGES_KERNEL_NUMBER",
    "ROWS_KERNEL",
    "SINGLE_BLOCK_KERNELS",
    "TRICKLE_KERNELS",
]
