"""The one description of a copy, and its normal form.

A Transfer counts bytes and knows no dtype. Axis 0 is a run of adjacent bytes, the *row*, with stride 1
on both sides; the other axes repeat it. `dst[2:4, 1:4] = src[0:2, 0:3]`, for float32 arrays of 8 and 3
columns, is

    extent      12   2
    dst.stride   1  32      dst.offset 68
    src.stride   1  12      src.offset  0

A fill has source strides of zero. In a *paged* Transfer the last axis visits the positions that a side's
`index` lists, rather than 0, 1, 2, ...
"""

from typing import Annotated

from ..native import Struct, Text, address_of, helper, product_overflows, words

HOST = -1
MAX_RANK = 64
MAX_AXES = MAX_RANK + 1  # an array's axes, and the bytes of its item
SIZE_LIMIT = 2**62  # sizes and addresses stay below it, so that the sum of two fits in a word

PerAxis = Annotated[list[int], MAX_AXES]

# Rows this wide use whole cache lines and bus packets, in whatever order they are visited.
WIDE_ROW = 256


class Side(Struct):
    device: int  # OpenMP's device number
    origin: int  # may lie outside the allocation: only `first_byte` is known to be valid
    offset: int
    index: int  # the address of the last axis's positions, or 0
    lowest_index: int  # bounds on them
    highest_index: int
    is_raw: bool  # given as a bare address, so nothing but the caller vouches for `device`
    # The dispatcher's check fills in the rest.
    ordinal: int  # the plugin's own number for the device
    space: int  # two sides can share bytes only if this is equal
    memory: int  # the plugin's note of what kind of memory this is
    stride: PerAxis


class Transfer(Struct):
    rank: int
    is_queued: bool  # a queue has ordered it, so it must wait for no stream and should hold up no kernel
    choice: int  # the check's note to its own plugin
    route: Text  # the same in words, for `explain`
    reason: Text
    extent: PerAxis
    dst: Side
    src: Side


@helper
def overflows(count: int, size: int) -> bool:
    return product_overflows(count, size) != 0 or count * size >= SIZE_LIMIT


@helper
def place(side: Side, device: int, origin: int, is_raw: bool = False) -> None:
    side.device = device
    side.origin = origin
    side.is_raw = is_raw
    side.offset = 0
    side.index = 0


@helper
def set_axis(transfer: Transfer, axis: int, extent: int, dst_stride: int, src_stride: int) -> None:
    transfer.extent[axis] = extent
    transfer.dst.stride[axis] = dst_stride
    transfer.src.stride[axis] = src_stride


@helper
def add_axis(transfer: Transfer, extent: int, dst_stride: int, src_stride: int) -> None:
    set_axis(transfer, transfer.rank, extent, dst_stride, src_stride)
    transfer.rank += 1


@helper
def set_row(transfer: Transfer, nbytes: int) -> None:
    """Make the block a single row."""
    transfer.rank = 0
    add_axis(transfer, nbytes, 1, 1)


@helper
def begin(transfer: Transfer, item_bytes: int) -> None:
    """Start a new Transfer as a single item, to which a front end adds axes."""
    transfer.is_queued = False
    set_row(transfer, item_bytes)


@helper
def swap_axes(transfer: Transfer, one: int, other: int) -> None:
    dst, src = transfer.dst.stride, transfer.src.stride
    saved = transfer.extent[one], dst[one], src[one]
    set_axis(transfer, one, transfer.extent[other], dst[other], src[other])
    set_axis(transfer, other, saved[0], saved[1], saved[2])


@helper
def _clone_side(clone: Side, side: Side) -> None:
    place(clone, side.device, side.origin, side.is_raw)
    clone.offset = side.offset
    clone.index, clone.lowest_index, clone.highest_index = side.index, side.lowest_index, side.highest_index
    clone.ordinal = side.ordinal
    clone.space = side.space
    clone.memory = side.memory


@helper
def clone_into(clone: Transfer, transfer: Transfer) -> None:
    _clone_side(clone.dst, transfer.dst)
    _clone_side(clone.src, transfer.src)
    clone.rank, clone.is_queued, clone.choice = transfer.rank, transfer.is_queued, transfer.choice
    for axis in range(transfer.rank):
        set_axis(clone, axis, transfer.extent[axis], transfer.dst.stride[axis], transfer.src.stride[axis])


@helper
def first_byte(side: Side) -> int:
    """The bias correction: the offset folded into the origin, which is never used alone."""
    return side.origin + side.offset


@helper
def opposite(transfer: Transfer, side: Side) -> Side:
    return transfer.src if address_of(side) == address_of(transfer.dst) else transfer.dst


@helper
def is_paged(transfer: Transfer) -> bool:
    return transfer.dst.index | transfer.src.index != 0


@helper
def regular_rank(transfer: Transfer) -> int:
    """How many axes have evenly spaced positions."""
    return transfer.rank - is_paged(transfer)


