"""Finding two Blocks of a batch whose result would depend on which is copied first, in about n log n steps.

Only sides whose spans meet can conflict, and in address order those form *clusters*. But all the columns of
an array are one cluster. What tells them apart is their addresses modulo the array's pitch. So in a large
cluster each side becomes a box, with one axis for its span and one for each pitch that is common there. Sides
that share a byte meet on every axis, and only those whose boxes meet get the exact test.

A side goes by the number of its Region: 2n is the destination of block n, and 2n + 1 its source.
"""

from errno import EINVAL
from typing import Annotated

from ..core.errors import fail
from ..native import Pointer, Struct, Text, address_of, compiled, helper, libc, local, size_of
from .batches import Batch, sorted_region
from .blocks import Block, Region, highest_step, lowest_step
from .box_trees import NO_BOX, BoxTree, begin_tree, box_at, build_tree, next_meeting, set_range
from .layouts import DST, SRC, are_equal, greatest_common_divisor, row_bytes, stride
from .overlap import may_disagree, may_overlap
from .sorting import Key, prefetch_ahead

_FEW_SIDES = 8  # so many are quicker to compare in pairs
_MOST_PITCHES = 7
_SAMPLES = 16


class _Cluster(Struct):
    batch: Pointer[Batch]
    noun: Text
    sides: Pointer[Key]
    count: int
    pitch_count: int
    pitches: Annotated[list[int], _MOST_PITCHES]


class _Box(Struct):
    words: Annotated[list[int], 3 + 2 * _MOST_PITCHES]


@helper
def _is_repeat(one: Block, other: Block) -> bool:
    return (
        one.dst.address == other.dst.address
        and one.src.address == other.src.address
        and one.src.region.space == other.src.region.space
        and are_equal(one.layout, other.layout)
    )


