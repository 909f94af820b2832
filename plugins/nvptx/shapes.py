"""Laying a block out over a kernel's threads."""

from offload.core.boxes import ceil_div
from offload.core.transfer import (
    Transfer,
    byte_count,
    cross_axis,
    first_byte,
    is_paged,
    normalise,
    regular_rank,
    repeats_pattern,
    swap_axes,
)
from offload.native import address_of, compiled, helper, move_bytes

from .kernels.axes import THREADS, UNITS, Axis
from .kernels.rows import (
    FILL_WORD,
    SKEWED,
    SKEWED_WORD,
    FillBlock,
    PagedBlock,
    RowShape,
    most_repeats,
)
from .kernels.tiles import TILE_FORMS, TileShape, tile_along, tile_items
from .pointers import DEVICE, PINNED
from .tuning import TUNING


@helper
def _aligned_unit(transfer: Transfer) -> int:
    """The widest access that every row's start and length allow."""
    bits = UNITS[-1] | transfer.extent[0] | first_byte(transfer.dst) | first_byte(transfer.src)
    for axis in range(1, transfer.rank):
        bits |= transfer.dst.stride[axis] | transfer.src.stride[axis]
    return bits & -bits


@compiled
def unit_for(transfer: Transfer) -> int:
    unit = _aligned_unit(transfer)
    return SKEWED if unit < TUNING.skewed_below_unit and transfer.extent[0] >= TUNING.skewed_width else unit


@helper
def should_trickle(box: Transfer) -> bool:
    is_across_bus = PINNED <= min(box.dst.memory, box.src.memory) < DEVICE
    return (
        box.is_queued != 0 and is_across_bus and not is_paged(box) and byte_count(box) >= TUNING.trickle_bytes
    )


@helper
def _ceil_log2(number: int) -> int:
    bits = 0
    while 1 << bits < number:
        bits += 1
    return bits


@compiled
def _set_axis(axis: Axis, extent: int, dst_stride: int, src_stride: int) -> None:
    axis.extent, axis.dst_stride, axis.src_stride = extent, dst_stride, src_stride
    axis.shift = 31 + _ceil_log2(extent)
    axis.magic = ceil_div(1 << axis.shift, extent)


@helper
def _take_axis(axis: Axis, box: Transfer, number: int, step: int = 1) -> None:
    _set_axis(
        axis, ceil_div(box.extent[number], step), step * box.dst.stride[number], step * box.src.stride[number]
    )


@compiled
def _spread_rows(shape: RowShape, box: Transfer) -> None:
    """Complete a shape whose unit and first axis are set.

    Threads repeat along the outermost axis; or, in a transposing copy, where their reads are neighbours.
    """
    shape.width, shape.rank = box.extent[0], regular_rank(box) - 1
    cross = cross_axis(box, box.src)
    if cross:
        swap_axes(box, cross, shape.rank)
    for number in range(1, shape.rank):
        _take_axis(shape.axes[number], box, number)
    row = shape.axes[0]
    if shape.rank:
        _take_axis(shape.repeated, box, shape.rank)
    elif shape.unit == SKEWED:  # its threads must know their place in the row
        shape.rank = 1
        _set_axis(shape.repeated, 1, 0, 0)
    else:
        _set_axis(shape.repeated, row.extent, row.dst_stride, row.src_stride)

    inner = 1
    for number in range(shape.rank):
        inner *= shape.axes[number].extent
    steps = shape.repeated.extent
    busy_threads = THREADS if should_trickle(box) else TUNING.busy_threads
    shape.repeats = repeats = min(1 + inner * steps // busy_threads, most_repeats(shape.unit))
    # Enough lanes that a group of threads covers adjacent memory at each step.
    shape.lane_bits = _ceil_log2(min(ceil_div(THREADS, inner), ceil_div(steps, repeats)))
    shape.threads = inner * (ceil_div(steps, repeats << shape.lane_bits) << shape.lane_bits)


@helper
def shape_rows(shape: RowShape, box: Transfer) -> None:
    shape.unit = unit = unit_for(box)
    if unit == SKEWED:
        _set_axis(shape.axes[0], ceil_div(box.extent[0] + SKEWED_WORD - 1, SKEWED_WORD), 0, 0)
    else:
        _take_axis(shape.axes[0], box, 0, unit)
    _spread_rows(shape, box)


@helper
def shape_pages(block: PagedBlock, box: Transfer) -> None:
    shape_rows(block.shape, box)
    _set_axis(block.page, block.shape.threads, 0, 0)
    block.threads = block.shape.threads * box.extent[box.rank - 1]


@helper
def shape_fill(block: FillBlock, box: Transfer) -> None:
    """`box` has one source row."""
    period, pattern, room = (
        box.extent[0],
        address_of(block.pattern),
        address_of(block.shape) - address_of(block.pattern),
    )
    for start in range(0, min(period + 3 * 8, room), period):
        move_bytes(pattern + start, first_byte(box.src), min(period, room - start))
    _set_axis(block.period, period, 0, 0)
    if repeats_pattern(box):
        box.src.stride[1] = period  # so that the repeats merge into the row
    normalise(box, box.dst)
    block.dst, block.shape.unit = first_byte(box.dst), FILL_WORD
    overhang = 0 if _aligned_unit(box) == FILL_WORD else FILL_WORD - 1
    _set_axis(block.shape.axes[0], ceil_div(box.extent[0] + overhang, FILL_WORD), 0, FILL_WORD)
    _spread_rows(block.shape, box)


@helper
def _tile_count(unit: int, form: int, along: int, across: int) -> int:
    length = tile_along(unit, form)
    return ceil_div(along, length) * ceil_div(across, tile_items(unit) // length)


@compiled
def _best_form(unit: int, along: int, across: int) -> int:
    """The form that needs the fewest tiles, favouring the squarer ones."""
    best = lowest_cost = 0
    for form in range(TILE_FORMS):
        cost = _tile_count(unit, form, along, across) * (4 + abs(form - TILE_FORMS // 2))
        if form == 0 or cost < lowest_cost:
            best, lowest_cost = form, cost
    return best


@compiled
def first_tile_kernel(transfer: Transfer) -> int:
    """Where the kernels for a transposing copy's items start in OPTIONAL_KERNELS; -1 if none suit it."""
    cross, unit = cross_axis(transfer, transfer.src), transfer.extent[0]
    if (
        not cross
        or is_paged(transfer)
        or byte_count(transfer) < TUNING.tile_bytes
        or _aligned_unit(transfer) != unit
    ):
        return -1
    along, across = transfer.extent[1], transfer.extent[cross]
    covered = _tile_count(unit, _best_form(unit, along, across), along, across) * tile_items(unit)
    return _ceil_log2(unit) * TILE_FORMS if 100 * along * across >= TUNING.tile_percent * covered else -1


@helper
def shape_tiles(shape: TileShape, box: Transfer) -> int:
    """Returns the form of tile."""
    swap_axes(box, 2, cross_axis(box, box.src))
    unit = box.extent[0]
    best = _best_form(unit, box.extent[1], box.extent[2])
    shape.dst, shape.src, shape.rank = first_byte(box.dst), first_byte(box.src), box.rank - 1
    _take_axis(shape.along, box, 1)
    _take_axis(shape.across, box, 2)
    _take_axis(shape.axes[0], box, 2, tile_items(unit) // tile_along(unit, best))
    _take_axis(shape.axes[1], box, 1, tile_along(unit, best))
    for number in range(3, box.rank):
        _take_axis(shape.axes[number - 1], box, number)
    return best
