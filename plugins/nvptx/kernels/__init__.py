"""The GPU's kernels, written in Python and turned into PTX by llvmlite.

The optional ones have numbers, and come in groups. A group is loaded when a copy first wants it, since most
programs never do, and would wait in vain. After the bytewise groups, each Conversion has three of its own.
"""

import functools

from offload.conversion.table import CONVERSION_COUNT, formats_of
from offload.native import helper
from offload.transfer.layouts import Layout, conversion_of

from .axes import UNITS
from .channels import CHANNEL_FORMS, channel_kernels
from .emitter import Kernel
from .moves import CONVERTING_UNITS, ONE_ITEM, WORD_OF_ITEMS, move_of
from .pages import page_kernels
from .rows import FILL_KERNEL, ROW_UNITS, ROWS_KERNEL, SINGLE_BLOCK_KERNELS, TRICKLE_KERNELS, rows_kernel
from .tiles import TILE_FORMS, tile_kernels

_TRANSPOSING_KERNELS = TILE_FORMS + CHANNEL_FORMS  # the most in a group
_FIRST_PAGE_KERNEL = len(UNITS) * _TRANSPOSING_KERNELS
_BYTEWISE_KERNELS = _FIRST_PAGE_KERNEL + 1 + len(ROW_UNITS)

# Among a Conversion's kernels, the first is `rows`.
_PAGES_AT, _TILES_AT = 1, 2 + len(CONVERTING_UNITS)
_KERNELS_IN_A_CONVERSION = _TILES_AT + _TRANSPOSING_KERNELS
OPTIONAL_KERNEL_COUNT = _BYTEWISE_KERNELS + CONVERSION_COUNT * _KERNELS_IN_A_CONVERSION


@helper
def converting_rows_kernel(layout: Layout) -> int:
    return _BYTEWISE_KERNELS + conversion_of(layout).number * _KERNELS_IN_A_CONVERSION


@helper
def page_group(layout: Layout) -> int:
    """The number of its first kernel, which checks an index."""
    return converting_rows_kernel(layout) + _PAGES_AT if layout.conversion else _FIRST_PAGE_KERNEL


@helper
def page_kernel(layout: Layout, unit: int) -> int:
    if layout.conversion:
        return page_group(layout) + 1 + unit - WORD_OF_ITEMS
    number = _FIRST_PAGE_KERNEL
    for each in ROW_UNITS:
        number += each <= unit
    return number


@helper
def transposing_group(layout: Layout, unit_bits: int) -> int:
    return (
        converting_rows_kernel(layout) + _TILES_AT if layout.conversion else unit_bits * _TRANSPOSING_KERNELS
    )


@functools.cache
def group_at(first: int) -> list[Kernel]:
    """The group that starts with this number."""
    if first == _FIRST_PAGE_KERNEL:
        return page_kernels(ROW_UNITS, None)
    if first < _FIRST_PAGE_KERNEL:
        item, word = move_of(UNITS[first // _TRANSPOSING_KERNELS]), move_of(UNITS[-1])
    else:
        number, place = divmod(first - _BYTEWISE_KERNELS, _KERNELS_IN_A_CONVERSION)
        formats = formats_of(number)
        if place < _TILES_AT:
            return (
                page_kernels(CONVERTING_UNITS, formats) if place else [rows_kernel(CONVERTING_UNITS, formats)]
            )
        item, word = move_of(ONE_ITEM, formats), move_of(WORD_OF_ITEMS, formats)
    return tile_kernels(item) + channel_kernels(item, word)


__all__ = [
    "FILL_KERNEL",
    "OPTIONAL_KERNEL_COUNT",
    "ROWS_KERNEL",
    "SINGLE_BLOCK_KERNELS",
    "TRICKLE_KERNELS",
    "converting_rows_kernel",
    "group_at",
    "page_group",
    "page_kernel",
    "transposing_group",
]
