"""The command line: `python -m offload info`, `demo`, `check` and `compile`."""

import argparse
import fnmatch
import sys
import timeit
from typing import Any, BinaryIO

import numpy as np

import offload
from offload import precompile
from offload.core import settings
from offload.device import registry
from offload.testing import reports
from offload.testing.outcomes import Status
from offload.testing.rules import RULES

_SECONDS_PER_CASE = 60


def info() -> None:
    """list the devices, and say why a plugin has none"""
    for device in offload.devices():
        capabilities = ", ".join(sorted(device.capabilities)) or "flat copies only"
        print(f"device {device.number}: {device.name} ({device.plugin} plugin; {capabilities})")
    print(f"host: device -1 or {offload.omp_get_initial_device()}, {settings.thread_count()} copy threads")
    print(f"default device: {offload.omp_get_default_device()}")
    _print_absences()


def _print_absences() -> None:
    if settings.target_offload() == "disabled":
        print("no devices: OMP_TARGET_OFFLOAD is disabled")
    for plugin, reason in registry.absences().items():
        print(f"no devices from the {plugin} plugin: {reason}")


def _timed_copy(dst: Any, src: Any) -> str:
    seconds = min(timeit.repeat(lambda: offload.copy(dst, src), number=1, repeat=5))
    speed, route = dst.nbytes / seconds / 1e9, offload.explain(dst, src).route
    return f"{dst.nbytes / 1e6:.0f} MB in {seconds * 1e3:.1f} ms, {speed:.1f} GB/s ({route} route)"


def demo() -> None:
    """copy a block to the default device and back, check it, and time it"""
    names = {device.number: device.name for device in offload.devices()}
    place = names.get(offload.omp_get_default_device(), "the host")
    print(f"Copying the interior of a 258^3 float64 grid to {place}.")
    print("The first run on a machine compiles for some seconds.", flush=True)
    interior = np.s_[1:-1, 1:-1, 1:-1]
    grid = np.random.default_rng(0).random((258, 258, 258))
    there, back = offload.to_device(np.zeros_like(grid)), np.zeros_like(grid)
    print("there:", _timed_copy(there[interior], grid[interior]))
    print(" back:", _timed_copy(back[interior], there[interior]))
    expected = np.pad(grid[interior], 1)
    if not (np.array_equal(back, expected) and np.array_equal(offload.to_host(there), expected)):
        sys.exit("WRONG: the copy differs from NumPy's")
    print("Checked: the block matches, and nothing around it changed.")


def _check_own_devices() -> None:
    names = {offload.omp_initial_device: "the host"} | {
        device.number: device.name for device in offload.devices()
    }
    failures = 0
    for number, name in names.items():
        try:
            offload.testing.check_device(number)
            print(f"ok: device {number}, {name}", flush=True)
        except offload.testing.ConformanceError as error:
            failures += 1
            print(f"FAILED: {error}", flush=True)
    _print_absences()
    if failures:
        sys.exit(f"offload: {failures} of {len(names)} failed")


def _check_runtime(library: str, junit: BinaryIO | None, patterns: list[str], timeout: float) -> None:
    for pattern in patterns:
        if not fnmatch.filter(RULES, pattern):
            raise ValueError(f"no rule's name matches {pattern!r}; try a pattern such as 'rect.*'")
    rules = [rule for name, rule in RULES.items() if any(fnmatch.fnmatch(name, each) for each in patterns)]
    results = reports.check_runtime(library, rules, timeout)
    if junit:
        with junit:
            reports.write_junit(junit, library, results)
    if any(result.status == Status.FAILED for result in results):
        sys.exit(1)


def check(
    runtime: str | None = None,
    junit: BinaryIO | None = None,
    rule: list[str] | None = None,
    timeout: float | None = None,
) -> None:
    """run the conformance checks on the host and on every device, or on any OpenMP runtime"""
    if runtime is not None:
        _check_runtime(runtime, junit, rule or ["*"], timeout or _SECONDS_PER_CASE)
    elif junit or rule or timeout:
        raise ValueError("--junit, --rule and --timeout need --runtime; for our own, pass --runtime offload")
    else:
        _check_own_devices()


def compile() -> None:
    """fill the cache of machine code, so that no later process has to compile; it needs no GPU"""
    precompile.fill_cache()


def duration(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise ValueError
    return float(text)


def _add_check_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--runtime", metavar="LIBRARY", help="a path, a name such as libgomp.so.1, pyomp, or offload")
    add("--junit", metavar="FILE", type=argparse.FileType("wb"), help="also write the results as JUnit XML")
    add("--rule", metavar="PATTERN", action="append", help="run only the rules that match, such as 'rect.*'")
    add("--timeout", metavar="SECONDS", type=duration, help=f"for each case (default: {_SECONDS_PER_CASE})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m offload", description=offload.__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (info, demo, check, compile):
        commands.add_parser(command.__name__, help=command.__doc__).set_defaults(run=command)
    _add_check_options(commands.choices["check"])
    options = vars(parser.parse_args())
    try:
        options.pop("run")(**options)
    except (offload.OffloadError, ValueError) as error:
        sys.exit(f"offload: {error}")


if __name__ == "__main__":
    main()
