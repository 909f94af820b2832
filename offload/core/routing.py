"""Handing checked Transfers to their plugins, and the generic fallbacks for what a plugin declines."""

from errno import EIO, ENOMEM

from ..native import call, compiled, helper, libc, local
from .boxes import Split, packed_size, plan_split, take_box, via_buffer
from .checks import check, crosses_plugins, operations_for
from .contract import DECLINED, DONE, FAILED
from .errors import fail, log_fallback
from .slots import copy_in_python
from .transfer import HOST, Transfer, Walk, advance, clone_into, set_row, start_walk

_RELAY_BYTES = 16 << 20


@helper
def _is_between_devices(transfer: Transfer) -> bool:
    dst, src = transfer.dst.device, transfer.src.device
    return dst != src and dst != HOST and src != HOST


@helper
def _copy_row_by_row(transfer: Transfer) -> int:
    copy_flat = operations_for(transfer).copy_flat
    row, walk = local(Transfer), local(Walk)
    clone_into(row, transfer)
    set_row(row, transfer.extent[0])
    row.dst.index = row.src.index = 0
    start_walk(walk, transfer, 1)
    while True:
        row.dst.offset, row.src.offset = walk.dst - row.dst.origin, walk.src - row.src.origin
        if not copy_flat:
            outcome = copy_in_python(row)
        else:
            # The route that suited the block may not suit a row.
            outcome = call(copy_flat, row) if transfer.rank == 1 or check(row) else FAILED
        if outcome != DONE or not advance(walk, transfer):
            return outcome


@compiled
def _copy_directly(transfer: Transfer) -> int:
    copy_strided = operations_for(transfer).copy_strided
    if transfer.rank > 1 and copy_strided:
        outcome = call(copy_strided, transfer)
        # Between two devices, packed chunks through the host beat a call for each row.
        if outcome != DECLINED or _is_between_devices(transfer):
            return outcome
        log_fallback("the plugin declined a strided copy: copying row by row")
    return _copy_row_by_row(transfer)


@helper
def _copy_leg(leg: Transfer) -> bool:
    outcome = _copy_directly(leg) if check(leg) else FAILED
    if outcome == DECLINED:
        fail(
            EIO,
            "the plugin declined a flat copy from device %ld to device %ld",
            leg.src.device,
            leg.dst.device,
        )
    return outcome == DONE


@helper
def _relay(transfer: Transfer) -> bool:
    """Pack chunks into host memory, and unpack them from there."""
    nbytes = min(packed_size(transfer), _RELAY_BYTES)
    buffer = libc.malloc(nbytes)
    if not buffer:
        return fail(ENOMEM, "cannot allocate %ld bytes of host memory to copy through", nbytes)
    split, box, pack, unpack = local(Split), local(Transfer), local(Transfer), local(Transfer)
    plan_split(split, transfer, transfer.dst, _RELAY_BYTES)
    copied = 0
    while copied < split.count:
        take_box(box, transfer, split, copied)
        via_buffer(pack, unpack, box, HOST, buffer)
        if not (_copy_leg(pack) and _copy_leg(unpack)):
            break
        copied += 1
    libc.free(buffer)
    return copied == split.count


@helper
def _copy_one(transfer: Transfer) -> bool:
    if not crosses_plugins(transfer):
        outcome = _copy_directly(transfer)
        if outcome != DECLINED:
            return outcome == DONE
        log_fallback("the plugin declined a direct copy: going through the host")
    return _relay(transfer)


@compiled
def route(transfers: Transfer, count: int) -> bool:
    """Copy checked Transfers that do not depend on each other. Neighbours on the same devices go together."""
    start = 0
    while start < count:
        first, end = transfers[start], start + 1
        while end < count and (
            transfers[end].dst.device == first.dst.device and transfers[end].src.device == first.src.device
        ):
            end += 1
        copy_batch, outcome = operations_for(first).copy_batch, DECLINED
        if end - start > 1 and copy_batch and not crosses_plugins(first):
            outcome = call(copy_batch, first, end - start)
        if outcome == FAILED:
            return False
        if outcome == DECLINED:
            for number in range(start, end):
                if not _copy_one(transfers[number]):
                    return False
        start = end
    return True
