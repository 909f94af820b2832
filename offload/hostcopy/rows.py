"""The host's innermost loops, which copy a `Plane` of rows on one thread."""

from typing import Annotated

from ..native import (
    Struct,
    address_of,
    compiled,
    helper,
    inline,
    local,
    move_bytes,
    pick_items,
    prefetch,
    prefetch_far,
    prefetch_to_write,
    stream_line,
    transpose_square,
)
from ..transfer.layouts import Axis
from .tuning import HOST_TUNING

_LINE = 64  # bytes in a cache line
_PICKED = 32  # items that one vector shuffle gathers
_LONGEST_RUN = 16 << 10  # of a pattern that is being repeated; it stays in the innermost cache


class Plane(Struct):
    """Rows of `width` bytes, repeated along two axes."""

    width: int
    inner: Axis
    outer: Axis
    streaming: bool  # the destination is too large to stay in the cache, so stores may as well bypass it
    write_ahead: int  # how far ahead to prefetch the destination


@inline
def _copy_short_rows(dst: int, src: int, plane: Plane, unit: int) -> None:
    """Copy rows of `unit` to `2 * unit` bytes, each by one move of constant size or by two that overlap."""
    count, dst_pitch, src_pitch = plane.inner.extent, plane.inner.dst_stride, plane.inner.src_stride
    tail = plane.width - unit if unit > 1 else 0
    for line in range(plane.outer.extent):
        to, start = dst + line * plane.outer.dst_stride, src + line * plane.outer.src_stride
        for _ in range(count):
            move_bytes(to, start, unit)
            if tail:
                move_bytes(to + tail, start + tail, unit)
            to += dst_pitch
            start += src_pitch


@inline
def move_ends(dst: int, src: int, width: int, unit: int) -> None:
    move_bytes(dst, src, unit)
    move_bytes(dst + width - unit, src + width - unit, unit)


@inline
def _pack_odd_rows(dst: int, src: int, plane: Plane, unit: int) -> None:
    """Copy rows of between `unit` and `2 * unit` bytes into adjacent places, by one move of `2 * unit` each.

    The next row overwrites the surplus. The last row has no next one, so it is copied exactly.
    """
    width, src_pitch = plane.width, plane.inner.src_stride
    for line in range(plane.outer.extent):
        to, start = dst + line * plane.outer.dst_stride, src + line * plane.outer.src_stride
        for _ in range(plane.inner.extent - 1):
            move_bytes(to, start, 2 * unit)
            to += width
            start += src_pitch
        move_ends(to, start, width, unit)


@helper
def _copy_sparse_rows(dst: int, src: int, plane: Plane) -> None:
    """Copy short rows that are so far apart that every store misses the cache.

    Beside that wait the branches on the width cost nothing, so one loop serves all widths.
    """
    count, dst_pitch, src_pitch = plane.inner.extent, plane.inner.dst_stride, plane.inner.src_stride
    ahead = HOST_TUNING.prefetch_rows
    for line in range(plane.outer.extent):
        to, start = dst + line * plane.outer.dst_stride, src + line * plane.outer.src_stride
        for _ in range(count):
            prefetch_to_write(to + ahead * dst_pitch)
            prefetch(start + ahead * src_pitch)
            width = plane.width  # read inside the loop, or LLVM would compile a whole loop for each branch
            if width < 2:
                move_bytes(to, start, 1)
            elif width < 4:
                move_ends(to, start, width, 2)
            elif width < 8:
                move_ends(to, start, width, 4)
            elif width < 16:
                move_ends(to, start, width, 8)
            elif width < 32:
                move_ends(to, start, width, 16)
            else:
                move_ends(to, start, width, 32)
            to += dst_pitch
            start += src_pitch


@helper
def _can_pick(plane: Plane) -> bool:
    """Whether vector shuffles can gather the rows: an image's channel, every other sample, a reversed run."""
    width, pitch = plane.width, plane.inner.src_stride
    is_listed = pitch == -width or (width < pitch <= 4 and pitch % width == 0)
    return width <= 2 and plane.inner.dst_stride == width and plane.inner.extent > _PICKED and is_listed


