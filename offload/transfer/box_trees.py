"""Finding, among n boxes, those that meet a given one, in about log n steps.

A box is a row of words: a number that is the caller's, and then the lowest and the highest coordinate on each
axis. The boxes are sorted by the cells of a grid whose cells have their mean size, so that neighbours in the
order are close in space. Above them stand levels of bounding boxes, each around eight of the level below.
"""

from errno import ENOMEM
from typing import Annotated

from ..core.errors import fail
from ..native import Struct, at, compiled, helper, inline, libc, words
from .layouts import PerAxis, ceil_div
from .sorting import Key, allocate_keys, set_key, sort_keys

NO_BOX = -1
_FAN_OUT = 8
_MOST_LEVELS = 22


class BoxTree(Struct):
    rank: int
    storage: int
    top: int  # the highest level; the boxes themselves are level 0
    counts: Annotated[list[int], _MOST_LEVELS]  # by level
    starts: Annotated[list[int], _MOST_LEVELS]
    leading_axis: int  # the one that the order follows first
    cell_sizes: PerAxis


@inline
def _box_bytes(tree: BoxTree) -> int:
    return 8 + 16 * tree.rank


@inline
def _box(tree: BoxTree, level: int, place: int) -> list[int]:
    return words(tree.starts[level] + place * _box_bytes(tree))


@inline
def box_at(tree: BoxTree, place: int) -> list[int]:
    return _box(tree, 0, place)


@inline
def set_range(box: list[int], axis: int, lowest: int, highest: int) -> None:
    box[1 + 2 * axis], box[2 + 2 * axis] = lowest, highest


@inline
def _lowest(box: list[int], axis: int) -> int:
    return box[1 + 2 * axis]


@inline
def _highest(box: list[int], axis: int) -> int:
    return box[2 + 2 * axis]


@helper
def begin_tree(tree: BoxTree, rank: int, most: int) -> bool:
    """Make room for the caller to fill in so many `box_at`. Afterwards, free its `storage`."""
    tree.rank = rank
    # The boxes as they were given, the same in order, and the levels above.
    tree.storage = tree.starts[0] = libc.allocate_working_memory((3 * most + _MOST_LEVELS) * _box_bytes(tree))
    return tree.storage != 0 or fail(ENOMEM, "cannot allocate host memory to compare %ld blocks", most)


@helper
def _measure_axis(tree: BoxTree, axis: int) -> int:
    """Set the axis's cell size, and return how many cells the boxes span there."""
    lowest, highest, total = _lowest(box_at(tree, 0), axis), _highest(box_at(tree, 0), axis), 0.0
    for place in range(tree.counts[0]):
        box = box_at(tree, place)
        lowest, highest = min(lowest, _lowest(box, axis)), max(highest, _highest(box, axis))
        total += _highest(box, axis) + 1 - _lowest(box, axis)
    tree.cell_sizes[axis] = max(int(total / tree.counts[0]), 1)
    return (highest + 1 - lowest) // tree.cell_sizes[axis]


@helper
def _sort_by_cell(tree: BoxTree, keys: Key, axis: int) -> None:
    for place in range(tree.counts[0]):
        keys[place].value = _lowest(box_at(tree, keys[place].number), axis) // tree.cell_sizes[axis]
    sort_keys(keys, tree.counts[0])


@helper
def _put_in_order(tree: BoxTree, keys: Key) -> None:
    count, most_cells = tree.counts[0], 0
    for axis in range(tree.rank):
        cells = _measure_axis(tree, axis)
        if cells > most_cells:
            tree.leading_axis, most_cells = axis, cells
    for place in range(count):
        set_key(keys[place], 0, place)
    # If one axis has nearly a cell for each box, as for an array's columns, the others cannot help.
    for axis in range(tree.rank if 2 * most_cells < count else 0):
        if axis != tree.leading_axis:
            _sort_by_cell(tree, keys, axis)
    _sort_by_cell(tree, keys, tree.leading_axis)
    for place in range(count):
        ordered, given = box_at(tree, count + place), box_at(tree, keys[place].number)
        for word in range(1 + 2 * tree.rank):
            ordered[word] = given[word]
    tree.starts[0] += count * _box_bytes(tree)


@helper
def _add_level(tree: BoxTree) -> None:
    below = tree.top
    tree.top, tree.counts[below + 1] = below + 1, ceil_div(tree.counts[below], _FAN_OUT)
    tree.starts[tree.top] = tree.starts[below] + tree.counts[below] * _box_bytes(tree)
    for place in range(tree.counts[below]):
        box = _box(tree, below, place)
        bounds = _box(tree, tree.top, place // _FAN_OUT)
        so_far = bounds if place % _FAN_OUT else box
        for axis in range(tree.rank):
            lowest = min(_lowest(so_far, axis), _lowest(box, axis))
            set_range(bounds, axis, lowest, max(_highest(so_far, axis), _highest(box, axis)))


@compiled
def build_tree(tree: BoxTree, count: int) -> bool:
    """Sort the first `count` boxes, at least one, and bound them."""
    keys = allocate_keys(count)
    if not keys:
        return False
    tree.top, tree.counts[0], tree.leading_axis = 0, count, 0
    _put_in_order(tree, at(Key, keys))
    libc.free(keys)
    while tree.counts[tree.top] > _FAN_OUT:
        _add_level(tree)
    return True


@inline
def _meet(tree: BoxTree, one: list[int], other: list[int]) -> bool:
    for axis in range(tree.rank):
        if _highest(one, axis) < _lowest(other, axis) or _highest(other, axis) < _lowest(one, axis):
            return False
    return True


@compiled
def next_meeting(tree: BoxTree, box: list[int], place: int) -> int:
    """The place of the first box from `place` on that meets this one; or NO_BOX."""
    level, leading = 0, tree.leading_axis
    horizon = _highest(box, leading) + tree.cell_sizes[leading]  # all that follows it starts too late
    while True:
        while level < tree.top and place % _FAN_OUT == 0:
            level, place = level + 1, place // _FAN_OUT
        while place < tree.counts[level] and _meet(tree, box, _box(tree, level, place)):
            if level == 0:
                return place
            level, place = level - 1, place * _FAN_OUT
        if place >= tree.counts[level] or _lowest(_box(tree, level, place), leading) >= horizon:
            return NO_BOX
        place += 1
