"""Making sure that somebody hears of a queued operation's failure."""

import os
import warnings
import weakref
from errno import ENOMEM, ERANGE

from ..core.errors import OffloadError, OutOfMemoryError, SkippedEntryError, read_message
from ..dispatch.tasks import FailureRecord

# The failures that nobody has been told of, by their FailureGroup's id: the message, and a weak reference.
_untold: dict[int, tuple[str, object]] = {}
os.register_at_fork(after_in_child=_untold.clear)


def _warn(key: int) -> None:
    if entry := _untold.pop(key, None):
        warnings.warn(f"nobody waited for queued work that failed: {entry[0]}", RuntimeWarning, stacklevel=1)


def warn_of_all_untold() -> None:
    for key in list(_untold):
        _warn(key)


class FailureGroup(FailureRecord):
    """Operations that stand or fall together: the first of them to fail cancels those after it."""

    is_told = False

    @property
    def has_failed(self) -> bool:
        return self.code[0] != 0

    def warn_when_dropped(self) -> None:
        """Warn when the group is collected, or else at exit, unless somebody is told of the failure first."""
        key = id(self)
        _untold[key] = read_message(self.message), weakref.ref(self, lambda _: _warn(key))
        if self.is_told:  # asked last, since another thread may be telling
            _untold.pop(key, None)

    def warn_now(self) -> None:
        _warn(id(self))
        self.is_told = True

    def tell(self, prefix: str = "") -> OffloadError:
        """The exception, which the caller raises."""
        self.is_told = True
        _untold.pop(id(self), None)
        kind = {ENOMEM: OutOfMemoryError, ERANGE: SkippedEntryError}.get(self.code[0], OffloadError)
        return kind(prefix + read_message(self.message))
