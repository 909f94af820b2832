"""The self-check: what we assume about the insides of numba, NumPy, CPython and the C library.

None of those promises the private hooks or the struct layouts that this package relies on. If one has
changed, compiled code would read the wrong bytes or run stale machine code, with no error. So each
assumption is stated as a function, beside the code that makes it, and is tried before any code is loaded.
"""

import platform
from collections.abc import Callable

import numba
import numpy as np

_untried: dict[Callable[[], bool], str] = {}


def unsupported(problem: str) -> str:
    return (
        f"offload cannot run on Python {platform.python_version()}, numba {numba.__version__} and NumPy "
        f"{np.__version__}: {problem}. Install the versions that offload requires (`pip check` lists the "
        "conflicts), or a newer offload"
    )


def assumption(statement: str) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Register a function that tells whether `statement` is true in this process."""

    def register(holds: Callable[[], bool]) -> Callable[[], bool]:
        _untried[holds] = statement
        return holds

    return register


def verify_assumptions() -> None:
    """Raise RuntimeError for the first assumption that is false. One that has held is not tried again."""
    for holds, statement in list(_untried.items()):
        if not holds():
            raise RuntimeError(unsupported(f"it assumes that {statement}, and that is not so"))
        del _untried[holds]
