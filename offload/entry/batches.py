"""Many copies as one Batch: add the pairs, `prepare` it once, and execute it any number of times."""

from errno import ENOMEM

from ..core.errors import fail
from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from ..device.registry import MAX_DEVICES
from ..dispatch.submission import execute
from ..dispatch.validation import allocation_end, resolve, validate
from ..native import Struct, address_of, at, compiled, copy_struct, helper, libc, local, size_of
from ..transfer.batches import Batch, borrow, clear, extend
from ..transfer.blocks import HOST, ORDINARY, Block, Region, side_of
from ..transfer.builder import BlockBuilder
from ..transfer.layouts import DST, SRC
from ..transfer.overlap import may_disagree, may_overlap, may_overlap_itself
from ..transfer.views import View, is_empty, pair_views


class Conflict(Struct):
    """Two blocks, numbered as they were added, whose result would depend on which is copied first."""

    writer: int
    other: int
    other_reads: bool  # its source is under the writer's destination; otherwise its destination is


class _SortKey(Struct):
    major: int
    minor: int
    number: int  # of the thing that is being sorted


@compiled
def _compare(one: _SortKey, other: _SortKey) -> int:
    difference = one.major - other.major or one.minor - other.minor or one.number - other.number
    return max(-1, min(difference, 1))


@helper
def _set_key(keys: _SortKey, number: int, major: int, minor: int) -> None:
    keys[number].major, keys[number].minor, keys[number].number = major, minor, number


@helper
def _sort(keys: _SortKey, count: int) -> None:
    libc.qsort(keys, count, size_of(_SortKey), address_of(_compare))


@helper
def _class_of(first: int, second: int, third: int) -> int:
    """One number that orders by three, each a flag or a device's number."""
    return ((first + 1) * (MAX_DEVICES + 1) + second + 1) * (MAX_DEVICES + 1) + third + 1


@compiled
def add_pair(batch: Batch, dst: View, src: View) -> bool:
    """Add a block for `dst[...] = src`, unless that is empty. Its memory is not validated yet."""
    builder, single = local(BlockBuilder), local(Batch)
    if not pair_views(builder, dst, src):
        return False
    if is_empty(builder):
        return True
    borrow(single, builder, False)
    return resolve(builder) and extend(batch, single)


@helper
def _is_conflict(conflict: Conflict, batch: Batch, one: int, other: int) -> bool:
    """`one` and `other` number sides: 2n is the destination of block n, and 2n + 1 its source."""
    if one % 2 == SRC:
        one, other = other, one
    conflict.writer, conflict.other, conflict.other_reads = one // 2, other // 2, other % 2 == SRC
    if one % 2 == SRC or conflict.writer == conflict.other:
        return False
    writer, second = batch.blocks[conflict.writer], batch.blocks[conflict.other]
    return may_overlap(writer, DST, second, SRC) if conflict.other_reads else may_disagree(writer, second)


@helper
def _find_conflict(conflict: Conflict, batch: Batch, keys: _SortKey) -> bool:
    """Only sides whose spans meet can conflict, and in address order those are neighbours."""
    count = batch.region_count  # there is still one for each side, in order
    for number in range(count):
        _set_key(keys, number, batch.regions[number].space, batch.regions[number].span.first)
    _sort(keys, count)
    for position in range(count):
        one = keys[position]
        for later in range(position + 1, count):
            if keys[later].major != one.major or keys[later].minor > batch.regions[one.number].span.last:
                break
            if _is_conflict(conflict, batch, one.number, keys[later].number):
                return True
    return False


@helper
def _is_ordinary(region: Region) -> bool:
    return region.device == HOST and region.kind == ORDINARY


@helper
def _share_regions(batch: Batch, keys: _SortKey, shared: Region) -> bool:
    """Validate the Regions, and put in their place, at `shared`, one for each allocation and use.

    In address order, a Region that ends within the allocation of the one before needs no question of its
    own. Ordinary host memory has no allocations that a driver knows, and so all of it becomes one Region.
    """
    for number in range(batch.region_count):
        region = batch.regions[number]
        use = _class_of(region.accessor, region.device, region.is_written)
        _set_key(keys, number, use, region.span.first)
    _sort(keys, batch.region_count)
    latest, latest_use, count, end = shared, -1, 0, 0
    for position in range(batch.region_count):
        key = keys[position]
        region, has_same_use = batch.regions[key.number], key.major == latest_use
        if not (has_same_use and region.span.last < end):
            if not validate(region, 1):
                return False
            end = 0 if _is_ordinary(region) else allocation_end(region)
            if not (has_same_use and _is_ordinary(region) and _is_ordinary(latest)):
                latest, latest_use, count = shared[count], key.major, count + 1
                copy_struct(latest, region)
        latest.span.last = max(latest.span.last, region.span.last)
        side_of(batch.blocks[key.number // 2], key.number % 2).region = latest
    batch.regions, batch.region_count = shared, count
    return True


@helper
def _group_blocks(batch: Batch, keys: _SortKey, grouped: Block) -> None:
    """Put the blocks at `grouped`, by their devices, with those that overlap their own source last."""
    batch.direct_count = 0
    for number in range(batch.count):
        block = batch.blocks[number]
        overlaps = may_overlap_itself(block)
        _set_key(keys, number, _class_of(overlaps, block.dst.region.device, block.src.region.device), 0)
        batch.direct_count += not overlaps
    _sort(keys, batch.count)
    for position in range(batch.count):
        copy_struct(grouped[position], batch.blocks[keys[position].number])
    batch.blocks = grouped


@compiled
def prepare(batch: Batch, conflict: Conflict) -> int:
    """Make a batch from `add_pair` ready to execute. DECLINED means that it has a `conflict`.

    Unless it is DONE, the batch can only be cleared.
    """
    block_bytes, region_bytes = batch.count * size_of(Block), batch.region_count * size_of(Region)
    scratch = libc.malloc(block_bytes + region_bytes + batch.region_count * size_of(_SortKey) + 1)  # never 0
    if not scratch:
        return fail(ENOMEM, "cannot allocate host memory to sort %ld blocks", batch.count)
    keys, arranged, compact = at(_SortKey, scratch + block_bytes + region_bytes), local(Batch), local(Batch)
    copy_struct(arranged, batch)
    libc.memset(compact, 0, size_of(Batch))
    outcome = DECLINED if _find_conflict(conflict, batch, keys) else FAILED
    if outcome != DECLINED and _share_regions(arranged, keys, at(Region, scratch + block_bytes)):
        _group_blocks(arranged, keys, at(Block, scratch))
        if extend(compact, arranged):
            clear(batch)
            copy_struct(batch, compact)
            outcome = DONE
    libc.free(scratch)
    return outcome


@helper
def _count_ordinary(batch: Batch) -> int:
    count = 0
    for number in range(batch.region_count):
        count += _is_ordinary(batch.regions[number])
    return count


@compiled
def execute_prepared(batch: Batch, policy: ExecutionPolicy) -> int:
    """Validate the batch's Regions again, since memory can be freed or pinned between runs, and execute it.

    DECLINED asks for the batch to be made anew, with nothing copied. Ordinary memory has been pinned since,
    and one Region for several arrays would keep them from the quicker routes.
    """
    ordinary = _count_ordinary(batch)
    if not validate(batch.regions, batch.region_count):
        return FAILED
    if _count_ordinary(batch) < ordinary:
        return DECLINED
    return DONE if execute(batch, policy) else FAILED
