"""Kernels between an image's interleaved channels and its planes, as in HWC to CHW.

A thread takes as many pixels as fill one word of each plane, and shuffles them in its registers. So every
access is a whole word, where a tile's would be a single item.
"""

import ctypes
import functools

from offload.native import helper

from .axes import THREADS, UNITS, unravel
from .emitter import Emitter, Kernel
from .tiles import TileShape

CHANNEL_WORD = UNITS[-1]
FEWEST_CHANNELS, MOST_CHANNELS = 2, 4


@helper
def has_channel_kernels(unit: int, is_to_planes: bool) -> bool:
    """Tiles are as quick for wider items. They win sooner towards pixels, where these stores lie apart."""
    return unit <= (4 if is_to_planes else 1)


@helper
def channel_form(channels: int, is_to_planes: bool) -> int:
    """A kernel's place among those of its unit."""
    return channels - FEWEST_CHANNELS + (0 if is_to_planes else MOST_CHANNELS + 1 - FEWEST_CHANNELS)


def _shuffle(k: Emitter, *, unit: int, channels: int, is_to_planes: bool) -> None:
    """In the TileShape, threads count through `axes`, and `across` leads from one word to the next."""
    shape, pixels = k.parameter(TileShape), CHANNEL_WORD // unit
    surplus, dst, src = unravel(k, shape, k.thread_block_x * THREADS + k.thread, shape.dst, shape.src)
    exists, groups = surplus < 1, channels if is_to_planes else pixels
    words = [k.load(src + n * shape.across.src_stride, CHANNEL_WORD, only_if=exists) for n in range(channels)]
    items = [item for word in words for item in k.split(word, unit)]
    shuffled = [item for first in range(groups) for item in items[first::groups]]
    for n in range(channels):
        word = k.assemble(shuffled[n * pixels : (n + 1) * pixels])
        k.store(dst + n * shape.across.dst_stride, CHANNEL_WORD, word, only_if=exists)


CHANNEL_KERNELS = {
    unit: [
        Kernel(
            f"{'planes' if is_to_planes else 'pixels'}_{unit}x{channels}",
            functools.partial(_shuffle, unit=unit, channels=channels, is_to_planes=is_to_planes),
            parameter_bytes=ctypes.sizeof(TileShape),
        )
        for is_to_planes in (True, False)
        for channels in range(FEWEST_CHANNELS, MOST_CHANNELS + 1)
        if has_channel_kernels(unit, is_to_planes)
    ]
    for unit in UNITS
}
