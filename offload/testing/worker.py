"""A child process that loads a runtime and runs cases on it, so that a crash or a hang ends only it."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import resource
import signal
import tempfile
from functools import partial
from typing import Any, NamedTuple

from .c_source import Toolchain
from .families import CONSTANTS
from .outcomes import Outcome, Status
from .rules import RULES
from .rules.rule import Case, Rule
from .runtime import Runtime, routines_of

# Each child is a fork of one server, which has imported this module and never loads a runtime. That spares it
# the import of numba, and gives it none of this process's threads or CUDA contexts, which a fork would break.
_CONTEXT = multiprocessing.get_context("forkserver")
_LEAST_SECONDS_TO_LOAD = 120  # it takes in the import of numba, and a driver's start


class Description(NamedTuple):
    device_count: int
    host: int
    toolchain: Toolchain | None  # offload has no C interface


class _Ending(NamedTuple):
    how: str  # such as "crashes (Segmentation fault)"
    is_deliberate: bool  # as OpenMP's runtime error termination is
    last_words: str

    def __str__(self) -> str:
        return f"{self.how}: {self.last_words}" if self.last_words else self.how


def _describe(omp: Any) -> Description:
    toolchain = None
    if isinstance(omp, Runtime):
        constants = {name: getattr(omp, name) for name in CONSTANTS if hasattr(omp, name)}
        toolchain = Toolchain(omp._files, omp._family.compiler, omp._family.start_up, constants)
    return Description(omp.omp_get_num_devices(), omp.omp_get_initial_device(), toolchain)


def _serve(library: str, connection: Any, step: Any, log_path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for stream in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), stream)
    try:
        omp = routines_of(library)
        connection.send(description := _describe(omp))
        while True:
            name, case = connection.recv()
            program, announce = RULES[name].program(case, description.host), partial(setattr, step, "value")
            connection.send(program.run(omp, not RULES[name].is_required, announce))
    except Exception as error:  # the parent raises it, so that a fault of ours is not taken for the runtime's
        connection.send(error)


class Worker:
    """It starts a new child whenever the last one has ended. A library that cannot load is a ValueError."""

    def __init__(self, library: str, seconds_per_case: float) -> None:
        self._library, self._seconds_per_case = library, seconds_per_case
        self._step = _CONTEXT.RawValue("i")  # which the child is in, so that a crash can be told apart
        self._child: Any = None
        _CONTEXT.set_forkserver_preload([__name__])
        self.description = self._start()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start(self) -> Description:
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115  (`stop` closes it)
        self._connection, theirs = _CONTEXT.Pipe()
        with theirs:
            arguments = self._library, theirs, self._step, self._log.name
            self._child = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            self._child.start()
        answer = self._receive(max(self._seconds_per_case, _LEAST_SECONDS_TO_LOAD))
        if not isinstance(answer, Description):
            raise ValueError(f"while it is loaded, {self._library!r} {answer}")
        return answer

    def stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child.join()
            self._connection.close()
            self._log.close()
            self._child = None

    def _receive(self, seconds: float) -> Any:
        """The child's answer, or else its _Ending."""
        answer = None
        if multiprocessing.connection.wait([self._connection, self._child.sentinel], seconds):
            with contextlib.suppress(EOFError, ConnectionError):
                answer = self._connection.recv() if self._connection.poll() else None
            if answer is None:
                self._child.join(seconds)
        if isinstance(answer, Exception):
            self.stop()
            raise answer
        return answer or self._ending(seconds)

    def _ending(self, seconds: float) -> _Ending:
        code, lines = self._child.exitcode, self._log.read().decode(errors="replace").strip().splitlines()
        self.stop()
        last_words = "".join(filter(str.isprintable, lines[-1] if lines else ""))[:300]
        if code is None:
            return _Ending(f"hangs for {seconds:g} s", False, last_words)
        if code == -signal.SIGABRT:
            return _Ending("aborts", True, last_words)
        if code < 0:
            return _Ending(f"crashes ({signal.strsignal(-code)})", False, last_words)
        return _Ending(f"exits with {code}", code != 0, last_words)

    def run(self, rule: Rule, case: Case) -> Outcome:
        """After a failure the child is stopped, since its memory may be damaged."""
        if not self._child:
            self._start()
        self._step.value = 0
        self._log.seek(0, os.SEEK_END)
        with contextlib.suppress(ConnectionError):  # a thread of the runtime's may have ended it meanwhile
            self._connection.send((rule.name, case))
        answer = self._receive(self._seconds_per_case)
        outcome: Outcome = self._judge(rule, case, answer) if isinstance(answer, _Ending) else answer
        if outcome.status == Status.FAILED:
            self.stop()
        return outcome

    def _judge(self, rule: Rule, case: Case, ending: _Ending) -> Outcome:
        if not rule.is_required:
            return Outcome(Status.OBSERVED, ending.how)
        program, number = rule.program(case, self.description.host), self._step.value
        if number in program.fatal_steps and ending.is_deliberate:
            return Outcome(Status.PASSED)
        what = program.steps[number].what if number < len(program.steps) else "the clean-up"
        return Outcome(Status.FAILED, f"{f'in {what}, ' if what else ''}the runtime {ending}")