@compiled
def _are_compatible(cluster: _Cluster, one: int, other: int) -> bool:
    """Fail if these two sides conflict."""
    if one % 2 == SRC:
        one, other = other, one
    if one % 2 == SRC or one // 2 == other // 2:
        return True
    writer, second = cluster.batch.blocks[one // 2], cluster.batch.blocks[other // 2]
    if other % 2 == SRC:
        return not may_overlap(writer, DST, second, SRC) or fail(
            EINVAL,
            "the destination of %s %ld overlaps the source of %s %ld; "
            "they run in no fixed order, so copy them separately",
            cluster.noun,
            writer.dst.region.pair,
            cluster.noun,
            second.src.region.pair,
        )
    return (
        _is_repeat(writer, second)
        or not may_disagree(writer, second)
        or fail(
            EINVAL,
            "the destination of %s %ld overlaps the destination, with other source bytes, of %s %ld",
            cluster.noun,
            writer.dst.region.pair,
            cluster.noun,
            second.dst.region.pair,
        )
    )


@helper
def _add_pitch(cluster: _Cluster, pitch: int) -> None:
    for number in range(cluster.pitch_count):
        if cluster.pitches[number] == pitch:
            return
    if pitch > 1 and cluster.pitch_count < _MOST_PITCHES:
        cluster.pitches[cluster.pitch_count] = pitch
        cluster.pitch_count += 1


@helper
def _choose_pitches(cluster: _Cluster) -> None:
    """Any would be correct. Views with various steps have their array's pitch as a common divisor."""
    cluster.pitch_count = divisor = 0
    for sample in range(_SAMPLES):
        side = cluster.sides[(2 * sample + 1) * cluster.count // (2 * _SAMPLES)].number
        block, widest = cluster.batch.blocks[side // 2], 0
        for number in range(1, block.layout.rank):
            pitch = abs(stride(block.layout.axes[number], side % 2))
            widest = max(widest, pitch)
            _add_pitch(cluster, pitch)
        divisor = greatest_common_divisor(divisor, widest)
    cluster.pitch_count = min(cluster.pitch_count, _MOST_PITCHES - 1)
    _add_pitch(cluster, divisor)


@compiled
def _make_box(box: list[int], cluster: _Cluster, side: int) -> None:
    block, span = cluster.batch.blocks[side // 2], cluster.batch.regions[side].span
    start = span.first - cluster.batch.regions[cluster.sides[0].number].span.first
    box[0] = side
    set_range(box, 0, start, start + span.last - span.first)
    for axis in range(cluster.pitch_count):
        pitch = cluster.pitches[axis]
        lowest = start % pitch
        highest = lowest + row_bytes(block.layout, side % 2) - 1
        for number in range(1, block.layout.rank):
            step = abs(stride(block.layout.axes[number], side % 2))
            if step != pitch:  # most are that or less, and a division is slow
                steps = highest_step(block, side % 2, number) - lowest_step(block, side % 2, number)
                highest += steps * (step if step < pitch else step % pitch)
        if highest >= pitch:
            lowest, highest = 0, pitch - 1
        set_range(box, axis + 1, lowest, highest)


@helper
def _is_compatible_from(cluster: _Cluster, tree: BoxTree, box: list[int], place: int) -> bool:
    place = next_meeting(tree, box, place)
    while place != NO_BOX:
        if not _are_compatible(cluster, box_at(tree, place)[0], box[0]):
            return False
        place = next_meeting(tree, box, place + 1)
    return True


@helper
def _side_at(cluster: _Cluster, place: int) -> int:
    """For a loop over the cluster, whose Regions and Blocks lie anywhere."""
    prefetch_ahead(cluster.sides, place, cluster.count, address_of(cluster.batch.regions), size_of(Region))
    prefetch_ahead(cluster.sides, place, cluster.count, address_of(cluster.batch.blocks), size_of(Block) // 2)
    return cluster.sides[place].number


@helper
def _check_in_tree(cluster: _Cluster, tree: BoxTree) -> bool:
    """The tree holds the destinations alone, since sources may overlap each other at will."""
    blocks, writers, previous, reader = cluster.batch.blocks, 0, -1, local(_Box).words
    for place in range(cluster.count):
        side = _side_at(cluster, place)
        if side % 2 == DST and not (writers and _is_repeat(blocks[side // 2], blocks[previous // 2])):
            _make_box(box_at(tree, writers), cluster, side)
            writers, previous = writers + 1, side
    if not build_tree(tree, writers):
        return False
    for place in range(writers):
        if not _is_compatible_from(cluster, tree, box_at(tree, place), place + 1):
            return False
    for place in range(cluster.count):
        if _side_at(cluster, place) % 2 == SRC:
            _make_box(reader, cluster, cluster.sides[place].number)
            if not _is_compatible_from(cluster, tree, reader, 0):
                return False
    return True


@helper
def _check_cluster(cluster: _Cluster) -> bool:
    if cluster.count <= _FEW_SIDES:
        for place in range(cluster.count):
            for later in range(place + 1, cluster.count):
                if not _are_compatible(cluster, cluster.sides[place].number, cluster.sides[later].number):
                    return False
        return True
    tree = local(BoxTree)
    _choose_pitches(cluster)
    is_clear = begin_tree(tree, 1 + cluster.pitch_count, cluster.count) and _check_in_tree(cluster, tree)
    libc.free(tree.storage)
    return is_clear


@compiled
def refuse_conflicts(batch: Batch, sides: Key, noun: Text) -> bool:
    """The batch has a Region for each side, and `sides` lists them by their space and first address."""
    cluster, start = local(_Cluster), 0
    cluster.batch, cluster.noun = batch, noun
    while start < batch.region_count:
        space, last = batch.regions[sides[start].number].space, batch.regions[sides[start].number].span.last
        end, has_writer = start, False
        while end < batch.region_count:
            region = sorted_region(batch, sides, end, batch.region_count)
            if region.space != space or region.span.first > last:
                break
            end, last, has_writer = end + 1, max(last, region.span.last), has_writer or region.is_written != 0
        cluster.sides, cluster.count = sides[start], end - start
        if has_writer and cluster.count > 1 and not _check_cluster(cluster):
            return False
        start = end
    return True
