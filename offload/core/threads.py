"""Starting the native threads that work in the background."""

from typing import Annotated

from ..native import Struct, Text, Word, address_of, helper, libc, local, static
from .cores import cores_despite_binding

_MASK_WORDS = 128


class _Affinity(Struct):
    is_chosen: bool  # otherwise a new thread inherits its cores, as usual
    mask: Annotated[list[int], _MASK_WORDS]  # a cpu_set_t


_AFFINITY = static(_Affinity)


def choose_affinity() -> None:
    mask = sum(1 << core for core in cores_despite_binding())
    _AFFINITY.mask[:] = [mask >> 64 * word & 2**64 - 1 for word in range(_MASK_WORDS)]
    _AFFINITY.is_chosen = mask != 0


@helper
def start_thread(function: int, argument: int, name: Text) -> bool:
    """Run the function at an address on a new thread, which nobody joins. False if the system refuses."""
    thread = local(Word)
    if libc.pthread_create(thread, 0, function, argument) != 0:
        return False
    if _AFFINITY.is_chosen:
        libc.pthread_setaffinity_np(thread.value, 8 * _MASK_WORDS, address_of(_AFFINITY.mask))
    libc.pthread_setname_np(thread.value, name)  # for `top` and debuggers; at most 15 characters
    libc.pthread_detach(thread.value)
    return True
