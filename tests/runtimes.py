"""Other OpenMP runtimes for the tests: the real ones that are installed, and a toy with planted faults."""

import ctypes.util
import functools
import importlib.metadata
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

_BUILDS = tempfile.TemporaryDirectory()

needs_libgomp = pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="libgomp is not installed")
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
needs_pyomp = pytest.mark.skipif(
    not list(importlib.metadata.distributions(name="pyomp")), reason="PyOMP is not installed"
)
REAL = [pytest.param("libgomp.so.1", marks=needs_libgomp), pytest.param("pyomp", marks=needs_pyomp)]


@functools.cache
def toy(fault="NONE"):
    """The path of `toy_runtime.c`, built with this fault. All its builds have one soname."""
    source, library = Path(__file__).parent / "testing/toy_runtime.c", f"{_BUILDS.name}/{fault}.so"
    linking = ["-Wl,-Bsymbolic,--no-as-needed,-soname,libtoy.so", "-lgomp"]
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f"-DFAULT={fault}", source, *linking, "-o", library], check=True
    )
    return library


def run_c_program(source, directory):
    """Build and run it by the command in its own comment, as the reader of a bug report would."""
    command = next(line[3:] for line in source.splitlines() if " -fopenmp " in line)
    (directory / next(word for word in command.split() if word.endswith(".c"))).write_text(source)
    build, run = command.split(" && ")
    subprocess.run(build, shell=True, cwd=directory, check=True)
    return subprocess.run(
        f"ulimit -c 0; exec env {run}", shell=True, cwd=directory, capture_output=True, text=True, timeout=60
    )
