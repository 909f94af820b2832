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
    room: int  # it doubles with each batch
    count: int
    dsts: Annotated[list[int], _MOST_ROWS]
    srcs: Annotated[list[int], _MOST_ROWS]
    sizes: Annotated[list[int], _MOST_ROWS]


@helper
def begin_rows(rows: RowList, stream: int, context: int) -> None:
    rows.stream, rows.context, rows.count = stream, context, 0
    rows.room = TUNING.first_list_rows if context else 1


@helper
def _start_batch(rows: RowList, stream: int) -> int:
    first = local(Word)
    first.value = 0
    dsts, srcs, sizes = address_of(rows.dsts), address_of(rows.srcs), address_of(rows.sizes)
    result = driver.cuMemcpyBatchAsync(
        dsts, srcs, sizes, rows.count, _ATTRIBUTES, first, 1, local(Word), stream
    )
    return noted(result, "cuMemcpyBatchAsync")


@helper
def _start_batch_for_legacy_stream(rows: RowList) -> int:
    """The driver takes no batch on that stream, so it goes on another, in the same place in the order."""
    detour = stand_in_stream(at(Context, rows.context))
    if not (detour and order_after(detour, CU_STREAM_LEGACY)):
        return driver.CUDA_ERROR_NOT_SUPPORTED
    result = _start_batch(rows, detour)
    return result if order_after(CU_STREAM_LEGACY, detour) else result or driver.cuStreamSynchronize(detour)


@compiled
def flush_rows(rows: RowList) -> int:
    """Start the rows that have been added. Returns the driver's result."""
    result, count = driver.CUDA_ERROR_NOT_SUPPORTED, rows.count
    if count >= _FEWEST_ROWS:
        is_legacy = rows.stream == CU_STREAM_LEGACY
        result = _start_batch_for_legacy_stream(rows) if is_legacy else _start_batch(rows, rows.stream)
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
    return flush_rows(rows) if rows.count == rows.room else CUDA_SUCCESS
