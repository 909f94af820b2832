"""What the `@njit` functions that users cached with release 0.3.0 call. Newer ones go through `jit`.

They fill in a `Call` themselves. LLVM ends the process if one of their symbols is missing, so these must keep
their module and names, as must `services.serve_compiled`.
"""

from ..core.errors import recording_failure, report_as
from ..entry.openmp import perform_blocking
from ..native import Word, address_of, static, users_callback


class _Perform(Word):
    """The address of `perform_blocking`, once it is loaded."""


_PERFORM = static(_Perform)


@users_callback
def _load_perform() -> bool:
    with recording_failure():
        _PERFORM.value = address_of(perform_blocking)
        return True
    report_as("offload")
    return False
