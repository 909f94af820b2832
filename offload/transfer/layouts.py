"""The shape of a copy, apart from where it lies.

A Layout counts bytes and knows no dtype. Axis 0 is a run of adjacent bytes, the *row*, with a stride of 1 on
both sides; the other axes repeat it. `dst[2:4, 1:4] = src[0:2, 0:3]`, for float32 arrays of 8 and 3
columns, is

    axis         0   1
    extent      12   2
    dst_stride   1  32
    src_stride   1  12

A broadcast, and so a fill, has source strides of zero.

A Layout may name a Conversion. Then axis 0 counts items, and its strides are their sizes on each side. Had
`src` been uint8 above, it would have an extent of 3, a `dst_stride` of 4 and a `src_stride` of 1.
"""

from typing import Annotated

from ..native import Struct, address_of, at, helper, inline, libc, product_overflows

MAX_RANK = 64
MAX_AXES = MAX_RANK + 1  # an array's axes, and the bytes of its item
SIZE_LIMIT = 2**62  # sizes and addresses stay below it, so that the sum of two fits in a word
DST, SRC = 0, 1  # for code that can work on either side

PerAxis = Annotated[list[int], MAX_AXES]


class Axis(Struct):
    extent: int
    dst_stride: int
    src_stride: int


class Conversion(Struct):
    """From one type of item to another. There is one for each pair of types, in `conversion.table`."""

    number: int
    dst_size: int
    src_size: int
    loop: int  # the addresses of the host's functions; see `native.vectors.compile_loops`
    streaming_loop: int


class Layout(Struct):
    """Only a BlockBuilder changes one. In a batch, no more than its first `rank` axes are stored."""

    rank: int
    paged_axis: int  # its number, if the Block is paged
    conversion: int  # its address; or 0, to copy bytes
    axes: Annotated[list[Axis], MAX_AXES]


@inline
def stride(axis: Axis, side: int) -> int:
    return axis.dst_stride if side == DST else axis.src_stride


@inline
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


@helper
def greatest_common_divisor(one: int, other: int) -> int:
    while other:
        one, other = other, one % other
    return abs(one)


@helper
def overflows(count: int, size: int) -> bool:
    return product_overflows(count, size) != 0 or count * size >= SIZE_LIMIT


@inline
def stored_size(layout: Layout) -> int:
    return address_of(layout.axes[layout.rank]) - address_of(layout)


@helper
def are_equal(one: Layout, other: Layout) -> bool:
    if address_of(one) == address_of(other):
        return True
    is_close = one.rank == other.rank and one.axes[0].extent == other.axes[0].extent
    return is_close and libc.memcmp(one, other, stored_size(one)) == 0


@inline
def conversion_of(layout: Layout) -> Conversion:
    return at(Conversion, layout.conversion)


@inline
def item_size(layout: Layout, side: int) -> int:
    """It is 1 unless the Layout converts."""
    return stride(layout.axes[0], side)


@inline
def narrower_side(layout: Layout) -> int:
    return DST if item_size(layout, DST) <= item_size(layout, SRC) else SRC


@inline
def row_length(layout: Layout) -> int:
    return layout.axes[0].extent


@inline
def row_bytes(layout: Layout, side: int = DST) -> int:
    return row_length(layout) * item_size(layout, side)


@helper
def byte_count(layout: Layout) -> int:
    """Of the destination."""
    nbytes = item_size(layout, DST)
    for number in range(layout.rank):
        nbytes *= layout.axes[number].extent
    return nbytes


@helper
def packed_size(layout: Layout, held: int = DST) -> int:
    """The bytes that the source fills in a buffer of that side's type. A broadcast value is stored once."""
    nbytes = item_size(layout, held)
    for number in range(layout.rank):
        if layout.axes[number].src_stride != 0:
            nbytes *= layout.axes[number].extent
    return nbytes
