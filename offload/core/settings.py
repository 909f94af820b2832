"""The environment variables. A bad value of ours is an error; of OpenMP's, a warning, as in libgomp."""

import os
import warnings

from .cores import usable_core_count

MAX_THREADS = 256


class SettingError(ValueError):
    """An environment variable has a value that we cannot use."""


def choice(name: str, *allowed: str) -> str:
    """One of `allowed`, in any case; the first when the variable is unset."""
    value = os.environ.get(name, "").strip().lower() or allowed[0]
    if value not in allowed:
        _reject(name, "one of " + ", ".join(allowed))
        return allowed[0]
    return value


def integer(name: str, default: int, lowest: int, highest: int) -> int:
    # OMP_NUM_THREADS may list one count for each level of nesting.
    text = os.environ.get(name, "").partition(",")[0].strip()
    if text.isdecimal() and lowest <= int(text) <= highest:
        return int(text)
    if text:
        _reject(name, f"an integer from {lowest} to {highest}")
    return default


def _reject(name: str, expected: str) -> None:
    message = f"{name} is {os.environ[name]!r}; set it to {expected}"
    if not name.startswith("OMP_"):
        raise SettingError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def thread_count() -> int:
    usual = integer("OMP_NUM_THREADS", usable_core_count(), 1, 2**31 - 1)
    return integer("OFFLOAD_NUM_THREADS", min(usual, 16), 1, MAX_THREADS)


def target_offload() -> str:
    return choice("OMP_TARGET_OFFLOAD", "default", "mandatory", "disabled")
