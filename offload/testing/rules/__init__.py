"""The rules of OpenMP's device routines, which serve `check_device`, `check --runtime` and our own tests.

Each is either required by the specification, or left open by it. They go from the simplest calls up, so the
first that fails names the fault.
"""

# isort: off
from . import allocation, flat_copies, rectangular_copies, open_rectangles  # noqa: F401
from . import memsets, tasks, presence, device_numbers  # noqa: F401
from .rule import DEFINED

# isort: on

RULES = {rule.name: rule for rule in sorted(DEFINED, key=lambda rule: not rule.is_required)}
