"""Converting a chunk on one thread.

A Conversion's loop takes only adjacent items. So where the rows are short, the bytewise loops first gather a
small piece into a buffer, and if need be scatter the results from another. Both stay in the cache.
"""

from typing import Annotated

from ..conversion.table import ITEMS_PER_STEP
from ..native import Struct, address_of, call, compiled, helper, local, prefetch
from ..transfer.blocks import Block
from ..transfer.builder import BlockBuilder
from ..transfer.chunks import Split, limit_for_both, plan_split, take_chunk, via_buffer
from ..transfer.layouts import DST, SRC, Axis, Conversion, conversion_of, row_bytes, row_length
from ..transfer.walk import Walk, advance, read_axis, start_walk
from .mover import CONVERTER, move_chunk
from .tuning import HOST_TUNING

_LINE = 64  # bytes in a cache line
_BUFFER_BYTES = 32 << 10


class _Buffer(Struct):
    words: Annotated[list[int], _BUFFER_BYTES // 8]


@helper
def _convert_run(conversion: Conversion, dst: int, src: int, first: int, end: int, loop: int) -> None:
    call(loop, dst + first * conversion.dst_size, src + first * conversion.src_size, end - first)


@helper
def _stream_row(conversion: Conversion, dst: int, src: int, length: int) -> None:
    """The items at the ends share their cache lines with other bytes, and so take ordinary stores."""
    head = -dst % _LINE // conversion.dst_size
    end = head + (length - head & -max(ITEMS_PER_STEP, _LINE // conversion.dst_size))
    if head:
        _convert_run(conversion, dst, src, 0, max(head, ITEMS_PER_STEP), conversion.loop)
    _convert_run(conversion, dst, src, head, end, conversion.streaming_loop)
    if end < length:
        _convert_run(conversion, dst, src, min(end, length - ITEMS_PER_STEP), length, conversion.loop)


@compiled
def _convert_rows(block: Block, streaming: bool) -> None:
    conversion, length, walk, rows = (
        conversion_of(block.layout),
        row_length(block.layout),
        local(Walk),
        local(Axis),
    )
    streams = streaming and row_bytes(block.layout) >= HOST_TUNING.converted_streaming_width
    start_walk(walk, block, 2)
    read_axis(rows, block.layout, walk, 1)
    while True:
        for row in range(rows.extent):
            dst, src = walk.dst + row * rows.dst_stride, walk.src + row * rows.src_stride
            prefetch(src + 2 * rows.src_stride)
            if streams and dst & conversion.dst_size - 1 == 0:
                _stream_row(conversion, dst, src, length)
            else:
                call(conversion.loop, dst, src, length)
        if not advance(walk, block):
            break


@compiled
def _convert_chunk(chunk: BlockBuilder, streaming: bool) -> None:
    block, gathered, converted = chunk.block, address_of(local(_Buffer)), address_of(local(_Buffer))
    if row_length(chunk.layout) >= ITEMS_PER_STEP:
        _convert_rows(block, streaming)
        return
    split, piece, leg, rest = local(Split), local(BlockBuilder), local(BlockBuilder), local(BlockBuilder)
    plan_split(split, block, DST, limit_for_both(chunk.layout, _BUFFER_BYTES))
    for number in range(split.count):
        take_chunk(piece, block, split, number)
        via_buffer(leg, rest, piece.block, block.dst.region, gathered, SRC)
        move_chunk(leg, False, False)
        if row_length(rest.layout) >= ITEMS_PER_STEP:
            _convert_rows(rest.block, streaming)
        else:
            via_buffer(leg, piece, rest.block, block.dst.region, converted, DST)
            length = max(row_length(leg.layout), ITEMS_PER_STEP)  # the surplus stays in the buffer
            call(conversion_of(leg.layout).loop, leg.block.dst.address, leg.block.src.address, length)
            move_chunk(piece, streaming, False)


def load_converter() -> None:
    """Whoever makes converting Blocks calls it."""
    CONVERTER.convert_chunk = address_of(_convert_chunk)
