"""The exceptions, and how a failure in compiled code becomes one.

Compiled code cannot raise. It calls `fail`, which leaves an errno and a message in this thread's
record, and returns False; the Python caller then raises `last_exception`.
"""

import contextlib
import ctypes
import logging
import os
import threading
from collections.abc import Iterator
from errno import EINTR, EINVAL, EIO, ENODEV, ENOMEM
from typing import Annotated

from ..native import (
    Struct,
    Text,
    Word,
    address_of,
    at,
    callback,
    compiled,
    helper,
    is_foreign_thread,
    libc,
    size_of,
    static,
)

logger = logging.getLogger("offload")


class OffloadError(RuntimeError):
    """A device or its driver failed."""


class OutOfMemoryError(OffloadError, MemoryError):
    """An allocation failed."""


class SkippedEntryError(OffloadError, ValueError):
    """Queued work found an entry of a device's index out of range, and copied only the others."""


class FatalDeviceError(OffloadError):
    """OpenMP would end the program here, so even the routines that return an errno raise it.

    Users' cached `@njit` functions import it by this module's name when they raise it, so it must not move.
    """


_EXCEPTIONS: dict[int, type[BaseException]] = {
    EINTR: KeyboardInterrupt,
    ENODEV: FatalDeviceError,
    ENOMEM: OutOfMemoryError,
    EINVAL: ValueError,
}
_CODES = [(kind, code) for code, kind in _EXCEPTIONS.items()] + [(MemoryError, ENOMEM), (TypeError, EINVAL)]
_TEXT_BYTES = 512
Message = Annotated[list[int], _TEXT_BYTES // 8]


class _Failure(Struct):
    code: int  # 0 once it has been reported
    reason: Message
    report: Message  # the operation's name and the reason


class _FailureKey(Word):
    """A pthread key, since threads of a `prange` loop have no lasting Python state."""


class _UnclaimedReport(Struct):
    """The latest failure on a thread of a `prange` loop. Nothing says which Python thread ran that."""

    mutex: libc.Mutex
    is_set: bool
    report: Message


_UNCLAIMED = static(_UnclaimedReport)
os.register_at_fork(after_in_child=lambda: libc.memset(_UNCLAIMED, 0, size_of(_UnclaimedReport)))
_KEY = static(_FailureKey)
libc.pthread_key_create(_KEY, ctypes.cast(ctypes.CDLL(None).free, ctypes.c_void_p).value)
_causes = threading.local()


@helper
def _this_thread() -> _Failure:
    if not libc.pthread_getspecific(_KEY.value):
        libc.pthread_setspecific(_KEY.value, libc.calloc(1, size_of(_Failure)))
    return at(_Failure, libc.pthread_getspecific(_KEY.value))


@compiled
def fail(code: int, template: Text, a: Text = 0, b: Text = 0, c: Text = 0, d: Text = 0) -> bool:
    """Record an errno and a printf-style reason, and return False."""
    failure = _this_thread()
    failure.code = code
    libc.snprintf(failure.reason, _TEXT_BYTES, template, a, b, c, d)
    return False


@compiled
def blame_item(noun: Text, number: int) -> bool:
    """Say in the recorded failure which of the caller's items it was for, and return False."""
    failure = _this_thread()
    if failure.code:
        length = libc.strlen(failure.reason)
        libc.snprintf(address_of(failure.reason) + length, _TEXT_BYTES - length, " (%s %ld)", noun, number)
    return False


@compiled
def report_into(message: list[int], operation: Text) -> int:
    """Write the recorded failure into a Message, and return its errno."""
    failure = _this_thread()
    if failure.code == 0:  # only Ctrl-C in a callback fails without recording why
        fail(EINTR, "interrupted")
    libc.snprintf(message, _TEXT_BYTES, "%s: %s", operation, failure.reason)
    code, failure.code = failure.code, 0
    return code


@helper
def _pass_on_report() -> None:
    """Leave this thread's report for the next call of `last_error`, since no Python code will ask here."""
    libc.pthread_mutex_lock(_UNCLAIMED.mutex)
    libc.memmove(_UNCLAIMED.report, _this_thread().report, _TEXT_BYTES)
    _UNCLAIMED.is_set = True
    libc.pthread_mutex_unlock(_UNCLAIMED.mutex)


@compiled
def _claim_report() -> None:
    libc.pthread_mutex_lock(_UNCLAIMED.mutex)
    libc.memmove(_this_thread().report, _UNCLAIMED.report, _TEXT_BYTES)
    _UNCLAIMED.is_set = False
    libc.pthread_mutex_unlock(_UNCLAIMED.mutex)


@compiled
def report(operation: Text) -> int:
    """Make the recorded failure this thread's `last_error`, and return its errno."""
    code = report_into(_this_thread().report, operation)
    if is_foreign_thread():
        _pass_on_report()
    else:
        _UNCLAIMED.is_set = False
    return code


def report_as(operation: str) -> int:
    """`report`, for callers in Python."""
    name = ctypes.create_string_buffer(operation.encode())
    return report(ctypes.addressof(name))


def read_message(message: list[int]) -> str:
    return ctypes.string_at(address_of(message)).decode(errors="replace")


def last_error() -> str | None:
    """Why this thread's latest failing call failed, or None if none has. Like errno, success keeps it."""
    if _UNCLAIMED.is_set:
        _claim_report()
    return read_message(_this_thread().report) or None


def exception_for(code: int) -> BaseException:
    """The exception for the failure that was just reported with this errno."""
    exception = _EXCEPTIONS.get(code, OffloadError)(read_message(_this_thread().report))
    cause = vars(_causes).pop("exception", None)
    if cause is not None and str(exception).endswith(str(cause)):
        exception.__cause__ = cause
    return exception


def last_exception(operation: str) -> BaseException:
    return exception_for(report_as(operation))


@contextlib.contextmanager
def recording_failure() -> Iterator[None]:
    """Turn an exception into a recorded failure, as a callback must before it returns to compiled code."""
    try:
        yield
    except Exception as error:
        failure = _this_thread()
        failure.code = next((code for kind, code in _CODES if isinstance(error, kind)), EIO)
        reason = (str(error) or type(error).__name__).encode(errors="replace")[: _TEXT_BYTES - 1]
        ctypes.memmove(address_of(failure.reason), reason, len(reason) + 1)
        # Without its traceback, which would keep the caller's arrays alive.
        _causes.exception = error.with_traceback(None)


class blaming(contextlib.AbstractContextManager[None]):
    """Turn whatever a plugin's method raises into an OffloadError that names the plugin."""

    def __init__(self, plugin_name: str) -> None:
        self._name = plugin_name

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, OffloadError):
            wrapper = OutOfMemoryError if isinstance(error, MemoryError) else OffloadError
            raise wrapper(f"the {self._name} plugin failed: {error!r}") from error


@callback
def log_fallback(text: Text) -> None:
    logger.debug("%s", ctypes.string_at(text).decode())
