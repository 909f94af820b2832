"""Users' `@njit(cache=True)` functions outlive an upgrade of offload, since numba does not notice one."""

import ctypes
import subprocess
from pathlib import Path

import pytest
from llvmlite import binding

from offload.entry import openmp
from offload.openmp import services

RELEASES = {"0.3.0": "2bc8774"}

USER = """
import sys, numba, numpy as np, offload

@numba.njit(cache=True)
def round_trip(dst, src, device):
    offload.omp_set_default_device(device)
    there = offload.omp_target_alloc(src.nbytes, offload.omp_get_default_device())
    results = (
        offload.omp_target_memset(there, 0, src.nbytes, device) == there,
        offload.omp_target_is_accessible(there, src.nbytes, device),
        offload.omp_target_memcpy_rect(there, src, 8, 2, (2, 2), (0, 1), (0, 0), (2, 3), (2, 3), device, -1),
        offload.omp_target_memcpy(dst, there, src.nbytes, 0, 0, offload.omp_get_initial_device(), device),
        offload.omp_target_memcpy(dst, there, src.nbytes + 1, 0, 0, -1, device),
    )
    offload.omp_target_free(there, device)
    return results

@numba.njit(cache=True)
def invalid(array):
    return offload.omp_target_memcpy(array, array, 1, 0, 0, offload.omp_invalid_device, -1)

dst, src = np.zeros((2, 2, 3), int)
if sys.argv[1] == "compile":
    round_trip.compile((numba.typeof(dst), numba.typeof(src), numba.int64))
    invalid.compile((numba.typeof(dst),))
    print(offload.__file__)
else:
    src[:] = [[1, 2, 3], [4, 5, 6]]
    print(round_trip(dst, src, 0), dst.tolist())
    try:
        invalid(dst)
    except offload.OffloadError:
        print("omp_invalid_device" in offload.last_error())
    print(len(round_trip.stats.cache_hits), len(invalid.stats.cache_hits))
"""


@pytest.mark.parametrize("release", RELEASES)
def test_a_function_that_was_cached_by_an_earlier_release_still_runs(release, run_python, tmp_path):
    command = f"git archive {RELEASES[release]} offload | tar -x -C {tmp_path}"
    if subprocess.run(command, shell=True, cwd=Path(__file__).parents[2], capture_output=True).returncode:
        pytest.skip("needs the project's history")
    script = tmp_path / "program/user.py"
    script.parent.mkdir()
    script.write_text(USER)
    assert run_python(None, script, "compile", PYTHONPATH=str(tmp_path)).startswith(str(tmp_path))
    output = run_python(None, script, "run", OFFLOAD_HOST_DEVICES="1", CUDA_VISIBLE_DEVICES="")
    assert output.splitlines() == ["(True, 1, 0, 0, 22) [[0, 1, 2], [0, 4, 5]]", "True", "1 1"]


def test_what_cached_functions_hold_is_as_it_was():
    symbols = (
        "openmp.from_numba._Perform",
        "openmp.from_numba._load_perform",
        "openmp.services.serve_compiled",
    )
    assert all(binding.address_of_symbol(f"offload.{name}") for name in (*symbols, "PyErr_SetInterrupt"))
    assert [name for name, _ in map(services._SERVICES.get, range(5))] == [
        *("omp_get_num_devices", "omp_get_default_device", "omp_set_default_device"),
        *("omp_target_alloc", "omp_target_free"),
    ]
    routines = openmp.MEMCPY_RECT, openmp.MEMCPY, openmp.MEMSET, openmp.IS_ACCESSIBLE
    assert (openmp.CALL_VERSION, ctypes.sizeof(openmp.Call), routines) == (1, 2752, (0, 1, 2, 3))
