"""The disk cache of machine code, in numba's cache directory.

numba's own cache would not do. It looks only at a function's own file, and so serves stale code after a
helper or a struct in another file has changed. It also goes by that file's path and time, and does not read a
directory that it cannot write, all of which a container image upsets.

Here a file's name stands for everything that its content depends on, so processes need no lock to share it.
"""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba

from .machine_code import processor
from .primitives import symbol_of

_OFFLOAD = Path(__file__).parents[1]
_CHECKSUM_BYTES = hashlib.sha256().digest_size
PREPARATIONS: list[Callable[[], object]] = []  # `python -m offload compile` calls these too


@functools.cache
def _digest(directory: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))).digest()


@functools.cache
def _stamp(directory: Path) -> str:
    """Stands for the compiler, the processor, our source, and that of the package around `directory`."""
    while (directory.parent / "__init__.py").exists():
        directory = directory.parent
    compiler = sys.implementation.cache_tag, sys.abiflags, numba.__version__, llvmlite.__version__
    tools = repr((compiler, processor())).encode()
    return hashlib.sha256(tools + _digest(_OFFLOAD) + _digest(directory)).hexdigest()[:16]


def can_keep(function: Callable[..., Any]) -> bool:
    """Whether the source that we can read tells all that the function does."""
    return not function.__closure__ and os.path.isfile(function.__code__.co_filename)


def _entry(function: Callable[..., Any], variant: str) -> str:
    """Its path within a cache directory."""
    source = Path(function.__code__.co_filename).absolute()
    details = f"{source.stem} {function.__code__.co_firstlineno} {variant}".encode()
    return f"{_stamp(source.parent)}/{symbol_of(function)}-{hashlib.sha256(details).hexdigest()[:16]}"


def directories() -> list[Path]:
    """They are read in this order, as far as the first that can be written, which gets what is compiled."""
    chosen = [Path(numba.config.CACHE_DIR).absolute()] if numba.config.CACHE_DIR else []
    users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numba")
    # The package's own directory comes last: files left there by `pip uninstall` shadow a later install.
    return [each / "offload" for each in (*chosen, users, _OFFLOAD / "__pycache__") if each.is_absolute()]


def _is_writable(directory: Path) -> bool:
    with contextlib.suppress(OSError):
        os.makedirs(directory, exist_ok=True)
    return os.access(directory, os.W_OK | os.X_OK)


def writable_directory() -> Path | None:
    return next(filter(_is_writable, directories()), None)


def read(function: Callable[..., Any], variant: str = "") -> bytes | None:
    for directory in directories() if can_keep(function) else ():
        with contextlib.suppress(OSError):
            stored = (directory / _entry(function, variant)).read_bytes()
            checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if hashlib.sha256(content).digest() == checksum:  # a crash can leave a file cut short
                return content
        if _is_writable(directory):
            break
    return None


def _write(function: Callable[..., Any], variant: str, content: bytes) -> None:
    """It gives up quietly, on a full disk for example."""
    directory = writable_directory() if can_keep(function) else None
    if directory is None:
        return
    path = directory / _entry(function, variant)
    # `tempfile` would make a file that no other user can read.
    draft = path.with_name(os.urandom(8).hex())
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def read_or_make(function: Callable[..., Any], make: Callable[[], bytes], variant: str = "") -> bytes:
    """What `make` gives. That must depend only on the source of the function's package, and on `variant`."""
    content = read(function, variant)
    if content is None:
        content = make()
        _write(function, variant, content)
    return content
