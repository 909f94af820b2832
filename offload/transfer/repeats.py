"""Making sure that a Selection writes no page twice, and finding whether it reads one that it writes."""

from errno import EINVAL, ENOMEM

from ..core.errors import fail
from ..native import Word, address_of, compiled, helper, libc, local, long_list, move_bytes, words
from .box_trees import NO_BOX, BoxTree, begin_tree, box_at, build_tree, next_meeting, set_range
from .layouts import DST, SRC
from .position_sets import PositionSet, begin_set, look_up
from .selections import Selection

_NO_REPEAT, _NO_MEMORY = -1, -2
_BYTES_FOR_EACH, _MOST_BYTES = 16, 4 << 20  # within these, a byte for each position of the axis is quickest


@helper
def _is_rising(positions: list[int], count: int) -> bool:
    for row in range(1, count):
        if positions[row] <= positions[row - 1]:
            return False
    return True


@helper
def _are_surely_distinct(positions: list[int], count: int, length: int) -> bool:
    """Mark a byte for each, and count the marks. Unlike a set, that need not read what it has written."""
    word_count = length // 8 + 1
    marks, one = (
        libc.calloc(word_count, 8) if length <= min(_BYTES_FOR_EACH * count, _MOST_BYTES) else 0,
        local(Word),
    )
    if not marks:
        return False
    one.value, marked = 0x0101010101010101, 0
    for row in range(count):
        position = positions[row]
        if 0 <= position < length:
            move_bytes(marks + position, one, 1)
    for number in range(word_count):
        marked += long_list(marks)[number] * 0x0101010101010101 >> 56  # the sum of its bytes
    libc.free(marks)
    return marked == count


@compiled
def _find_repeat(positions: list[int], count: int, length: int) -> int:
    """The first row that repeats an earlier one. Negative positions stand for skipped rows."""
    if _is_rising(positions, count) or _are_surely_distinct(positions, count, length):
        return _NO_REPEAT
    seen = local(PositionSet)
    if not begin_set(seen, count, length):
        return _NO_MEMORY
    storage, slot_bits, row = seen.storage, seen.slot_bits, 0
    while row < count:
        position = positions[row]
        if 0 <= position < length and look_up(storage, slot_bits, position, True):
            break
        row += 1
    libc.free(storage)
    return row if row < count else _NO_REPEAT


@helper
def _first_equal(positions: list[int], row: int) -> int:
    earlier = 0
    while earlier < row and positions[earlier] != positions[row]:
        earlier += 1
    return earlier


@helper
def refuse_repeats(selection: Selection) -> bool:
    """For a listed `dst_index`."""
    positions = words(selection.indices[DST].positions)
    row = _find_repeat(positions, selection.count, selection.indices[DST].limits[0])
    if row < 0:
        return row == _NO_REPEAT
    template = "dst_index names position %ld twice (entries %ld and %ld)"
    return fail(EINVAL, template, positions[row], _first_equal(positions, row), row)


@helper
def _fail_as_overlapping(one: int, other: int) -> bool:
    return fail(
        EINVAL,
        "the rectangles at dst_offsets[%ld] and dst_offsets[%ld] overlap",
        min(one, other),
        max(one, other),
    )


@helper
def _column(selection: Selection, column: int) -> list[int]:
    return words(selection.indices[DST].address + column * selection.indices[DST].column_stride)


@helper
def _add_to_cells(numbers: list[int], column: list[int], count: int, size: int, across: int) -> bool:
    """Number the rectangles along one more axis of a grid; False if they do not lie on one."""
    cells, offsets = long_list(address_of(numbers)), long_list(address_of(column))
    phase, strays, bits = offsets[0] % size, 0, 0
    while 1 << bits < size:
        bits += 1
    for row in range(count if 1 << bits == size else 0):  # a shift is many times as quick as a division
        cells[row], strays = (
            cells[row] * across + (offsets[row] >> bits),
            strays | offsets[row] & size - 1 ^ phase,
        )
    for row in range(0 if 1 << bits == size else count):
        cells[row], strays = cells[row] * across + offsets[row] // size, strays | offsets[row] % size ^ phase
    return strays == 0


@helper
def _number_cells(cells: list[int], selection: Selection) -> int:
    """Returns how many cells the grid has; 0 if there is no grid."""
    length = 1
    for column in range(selection.columns):
        size = selection.volume[column]
        across = (selection.indices[DST].limits[column] - 1) // size + 1
        if not _add_to_cells(cells, _column(selection, column), selection.count, size, across):
            return 0
        length *= across
    return length


@helper
def _refuse_meeting_boxes(tree: BoxTree, selection: Selection) -> bool:
    for row in range(selection.count):
        box_at(tree, row)[0] = row
        for column in range(selection.columns):
            offset = _column(selection, column)[row]
            set_range(box_at(tree, row), column, offset, offset + selection.volume[column] - 1)
    if not build_tree(tree, selection.count):
        return False
    for place in range(selection.count):
        met = next_meeting(tree, box_at(tree, place), place + 1)
        if met != NO_BOX:
            return _fail_as_overlapping(box_at(tree, place)[0], box_at(tree, met)[0])
    return True


@compiled
def refuse_overlapping_rectangles(selection: Selection) -> bool:
    """For widened `dst_offsets` that are in range. Tiles on a grid can only be equal or apart."""
    for column in range(selection.columns):
        if selection.volume[column] == 0:
            return True
    cells = libc.calloc(selection.count, 8)
    if not cells:
        return fail(ENOMEM, "cannot allocate host memory to check %ld rectangles", selection.count)
    length = _number_cells(words(cells), selection)
    if length:
        row = _find_repeat(words(cells), selection.count, length)
        is_clear = row == _NO_REPEAT or (
            row >= 0 and _fail_as_overlapping(_first_equal(words(cells), row), row)
        )
    else:
        tree = local(BoxTree)
        is_clear = begin_tree(tree, selection.columns, selection.count) and _refuse_meeting_boxes(
            tree, selection
        )
        libc.free(tree.storage)
    libc.free(cells)
    return is_clear


@compiled
def are_lists_disjoint(selection: Selection) -> bool:
    """For two checked indices. False is always a safe answer."""
    dst, src, written = selection.indices[DST], selection.indices[SRC], local(PositionSet)
    length = selection.paging.listings[DST].highest + 1
    # Past the end of dst, which has no two pages in one place, a longer src might lie on any of those.
    is_within_dst = (
        dst.positions != 0 and src.positions != 0 and selection.paging.listings[SRC].highest < dst.limits[0]
    )
    if not (is_within_dst and begin_set(written, selection.count, length)):
        return False
    is_met = False
    for side in range(2):
        for row in range(selection.count):
            position = words(selection.indices[side].positions)[row]
            if 0 <= position < length:
                is_met |= look_up(written.storage, written.slot_bits, position, side == DST)
    libc.free(written.storage)
    return not is_met
