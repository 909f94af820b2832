"""Kernels that look up their pages in a table, and the one that only checks such a table.

No entry is followed unless it is within its column's limit, whatever the table holds or comes to hold.
"""

import functools
from dataclasses import dataclass
from typing import Annotated, Any

from offload.native import Struct, Word, size_of
from offload.transfer.layouts import DST, SRC
from offload.transfer.position_sets import SCRAMBLER

from .axes import THREADS, GridAxes, GridAxis, divide, unravel
from .emitter import Emitter, Kernel, Value, Variable
from .moves import Formats, kernel_name, move_of
from .rows import SKEWED, Step, move_skewed, move_units

PARAMETER_BYTES = 2 << 10  # the launch would take a microsecond longer with the most that is allowed
PAGES_PER_THREAD = 4  # so that their loads are in flight together
IN_PARAMETER = 0  # in place of an entry's size: it has 8 bytes, and its address is an offset in the parameter
_MOST_PROBES = 32
_PADDED = 4  # among a page's faults, after a bit for each side that is out of range


class Column(Struct):
    limit: int
    step: int  # in bytes; 0 if this side's pages lie in order, and the table can only skip them


class Table(Struct):
    """One side's index. The fields are as in `transfer.selections.Index`."""

    columns: int  # 0 if there is no table
    columns_at: int  # a byte offset in the parameter
    address: int
    entry_bytes: int
    page_stride: int
    column_stride: int
    mask: int
    wrap: int
    has_padding: bool
    pitch: int  # from each page to the next, if they lie in order; else 0


class Layer(Struct):
    dst: int
    src: int


class PagedLaunch(Struct):
    """After its `rank` axes, the parameter has Columns, a Layer for each `thread_block_y`, and entries.

    Threads count through `axes`. Among those, after `inner.extent` threads, is one that only picks the pages:
    a thread has every `groups.extent`th, from its own step on.
    """

    tables: Annotated[list[Table], 2]  # by DST and SRC
    padding: int
    pages: int
    first_row: int
    # If the word at `gate` equals `ticket`, the check has failed. Both that and a skipped entry are told to
    # the host in the word at `report`. Either address may be 0.
    gate: int
    ticket: int
    report: int
    set_storage: int  # of the check's PositionSet, or 0
    set_slot_bits: int
    layers_at: int
    threads: int
    width: int
    inner: GridAxis
    groups: GridAxis
    rank: int
    axes: GridAxes


AXES_AT: int = PagedLaunch.axes.offset  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Page:
    row: Value
    exists: Value
    offsets: tuple[Variable, Variable]  # by DST and SRC
    faults: Variable

    @property
    def is_out_of_range(self) -> Value:
        return (self.faults.value > 0) & (self.faults.value < _PADDED)


def _read_entries(k: Emitter, table: Any, pages: list[_Page], column: Value) -> list[Value]:
    """A page that does not exist reads row 0, which spares each load a condition."""
    first, entries = table.address + column * table.column_stride, [Variable(column) for _ in pages]
    for size in (IN_PARAMETER, 4, 8):
        with k.when(table.entry_bytes.equals(size)):
            for page, entry in zip(pages, entries, strict=True):
                at = first + page.row * table.page_stride
                entry.value = k.load_integer(at, size) & table.mask if size else k.parameter(Word, at).value
    return [entry.value for entry in entries]


def _find_pages(k: Emitter, launch: Any, first: Value) -> list[_Page]:
    pages = []
    for row in (first + number * launch.groups.extent for number in range(PAGES_PER_THREAD)):
        exists = row < launch.pages
        row = k.select(exists, row, 0).assume_32_bits()
        dst, src = (Variable(row * launch.tables[side].pitch) for side in (DST, SRC))
        pages.append(_Page(row, exists, (dst, src), Variable(row * 0)))
    for side in (DST, SRC):
        table = launch.tables[side]
        with k.loop(0, table.columns) as number:
            column = k.parameter(Column, table.columns_at)[number]
            for page, given in zip(pages, _read_entries(k, table, pages, number), strict=True):
                entry = given + (table.wrap & -(given >> 63))
                page.offsets[side].value += entry * column.step
                page.faults.value |= k.select(entry.is_below(column.limit), 0, 1 << side)
                page.faults.value |= k.select(
                    (table.has_padding > 0) & given.is_same(launch.padding), _PADDED, 0
                )
    return pages


