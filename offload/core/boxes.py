"""Cutting a Transfer into smaller ones: boxes that tile it, and the two legs of a trip through a buffer."""

from ..native import Struct, compiled, helper, inline
from .transfer import (
    PerAxis,
    Side,
    Transfer,
    clone_into,
    cross_axis,
    normalise,
    opposite,
    place,
    regular_rank,
)

_LONG_RUN = 1024  # bytes; enough for memory to be read or written at full speed


@inline
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Split(Struct):
    count: int
    box_extent: PerAxis


@helper
def _reserve_runs(split: Split, transfer: Transfer, follower: Side, most: int) -> int:
    """Start the boxes along the follower's fastest axes, up to `most` rows. Returns how many that took."""
    rows, passed = 1, 0
    while True:
        nearest = 0
        for axis in range(1, regular_rank(transfer)):
            stride = abs(follower.stride[axis])
            if stride > passed and (nearest == 0 or stride < abs(follower.stride[nearest])):
                nearest = axis
        if nearest < 2 or most // rows < 2:
            return rows
        split.box_extent[nearest] = min(transfer.extent[nearest], most // rows)
        rows *= split.box_extent[nearest]
        passed = abs(follower.stride[nearest])


@compiled
def plan_split(split: Split, transfer: Transfer, lead: Side, limit: int) -> None:
    """Tile a Transfer, normalised for `lead`, with boxes that touch at most `limit` bytes of that side.

    Boxes grow from the innermost axis, so that they are as contiguous as can be. A transposing copy
    first reserves enough of the outer axes to give the other side long runs too.
    """
    for axis in range(transfer.rank):
        split.box_extent[axis] = 1
    follower, room = opposite(transfer, lead), limit
    cross = cross_axis(transfer, follower)
    if cross:
        room //= _reserve_runs(
            split, transfer, follower, min(_LONG_RUN // transfer.extent[0], limit // _LONG_RUN)
        )
    split.count = 1
    for axis in range(transfer.rank):
        extent = taken = transfer.extent[axis]
        if lead.stride[axis] != 0:
            room *= split.box_extent[axis]
            if extent > room:
                # An even cut leaves no sliver, and a round one keeps lines and tiles whole.
                taken = ceil_div(extent, ceil_div(extent, room))
                grain = 64 if axis == 0 else 16
                if room >= 4 * grain or (room >= grain and (cross or axis == 0)):
                    taken = min(ceil_div(taken, grain), room // grain) * grain
                split.count *= ceil_div(extent, taken)
                room = taken
            room //= taken
        split.box_extent[axis] = taken


@helper
def _skip(transfer: Transfer, side: Side, axis: int, steps: int) -> None:
    if side.index and axis == transfer.rank - 1:
        side.index += 8 * steps
    else:
        side.offset += steps * side.stride[axis]


@helper
def narrow(transfer: Transfer, axis: int, start: int, length: int) -> None:
    """Keep at most `length` steps of one axis, from `start` on."""
    _skip(transfer, transfer.dst, axis, start)
    _skip(transfer, transfer.src, axis, start)
    transfer.extent[axis] = min(length, transfer.extent[axis] - start)


@compiled
def take_box(box: Transfer, transfer: Transfer, split: Split, number: int) -> None:
    clone_into(box, transfer)
    for axis in range(transfer.rank):
        length = split.box_extent[axis]
        if length < transfer.extent[axis]:
            boxes = ceil_div(transfer.extent[axis], length)
            narrow(box, axis, number % boxes * length, length)
            number //= boxes


@helper
def packed_size(transfer: Transfer) -> int:
    """The bytes that the source fills in a buffer, where a broadcast value is stored once."""
    nbytes = 1
    for axis in range(transfer.rank):
        if transfer.src.stride[axis] != 0:
            nbytes *= transfer.extent[axis]
    return nbytes


@compiled
def via_buffer(pack: Transfer, unpack: Transfer, transfer: Transfer, device: int, buffer: int) -> None:
    """Make the two legs of a trip through `packed_size` bytes at `buffer`, in the present axis order."""
    clone_into(pack, transfer)
    clone_into(unpack, transfer)
    place(pack.dst, device, buffer)
    place(unpack.src, device, buffer)
    stride = 1
    for axis in range(transfer.rank):
        if transfer.src.stride[axis] == 0:
            pack.extent[axis] = 1
            pack.dst.stride[axis] = 0
        else:
            pack.dst.stride[axis] = unpack.src.stride[axis] = stride
            stride *= transfer.extent[axis]
    normalise(pack, pack.dst)
    normalise(unpack, unpack.dst)
