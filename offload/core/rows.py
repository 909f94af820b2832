"""The host's innermost loops: evenly spaced rows of one width, and transposed squares of items."""

from ..native import compiled, helper, inline, move_bytes, prefetch, stream_line, transpose_square
from .tuning import HOST_TUNING

_LINE = 64
_LIBC_WIDTH = 1024  # from here on, memcpy's call is cheap beside the copy


@inline
def _copy_short_rows(
    dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, count: int, unit: int
) -> None:
    """Rows of `unit` to `2 * unit` bytes, each as one move or as two that overlap."""
    tail = width - unit
    is_sparse = max(abs(dst_pitch), abs(src_pitch)) >= _LINE
    dst_ahead, src_ahead = HOST_TUNING.prefetch_rows * dst_pitch, HOST_TUNING.prefetch_rows * src_pitch
    for _ in range(count):
        if is_sparse:
            prefetch(dst + dst_ahead)
            prefetch(src + src_ahead)
        move_bytes(dst, src, unit)
        if tail:
            move_bytes(dst + tail, src + tail, unit)
        dst += dst_pitch
        src += src_pitch


@helper
def _copy_medium_rows(dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, count: int) -> None:
    # The processor's own prefetcher needs longer runs than these to get going.
    rows_ahead = 1 + HOST_TUNING.prefetch_bytes // width
    dst_ahead, src_ahead = rows_ahead * dst_pitch, rows_ahead * src_pitch
    last = width - _LINE
    for _ in range(count):
        for offset in range(0, width, _LINE):
            start = min(offset, last)
            prefetch(dst + dst_ahead + start)
            prefetch(src + src_ahead + start)
            move_bytes(dst + start, src + start, _LINE)
        dst += dst_pitch
        src += src_pitch


@helper
def _stream_rows(dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, count: int) -> None:
    """Write whole lines without reading them first, which saves a third of the memory traffic."""
    distance = HOST_TUNING.prefetch_bytes
    ahead = distance if width > 2 * distance else (1 + distance // width) * src_pitch
    for _ in range(count):
        head = -dst % _LINE
        end = width - (dst + width) % _LINE
        prefetch(dst + dst_pitch)
        prefetch(dst + dst_pitch + width - 1)
        move_bytes(dst, src, head)
        for offset in range(head, end, _LINE):
            prefetch(src + offset + ahead)
            stream_line(dst + offset, src + offset)
        move_bytes(dst + end, src + end, width - end)
        dst += dst_pitch
        src += src_pitch


@helper
def _repeat(dst: int, src: int, width: int, count: int) -> None:
    """Fill adjacent rows from one, by doubling what is already there while that stays in the cache."""
    move_bytes(dst, src, width)
    done = run = width
    while done < width * count:
        move_bytes(dst + done, dst, min(run, width * count - done))
        done += run
        if done <= 1 << 14:
            run = done


@compiled
def copy_rows(
    dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, count: int, streaming: bool
) -> None:
    """`streaming` says that the destination would not stay in the cache anyway."""
    if src_pitch == 0 and dst_pitch == width and width < _LINE <= count:
        _repeat(dst, src, width, count)
    elif width < 2:
        _copy_short_rows(dst, dst_pitch, src, src_pitch, 1, count, 1)
    elif width < 4:
        _copy_short_rows(dst, dst_pitch, src, src_pitch, width, count, 2)
    elif width < 8:
        _copy_short_rows(dst, dst_pitch, src, src_pitch, width, count, 4)
    elif width < 16:
        _copy_short_rows(dst, dst_pitch, src, src_pitch, width, count, 8)
    elif width < 32:
        _copy_short_rows(dst, dst_pitch, src, src_pitch, width, count, 16)
    elif width <= _LINE:
        _copy_short_rows(dst, dst_pitch, src, src_pitch, width, count, 32)
    elif streaming and width >= HOST_TUNING.streaming_width:
        _stream_rows(dst, dst_pitch, src, src_pitch, width, count)
    elif width < _LIBC_WIDTH:
        _copy_medium_rows(dst, dst_pitch, src, src_pitch, width, count)
    else:
        for row in range(count):
            move_bytes(dst + row * dst_pitch, src + row * src_pitch, width)


@helper
def square_side(unit: int) -> int:
    """How many items each way `transpose_squares` takes at a time; 0 if it cannot take such items."""
    if unit in (1, 2, 4):
        return 16
    return 8 if unit == 8 else 0


@compiled
def transpose_squares(dst: int, dst_pitch: int, src: int, src_pitch: int, unit: int, count: int) -> None:
    """Write `count` adjacent squares, which the source holds transposed and one below another."""
    side = square_side(unit)
    for _ in range(count):
        for line in range(side):
            prefetch(src + line * src_pitch + 2 * _LINE)
            prefetch(dst + line * dst_pitch + 2 * _LINE)
        if unit == 1:
            transpose_square(dst, dst_pitch, src, src_pitch, 1, 16)
        elif unit == 2:
            transpose_square(dst, dst_pitch, src, src_pitch, 2, 16)
        elif unit == 4:
            transpose_square(dst, dst_pitch, src, src_pitch, 4, 16)
        else:
            transpose_square(dst, dst_pitch, src, src_pitch, 8, 8)
        dst += side * unit
        src += side * src_pitch
