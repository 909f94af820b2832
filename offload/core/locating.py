"""Which device a bare address belongs to, for the operations that are not told."""

import ctypes
from errno import EINVAL

from ..native import Text, call, compiled
from .contract import ELSEWHERE, UNANSWERED
from .errors import fail, last_exception
from .ledger import owner_in_ledger
from .slots import open_device, slot_of
from .transfer import HOST, SIZE_LIMIT, Side, place


@compiled
def place_address(side: Side, address: int, device: int, name: Text) -> bool:
    """Put `side` at an address that is `device`'s, or in the host's reach. The check does the rest."""
    if not 0 < address < SIZE_LIMIT:
        return fail(EINVAL, "%s is %#lx, which is no address", name, address)
    if not open_device(device):
        return False
    slot = slot_of(device)
    ordinal = call(slot.operations.locate, address) if slot.operations.locate else ELSEWHERE
    if ordinal == UNANSWERED:
        return False
    if ordinal != ELSEWHERE:
        owner = HOST if ordinal == HOST else device - slot.ordinal + ordinal
    else:
        owner = max(owner_in_ledger(slot.space, address), HOST)
        owner = max(owner_in_ledger(HOST, address), HOST) if owner == HOST else owner
    place(side, owner, address, True)
    return True


def device_holding(address: int, nbytes: int, device: int, operation: str) -> int:
    side, name = Side(), ctypes.create_string_buffer(b"the address")
    if not (0 < address < SIZE_LIMIT and nbytes < SIZE_LIMIT):
        raise ValueError(f"{operation}: {nbytes} bytes at {address:#x} are not in any memory")
    if not place_address(side, address, device, ctypes.addressof(name)):
        raise last_exception(operation)
    return side.device
