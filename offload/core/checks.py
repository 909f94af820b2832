"""What the dispatcher makes sure of before any byte moves."""

from errno import EINVAL
from typing import Annotated

from ..native import Struct, Text, call, compiled, helper, local, static
from ..native.libc import PAGE_BYTES, is_unreadable
from .contract import DONE, ELSEWHERE, Operations, note_route
from .errors import fail
from .ledger import check_in_ledger
from .slots import SLOTS, is_open, open_device, slot_of
from .transfer import HOST, Side, Span, Transfer, clone_into, find_span

_KNOWN_PAGES = 4096


class _Readable(Struct):
    """Pages that the system said could be read. Asking takes longer than a small copy."""

    pages: Annotated[list[int], _KNOWN_PAGES]


_READABLE = static(_Readable)


@helper
def operations_for(transfer: Transfer) -> Operations:
    """Those of the side that is on a device, or else the host's."""
    return slot_of(max(transfer.dst.device, transfer.src.device)).operations


@helper
def crosses_plugins(transfer: Transfer) -> bool:
    dst, src = transfer.dst.device, transfer.src.device
    return dst != HOST and src != HOST and slot_of(dst).plugin != slot_of(src).plugin


@helper
def _resolve(side: Side) -> bool:
    if not open_device(side.device):
        return False
    slot = slot_of(side.device)
    side.device, side.ordinal, side.space = slot.device, slot.ordinal, slot.space
    return True


@helper
def _check_side(transfer: Transfer, side: Side, name: Text) -> bool:
    is_vouched_for = not side.is_raw and (side.device == HOST or slot_of(side.device).operations.check != 0)
    return is_vouched_for or check_in_ledger(transfer, side, name)


@helper
def _ask_about_one_side(transfer: Transfer, is_dst: bool) -> bool:
    masked = local(Transfer)
    clone_into(masked, transfer)
    side, other = (masked.dst, masked.src) if is_dst else (masked.src, masked.dst)
    other.ordinal = ELSEWHERE
    own_check = slot_of(side.device).operations.check
    return own_check == 0 or call(own_check, masked) == DONE


@helper
def _ask_about_bare_host_addresses(transfer: Transfer) -> bool:
    """A plugin that is in use may know one as device memory, which the host must not touch."""
    asked = 0
    for device in range(SLOTS.highest_open + 1):
        if is_open(device) and slot_of(device).operations.check not in (0, asked):
            asked = slot_of(device).operations.check
            if call(asked, transfer) != DONE:
                return False
    return True


@helper
def _ask_plugins(transfer: Transfer) -> bool:
    dst, src = transfer.dst, transfer.src
    if crosses_plugins(transfer):
        note_route(transfer, "relay", "the devices belong to different plugins, so it goes through the host")
        return _ask_about_one_side(transfer, True) and _ask_about_one_side(transfer, False)
    operations = operations_for(transfer)
    if operations.check:
        return call(operations.check, transfer) == DONE
    if operations.copy_strided:
        note_route(transfer, "host", "both sides are in host memory")
    else:
        note_route(transfer, "rows", "the plugin has only a flat copy")
    if dst.device == HOST and src.device == HOST and (dst.is_raw or src.is_raw):
        return _ask_about_bare_host_addresses(transfer)
    return True


@helper
def _has_been_readable(address: int) -> bool:
    page = address // PAGE_BYTES
    if page <= 0 or (_READABLE.pages[page % _KNOWN_PAGES] != page and is_unreadable(address)):
        return False
    _READABLE.pages[page % _KNOWN_PAGES] = page
    return True


@helper
def _check_bare_host_side(transfer: Transfer, side: Side, name: Text) -> bool:
    """Freed device memory, and an opaque device's, would pass for the host's and crash the process."""
    if side.device != HOST or not side.is_raw:
        return True
    span = local(Span)
    find_span(span, transfer, side)
    if not _has_been_readable(span.first):
        return fail(EINVAL, "%s at %#lx is neither in host memory nor in a live allocation", name, span.first)
    template = "%s, of %ld bytes at %#lx, ends outside host memory"
    return _has_been_readable(span.last) or fail(
        EINVAL, template, name, span.last + 1 - span.first, span.first
    )


@compiled
def check(transfer: Transfer) -> bool:
    """Resolve the devices of a normalised Transfer, have its memory verified, and note its route."""
    dst, src = transfer.dst, transfer.src
    return (
        _resolve(dst)
        and _resolve(src)
        and _check_side(transfer, dst, "dst")
        and _check_side(transfer, src, "src")
        and _ask_plugins(transfer)
        and _check_bare_host_side(transfer, dst, "dst")
        and _check_bare_host_side(transfer, src, "src")
    )
