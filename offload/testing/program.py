"""One case of a rule, as steps that Python can run on any runtime and that can be printed as C.

A rule only builds a Program, and calls no runtime. So the process that reports a crash can build the same
Program, and print it, without ever loading the library.
"""

import concurrent.futures
import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.errors import OffloadError
from .buffers import GUARD, Buffer
from .outcomes import Failure, Outcome, Skip, Status, explained
from .prototypes import POINTER, PROTOTYPES, VOID, is_device_number
from .rectangles import Rectangle
from .runtime import Runtime
from .steps import Operand, Pointer, Step, Value, as_block, indented, plus, value_of

_RELATIONS = {"==": ("", operator.eq), "!=": ("other than ", operator.ne), ">=": ("at least ", operator.ge)}


class Program:
    def __init__(self, host: int) -> None:
        self.host = host
        self.steps: list[Step] = []
        self.clean_up: list[str] = []  # in C; the last goes first
        self.needs: dict[str, None] = {}  # the runtime's attributes that it uses, in order
        self.buffers: list[Buffer] = []
        self.fatal_steps = range(0)  # the runtime has to end the process in one of these
        self._count = 0
        self._observations: list[str] = []
        self._exits = contextlib.ExitStack()
        self._omp: Any = None

    def _add(self, c: str, run: Callable[[], object], what: str = "") -> None:
        self.steps.append(Step(c, run, what))

    def _new_name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _device(self, number: Operand) -> Value:
        return Value("host", lambda: self.host) if number == self.host else value_of(number)

    def constant(self, name: str) -> Value:
        """One of the named device numbers, such as `omp_initial_device`."""
        self.needs[name] = None
        return Value(name, lambda: getattr(self._omp, name))

    def _invocation(self, routine: str, operands: Sequence[Operand]) -> Value:
        self.needs[routine] = None
        named = list(zip(PROTOTYPES[routine].parameters, operands, strict=True))
        values = [self._device(each) if is_device_number(name) else value_of(each) for name, each in named]
        listed = ", ".join(value.c for value in values)
        if len(values) > 3:
            listed = ",".join(f"\n    /* {name} */ {v.c}" for (name, _), v in zip(named, values, strict=True))
        return Value(f"{routine}({listed})", lambda: getattr(self._omp, routine)(*(v.read() for v in values)))

    def call(self, routine: str, *operands: Operand) -> Value:
        invocation, result_type = self._invocation(routine, operands), PROTOTYPES[routine].result
        name, results = self._new_name("result"), []
        assignment = "" if result_type == VOID else f"{result_type}{name} = "
        self._add(f"{assignment}{invocation.c};", lambda: results.append(invocation.read()), routine)
        return Value(name, lambda: results[0], routine)

    def call_at_end(self, routine: str, *operands: Operand) -> None:
        """Undo something, also after a failure: `check_device` runs in the user's own process."""
        invocation = self._invocation(routine, operands)
        self.clean_up.append(f"{invocation.c};")
        self._add("", lambda: self._exits.callback(invocation.read))

    def expect_no_return(self, routine: str) -> None:
        """The runtime must end the process, from the call of `routine` up to here."""

        def run() -> None:
            raise Failure(f"{routine} returned, but must end the program")

        call = max(number for number, step in enumerate(self.steps) if step.what == routine)
        self.fatal_steps = range(call, len(self.steps))
        self._add('EXPECT(!"the runtime ends the program");', run)

    def expect(self, result: Value, relation: str, operand: Operand) -> None:
        other, (wording, holds) = value_of(operand), _RELATIONS[relation]

        def run() -> None:
            actual, wanted = result.read(), other.read() or 0
            if not holds(actual, wanted):
                is_pointer = PROTOTYPES[result.routine].result == POINTER
                found = actual if not is_pointer else "a wrong pointer" if actual else "NULL"
                needed = f"{other.routine}'s {wanted}" if other.routine and not is_pointer else other.c
                complaint = f"{result.routine} returned {found}, but must return {wording}{needed}"
                raise Failure(explained(self._omp, complaint))

        self._add(f"EXPECT({result.c} {relation} {other.c});", run)

    def skip_below(self, result: Value, least: int, reason: str) -> None:
        def run() -> None:
            if result.read() < least:
                raise Skip(reason)

        self._add(f"if ({result.c} < {least})\n  exit(77); /* {reason} */", run)

    def buffer(
        self,
        name: str,
        device: int,
        nbytes: int,
        *,
        guard: int = GUARD,
        is_from_runtime: bool = False,
        watched: Sequence[range] | None = None,
    ) -> Pointer:
        """Memory full of known bytes. On the host it is the program's own, unless `is_from_runtime`."""
        buffer = Buffer(name, device, nbytes, guard, device == self.host and not is_from_runtime, watched)
        self.buffers.append(buffer)
        if not buffer.is_plain:
            self.needs |= dict.fromkeys(("omp_target_alloc", "omp_target_free", "omp_target_memcpy"))
            self.clean_up.append(f"omp_target_free({plus(f'{name}.data', -guard)}, {name}.device);")

        def allocate() -> None:
            buffer.allocate(self._omp, self.host)
            self._exits.callback(buffer.free)

        number, total = self._device(device).c, nbytes + 2 * guard
        memory = f"malloc({total})" if buffer.is_plain else f"omp_target_alloc({total}, {number})"
        c = f'struct buffer {name} = new_buffer("{name}", {memory}, {total}, /* guard */ {guard}, {number});'
        self._add(c, allocate, "omp_target_alloc")
        pointer = Pointer(buffer, 0, device)
        self.fill(pointer, len(self.buffers))
        return pointer

    def fill(self, pointer: Pointer, seed: int) -> None:
        buffer = pointer.buffer
        c = "\n".join(f"fill({buffer.name}, {part.start}, {part.stop}, {seed});" for part in buffer.watched)
        self._add(c, lambda: buffer.fill(seed), f"the upload of {buffer.name}")

    def _expected_block(self, pointer: Pointer, block: Rectangle, is_dst: bool) -> Value:
        """In C, the address of one row of it; in Python, a view of all of it."""
        buffer, side = pointer.buffer, block.dst if is_dst else block.src
        start, dtype = pointer.offset + side.start, f"V{block.element_size}"
        rows = [f" + i{axis} * {side.strides[axis]}" for axis in block.outer_axes]
        return Value(
            plus(f"{buffer.name}.expected", start) + "".join(rows),
            lambda: np.ndarray(block.volume, dtype, buffer.expected, buffer.guard + start, side.strides),
        )

    def expect_copy(self, dst: Pointer, src: Pointer, block: Rectangle) -> None:
        target, source = self._expected_block(dst, block, True), self._expected_block(src, block, False)
        c = f"memcpy({target.c}, {source.c}, {block.volume[-1] * block.element_size});"
        for axis in reversed(block.outer_axes):
            c = f"for (size_t i{axis} = 0; i{axis} < {block.volume[axis]}; i{axis}++)\n{indented(c)}"
        self._add(c, lambda: np.copyto(target.read(), source.read().copy()))

    def expect_bytes(self, dst: Pointer, byte: int, count: int) -> None:
        part = range(dst.offset, dst.offset + count)
        c = f"memset({plus(f'{dst.buffer.name}.expected', dst.offset)}, {byte}, {count});"
        self._add(c, lambda: dst.buffer.expected_in(part).fill(byte))

    def verify(self) -> None:
        """Compare every buffer, with its guards."""

        def run() -> None:
            for buffer in self.buffers:
                if difference := buffer.difference():
                    raise Failure(difference)

        parts = [(buffer.name, part) for buffer in self.buffers for part in buffer.watched]
        c = "\n".join(f"verify({name}, {part.start}, {part.stop});" for name, part in parts)
        self._add(c, run, "a download")

    def depend_objects(self, dependences: Sequence[tuple[str, Pointer]]) -> tuple[int, Operand]:
        """The last two arguments of an asynchronous routine. A program that has any must call `taskwait`."""
        if not dependences:
            return 0, None
        self.needs["depobj"], name = None, self._new_name("depend")
        storages = [(kind, value_of(pointer)) for kind, pointer in dependences]
        lines = [f"omp_depend_t {name}[{len(storages)}];"]
        for position, (kind, pointer) in enumerate(dependences):
            storage = f"{pointer.buffer.name}.data[{pointer.offset}]"
            lines.append(f"#pragma omp depobj({name}[{position}]) depend({kind}: {storage})")
        self._add("\n".join(lines), lambda: None)
        objects = Value(name, lambda: [self._omp.depobj(kind, at.read()) for kind, at in storages])
        return len(storages), objects

    def taskwait(self) -> None:
        self.needs["taskwait"] = None
        pause = "usleep(20000); /* or this thread would run the tasks itself */"
        self._add(f"{pause}\n#pragma omp taskwait", lambda: self._omp.taskwait(), "taskwait")

    def concurrently(self, count: int, build: Callable[[int], object]) -> None:
        """Run the steps that `build(0)`, `build(1)` and so on add, each lot on a thread of its own."""
        outer, lots = self.steps, []
        for number in range(count):
            self.steps = []
            build(number)
            lots.append(self.steps)
        self.steps = outer

        def run() -> None:
            with concurrent.futures.ThreadPoolExecutor(count) as threads:
                list(threads.map(lambda steps: [step.run() for step in steps], lots))

        sections = [f"#pragma omp section\n{as_block(step.c for step in steps)}" for steps in lots]
        c = f"#pragma omp parallel sections num_threads({count})\n{as_block(sections)}"
        self._add(c, run, f"calls from {count} threads")

    def observe(self, result: Value) -> None:
        """Report a result that OpenMP leaves open. Only failures are printed as C, so this has none."""

        def run() -> None:
            found = result.read()
            if PROTOTYPES[result.routine].result == POINTER:
                found = "a pointer" if found else "NULL"
            self._observations.append(f"returns {found}")

        self._add("", run)

    def observe_contents(self, pointer: Pointer, if_expected: str = "copies") -> None:
        def run() -> None:
            found = "writes other bytes" if pointer.buffer.difference() else if_expected
            self._observations.append("writes nothing" if pointer.buffer.is_untouched() else found)

        self._add("", run, "a download")

    def _run_steps(self, announce: Callable[[int], None]) -> None:
        with self._exits:
            for number, step in enumerate(self.steps):
                announce(number)
                try:
                    step.run()
                except OffloadError as error:  # offload raises where OpenMP ends the program
                    if number in self.fatal_steps:
                        return
                    raise Failure(f"raises OffloadError: {error}") from error
                except Failure:
                    if "taskwait" in self.needs:  # earlier tasks may still use the buffers
                        with contextlib.suppress(OffloadError):
                            self._omp.taskwait()
                    raise
            announce(len(self.steps))

    def run(self, omp: Any, is_open: bool, announce: Callable[[int], None] = lambda step: None) -> Outcome:
        """Run it once. `announce` hears each step's number before it starts."""
        self._omp = omp
        if missing := [name for name in self.needs if not hasattr(omp, name)]:
            return Outcome(Status.SKIPPED, f"it has no {missing[0]}")
        try:
            if "taskwait" in self.needs and isinstance(omp, Runtime):
                omp._in_team(lambda: self._run_steps(announce))
            else:
                self._run_steps(announce)
        except Skip as skip:
            return Outcome(Status.SKIPPED, str(skip))
        except Failure as failure:
            return Outcome(Status.OBSERVED if is_open else Status.FAILED, str(failure))
        return Outcome(Status.OBSERVED if is_open else Status.PASSED, ", ".join(self._observations))
