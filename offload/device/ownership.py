"""Which device a bare address belongs to, for the operations that are not told."""

from errno import EINVAL

from ..core.errors import fail, last_exception
from ..native import Text, Word, call, compiled, with_gil
from ..transfer.blocks import HOST
from ..transfer.layouts import SIZE_LIMIT
from .allocation_table import owner_in_table
from .contract import ELSEWHERE, UNANSWERED
from .device_table import entry_of, open_device


@compiled
def find_owner(owner: Word, address: int, device: int, name: Text) -> bool:
    """Find the device number for an address that the caller says is `device`'s or the host's.

    An address that nobody knows counts as the host's. Validation then decides whether it really is.
    """
    if not 0 < address < SIZE_LIMIT:
        return fail(EINVAL, "%s is %#lx, which is no address", name, address)
    if not open_device(device):
        return False
    entry = entry_of(device)
    ask_plugin = entry.operations.memory.find_owner
    ordinal = call(ask_plugin, address) if ask_plugin else ELSEWHERE
    if ordinal == UNANSWERED:
        return False
    if ordinal != ELSEWHERE:
        owner.value = HOST if ordinal == HOST else device - entry.ordinal + ordinal
    else:
        owner.value = owner_in_table(entry.space, address)
        if owner.value == HOST:  # it may still be a stand-in device's, whose addresses are the host's
            owner.value = owner_in_table(HOST, address)
    return True


_find_owner = with_gil(find_owner)


def device_holding(address: int, nbytes: int, device: int, operation: str) -> int:
    if not (0 < address < SIZE_LIMIT and nbytes < SIZE_LIMIT):
        raise ValueError(f"{operation}: {nbytes} bytes at {address:#x} are not in any memory")
    owner = Word()
    if not _find_owner(owner, address, device, b"the address"):
        raise last_exception(operation)
    return owner.value
