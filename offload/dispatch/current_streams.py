"""The current streams of the libraries, such as PyTorch, that have started CUDA in this process.

`interop/streams.py` knows the libraries. It is asked again only after something was imported, so a copy
learns that there are none from one comparison, with or without the GIL.
"""

from collections.abc import Callable
from errno import EIO
from typing import Annotated

from ..core.errors import fail, recording_failure
from ..device import registry
from ..device.contract import DLPACK_CUDA, ELSEWHERE
from ..native import Struct, Word, call, call_python, callback, helper, module_count, static
from ..transfer.blocks import Region

_MOST_LIBRARIES = 4


class _Libraries(Struct):
    starts: int  # how often `look_again` was called
    changes_seen: int  # that, and the number of modules, at the last look
    count: int
    getters: Annotated[list[int], _MOST_LIBRARIES]  # the addresses of the Python functions
    # For the first library, if it has one: the `current_work_stream` of DLPack's exchange API.
    native_getter: int
    find_user: int  # see `MemoryManager.host_memory_probe`


_LIBRARIES = static(_Libraries)
# Each finder says, for one library that has started CUDA, how to get its current stream for a GPU's ordinal:
# by a Python function, and perhaps also by the address of a C function. It gives None for any other.
finders: list[Callable[[], tuple[Callable[[int], int], int] | None]] = []
_ever_found: dict[int, object] = {}  # another thread may be about to call one that is replaced


def look_again() -> None:
    """Have the next copy ask the finders, though nothing was imported."""
    _LIBRARIES.starts += 1


@callback
def _look_for_libraries(changes: int) -> bool:
    with recording_failure():
        found = sorted(filter(None, [find() for find in finders]), key=lambda library: not library[1])
        manager = registry.cuda_memory_manager() if found else None
        _LIBRARIES.find_user = manager.host_memory_probe() if manager else 0
        for number, (getter, _) in enumerate(found):
            _ever_found[id(getter)] = getter
            _LIBRARIES.getters[number] = id(getter)
        _LIBRARIES.native_getter, _LIBRARIES.count = found[0][1] if found else 0, len(found)
        _LIBRARIES.changes_seen = changes
        return True
    return False


@helper
def _count_changes() -> int:
    return module_count() + (_LIBRARIES.starts << 32)


@helper
def are_no_libraries_known() -> bool:
    """Whether it is certain, without asking Python, that there are none."""
    return _LIBRARIES.count == 0 and _count_changes() == _LIBRARIES.changes_seen


@helper
def find_libraries() -> bool:
    """Bring the functions below up to date, or fail."""
    changes = _count_changes()
    return changes == _LIBRARIES.changes_seen or _look_for_libraries(changes)


@helper
def library_count() -> int:
    return _LIBRARIES.count


@helper
def read_current_stream(stream: Word, library: int, ordinal: int) -> bool:
    if library == 0 and _LIBRARIES.native_getter:
        # It returns C's `int`, so the high half of the word is undefined.
        is_read = call(_LIBRARIES.native_getter, DLPACK_CUDA, ordinal, stream) & 0xFFFFFFFF == 0
    else:
        stream.value = call_python(_LIBRARIES.getters[library], -1, 1, ordinal)
        is_read = stream.value >= 0
    return is_read or fail(EIO, "another library did not give its current stream for GPU %ld", ordinal)


@helper
def gpu_that_may_use(region: Region) -> int:
    """For a Region of the host's, the GPU on which those libraries may be using it; or ELSEWHERE."""
    return call(_LIBRARIES.find_user, region.span) if _LIBRARIES.find_user else ELSEWHERE
