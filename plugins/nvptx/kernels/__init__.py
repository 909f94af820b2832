"""The GPU's kernels, written in Python and turned into PTX by llvmlite."""

from .axes import UNITS
from .channels import CHANNEL_KERNELS
from .rows import FILL_KERNEL, PAGES_KERNEL, ROWS_KERNEL, SINGLE_BLOCK_KERNELS, TRICKLE_KERNELS
from .tiles import TILE_KERNELS

# Loaded when a copy first wants them. Most programs never do, and would wait for them in vain.
OPTIONAL_KERNELS = (
    *(kernel for unit in UNITS for kernel in TILE_KERNELS[unit] + CHANNEL_KERNELS[unit]),
    PAGES_KERNEL,
)
TRANSPOSING_FORMS = len(TILE_KERNELS[1] + CHANNEL_KERNELS[1])  # those of one unit are loaded together
PAGES_KERNEL_NUMBER = OPTIONAL_KERNELS.index(PAGES_KERNEL)

__all__ = [
    "FILL_KERNEL",
    "OPTIONAL_KERNELS",
    "PAGES_KERNEL_NUMBER",
    "ROWS_KERNEL",
    "SINGLE_BLOCK_KERNELS",
    "TRANSPOSING_FORMS",
    "TRICKLE_KERNELS",
]
