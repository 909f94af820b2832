"""Kernels between an image's interleaved channels and its planes, as in HWC to CHW.

A thread takes as many pixels as fill one word of each plane, and shuffles them in its registers. So every
access is a whole word, where a tile's would be a single item.
"""

import ctypes
import functools

from offload.native import helper

from .axes import THREADS, UNITS, unravel
from .emitter import Emitter, Kernel
from .moves import Move, kernel_name
from .tiles import TileShape

CHANNEL_WORD = UNITS[-1]  # on the side with the wider items
FEWEST_CHANNELS, MOST_CHANNELS = 2, 4
CHANNEL_FORMS = 2 * (MOST_CHANNELS + 1 - FEWEST_CHANNELS)


@helper
def has_channel_kernels(unit: int, is_to_planes: bool) -> bool:
    """Tiles are as quick for wider items. They win sooner towards pixels, where these stores lie apart."""
    return unit <= (4 if is_to_planes else 1)


@helper
def channel_form(channels: int, is_to_planes: bool) -> int:
    """A kernel's place among those of its unit."""
    return channels - FEWEST_CHANNELS + (0 if is_to_planes else CHANNEL_FORMS // 2)


def _shuffle(k: Emitter, *, word: Move, unit: int, channels: int, is_to_planes: bool) -> None:
    """In the TileShape, threads count through `axes`, and `across` leads from one word to the next."""
    shape, pixels = k.parameter(TileShape), word.src_bytes // unit
    surplus, dst, src = unravel(k, shape, k.thread_block_x * THREADS + k.thread, shape.dst, shape.src)
    exists, groups = surplus < 1, channels if is_to_planes else pixels
    words = [word.load(k, src + n * shape.across.src_stride, exists) for n in range(channels)]
    items = [item for each in words for item in k.split(each, unit)]
    shuffled = [item for first in range(groups) for item in items[first::groups]]
    for n in range(channels):
        word.store(
            k, dst + n * shape.across.dst_stride, k.assemble(shuffled[n * pixels : (n + 1) * pixels]), exists
        )


def channel_kernels(item: Move, word: Move) -> list[Kernel]:
    unit = item.src_bytes
    return [
        Kernel(
            kernel_name(f"{'planes' if is_to_planes else 'pixels'}_{unit}x{channels}", item.formats),
            functools.partial(_shuffle, word=word, unit=unit, channels=channels, is_to_planes=is_to_planes),
            parameter_bytes=ctypes.sizeof(TileShape),
        )
        for is_to_planes in (True, False)
        for channels in range(FEWEST_CHANNELS, MOST_CHANNELS + 1)
        if has_channel_kernels(item.wider_bytes, is_to_planes)
    ]
