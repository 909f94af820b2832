"""A Selection: the indices of `copy_indexed` or the offsets of `copy_rects`, and the pages that they pick.

Each side's Index is a table with a row for each page. An index has one column, and offsets have one for each
axis. A page's position is the sum of its entries, each times its column's step.

`checking` turns tables in host memory into lists of positions. While a table is on a device, the Selection is
*unread*: a kernel reads and checks the entries as it copies, or else they are fetched first.
"""

from errno import ERANGE
from typing import Annotated

from ..core.errors import fail
from ..native import Struct, Text, address_of, at, compiled, helper, inline, long_list
from .blocks import FIRST_UNREAD, HOST, Block, Listing, Paging, Region, side_of
from .builder import BlockBuilder, list_pages, normalise
from .layouts import DST, SRC, PerAxis, stride
from .overlap import has_equal_sides

UNEVEN = -(1 << 63)


class Index(Struct):
    is_given: bool  # otherwise the positions are 0, 1, 2, ..., and the table's fields mean nothing
    name: Text
    array_name: Text
    address: int
    entry_bytes: int
    is_signed: bool
    page_stride: int  # in bytes
    column_stride: int
    region: Region  # its device is HOST if there is no table
    has_padding: bool
    wrap: int  # what is added to a negative entry
    limits: PerAxis  # by column: the entries must then be from 0 to below it
    steps: PerAxis

    # For a checked one.
    positions: int  # the address of the list, or 0 if they are 0, 1, 2, ...
    spacing: int  # between each position and the next, or UNEVEN
    has_wrapped: bool


class Selection(Struct):
    paging: Paging  # it comes first, so that a Block leads here
    count: int  # of rows; once it is checked, of the pages that are left
    columns: int
    padding: int  # a row that holds it, on either side, is skipped
    volume: PerAxis  # of a rectangle
    indices: Annotated[list[Index], 2]  # by DST and SRC

    # For an unread one.
    is_overwritten: bool  # a table may lie in the destination, and so must be read before that is written
    run: int  # the address of the executor's function for it, which other programs need not load
    report: int  # the plugin's: where a kernel on a stream will say that it skipped an entry; or 0


@inline
def selection_of(block: Block) -> Selection:
    """For an unread Block."""
    return at(Selection, address_of(block.paging))


@inline
def is_on_device(index: Index) -> bool:
    return index.region.device != HOST


@helper
def fail_as_skipped(selection: Selection, side: int, row: int) -> bool:
    template = "%s[%ld] is out of range, and was skipped; the entries in range were copied"
    return fail(ERANGE, template, selection.indices[side].name, row)


@helper
def bound_by_limits(selection: Selection) -> None:
    """Make the Listings of an unread Selection cover all that its entries may pick."""
    for side in range(2):
        index, listing = selection.indices[side], selection.paging.listings[side]
        listing.lowest = listing.highest = listing.bits = 0
        for column in range(selection.columns):
            reach = (index.limits[column] - 1) * index.steps[column]
            listing.lowest, listing.highest = listing.lowest + min(reach, 0), listing.highest + max(reach, 0)
            listing.bits |= index.steps[column] if reach else 0


@compiled
def survey(listing: Listing, listed: int, count: int) -> None:
    """For the positions at an address. There must be at least one."""
    positions = long_list(listed)
    lowest = highest = bits = positions[0]
    for page in range(count):
        position = positions[page]
        lowest, highest, bits = min(lowest, position), max(highest, position), bits | position
    listing.lowest, listing.highest, listing.bits = lowest, highest, bits


@helper
def spacing_of(listing: Listing, positions: list[int], count: int) -> int:
    """The distance from each position to the next, or UNEVEN."""
    spacing = positions[1] - positions[0] if count > 1 else 1
    if abs(spacing) * (count - 1) != listing.highest - listing.lowest:
        return UNEVEN
    for page in range(2, count):
        if positions[page] - positions[page - 1] != spacing:
            return UNEVEN
    return spacing


@helper
def unlist_if_even(builder: BlockBuilder, side: int, spacing: int) -> None:
    """Evenly spaced pages are a plain slice, which has quicker routes than a list.

    But a destination's stride is never 0: staging would take all of its pages for one.
    """
    if not side_of(builder.block, side).pages or spacing == UNEVEN or (spacing == 0 and side == DST):
        return
    pages, listing = builder.layout.axes[builder.layout.paged_axis], builder.block.paging.listings[side]
    place = side_of(builder.block, side)
    place.address += (listing.lowest if spacing >= 0 else listing.highest) * stride(pages, side)
    place.pages = 0
    pages.dst_stride *= spacing if side == DST else 1
    pages.src_stride *= spacing if side == SRC else 1


@helper
def select_pages(builder: BlockBuilder, selection: Selection) -> None:
    """Make the builder's last axis visit the Selection's pages, at least one, and normalise it."""
    block, pages = builder.block, builder.layout.axes[builder.layout.rank - 1]
    dst, src, pages.extent = selection.indices[DST], selection.indices[SRC], selection.count
    if selection.paging.is_unread:
        # Whichever table skips a page, the leg of a copy that writes the destination must learn of it.
        list_pages(
            builder, selection.paging, FIRST_UNREAD, FIRST_UNREAD if src.is_given and pages.src_stride else 0
        )
    else:
        list_pages(builder, selection.paging, dst.positions, src.positions if pages.src_stride else 0)
        # Within one array, only the two lists together can show that no page is both read and written.
        needs_lists = (
            UNEVEN in (dst.spacing, src.spacing) and selection.paging.are_disjoint and has_equal_sides(block)
        )
        for side in range(0 if needs_lists else 2):
            unlist_if_even(builder, side, selection.indices[side].spacing)
    normalise(builder, DST)
