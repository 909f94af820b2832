"""The way in for every front end: `execute` one normalised Transfer."""

from errno import ENOMEM

from ..native import call, compiled, helper, libc, local
from .allocation import allocate_temporary, free_temporary
from .boxes import narrow, packed_size, via_buffer
from .checks import check, operations_for
from .contract import DECLINED, DONE
from .errors import fail
from .marks import admits, has_streams, wait_for
from .overlap import may_overlap
from .routing import route
from .rows import repeat_row
from .slots import open_device
from .transfer import (
    HOST,
    Transfer,
    add_axis,
    clone_into,
    first_byte,
    is_paged,
    normalise,
    place,
    repeats_pattern,
)

_PATTERN_BYTES = 16 << 10
_SMALL_TEMPORARY = 1 << 20  # above it, the host plugin's huge pages repay a call into Python


@compiled
def wait_for_stream(device: int, stream: int) -> bool:
    """Return when an operand's stream has finished its work. Plugins see to their default stream, 0."""
    if stream == 0:
        return True
    return open_device(device) and (
        not has_streams(device) or (admits(device, stream) and wait_for(device, stream))
    )


@helper
def _check_and_route(transfer: Transfer) -> bool:
    return check(transfer) and route(transfer, 1)


@helper
def _changes_nothing(transfer: Transfer) -> bool:
    for axis in range(transfer.rank):
        if transfer.dst.stride[axis] != transfer.src.stride[axis]:
            return False
    return first_byte(transfer.dst) == first_byte(transfer.src) and not is_paged(transfer)


@helper
def _copy_via_temporary(transfer: Transfer) -> bool:
    """Read all of the source before any of the destination is written."""
    device, nbytes = max(transfer.dst.device, transfer.src.device), packed_size(transfer)
    small = libc.malloc(nbytes) if device == HOST and nbytes < _SMALL_TEMPORARY else 0
    temporary = small or allocate_temporary(device, nbytes)
    if not temporary:
        return False
    pack, unpack = local(Transfer), local(Transfer)
    via_buffer(pack, unpack, transfer, device, temporary)
    copied = _check_and_route(pack) and _check_and_route(unpack)
    if small:
        libc.free(small)
    else:
        free_temporary(device, temporary)
    return copied


@helper
def _fill_with_runs(transfer: Transfer) -> bool:
    """Repeat the pattern into a long run first, so that the plugin copies wide rows rather than items."""
    width, items = transfer.extent[0], transfer.extent[1]
    run_items = min(items, _PATTERN_BYTES // width & -16)  # a multiple of 16 keeps the runs aligned
    run = libc.malloc(run_items * width)
    if not run:
        return fail(ENOMEM, "cannot allocate %ld bytes of host memory for the pattern", run_items * width)
    repeat_row(run, first_byte(transfer.src), width, run_items)

    filled, part = True, local(Transfer)
    runs, left_over = items // run_items, items % run_items
    for start, length, repeats in ((0, run_items, runs), (items - left_over, left_over, 1)):
        if filled and length:
            clone_into(part, transfer)
            place(part.src, HOST, run)
            narrow(part, 1, start, length)
            part.src.stride[1] = width
            if repeats > 1:
                add_axis(part, repeats, length * width, 0)
            normalise(part, part.dst)
            filled = _check_and_route(part)
    libc.free(run)
    return filled


@compiled
def execute(transfer: Transfer) -> bool:
    """Check and copy a normalised Transfer, as if its source were read first."""
    if not check(transfer):
        return False
    if may_overlap(transfer, transfer.dst, transfer, transfer.src):
        return _changes_nothing(transfer) or _copy_via_temporary(transfer)
    if (
        transfer.dst.device != HOST
        and transfer.extent[0] <= _PATTERN_BYTES // 16
        and repeats_pattern(transfer)
    ):
        fill = operations_for(transfer).fill
        outcome = call(fill, transfer) if fill else DECLINED
        return _fill_with_runs(transfer) if outcome == DECLINED else outcome == DONE
    return route(transfer, 1)


@compiled
def execute_all(transfers: Transfer, batched: int, count: int) -> bool:
    """Copy checked, independent Transfers. The first `batched` go together; the rest may overlap."""
    if not route(transfers, batched):
        return False
    for number in range(batched, count):
        if not execute(transfers[number]):
            return False
    return True
