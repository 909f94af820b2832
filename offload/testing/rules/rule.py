"""What a rule is, and the list of them all."""

import errno
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..program import Program

Devices = tuple[int, ...]  # none, one, or a destination and a source
Scope = Callable[[Sequence[int]], Iterable[Devices]]  # from the device numbers, of which the host's is last
Build = Callable[..., object]  # takes a Program, the devices, and the example if the rule has any
Examples = Sequence[Any] | Callable[[random.Random], Iterable[Any]]

REFUSES = f"returns {errno.EINVAL}, writes nothing"  # offload's promise for a bad argument


def once(numbers: Sequence[int]) -> Iterable[Devices]:
    return [()]


def each_device(numbers: Sequence[int]) -> Iterable[Devices]:
    return zip(numbers)


def each_but_the_host(numbers: Sequence[int]) -> Iterable[Devices]:
    return zip(numbers[:-1])


def each_pair(numbers: Sequence[int]) -> Iterable[Devices]:
    return itertools.product(numbers, repeat=2)


def two_devices(numbers: Sequence[int]) -> Iterable[Devices]:
    return itertools.permutations(numbers[:-1], 2)


class Case(NamedTuple):
    devices: Devices
    example: Any  # a Rectangle, which can be made smaller if it fails; any other parameter; or None

    def place(self, host: int) -> str:
        names = ["the host" if number == host else f"device {number}" for number in self.devices]
        return f"from {names[1]} to {names[0]}" if len(names) == 2 else f"on {names[0]}" if names else ""


class Rule(NamedTuple):
    name: str
    section: str  # the version of the specification, and the section in it
    statement: str  # for a rule that is left open, the situation in which the runtime is observed
    is_required: bool
    scope: Scope
    build: Build
    examples: Examples = (None,)
    # `check_device` leaves out those that take gigabytes or countless calls, which a plugin may not afford.
    is_large: bool = False
    promise: str | None = None  # what offload does where OpenMP leaves it open, if that is so on every device

    def cases(self, all_devices: Iterable[Devices]) -> Iterator[Case]:
        for devices in all_devices:
            examples = self.examples
            if callable(examples):
                examples = list(examples(random.Random(f"{self.name}{devices}")))
            yield from (Case(devices, example) for example in examples)

    def program(self, case: Case, host: int) -> Program:
        program = Program(host)
        self.build(program, *case.devices, *(() if case.example is None else (case.example,)))
        return program


DEFINED: list[Rule] = []


def _define(
    is_required: bool, name: str, section: str, statement: str, scope: Scope, **options: Any
) -> Callable[[Build], Build]:
    def define(build: Build) -> Build:
        DEFINED.append(Rule(name, section, statement, is_required, scope, build, **options))
        return build

    return define


# Decorators for the function that builds a rule's Program.
required, left_open = functools.partial(_define, True), functools.partial(_define, False)
