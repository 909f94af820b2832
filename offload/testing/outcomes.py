"""How one case of a rule can end."""

import enum
from typing import Any, NamedTuple


class Failure(AssertionError):
    """The runtime did not do what the program expects."""


class Skip(Exception):
    """The runtime or the machine lacks something that the program needs."""


class Status(enum.StrEnum):
    PASSED = "pass"
    FAILED = "FAIL"
    SKIPPED = "skip"
    OBSERVED = "open"


class Outcome(NamedTuple):
    status: Status
    text: str = ""  # the reason for a failure or a skip, or what the runtime did


def explained(omp: Any, complaint: str) -> str:
    """Add the reason that a routine failed, which offload keeps and other runtimes do not."""
    reason = omp.last_error() if hasattr(omp, "last_error") else None
    return f"{complaint} ({reason})" if reason else complaint
