"""Converting a chunk on one thread.

A Conversion's loop takes only adjacent items. So where the rows are short, the bytewise loops first gather a
small piece into a buffer, and if need be scatter the results from another. Both stay in the cache.
"""

from typing import Annotated

from ..conversion.table import ITEMS_PER_STEP
from ..native import Pointer, Struct, address_of, call, compiled, helper, inline, local, prefetch_to_write
from ..transfer.blocks import Block
from ..transfer.builder import BlockBuilder
from ..transfer.chunks import Split, limit_for_both, plan_split, take_chunk, via_buffer
from ..transfer.layouts import DST, SRC, Axis, Conversion, conversion_of, row_bytes, row_length
from ..transfer.walk import Walk, advance, read_axis, start_walk
from .mover import CONVERTER, move_chunk
from .rows import prefetch_distance
from .tuning import HOST_TUNING

_LINE = 64  # bytes in a cache line
_BUFFER_BYTES = 128 << 10


class _Buffer(Struct):
    words: Annotated[list[int], _BUFFER_BYTES // 8]


class _Row(Struct):
    conversion: Pointer[Conversion]
    dst: int
    src: int
    length: int
    dst_ahead: int  # how far to prefetch
    src_ahead: int


@inline
def _convert_run(row: _Row, first: int, end: int, loop: int) -> None:
    dst, src = row.dst + first * row.conversion.dst_size, row.src + first * row.conversion.src_size
    call(loop, dst, src, end - first, row.dst_ahead, row.src_ahead)


@helper
def _stream_row(row: _Row, dst_pitch: int) -> None:
    """The ends share their cache lines with other bytes, and so take ordinary stores.

    Each end needs a whole step of its own, since a line that got both kinds of store would be very slow.
    """
    conversion, length = row.conversion, row.length
    whole_lines = max(ITEMS_PER_STEP, _LINE // conversion.dst_size)
    head = -row.dst % _LINE // conversion.dst_size
    head += whole_lines if 0 < head < ITEMS_PER_STEP else 0
    end = head + (length - head & -whole_lines)
    end -= whole_lines if 0 < length - end < ITEMS_PER_STEP else 0
    prefetch_to_write(row.dst + dst_pitch)
    prefetch_to_write(row.dst + dst_pitch + length * conversion.dst_size - 1)
    _convert_run(row, 0, head, conversion.loop)
    _convert_run(row, head, end, conversion.streaming_loop)
    _convert_run(row, end, length, conversion.loop)


@compiled
def _convert_rows(block: Block, streaming: bool, is_woven: bool) -> None:
    layout, row, walk, rows = block.layout, local(_Row), local(Walk), local(Axis)
    start_walk(walk, block, 2)
    read_axis(rows, layout, walk, 1)
    streams = streaming and row_length(layout) >= HOST_TUNING.streaming_items
    distance = HOST_TUNING.prefetch_bytes
    row.conversion, row.length = conversion_of(layout), row_length(layout)
    row.dst_ahead = (
        0 if streams or is_woven else prefetch_distance(distance, rows.dst_stride, row_bytes(layout))
    )
    row.src_ahead = prefetch_distance(distance, rows.src_stride, row_bytes(layout, SRC))
    while True:
        for number in range(rows.extent):
            row.dst, row.src = walk.dst + number * rows.dst_stride, walk.src + number * rows.src_stride
            if streams and row.dst & row.conversion.dst_size - 1 == 0:
                _stream_row(row, rows.dst_stride)
            else:
                _convert_run(row, 0, row.length, row.conversion.loop)
        if not advance(walk, block):
            break


@compiled
def _convert_chunk(chunk: BlockBuilder, streaming: bool, is_woven: bool) -> None:
    block, gathered, converted = chunk.block, address_of(local(_Buffer)), address_of(local(_Buffer))
    if row_length(chunk.layout) >= ITEMS_PER_STEP:
        _convert_rows(block, streaming, is_woven)
        return
    split, piece, leg, rest = local(Split), local(BlockBuilder), local(BlockBuilder), local(BlockBuilder)
    plan_split(
        split, block, DST, limit_for_both(chunk.layout, min(HOST_TUNING.gathered_piece, _BUFFER_BYTES))
    )
    for number in range(split.count):
        take_chunk(piece, block, split, number)
        via_buffer(leg, rest, piece.block, block.dst.region, gathered, SRC)
        move_chunk(leg, False, False)
        if row_length(rest.layout) >= ITEMS_PER_STEP:
            _convert_rows(rest.block, streaming, is_woven)
        else:
            via_buffer(leg, piece, rest.block, block.dst.region, converted, DST)
            length = max(row_length(leg.layout), ITEMS_PER_STEP)  # the surplus stays in the buffer
            call(conversion_of(leg.layout).loop, leg.block.dst.address, leg.block.src.address, length, 0, 0)
            move_chunk(piece, streaming, is_woven)


def load_converter() -> None:
    """Whoever makes converting Blocks calls it."""
    CONVERTER.convert_chunk = address_of(_convert_chunk)
