"""pytest's fixture `omp`, which is offload and then each runtime that `--omp-runtime` names.

pytest imports this module in every test run of everyone who has offload installed. So it lives outside the
package `offload`, whose import takes in numba, and it imports that only when a run asks for it.
"""

import types
from collections.abc import Generator
from typing import Any

import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("offload").addoption(
        "--omp-runtime",
        action="append",
        default=[],
        metavar="LIBRARY",
        help="also run the tests that use the fixture `omp` on this OpenMP runtime: "
        "a path, a name such as libgomp.so.1, or pyomp",
    )


class _MissingRoutinesSkip:
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
        from offload.testing.runtime import MissingRoutineError

        report = (yield).get_result()
        if report.failed and call.excinfo and call.excinfo.errisinstance(MissingRoutineError):
            path, line, _ = item.location
            report.outcome, report.longrepr = "skipped", (path, (line or 0) + 1, str(call.excinfo.value))


def pytest_configure(config: "pytest.Config") -> None:
    libraries = [name for name in config.getoption("omp_runtime") if name != "offload"]
    runtimes = {}
    if libraries:
        from offload.testing import Runtime

        try:
            runtimes = {name: Runtime(name) for name in libraries}
        except ValueError as error:
            raise pytest.UsageError(f"--omp-runtime: {error}") from None
        config.pluginmanager.register(_MissingRoutinesSkip())

    # The parameters belong to this fixture, so a project that has its own `omp` is left alone.
    @pytest.fixture(scope="session", params=["offload", *runtimes])
    def omp(request: "pytest.FixtureRequest") -> Any:
        """OpenMP's device routines: those of offload, and of each `--omp-runtime`."""
        import offload

        return runtimes.get(request.param, offload)

    fixtures = types.ModuleType("offload_fixtures")
    vars(fixtures)["omp"] = omp
    config.pluginmanager.register(fixtures)
