"""The parts of a Program. Each has two forms: its text in C, and a function that does the same in Python."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .buffers import Buffer


class Step(NamedTuple):
    c: str
    run: Callable[[], object]
    what: str = ""  # what the runtime is asked to do, for the report of a crash


@dataclasses.dataclass(frozen=True)
class Value:
    """An expression in C, and the way to get its value while the program runs."""

    c: str
    read: Callable[[], Any]
    routine: str = ""  # whose result it is


@dataclasses.dataclass(frozen=True)
class Pointer:
    """An offset into a buffer, and the device number to pass with it."""

    buffer: Buffer
    offset: int
    device: int | Value

    def __add__(self, nbytes: int) -> "Pointer":
        return dataclasses.replace(self, offset=self.offset + nbytes)

    def __sub__(self, nbytes: int) -> "Pointer":
        return self + -nbytes

    def on(self, device: int | Value) -> "Pointer":
        return dataclasses.replace(self, device=device)


Operand = Value | Pointer | int | Sequence[int] | None


def plus(base: str, offset: int) -> str:
    return f"{base} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else base


def value_of(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Pointer):
        buffer, offset = operand.buffer, operand.offset
        return Value(plus(f"{buffer.name}.data", offset), lambda: (buffer.address + offset) % 2**64)
    if isinstance(operand, Sequence):
        return Value(f"(size_t[]){{{', '.join(map(str, operand))}}}", lambda: operand)
    return Value("NULL" if operand is None else str(operand), lambda: operand)


def indented(c: str) -> str:
    return textwrap.indent(c, "  ")


def as_block(statements: Iterable[str]) -> str:
    return "{\n" + indented("\n".join(filter(None, statements))) + "\n}"
