"""How many threads we use, and where they run."""

import ctypes.util
import math
import os

import pytest

from offload.core import cores, settings


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/seen/from/outside", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/job",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_of_the_cgroups(membership, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(("quota", "threads"), [(0.5, 1), (2.5, 2), (math.inf, 8)])
def test_the_default_thread_count_respects_it(quota, threads, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OFFLOAD_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert settings.thread_count() == threads


@pytest.mark.skipif(
    not ctypes.util.find_library("gomp") or cores.usable_core_count() < 2,
    reason="needs libgomp and two cores",
)
def test_workers_do_not_inherit_the_one_core_that_openmp_binds_to(run_python):
    script = """
        import ctypes, os, pathlib
        allowed = os.sched_getaffinity(0)
        ctypes.CDLL("libgomp.so.1")
        import numpy as np, offload
        ones = np.ones(1 << 22)
        offload.Queue(-1).copy(ones[: 1 << 21], ones[1 << 21 :]).wait()
        threads = pathlib.Path("/proc/self/task").iterdir()
        names = {int(each.name): (each / "comm").read_text().strip() for each in threads}
        native = {n: name for n, name in names.items() if name in ("offload copy", "offload queue")}
        ours = {(name, os.sched_getaffinity(n) == allowed) for n, name in native.items()}
        print(len(os.sched_getaffinity(0)), sorted(ours))
    """
    assert run_python(script, OMP_PROC_BIND="true") == "1 [('offload copy', True), ('offload queue', True)]"


def test_runtimes_are_found_among_the_other_mappings():
    lines = ["/a b/libgomp-a34b.so.1", "", "/lib/libomptarget.so", "/lib/libiomp5.so", "[heap]", ""]
    memory_map = "".join(f"7f00-7f01 r--p 00000000 00:00 0   {name}\n" for name in lines)
    assert cores.openmp_runtimes(memory_map) == {"/a b/libgomp-a34b.so.1", "/lib/libiomp5.so"}
