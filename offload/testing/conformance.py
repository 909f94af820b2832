"""Holding offload's own devices to the rules, in this process."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..device import registry
from ..transfer.blocks import HOST
from .front_ends import CHECKS
from .outcomes import Status
from .runtime import routines_of

if TYPE_CHECKING:
    from .rules.rule import Devices, Rule


class ConformanceError(AssertionError):
    """A device breaks a rule."""


def breach(rule: "Rule", all_devices: Iterable["Devices"], omp: Any) -> str | None:
    """How offload breaks a rule, if it does. Where OpenMP leaves the rule open, our own manual does not."""
    host = omp.omp_get_initial_device()
    for case in rule.cases(all_devices):
        status, text = rule.program(case, host).run(omp, not rule.is_required)
        if status == Status.OBSERVED and rule.promise not in (None, text):
            status, text = Status.FAILED, f"it {text}, but offload promises that it {rule.promise}"
        if status == Status.FAILED:
            return ", ".join(filter(None, [case.place(host), text]))
    return None


def check_device(n: int) -> None:
    """Run the conformance checks on a device. A ConformanceError names the first rule that it breaks."""
    from .rules import RULES  # here, so that `import offload` does not pay for them

    target, omp = registry.target(n), routines_of("offload")
    where, host = f"device {n}, of the {target.plugin.name} plugin,", len(registry.targets())
    number = host if target.number == HOST else target.number
    siblings = [each.number for each in registry.targets() if each.plugin is target.plugin][:3]
    numbers = sorted({number, *siblings, host})
    for rule in RULES.values():
        own = [devices for devices in rule.scope(numbers) if number in devices]
        if target.number == HOST:  # a copy between it and a device is checked with that device
            own = [devices for devices in own if set(devices) == {host}]
        if not rule.is_large and (complaint := breach(rule, own, omp)):
            raise ConformanceError(f'{where} breaks the rule "{rule.statement}" ({rule.name}): {complaint}')
    for statement, check in CHECKS.items():
        try:
            check(target.number)
        except Exception as error:
            raise ConformanceError(f'{where} breaks the rule "{statement}": {error}') from error