@helper
def displacement(transfer: Transfer, side: Side, axis: int, step: int) -> int:
    """The distance from `first_byte` to the given step along one axis."""
    if side.index and axis == transfer.rank - 1:
        step = words(side.index)[step]
    return step * side.stride[axis]


@helper
def byte_count(transfer: Transfer) -> int:
    nbytes = 1
    for axis in range(transfer.rank):
        nbytes *= transfer.extent[axis]
    return nbytes


@helper
def has_one_source_row(transfer: Transfer) -> bool:
    for axis in range(1, transfer.rank):
        if transfer.src.stride[axis] != 0:
            return False
    return transfer.src.device == HOST and not is_paged(transfer)


@helper
def repeats_pattern(transfer: Transfer) -> bool:
    """Whether a normalised Transfer lays one row of the host's side by side, as most fills do."""
    return transfer.rank > 1 and transfer.dst.stride[1] == transfer.extent[0] and has_one_source_row(transfer)


class Span(Struct):
    first: int
    last: int


@helper
def find_span(span: Span, transfer: Transfer, side: Side) -> None:
    """The lowest and the highest address that one side touches."""
    span.first = span.last = first_byte(side)
    for axis in range(transfer.rank):
        low, high = 0, transfer.extent[axis] - 1
        if side.index and axis == transfer.rank - 1:
            low, high = side.lowest_index, side.highest_index
        span.first += min(low * side.stride[axis], high * side.stride[axis])
        span.last += max(low * side.stride[axis], high * side.stride[axis])


@helper
def normalise(transfer: Transfer, lead: Side) -> None:
    """Describe the same bytes with as few axes as possible, ordered so that `lead` moves forward in memory.

    The block must not be empty. Plugins get it with `dst` leading.
    """
    dst, src, extent = transfer.dst, transfer.src, transfer.extent
    regular = regular_rank(transfer)

    kept = 1
    for axis in range(1, regular):
        if extent[axis] == 1:
            continue
        if lead.stride[axis] < 0:
            dst.offset += (extent[axis] - 1) * dst.stride[axis]
            src.offset += (extent[axis] - 1) * src.stride[axis]
            set_axis(transfer, axis, extent[axis], -dst.stride[axis], -src.stride[axis])
        set_axis(transfer, kept, extent[axis], dst.stride[axis], src.stride[axis])
        position = kept
        while position > 1 and lead.stride[position - 1] > lead.stride[position]:
            swap_axes(transfer, position - 1, position)
            position -= 1
        kept += 1

    transfer.rank = 1
    for axis in range(1, kept):
        inner = transfer.rank - 1
        if dst.stride[axis] == extent[inner] * dst.stride[inner] and (
            src.stride[axis] == extent[inner] * src.stride[inner]
        ):
            extent[inner] *= extent[axis]
        else:
            add_axis(transfer, extent[axis], dst.stride[axis], src.stride[axis])
    if is_paged(transfer):
        add_axis(transfer, extent[regular], dst.stride[regular], src.stride[regular])


@helper
def cross_axis(transfer: Transfer, follower: Side) -> int:
    """The axis along which the side that does not lead moves least, if the copy transposes; else 0."""
    nearest = 1
    if transfer.extent[0] < WIDE_ROW:
        for axis in range(2, regular_rank(transfer)):
            if 0 < abs(follower.stride[axis]) < abs(follower.stride[nearest]):
                nearest = axis
    return nearest if nearest > 1 else 0


class Walk(Struct):
    """An odometer over a Transfer's outer axes. `dst` and `src` are the addresses where it stands."""

    dst: int
    src: int
    first_axis: int
    step: PerAxis


@helper
def start_walk(walk: Walk, transfer: Transfer, inner_axes: int) -> None:
    """The caller handles the first `inner_axes` at each stop; a paged axis is always walked."""
    last = transfer.rank - 1
    walk.dst = first_byte(transfer.dst) + displacement(transfer, transfer.dst, last, 0)
    walk.src = first_byte(transfer.src) + displacement(transfer, transfer.src, last, 0)
    walk.first_axis = min(inner_axes, regular_rank(transfer))
    for axis in range(walk.first_axis, transfer.rank):
        walk.step[axis] = 0


@helper
def advance(walk: Walk, transfer: Transfer) -> bool:
    """Move to the next stop, or return False after the last."""
    dst, src = transfer.dst, transfer.src
    for axis in range(walk.first_axis, transfer.rank):
        old = walk.step[axis]
        new = walk.step[axis] = old + 1 if old + 1 < transfer.extent[axis] else 0
        walk.dst += displacement(transfer, dst, axis, new) - displacement(transfer, dst, axis, old)
        walk.src += displacement(transfer, src, axis, new) - displacement(transfer, src, axis, old)
        if new:
            return True
    return False
