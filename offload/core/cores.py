"""Which processors this process may use, and how many threads it can keep busy."""

import contextlib
import ctypes
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_BINDING_SETTINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_RUNTIME = re.compile(r"/.*/lib(?:gomp|omp|iomp5)[-.][^/\n]*$", re.MULTILINE)


def _places_of(runtime: ctypes.CDLL) -> Iterator[int]:
    for place in range(runtime.omp_get_num_places()):
        cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cores)
        yield from cores


def openmp_runtimes(memory_map: str) -> set[str]:
    return set(_OPENMP_RUNTIME.findall(memory_map))


def cores_despite_binding() -> set[int]:
    """The process's cores if OpenMP has been told to bind threads; otherwise none.

    An OpenMP runtime, such as the one that PyTorch loads, then binds the main thread to one core, and every
    thread that is started later inherits that. The runtime's places still list the cores that it found.
    """
    if not any(os.environ.get(name, "false").lower() != "false" for name in _BINDING_SETTINGS):
        return set()
    cores = os.sched_getaffinity(0)
    for path in openmp_runtimes(Path("/proc/self/maps").read_text(errors="surrogateescape")):
        with contextlib.suppress(
            OSError, AttributeError
        ):  # its file is gone, or it is from before OpenMP 4.5
            cores.update(_places_of(ctypes.CDLL(path)))
    return cores


def _quota_in(group: Path) -> float:
    """The first file is cgroup version 2's, and the other two are version 1's. No limit is "max" or -1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdecimal() else math.inf
    return math.inf


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time the process's cgroup, and each one above it, allows.

    Threads beyond that use the quota up early, and the system then stops them all for the rest of its period.
    """
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                # In a container the mount point is the container's own group, and longer paths are absent.
                group = Path(name.lstrip("/"))
                mount = root / "sys/fs/cgroup" / controllers
                quotas += [_quota_in(mount / each) for each in (group, *group.parents)]
    return min(quotas)


def usable_core_count() -> int:
    return max(1, int(min(len(cores_despite_binding() or os.sched_getaffinity(0)), cpu_quota())))
