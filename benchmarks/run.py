"""Time offload beside each installed peer. Every library gets its own process, and is checked first."""

import argparse
import concurrent.futures
import dataclasses
import itertools
import json
import multiprocessing
import os
import sys
from pathlib import Path
from statistics import geometric_mean

import jobs as catalogue
from contenders import CONTENDERS, Torch
from measure import Bench, ColdBench, has_gpu
from report import Results, print_cold_targets, print_target


def time_in_this_process(names, jobs, directions, options):
    try:
        contenders = {name: CONTENDERS[name]() for name in names}
    except (ImportError, OSError) as error:
        print(f"{', '.join(names)}: left out ({error})", file=sys.stderr)
        return {}
    bench, times = (ColdBench if options.cold else Bench)(jobs, options.seconds), {name: {} for name in names}
    print(*names, end=" ", file=sys.stderr, flush=True)
    for job in jobs:
        for direction, name in itertools.product(directions, names):
            if taken := bench.measure(contenders[name], job, direction):
                times[name].setdefault(job.name, {})[direction] = taken
        print(".", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    return times


def time_contenders(names, *arguments):
    """Only PyTorch's ways share a process, since one library's idle threads can hold up another's."""
    groups = itertools.groupby(names, lambda name: issubclass(CONTENDERS[name], Torch) or name)
    spawn, times = multiprocessing.get_context("spawn"), {}
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as process:
        for _, group in groups:
            times |= process.submit(time_in_this_process, list(group), *arguments).result()
    return times


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--jobs", nargs="+", metavar="NAME", help="only these cases, batches, pages and fills"
    )
    parser.add_argument("--directions", nargs="+", choices=catalogue.DIRECTIONS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--cold", action="store_true", help="with cold caches and sleeping threads")
    parser.add_argument("--threads", nargs="+", type=int, help="of each library; if cold, 1, 4 and 16")
    parser.add_argument("--sweep", type=int, metavar="COUNT", help="time this many random shapes instead")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--smallest", type=float, default=1024, metavar="BYTES", help="block of the sweep")
    parser.add_argument("--largest", type=float, default=256e6, metavar="BYTES", help="block of the sweep")
    parser.add_argument("--new", action="store_true", help="copy to new arrays, as to_device and to_host do")
    parser.add_argument("--seconds", type=float, default=0.05, help="to spend on each measurement")
    parser.add_argument("--json", type=Path, help="also write every time to this file")
    parser.add_argument("--chart", type=Path, help="also draw the cases to this file; needs matplotlib")
    return parser.parse_args()


def choose_jobs(options):
    jobs = catalogue.COLD_CASES if options.cold else catalogue.CASES + catalogue.FEATURES
    if options.jobs:
        named = {job.name: job for job in catalogue.CASES + catalogue.FEATURES + catalogue.COLD_CASES}
        if unknown := set(options.jobs) - set(named):
            sys.exit(f"there is no job called {' or '.join(sorted(unknown))}")
        jobs = [named[name] for name in options.jobs]
    if options.sweep:
        jobs = catalogue.sweep(options.seed, options.sweep, options.smallest, options.largest)
    if options.new:
        jobs = [dataclasses.replace(job, operation="new") for job in jobs if job.operation == "copy"]
    return [job for job in jobs if job.operation == "copy" or not options.cold]


def main():
    options = parse_arguments()
    jobs, directions, names = choose_jobs(options), list(catalogue.DIRECTIONS), list(CONTENDERS)
    if options.cold:
        directions, names = directions[:2], ["offload", "torch", "tuned-torch", "chunked-torch"]
    directions = options.directions or (directions if has_gpu() else ["host>host"])

    cores, times, results = len(os.sched_getaffinity(0)), {}, {}
    for threads in options.threads or sorted(
        {min(n, cores) for n in ((1, 4, 16) if options.cold else (16,))}
    ):
        os.environ["OMP_NUM_THREADS"] = os.environ["OFFLOAD_NUM_THREADS"] = str(threads)
        times[threads] = time_contenders(options.contenders or names, jobs, directions, options)
        latest = results[threads] = Results(jobs, directions, times[threads], with_tuned_peers=options.cold)
        print(f"\nWith {threads} threads:")
        latest.print_tables()
        if not (options.cold or options.new):
            latest.print_targets()
            if tuned := Results(jobs, directions[:2], times[threads], with_tuned_peers=True).all_ratios():
                print_target(
                    f"{', '.join(directions[:2])}: with tuned peers too", geometric_mean(tuned.values())
                )
    if options.cold:
        print_cold_targets(results)
    if options.json:
        options.json.write_text(json.dumps(times, indent=1))
    if options.chart:
        import chart

        chart.draw(options.chart, [job for job in jobs if job in catalogue.CASES], latest)


if __name__ == "__main__":
    main()
