"""Turning a Selection's tables, in host memory, into lists of positions that are known to be in range.

Each step is a plain loop over one column, which the compiler can vectorise. A clean index of 64 bits needs
only one of them, and is not even copied if the caller allows that.
"""

from errno import EINVAL

from ..core.errors import fail
from ..native import compiled, helper, inline, libc, load_integer, long_list, words
from .batches import Batch, add_annex
from .layouts import DST, SRC
from .repeats import refuse_overlapping_rectangles, refuse_repeats
from .selections import Index, Selection, fail_as_skipped, spacing_of, survey

# In place of a position. Padding prevails, since nobody need put anything sensible opposite it.
_OUT_OF_RANGE = -(1 << 62)
_PADDING = _OUT_OF_RANGE - 1


@inline
def read_entry(address: int, nbytes: int, mask: int) -> int:
    """An integer of 1, 2, 4 or 8 bytes. A narrow one is read as signed, and keeps the bits in `mask`."""
    if nbytes == 8:
        return load_integer(address, 8)
    if nbytes == 4:
        return load_integer(address, 4) & mask
    return (load_integer(address, 2) if nbytes == 2 else load_integer(address, 1)) & mask


@inline
def _read_column(entries: list[int], address: int, step: int, count: int, nbytes: int, mask: int) -> None:
    for row in range(count):
        entries[row] = read_entry(address + row * step, nbytes, mask)


@helper
def value_mask(index: Index) -> int:
    """The bits to keep of an entry that was read as signed."""
    return -1 if index.is_signed or index.entry_bytes == 8 else (1 << 8 * index.entry_bytes) - 1


@compiled
def widen(index: Index, selection: Selection, owner: Batch) -> bool:
    """Replace the table by a private copy, with 64 bits for each entry, and each column in one piece."""
    count, mask = selection.count, value_mask(index)
    table = add_annex(owner, 8 * count * selection.columns)
    for column in range(selection.columns if table else 0):
        entries, address = words(table + 8 * count * column), index.address + column * index.column_stride
        if index.page_stride == index.entry_bytes == 4:
            _read_column(entries, address, 4, count, 4, mask)
        elif index.page_stride == index.entry_bytes == 8:
            libc.memmove(entries, address, 8 * count)
        else:
            _read_column(entries, address, index.page_stride, count, index.entry_bytes, mask)
    index.address, index.entry_bytes, index.page_stride, index.column_stride = table, 8, 8, 8 * count
    return table != 0


@helper
def _add_column(index: Index, selection: Selection, column: int) -> None:
    positions, entries = long_list(index.positions), long_list(index.address + column * index.column_stride)
    limit, step, wrap = index.limits[column], index.steps[column], index.wrap
    has_padding, padding, has_wrapped = index.has_padding != 0, selection.padding, False
    for row in range(selection.count):
        entry, so_far = entries[row], positions[row]
        is_padding = has_padding & (entry == padding)
        has_wrapped |= (entry < 0) & (not is_padding)
        entry += wrap if entry < 0 else 0
        is_good = (entry >= 0) & (entry < limit) & (so_far > _OUT_OF_RANGE)
        positions[row] = _PADDING if is_padding else so_far + entry * step if is_good else _OUT_OF_RANGE
    index.has_wrapped = has_wrapped


@helper
def _is_clean(index: Index, selection: Selection, side: int) -> bool:
    """Whether the entries of an index are its positions as they stand."""
    listing = selection.paging.listings[side]
    survey(listing, index.address, selection.count)
    may_be_padded = index.has_padding != 0 and listing.lowest <= selection.padding <= listing.highest
    return listing.lowest >= 0 and listing.highest < index.limits[0] and not may_be_padded


@compiled
def _list_positions(selection: Selection, side: int, owner: Batch, may_borrow: bool) -> bool:
    """Make one side's list, in which the rows to skip are only marked."""
    index, is_index = selection.indices[side], not selection.paging.are_offsets
    is_usable = (
        may_borrow and is_index and index.entry_bytes == index.page_stride == 8 and index.address % 8 == 0
    )
    if not (is_usable or widen(index, selection, owner)):
        return False
    index.positions = index.address
    if is_index and _is_clean(index, selection, side):
        return True
    index.positions = add_annex(owner, 8 * selection.count)
    if not index.positions:
        return False
    libc.memset(index.positions, 0, 8 * selection.count)
    for column in range(selection.columns):
        _add_column(index, selection, column)
    survey(selection.paging.listings[side], index.positions, selection.count)
    return True


