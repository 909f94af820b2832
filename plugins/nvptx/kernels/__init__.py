"""The GPU's kernels, written in Python and turned into PTX by llvmlite."""

from .rows import FILL_KERNEL, ROWS_KERNEL, SINGLE_BLOCK_KERNELS
from .tiles import TILE_KERNELS

__all__ = ["FILL_KERNEL", "ROWS_KERNEL", "SINGLE_BLOCK_KERNELS", "TILE_KERNELS"]
