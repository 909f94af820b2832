"""The fixture `omp`, in another project's test run."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from runtimes import needs_gcc, needs_libgomp, toy

from offload.testing import Runtime

MANUAL = (Path(__file__).parents[2] / "docs/conformance.rst").read_text()
EXAMPLE = textwrap.dedent(re.search(r"code:: python\n((?:\n|   .*\n)+)", MANUAL)[1])


@pytest.fixture
def run_pytest(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would warn of it

    def run(source, *options):
        (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "pytest", "-v", "-rs", "-W", "error", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)

    return run


@needs_gcc
@needs_libgomp
def test_the_manuals_test_runs_on_each_runtime(run_pytest):
    more = """
def test_missing(omp):
    omp.omp_default_device
def test_misspelt(omp):
    omp.omp_target_memcopy
"""
    libraries = ["libgomp.so.1", toy("DROPPED_OFFSET")]
    output = run_pytest(EXAMPLE + more, *(f"--omp-runtime={each}" for each in libraries)).stdout
    results = dict(re.findall(r"::test_(\S+) ([A-Z]+)", output))
    assert [results[f"a_block_goes_there_and_back[{each}]"] for each in ["offload", *libraries]] == [
        "PASSED",
        "PASSED",
        "FAILED",
    ]
    is_new = hasattr(Runtime("libgomp.so.1"), "omp_default_device")
    assert results["missing[libgomp.so.1]"] == ("PASSED" if is_new else "SKIPPED")
    assert is_new or "libgomp.so.1 has no omp_default_device" in output
    assert results["misspelt[libgomp.so.1]"] == "FAILED"


def test_a_project_that_does_not_use_it_is_left_alone(run_pytest):
    source = """
        import sys, pytest

        class TestOwnFixture:
            @pytest.fixture
            def omp(self):
                return "mine"

            def test_it(self, omp):
                assert omp == "mine"

        @pytest.mark.parametrize("omp", [1])
        def test_own_parameter(omp):
            assert "offload_plugins.pytest_plugin" in sys.modules
            assert not {"offload", "numba"} & sys.modules.keys()
    """
    assert " 2 passed " in run_pytest(source).stdout


def test_a_bad_library_is_a_usage_error(run_pytest):
    run = run_pytest("", "--omp-runtime", "libm.so.6")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--omp-runtime: 'libm.so.6' is no OpenMP runtime" in run.stderr