@helper
def _fail_as_out_of_range(selection: Selection, side: int, row: int) -> bool:
    index = selection.indices[side]
    if not selection.paging.are_offsets:
        entry, length = words(index.address)[row], index.limits[0]
        if index.is_signed:
            return fail(
                EINVAL,
                "%s holds %ld, but the axis has length %ld (entry %ld)",
                index.name,
                entry,
                length,
                row,
            )
        return fail(
            EINVAL, "%s holds %lu, but the axis has length %ld (entry %ld)", index.name, entry, length, row
        )
    column = 0
    while 0 <= words(index.address + column * index.column_stride)[row] < index.limits[column]:
        column += 1
    template = "%s[%ld] is out of range on axis %ld, where a rectangle can start from 0 to %ld"
    return fail(EINVAL, template, index.name, row, column, index.limits[column] - 1)


@helper
def _make_private(selection: Selection, side: int, owner: Batch) -> bool:
    """Give the side a list that we may change."""
    index = selection.indices[side]
    if index.positions in (0, index.address):
        private = add_annex(owner, 8 * selection.count)
        for row in range(selection.count if private else 0):
            words(private)[row] = words(index.positions)[row] if index.positions else row
        index.positions = private
    return index.positions != 0


@helper
def _mark_both_sides(selection: Selection, is_strict: bool) -> bool:
    """Mark in `dst` the rows that either side skips. It fails if one is out of range; if strict, at once."""
    dst, src, is_whole = (
        words(selection.indices[DST].positions),
        words(selection.indices[SRC].positions),
        True,
    )
    for row in range(selection.count):
        mark = min(dst[row], src[row])
        if mark == _OUT_OF_RANGE and is_whole:
            side = DST if dst[row] == mark else SRC
            if is_strict:
                return _fail_as_out_of_range(selection, side, row)
            is_whole = fail_as_skipped(selection, side, row)
        dst[row] = mark if mark <= _OUT_OF_RANGE else dst[row]
    return is_whole


@helper
def _drop_marked_rows(selection: Selection) -> None:
    dst, src, kept = words(selection.indices[DST].positions), words(selection.indices[SRC].positions), 0
    for row in range(selection.count):
        position = dst[row]
        dst[kept], src[kept] = position, src[row]
        kept += position > _OUT_OF_RANGE
    selection.count = kept
    for side in range(2 if kept else 0):
        survey(selection.paging.listings[side], selection.indices[side].positions, kept)


@helper
def _writes_each_page_once(selection: Selection) -> bool:
    if selection.count < 2 or not selection.indices[DST].is_given:
        return True
    return (
        refuse_overlapping_rectangles(selection)
        if selection.paging.are_offsets
        else refuse_repeats(selection)
    )


REFUSED, CHECKED, PARTLY_SKIPPED = range(3)  # the first and the last come with a recorded failure


@compiled
def check_selection(selection: Selection, owner: Batch, may_borrow: bool, is_strict: bool) -> int:
    """List the positions, in annexes of `owner`. If `may_borrow`, a list may be the caller's table itself.

    Unless it `is_strict`, it treats the entries as a kernel does: those out of range are skipped, and nothing
    looks for repeats.
    """
    has_marks = False
    for side in range(2):
        index = selection.indices[side]
        index.positions, index.spacing, index.has_wrapped = 0, 1, False
        if index.is_given and selection.count:
            if not _list_positions(selection, side, owner, may_borrow):
                return REFUSED
            has_marks |= selection.paging.listings[side].lowest <= _OUT_OF_RANGE
    if has_marks and not (_make_private(selection, DST, owner) and _make_private(selection, SRC, owner)):
        return REFUSED
    is_whole = not has_marks or _mark_both_sides(selection, is_strict)
    if is_strict and not (is_whole and _writes_each_page_once(selection)):
        return REFUSED
    if has_marks:
        _drop_marked_rows(selection)
    for side in range(2 if selection.count else 0):
        index = selection.indices[side]
        if index.positions:
            index.spacing = spacing_of(
                selection.paging.listings[side], words(index.positions), selection.count
            )
    selection.paging.is_unread = selection.paging.are_disjoint = False
    return CHECKED if is_whole else PARTLY_SKIPPED
