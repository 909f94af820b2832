"""Laying a block out over a kernel's threads. The `shape_` functions reorder their chunk's axes."""

from offload.native import address_of, compiled, copy_struct, helper, move_bytes
from offload.transfer.blocks import (
    Block,
    converts,
    cross_axis,
    is_listed,
    is_paged,
    page_count,
    regular_rank,
    repeats_pattern,
    side_of,
)
from offload.transfer.builder import BlockBuilder, normalise, swap_axes
from offload.transfer.layouts import (
    DST,
    SRC,
    Axis,
    Layout,
    byte_count,
    ceil_div,
    item_size,
    row_bytes,
    row_length,
    stride,
)

from .kernels import transposing_group
from .kernels.axes import THREADS, UNITS, GridAxis
from .kernels.channels import CHANNEL_WORD, FEWEST_CHANNELS, MOST_CHANNELS, channel_form, has_channel_kernels
from .kernels.moves import ONE_ITEM, UNALIGNED_ITEM, WORD_OF_ITEMS
from .kernels.pages import PAGES_PER_THREAD, PagedLaunch
from .kernels.rows import (
    FILL_WORD,
    SKEWED,
    SKEWED_WORD,
    FillBlock,
    RowShape,
    most_repeats,
)
from .kernels.tiles import TILE_FORMS, TileShape, tile_along, tile_items
from .kinds import DEVICE, farther_kind
from .tuning import TUNING


@helper
def _alignment(block: Block, side: int) -> int:
    """The widest access that the start and the length of each of that side's rows allow."""
    bits = UNITS[-1] | row_bytes(block.layout, side) | side_of(block, side).address
    for number in range(1, block.layout.rank):
        positions = block.paging.listings[side].bits if is_listed(block, side, number) else 1
        bits |= stride(block.layout.axes[number], side) * (positions & -positions)
    return bits & -bits


@helper
def _aligned_unit(block: Block) -> int:
    return min(_alignment(block, DST), _alignment(block, SRC))


@helper
def _items_in_a_word(layout: Layout) -> int:
    return UNITS[-1] // max(item_size(layout, DST), item_size(layout, SRC))


@compiled
def unit_for(block: Block) -> int:
    layout = block.layout
    if converts(block):
        items = min(
            _alignment(block, DST) // item_size(layout, DST), _alignment(block, SRC) // item_size(layout, SRC)
        )
        return WORD_OF_ITEMS if items >= _items_in_a_word(layout) else ONE_ITEM if items else UNALIGNED_ITEM
    unit = _aligned_unit(block)
    return SKEWED if unit < TUNING.skewed_below_unit and row_bytes(layout) >= TUNING.skewed_width else unit


@helper
def _ceil_log2(number: int) -> int:
    bits = 0
    while 1 << bits < number:
        bits += 1
    return bits


@compiled
def _set_axis(axis: GridAxis, extent: int, dst_stride: int, src_stride: int) -> None:
    axis.extent, axis.dst_stride, axis.src_stride = extent, dst_stride, src_stride
    axis.shift = 31 + _ceil_log2(extent)
    axis.magic = ceil_div(1 << axis.shift, extent)


@helper
def _take_axis(grid_axis: GridAxis, axis: Axis, step: int = 1) -> None:
    _set_axis(grid_axis, ceil_div(axis.extent, step), step * axis.dst_stride, step * axis.src_stride)


