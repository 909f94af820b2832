"""Compiled code reaches the entry points with no Python object, and without the GIL."""

import numpy as np
import pytest
from blocks import mirrored_array
from machine import DEVICES

from offload.dispatch.submission import BLOCKING
from offload.entry.batches import add_pair, copy_pairs
from offload.entry.copying import copy_views
from offload.entry.indexed import IndexedCopy, add_layer, begin_selection, copy_selected, take_index
from offload.entry.rectangles import Rectangle, copy_rectangle
from offload.native import compiled, helper, local
from offload.transfer.batches import Batch, begin_batch, clear
from offload.transfer.blocks import HOST
from offload.transfer.layouts import SRC
from offload.transfer.views import View

WIDTH = 5


@helper
def describe_rows(view: View, device: int, address: int, rows: int) -> None:
    view.device, view.address, view.stream, view.is_writable, view.is_bare = device, address, 0, True, False
    view.rank, view.itemsize, view.shape[0], view.strides[0] = 1, 8 * WIDTH, rows, 8 * WIDTH


@compiled
def use_each(device: int, there: int, here: int, index: int) -> bool:
    """Rows 0 to 5 of `there` get rows 0, 1, 5, 2, 4 and 4 of `here`."""
    dst, src, positions, copy, row = local(View), local(View), local(View), local(IndexedCopy), 8 * WIDTH
    describe_rows(dst, device, there, 2)
    describe_rows(src, HOST, here, 2)
    copied = copy_views(dst, src, BLOCKING, False)

    describe_rows(dst, device, there + 2 * row, 2)
    describe_rows(src, HOST, here, 6)
    describe_rows(positions, HOST, index, 2)
    positions.itemsize = positions.strides[0] = 8
    paged = begin_selection(copy, 0, False, 0, BLOCKING) and take_index(copy, SRC, positions, True, "index")
    paged = paged and add_layer(copy, dst, src, 0) and copy_selected(copy)
    clear(copy.batch)

    describe_rows(dst, device, there + 4 * row, 1)
    describe_rows(src, HOST, here + 4 * row, 1)
    rectangle = local(Rectangle)
    rectangle.element_bytes, rectangle.width, rectangle.height, rectangle.is_fill = 8, WIDTH, 1, False
    rectangle.dst_pitch = rectangle.src_pitch = WIDTH
    drawn = copy_rectangle(dst, src, rectangle, device, BLOCKING)

    batch, dst.address = local(Batch), there + 5 * row
    begin_batch(batch)
    batched = add_pair(batch, dst, src, 0) and copy_pairs(batch, BLOCKING)
    clear(batch)
    return copied and paged and drawn and batched


@pytest.mark.parametrize("place", DEVICES)
def test_a_compiled_function_calls_each_entry_point(place):
    memory, there, expected = mirrored_array(place, (6, WIDTH), "i8")
    here, index = np.arange(6 * WIDTH).reshape(6, WIDTH), np.array([-1, 2])
    address = there.ctypes.data if place == "host" else there.ptr
    assert use_each(DEVICES[place], address, here.ctypes.data, index.ctypes.data) == 1
    expected[:] = here[[0, 1, 5, 2, 4, 4]]
    memory.check()
