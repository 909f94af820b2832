"""Making sure that somebody hears of a queued operation's failure."""

import ctypes
import warnings
from errno import ENOMEM

from ..core.errors import OffloadError, OutOfMemoryError, read_message
from ..core.tasks import FailureRecord


class Fate:
    """What a run of operations shares: the first to fail cancels those after it."""

    __slots__ = ("__weakref__", "address", "is_told", "record")

    def __init__(self) -> None:
        self.is_told = False
        self.record = FailureRecord()
        self.address = ctypes.addressof(self.record)

    @property
    def has_failed(self) -> bool:
        return self.record.code[0] != 0

    def tell(self, prefix: str = "") -> OffloadError:
        """The exception, which the caller raises."""
        self.is_told = True
        kind = OutOfMemoryError if self.record.code[0] == ENOMEM else OffloadError
        return kind(prefix + read_message(self.record.message))

    def warn_unless_told(self) -> None:
        if self.has_failed and not self.is_told:
            warnings.warn(
                f"nobody waited for queued work that failed: {self.tell()}", RuntimeWarning, stacklevel=1
            )

    __del__ = warn_unless_told
