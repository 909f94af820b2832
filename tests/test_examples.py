"""Each example runs as its docstring says, and checks its own result."""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
)
OPEN_MPI_ANYWHERE = dict.fromkeys(
    ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"), "1"
)


@pytest.mark.parametrize(
    "command",
    ["memmap_slabs.py --frames 11 --slab 3", "kv_cache.py --layers 2", "ported_c_loop.py", "disk_plugin.py"],
)
def test_an_example(run_python, command):
    name, *arguments = command.split()
    assert run_python(None, EXAMPLES / name, *arguments).splitlines()[-1].startswith("Checked")


@pytest.mark.skipif(MPIEXEC is None, reason="needs MPI")
def test_two_ranks_agree_with_one(run_python):
    arguments = EXAMPLES / "jacobi_mpi.py", "--size", "21", "--steps", "5"
    digests = set()
    for count in "12":
        output = run_python(None, *arguments, launcher=[MPIEXEC, "-n", count], **OPEN_MPI_ANYWHERE)
        assert f"{count} ranks" in output
        digests.add(re.search(r"Checked against NumPy; digest (\w+)", output)[1])
    assert len(digests) == 1


def test_the_pyomp_example(run_python):
    if not importlib.util.find_spec("numba.openmp"):
        pytest.skip("needs PyOMP")
    assert (
        run_python(None, EXAMPLES / "pyomp_halos.py", "--size", "20").splitlines()[-1].startswith("Checked")
    )


def test_the_crops_example(run_python):
    pytest.importorskip("torch")
    output = run_python(None, EXAMPLES / "random_crops.py", "--images", "16", "--batch", "8", "--steps", "3")
    assert output.splitlines()[-1].startswith("Checked")