def _copy_pages(k: Emitter, *, unit: int, formats: Formats) -> None:
    launch, thread = k.parameter(PagedLaunch), k.thread_block_x * THREADS + k.thread
    with k.when(thread < launch.threads):
        layer, has_gate = k.parameter(Layer, launch.layers_at)[k.thread_block_y], ~launch.gate.is_same(0)
        is_barred = has_gate & k.select(has_gate, k.load(launch.gate, 8, only_if=has_gate), 0).is_same(
            launch.ticket
        )
        _, dst, src = unravel(k, launch, thread, layer.dst, layer.src)
        pages = _find_pages(k, launch, divide(divide(thread, launch.inner)[0], launch.groups)[1])
        steps = [
            Step(
                dst + page.offsets[DST].value,
                src + page.offsets[SRC].value,
                page.exists & page.faults.value.equals(0) & ~is_barred,
            )
            for page in pages
        ]
        if unit == SKEWED:
            move_skewed(k, steps, divide(thread, launch.axes[0])[1], launch.width)
        else:
            move_units(k, steps, move_of(unit, formats))
        # Of all the threads that share a page, the first in each of its rows will do. This crosses the bus.
        with k.when(~launch.report.is_same(0) & divide(thread, launch.inner)[1].equals(0)):
            k.store(launch.report, 8, launch.ticket, only_if=is_barred & thread.equals(0))
            for page in pages:
                told = (launch.first_row + page.row) * 2 + (~page.faults.value & 1) + 1
                k.store(launch.report, 8, told, only_if=page.exists & page.is_out_of_range)


def _add_to_set(k: Emitter, launch: Any, position: Value) -> Value:
    """As in `position_sets`. Whether it may have been there: a long search just gives up."""
    is_doubtful = Variable(position * 0 + 1)
    with k.when(launch.set_slot_bits.equals(0)):
        word = k.atomic_or(launch.set_storage + (position >> 6) * 8, (position * 0 + 1) << (position & 63))
        is_doubtful.value = word >> (position & 63) & 1
    with k.when(launch.set_slot_bits > 0):
        shift, held = -launch.set_slot_bits + 64, Variable(position + 2)
        with (
            k.loop(0, _MOST_PROBES) as probe,
            k.when(~(held.value.is_same(0) | held.value.is_same(position + 1))),
        ):
            slot = position * SCRAMBLER + (probe << shift) >> shift
            held.value = k.fill_if_zero(launch.set_storage + slot * 8, position + 1)
        is_doubtful.value = k.select(held.value.is_same(0), 0, 1)
    return is_doubtful.value > 0


def _check_pages(k: Emitter) -> None:
    """Close the gate unless every entry is in range, and `dst` has none twice. Its column's step is 1."""
    launch, thread = k.parameter(PagedLaunch), k.thread_block_x * THREADS + k.thread
    with k.when(thread < launch.threads):
        # Backwards, so that the copy finds its first entries in the cache.
        for page in _find_pages(k, launch, launch.threads - 1 - thread):
            k.store(launch.gate, 8, launch.ticket, only_if=page.exists & page.is_out_of_range)
            with k.when(page.exists & page.faults.value.equals(0) & ~launch.set_storage.is_same(0)):
                k.store(
                    launch.gate, 8, launch.ticket, only_if=_add_to_set(k, launch, page.offsets[DST].value)
                )


_CHECK_KERNEL = Kernel("check", _check_pages, parameter_bytes=AXES_AT + 2 * size_of(Column))


def page_kernels(units: tuple[int, ...], formats: Formats) -> list[Kernel]:
    return [
        _CHECK_KERNEL,
        *(
            Kernel(
                kernel_name(f"pages_{unit}", formats),
                functools.partial(_copy_pages, unit=unit, formats=formats),
                parameter_bytes=PARAMETER_BYTES,
            )
            for unit in units
        ),
    ]