@compiled
def _spread_rows(shape: RowShape, chunk: BlockBuilder, busy_threads: int) -> None:
    """Complete a shape whose unit and first axis are set.

    A thread takes several steps only once `busy_threads` have work. It takes them along the outermost axis;
    or, in a transposing copy, along the one where its reads are neighbours.
    """
    shape.width, shape.rank = row_bytes(chunk.layout), regular_rank(chunk.block) - 1
    cross = cross_axis(chunk.block, SRC)
    if cross:
        swap_axes(chunk, cross, shape.rank)
    for number in range(1, shape.rank):
        _take_axis(shape.axes[number], chunk.layout.axes[number])
    row = shape.axes[0]
    if shape.rank:
        _take_axis(shape.repeated, chunk.layout.axes[shape.rank])
    elif shape.unit == SKEWED:  # its threads must know their place in the row
        shape.rank = 1
        _set_axis(shape.repeated, 1, 0, 0)
    else:
        _set_axis(shape.repeated, row.extent, row.dst_stride, row.src_stride)

    inner = 1
    for number in range(shape.rank):
        inner *= shape.axes[number].extent
    steps = shape.repeated.extent
    shape.repeats = repeats = min(1 + inner * steps // busy_threads, most_repeats(shape.unit))
    # Enough neighbours share the steps that a thread block covers adjacent memory at each of them.
    shape.spacing_bits = _ceil_log2(min(ceil_div(THREADS, inner), ceil_div(steps, repeats)))
    shape.threads = inner * (ceil_div(steps, repeats << shape.spacing_bits) << shape.spacing_bits)


@helper
def _take_row(grid_axis: GridAxis, layout: Layout, unit: int) -> None:
    if unit == SKEWED:
        _set_axis(grid_axis, ceil_div(row_bytes(layout) + SKEWED_WORD - 1, SKEWED_WORD), 0, 0)
    elif layout.conversion:
        _take_axis(grid_axis, layout.axes[0], _items_in_a_word(layout) if unit == WORD_OF_ITEMS else 1)
    else:
        _take_axis(grid_axis, layout.axes[0], unit)


@helper
def shape_rows(shape: RowShape, chunk: BlockBuilder, busy_threads: int) -> None:
    shape.unit = unit_for(chunk.block)
    _take_row(shape.axes[0], chunk.layout, shape.unit)
    _spread_rows(shape, chunk, busy_threads)


@helper
def shape_pages(launch: PagedLaunch, block: Block, unit: int) -> None:
    """Threads count through the block's axes in their order, but for those that they have no need to."""
    layout, threads = block.layout, 1
    launch.pages, launch.width, launch.rank = page_count(block), row_bytes(layout), 0
    for number in range(layout.rank):
        axis = launch.axes[launch.rank]
        if number == 0:
            _take_row(axis, layout, unit)
        elif number == layout.paged_axis:
            _set_axis(axis, ceil_div(launch.pages, PAGES_PER_THREAD), 0, 0)
            _set_axis(launch.inner, threads, 0, 0)
            copy_struct(launch.groups, axis)
        else:
            _take_axis(axis, layout.axes[number])
        threads *= axis.extent
        launch.rank += (
            axis.extent > 1 or unit == SKEWED
        ) and not number == layout.paged_axis == layout.rank - 1
    launch.threads = threads


@helper
def shape_fill(parameter: FillBlock, chunk: BlockBuilder) -> None:
    """The chunk has one source row, which is copied into the parameter."""
    block, period, pattern = chunk.block, row_bytes(chunk.layout), address_of(parameter.pattern)
    room = address_of(parameter.shape) - pattern
    for start in range(0, min(period + 3 * 8, room), period):
        move_bytes(pattern + start, block.src.address, min(period, room - start))
    _set_axis(parameter.period, period, 0, 0)
    if repeats_pattern(block):
        chunk.layout.axes[1].src_stride = period  # so that the repeats merge into the row
    normalise(chunk, DST)
    parameter.dst, parameter.shape.unit = block.dst.address, FILL_WORD
    overhang = 0 if _aligned_unit(block) == FILL_WORD else FILL_WORD - 1
    _set_axis(parameter.shape.axes[0], ceil_div(row_bytes(chunk.layout) + overhang, FILL_WORD), 0, FILL_WORD)
    _spread_rows(parameter.shape, chunk, TUNING.busy_threads)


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


@helper
def _transposed_unit(layout: Layout) -> int:
    """Each row is one item to the transposing kernels, which are shaped for the wider side."""
    return max(row_bytes(layout, DST), row_bytes(layout, SRC))


@helper
def _channel_word(layout: Layout, side: int) -> int:
    return CHANNEL_WORD // _transposed_unit(layout) * row_bytes(layout, side)


@helper
def _are_channels(layout: Layout, channels: Axis, pixels: Axis, interleaved: int) -> bool:
    """Whether one side has these axes as an image's interleaved channels, and the other as its planes."""
    planar = SRC if interleaved == DST else DST
    return (
        has_channel_kernels(_transposed_unit(layout), interleaved == SRC)
        and FEWEST_CHANNELS <= channels.extent <= MOST_CHANNELS
        and stride(channels, interleaved) == row_bytes(layout, interleaved)
        and stride(pixels, planar) == row_bytes(layout, planar)
        and stride(pixels, interleaved) == channels.extent * row_bytes(layout, interleaved)
        and (pixels.extent * row_bytes(layout, planar) | stride(channels, planar))
        % _channel_word(layout, planar)
        == 0
    )


@helper
def _interleaved_side(block: Block, cross: int) -> int:
    """For a transposing copy that suits the channel kernels; else -1."""
    layout, axes = block.layout, block.layout.axes
    for side in range(2):
        bits = side_of(block, side).address
        for number in range(2, layout.rank):
            bits |= 0 if number == cross else stride(axes[number], side)
        # Neighbouring threads' words are not adjacent, which only the GPU's own memory takes well.
        if bits % _channel_word(layout, side) or farther_kind(block) < DEVICE:
            return -1
    if _are_channels(layout, axes[cross], axes[1], SRC):
        return SRC
    return DST if _are_channels(layout, axes[1], axes[cross], DST) else -1


@helper
def _has_rows_of_one_unit(block: Block) -> bool:
    if converts(block):
        return row_length(block.layout) == 1 and unit_for(block) != UNALIGNED_ITEM
    return _aligned_unit(block) == row_bytes(block.layout)


@compiled
def first_tile_kernel(block: Block) -> int:
    """The number of the first optional kernel for a transposing copy's items; -1 if none suit it."""
    layout, cross, unit = block.layout, cross_axis(block, SRC), _transposed_unit(block.layout)
    if (
        not cross
        or is_paged(block)
        or byte_count(layout) < TUNING.tile_bytes
        or not _has_rows_of_one_unit(block)
    ):
        return -1
    along, across = layout.axes[1].extent, layout.axes[cross].extent
    covered = _tile_count(unit, _best_form(unit, along, across), along, across) * tile_items(unit)
    is_full = 100 * along * across >= TUNING.tile_percent * covered
    return (
        transposing_group(layout, _ceil_log2(unit)) if is_full or _interleaved_side(block, cross) >= 0 else -1
    )


@helper
def _shape_channels(shape: TileShape, chunk: BlockBuilder, interleaved: int) -> int:
    layout, axes, is_to_planes = chunk.layout, chunk.layout.axes, interleaved == SRC
    channels, pixels = (axes[2], axes[1]) if is_to_planes else (axes[1], axes[2])
    dst_step = channels.dst_stride if is_to_planes else _channel_word(layout, DST)
    src_step = _channel_word(layout, SRC) if is_to_planes else channels.src_stride
    _set_axis(shape.across, channels.extent, dst_step, src_step)
    _take_axis(shape.axes[0], pixels, CHANNEL_WORD // _transposed_unit(layout))
    _set_axis(shape.axes[1], 1, 0, 0)
    return TILE_FORMS + channel_form(channels.extent, is_to_planes)


@helper
def shape_tiles(shape: TileShape, chunk: BlockBuilder) -> int:
    """Returns the kernel's form: a tile's, or from TILE_FORMS on, a channel kernel's."""
    swap_axes(chunk, 2, cross_axis(chunk.block, SRC))
    axes, unit = chunk.layout.axes, _transposed_unit(chunk.layout)
    shape.dst, shape.src, shape.rank = chunk.block.dst.address, chunk.block.src.address, chunk.layout.rank - 1
    for number in range(3, chunk.layout.rank):
        _take_axis(shape.axes[number - 1], axes[number])
    interleaved = _interleaved_side(chunk.block, 2)
    if interleaved >= 0:
        return _shape_channels(shape, chunk, interleaved)
    best = _best_form(unit, axes[1].extent, axes[2].extent)
    _take_axis(shape.along, axes[1])
    _take_axis(shape.across, axes[2])
    _take_axis(shape.axes[0], axes[2], tile_items(unit) // tile_along(unit, best))
    _take_axis(shape.axes[1], axes[1], tile_along(unit, best))
    return best