@helper
def _pick_rows(dst: int, src: int, plane: Plane) -> None:
    """A shuffle also reads the gap after its last item, which may not be ours. So the last row goes alone."""
    width, pitch, last = plane.width, plane.inner.src_stride, plane.inner.extent - 1
    for line in range(plane.outer.extent):
        line_dst, line_src = dst + line * plane.outer.dst_stride, src + line * plane.outer.src_stride
        for first in range(0, last, _PICKED):
            row = min(first, last - _PICKED)
            to, start = line_dst + row * width, line_src + row * pitch
            if pitch == -1:
                pick_items(to, start, 1, -1, _PICKED)
            elif pitch == -2:
                pick_items(to, start, 2, -1, _PICKED)
            elif width == 2:
                pick_items(to, start, 2, 2, _PICKED)
            elif pitch == 2:
                pick_items(to, start, 1, 2, _PICKED)
            elif pitch == 3:
                pick_items(to, start, 1, 3, _PICKED)
            else:
                pick_items(to, start, 1, 4, _PICKED)
        move_bytes(line_dst + last * width, line_src + last * pitch, width)


@helper
def prefetch_distance(distance: int, pitch: int, width: int) -> int:
    """How far ahead to prefetch: along the row if it is long, else some rows on."""
    return distance if width > 2 * distance else (1 + distance // width) * pitch


@inline
def _copy_lines(dst: int, src: int, width: int, dst_ahead: int, src_ahead: int) -> None:
    for offset in range(0, width, _LINE):
        start = min(offset, width - _LINE)
        prefetch_to_write(dst + dst_ahead + start)
        prefetch(src + src_ahead + start)
        move_bytes(dst + start, src + start, _LINE)


@inline
def _stream_lines(dst: int, src: int, width: int, near: int, far: int) -> None:
    """Write whole cache lines without reading them first, which saves a third of the memory traffic."""
    head, end = -dst % _LINE, width - (dst + width) % _LINE
    move_bytes(dst, src, head)
    for offset in range(head, end, _LINE):
        prefetch_far(src + offset + far)
        prefetch(src + offset + near)
        stream_line(dst + offset, src + offset)
    move_bytes(dst + end, src + end, width - end)


@inline
def _stalls_memcpy(dst: int, src: int) -> bool:
    """On AMD's Zen 3, glibc's takes twenty times as long if dst lies a few bytes further into its page."""
    return 0 < (dst - src) % 4096 < _LINE


@helper
def _copy_long_rows(dst: int, src: int, plane: Plane) -> None:
    width, inner, outer = plane.width, plane.inner, plane.outer
    streams = plane.streaming and width >= HOST_TUNING.streaming_width
    near = HOST_TUNING.streaming_near if streams else HOST_TUNING.prefetch_bytes
    dst_ahead = prefetch_distance(plane.write_ahead, inner.dst_stride, width)
    src_ahead = prefetch_distance(near, inner.src_stride, width)
    far_ahead = prefetch_distance(HOST_TUNING.streaming_far, inner.src_stride, width) if streams else 0
    for line in range(outer.extent):
        to, start = dst + line * outer.dst_stride, src + line * outer.src_stride
        for _ in range(inner.extent):
            if streams:
                prefetch_to_write(to + inner.dst_stride)  # the next row's ends, which are not streamed
                prefetch_to_write(to + inner.dst_stride + width - 1)
                _stream_lines(to, start, width, src_ahead, far_ahead)
            elif width < HOST_TUNING.libc_width or _stalls_memcpy(to, start):
                _copy_lines(to, start, width, dst_ahead, src_ahead)
            else:
                move_bytes(to, start, width)
            to += inner.dst_stride
            start += inner.src_stride


@compiled
def repeat_row(dst: int, src: int, width: int, count: int) -> None:
    """Lay one row side by side, by doubling what is already there."""
    move_bytes(dst, src, width)
    done = run = width
    while done < width * count:
        move_bytes(dst + done, dst, min(run, width * count - done))
        done += run
        if done <= _LONGEST_RUN:
            run = done


class _Run(Struct):
    words: Annotated[list[int], 3 * _LINE // 8]


@helper
def _stream_repeats(dst: int, src: int, width: int, count: int) -> None:
    """`repeat_row` past the cache, for a row that is shorter than a line and a result of several lines."""
    run, nbytes = address_of(local(_Run)), width * count
    repeat_row(run, src, width, _LINE // width + 2)  # so that it has a line's worth from any byte of the row
    head, end = -dst % _LINE, nbytes - (dst + nbytes) % _LINE
    phase, shift = head % width, _LINE % width
    move_bytes(dst, run, head)
    for offset in range(head, end, _LINE):
        stream_line(dst + offset, run + phase)
        phase += shift if phase + shift < width else shift - width
    move_bytes(dst + end, run + phase, nbytes - end)


@inline
def _copy_rows_of(dst: int, src: int, plane: Plane, unit: int) -> None:
    if 1 < unit <= 8 and unit < plane.width == plane.inner.dst_stride <= plane.inner.src_stride < _LINE:
        _pack_odd_rows(dst, src, plane, unit)
    else:
        _copy_short_rows(dst, src, plane, unit)


@compiled
def copy_plane(dst: int, src: int, plane: Plane) -> None:
    width, inner, outer = plane.width, plane.inner, plane.outer
    if inner.src_stride == 0 and inner.dst_stride == width and width < _LINE <= inner.extent:
        for line in range(outer.extent):
            to, start = dst + line * outer.dst_stride, src + line * outer.src_stride
            if plane.streaming and width * inner.extent >= HOST_TUNING.streaming_fill:
                _stream_repeats(to, start, width, inner.extent)
            else:
                repeat_row(to, start, width, inner.extent)
    elif _can_pick(plane):
        _pick_rows(dst, src, plane)
    elif width > _LINE:
        _copy_long_rows(dst, src, plane)
    elif abs(inner.dst_stride) >= _LINE and inner.extent > HOST_TUNING.sparse_rows:
        _copy_sparse_rows(dst, src, plane)
    elif width < 2:
        _copy_rows_of(dst, src, plane, 1)
    elif width < 4:
        _copy_rows_of(dst, src, plane, 2)
    elif width < 8:
        _copy_rows_of(dst, src, plane, 4)
    elif width < 16:
        _copy_rows_of(dst, src, plane, 8)
    elif width < 32:
        _copy_rows_of(dst, src, plane, 16)
    else:
        _copy_rows_of(dst, src, plane, 32)


@helper
def square_side(plane: Plane) -> int:
    """The side of the squares of items in which `transpose_plane` can work; 0 if it cannot."""
    unit = plane.width
    side = 8 if unit == 8 else 16
    length, height = plane.inner.extent, plane.outer.extent
    is_transpose = plane.inner.dst_stride == unit == plane.outer.src_stride and unit in (1, 2, 4, 8)
    if not is_transpose or min(length, height) < side:
        return 0
    # Squares overlap at the edges, and the wider the item, the less they gain to pay for that.
    covered = (length + side - 1 & -side) * (height + side - 1 & -side)
    return side if covered * unit <= 10 * length * height else 0


@compiled
def transpose_plane(dst: int, src: int, plane: Plane) -> None:
    """Transpose square by square. The last one each way overlaps its neighbour, so no edge is left over."""
    unit, side, length, height = plane.width, square_side(plane), plane.inner.extent, plane.outer.extent
    dst_pitch, src_pitch = plane.outer.dst_stride, plane.inner.src_stride
    for top in range(0, height, side):
        for left in range(0, length, side):
            row, column = min(top, height - side), min(left, length - side)
            to, start = dst + row * dst_pitch + column * unit, src + column * src_pitch + row * unit
            for line in range(side):
                prefetch(start + line * src_pitch + 2 * _LINE)
                prefetch_to_write(to + line * dst_pitch + 2 * _LINE)
            if unit == 1:
                transpose_square(to, dst_pitch, start, src_pitch, 1, 16)
            elif unit == 2:
                transpose_square(to, dst_pitch, start, src_pitch, 2, 16)
            elif unit == 4:
                transpose_square(to, dst_pitch, start, src_pitch, 4, 16)
            else:
                transpose_square(to, dst_pitch, start, src_pitch, 8, 8)
