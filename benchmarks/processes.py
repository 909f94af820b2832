"""Time eight processes that share the cores and one GPU, as the ranks of a job do. It needs PyTorch."""

import argparse
import multiprocessing
import os
import time

from contenders import CONTENDERS
from jobs import COLD_CASES
from measure import Bench
from report import print_target

_PROCESSES = 8
_JOBS = [job for job in COLD_CASES if job.name in ("roi", "flat-8MiB", "kv-slab")]
_CELLS = [(job, direction) for job in _JOBS for direction in ("pageable>gpu", "gpu>pageable")]


def copy_for_a_while(names, barrier, seconds):
    """This process's bytes a second, for each contender and cell. All the processes do the same at once."""
    bench, speeds = Bench(_JOBS, 0), {}
    for name in names:
        contender = CONTENDERS[name]()
        for job, direction in _CELLS:
            call, count = bench.prepare(contender, job, direction), 0
            barrier.wait()
            start = time.perf_counter()
            while time.perf_counter() < start + seconds:
                bench.time_once(call, direction)
                count += 1
            speeds[name, job.name, direction] = count * job.nbytes / (time.perf_counter() - start)
    return speeds


def total_speeds(names, seconds):
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, spawn.Pool(_PROCESSES) as pool:
        each = pool.starmap(copy_for_a_while, [(names, manager.Barrier(_PROCESSES), seconds)] * _PROCESSES, 1)
    return {key: sum(speeds[key] for speeds in each) / 1e9 for key in each[0]}


def main():
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, cores], help="of each process")
    parser.add_argument("--seconds", type=float, default=0.2, help="to spend on each measurement")
    options, peers = parser.parse_args(), ["torch", "tuned-torch", "chunked-torch"]
    for threads in options.threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        speeds = total_speeds(["offload"], options.seconds) | total_speeds(peers, options.seconds)
        for job, direction in _CELLS:
            ours, theirs = (
                speeds["offload", job.name, direction],
                max(speeds[peer, job.name, direction] for peer in peers),
            )
            label = f"{threads} threads each, {job.name}, {direction} ({ours:.1f} GB/s; PyTorch {theirs:.1f})"
            print_target(label, ours / theirs, least=1)


if __name__ == "__main__":
    main()
