"""Running one rule on all of a runtime's devices, and narrowing a failure down to its smallest call."""

import time
from typing import NamedTuple

from .c_source import c_source
from .outcomes import Outcome, Status
from .rectangles import Rectangle
from .rules.rule import Case, Rule
from .worker import Worker

_SECONDS_TO_SHRINK = 20  # each try that fails costs a new process, and each that hangs the whole time limit


class Result(NamedTuple):
    rule: Rule
    status: Status
    text: str
    seconds: float
    c_program: str | None = None


def _shrink(worker: Worker, rule: Rule, case: Case, outcome: Outcome) -> tuple[Case, Outcome]:
    deadline, tried = time.monotonic() + _SECONDS_TO_SHRINK, set()
    candidates = case.example.smaller() if isinstance(case.example, Rectangle) else iter(())
    while (block := next(candidates, None)) and time.monotonic() < deadline:
        if block not in tried:
            tried.add(block)
            smaller = case._replace(example=block)
            if (answer := worker.run(rule, smaller)).status == Status.FAILED:
                case, outcome, candidates = smaller, answer, block.smaller()
    return case, outcome


def _investigate(worker: Worker, rule: Rule, case: Case, outcome: Outcome) -> tuple[str, str | None]:
    """What went wrong, and the C program that shows it."""
    _, host, toolchain = worker.description
    if (alone := worker.run(rule, case)).status == Status.FAILED:
        case, outcome = _shrink(worker, rule, case, alone)
    text = ", ".join(filter(None, [case.place(host), outcome.text]))
    if alone.status != Status.FAILED:
        text += "; it did not recur in a new process, so it is a race or the effect of an earlier call"
    paragraphs = [f"{rule.name} (OpenMP {rule.section}): {rule.statement}.", f"But {text}."]
    return text, toolchain and c_source(rule.program(case, host), toolchain, rule.name, paragraphs)


def _summary(observed: dict[str, list[Case]], host: int) -> str:
    """What the runtime does, and where, if that is not the same everywhere."""
    if len(observed) == 1:
        return next(iter(observed))

    def places(cases: list[Case]) -> str:
        names = [["host" if number == host else str(number) for number in case.devices] for case in cases]
        return ", ".join(" to ".join(each[::-1]) for each in names)

    return "; ".join(f"{text} [{places(cases)}]" for text, cases in observed.items())


def _verdict(worker: Worker, rule: Rule) -> tuple[Status, str, str | None]:
    count, host, _ = worker.description
    observed: dict[str, list[Case]] = {}
    skips, passes = [], 0
    for case in rule.cases(rule.scope([*range(count), host])):
        outcome = worker.run(rule, case)
        if outcome.status == Status.FAILED:
            return Status.FAILED, *_investigate(worker, rule, case, outcome)
        if outcome.status == Status.OBSERVED:
            observed.setdefault(outcome.text, []).append(case)
        elif outcome.status == Status.SKIPPED:
            skips.append(outcome.text)
        else:
            passes += 1
    if observed:
        worker.stop()  # what OpenMP leaves open may have damaged its memory
        return Status.OBSERVED, _summary(observed, host), None
    if passes:
        remark = f"{len(skips)} of {len(skips) + passes} cases skipped: {skips[0]}" if skips else ""
        return Status.PASSED, remark, None
    return Status.SKIPPED, skips[0] if skips else "it has too few devices", None


def run_rule(worker: Worker, rule: Rule) -> Result:
    began = time.monotonic()
    status, text, c_program = _verdict(worker, rule)
    return Result(rule, status, text, time.monotonic() - began, c_program)
