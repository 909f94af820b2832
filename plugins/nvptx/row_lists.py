"""Flat copies for the copy engine, gathered into the driver's batches.

A call of its own takes the driver 2 us, and a place in a batch 0.5 us. Batches are short, so that the engine
works on one while the driver prepares the next.
"""

from typing import Annotated

from offload.native import Struct, Word, address_of, at, compiled, helper, local, static

from . import driver
from .contexts import Context, order_after, stand_in_stream
from .driver import CU_STREAM_LEGACY, CUDA_SUCCESS, REFUSALS, CUmemcpyAttributes, noted
from .tuning import TUNING

_MOST_ROWS = 128
_FEWEST_ROWS = 3

_ATTRIBUTES = static(CUmemcpyAttributes)
_ATTRIBUTES.src_access_order = driver.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
_ATTRIBUTES.flags = driver.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE


class RowList(Struct):
    stream: int
    context: int  # the address of the current Context; 0 if each row must have a call of its own
    is_on_detour: bool
    room: int  # it doubles with each batch
    count: int
    dsts: Annotated[list[int], _MOST_ROWS]
    srcs: Annotated[list[int], _MOST_ROWS]
    sizes: Annotated[list[int], _MOST_ROWS]


@helper
def begin_rows(rows: RowList, stream: int, context: int) -> None:
    rows.stream, rows.context, rows.count, rows.is_on_detour = stream, context, 0, False
    rows.room = TUNING.first_list_rows if context else 1


@helper
def _leave_legacy_stream(rows: RowList) -> bool:
    """The driver takes no batch on that stream, so the rest goes on another, in the same order."""
    detour = stand_in_stream(at(Context, rows.context))
    rows.is_on_detour = detour != 0 and order_after(detour, CU_STREAM_LEGACY)
    rows.stream = detour if rows.is_on_detour else rows.stream
    return rows.is_on_detour != 0


@helper
def _start_batch(rows: RowList) -> int:
    first = local(Word)
    first.value = 0
    dsts, srcs, sizes = address_of(rows.dsts), address_of(rows.srcs), address_of(rows.sizes)
    result = driver.cuMemcpyBatchAsync(
        dsts, srcs, sizes, rows.count, _ATTRIBUTES, first, 1, local(Word), rows.stream
    )
    return noted(result, "cuMemcpyBatchAsync")


@compiled
def _flush(rows: RowList) -> int:
    result, count = driver.CUDA_ERROR_NOT_SUPPORTED, rows.count
    if count >= _FEWEST_ROWS and (rows.stream != CU_STREAM_LEGACY or _leave_legacy_stream(rows)):
        result = _start_batch(rows)
        rows.room = min(2 * rows.room, _MOST_ROWS)
    rows.count = 0
    if result not in REFUSALS:
        return result
    for number in range(count):
        result = driver.cuMemcpyAsync(rows.dsts[number], rows.srcs[number], rows.sizes[number], rows.stream)
        if noted(result, "cuMemcpyAsync") != CUDA_SUCCESS:
            return result
    return CUDA_SUCCESS


@helper
def add_row(rows: RowList, dst: int, src: int, nbytes: int) -> int:
    """Returns the driver's result, if that was called."""
    rows.dsts[rows.count], rows.srcs[rows.count], rows.sizes[rows.count] = dst, src, nbytes
    rows.count += 1
    return _flush(rows) if rows.count == rows.room else CUDA_SUCCESS


@helper
def end_rows(rows: RowList, result: int) -> int:
    """Start the last rows, unless the driver's `result` so far is a failure. Returns the overall one."""
    result = result or _flush(rows)
    if rows.is_on_detour and not order_after(CU_STREAM_LEGACY, rows.stream):
        return result or noted(driver.cuStreamSynchronize(rows.stream), "cuStreamSynchronize")
    return result
