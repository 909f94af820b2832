"""Each example runs as its docstring says, and checks its own result."""

import os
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
    one, two = (
        run_python(None, *arguments, launcher=[MPIEXEC, "-n", count], **OPEN_MPI_ANYWHERE).splitlines()
        for count in "12"
    )
    assert (one[0].split()[0], two[0].split()[0]) == ("1", "2")
    assert one[1] == two[1]
    assert one[1].startswith("Checked")
