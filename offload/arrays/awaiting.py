"""Waiting for earlier work on an array that is about to be exported, or read by NumPy."""

from ..core.errors import last_exception
from ..entry.awaiting import await_queued_users, await_writers
from ..interop.operand import Described
from ..interop.views import read_view
from ..native import Object, builtin, local
from ..transfer.views import View


@builtin
def _await(array: Object, is_handed_over: bool) -> bool:
    view = local(View)
    read_view(view, array)
    return await_queued_users(view) if is_handed_over else await_writers(view)


def before_handing_over(operation: str, array: Described) -> None:
    if not _await(array, True):
        raise last_exception(operation)


def before_reading(operation: str, array: Described) -> None:
    """For an index or a fill value, which Python checks and converts before any copy begins."""
    if not _await(array, False):
        raise last_exception(operation)
