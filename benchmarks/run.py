"""Time offload beside each installed peer. Every contender gets its own process, and is checked first."""

import argparse
import concurrent.futures
import dataclasses
import json
import multiprocessing
import sys
from pathlib import Path

import jobs as catalogue
from contenders import CONTENDERS
from measure import Bench, has_gpu
from report import Results


def time_contender(name, jobs, directions, seconds):
    try:
        contender = CONTENDERS[name]()
    except (ImportError, OSError) as error:
        print(f"{name}: left out ({error})", file=sys.stderr)
        return {}
    bench, times = Bench(jobs, seconds), {}
    print(f"{name} ", end="", file=sys.stderr, flush=True)
    for job in jobs:
        for direction in directions:
            if call := bench.prepare(contender, job, direction):
                times.setdefault(job.name, {})[direction] = bench.time(call, direction)
        print(".", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    return times


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--jobs", nargs="+", metavar="NAME", help="only these cases, batches, pages and fills"
    )
    parser.add_argument("--directions", nargs="+", choices=catalogue.DIRECTIONS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--sweep", type=int, metavar="COUNT", help="time this many random shapes instead")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--smallest", type=float, default=1024, metavar="BYTES", help="block of the sweep")
    parser.add_argument("--largest", type=float, default=256e6, metavar="BYTES", help="block of the sweep")
    parser.add_argument("--new", action="store_true", help="copy to new arrays, as to_device and to_host do")
    parser.add_argument("--seconds", type=float, default=0.05, help="to spend on each measurement")
    parser.add_argument("--json", type=Path, help="also write every time to this file")
    parser.add_argument("--chart", type=Path, help="also draw the cases to this file; needs matplotlib")
    return parser.parse_args()


def main():
    options = parse_arguments()
    jobs = [
        job for job in catalogue.CASES + catalogue.FEATURES if not options.jobs or job.name in options.jobs
    ]
    if options.sweep:
        jobs = catalogue.sweep(options.seed, options.sweep, options.smallest, options.largest)
    if options.new:
        jobs = [dataclasses.replace(job, operation="new") for job in jobs if job.operation == "copy"]
    if not jobs:
        sys.exit(f"there is no job called {' or '.join(options.jobs)}")
    directions = options.directions or (list(catalogue.DIRECTIONS) if has_gpu() else ["host>host"])

    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as process:
        times = {
            name: process.submit(time_contender, name, jobs, directions, options.seconds).result()
            for name in options.contenders
        }
    if options.json:
        options.json.write_text(json.dumps(times, indent=1))
    results = Results(jobs, directions, times)
    for name in reversed(times):
        if CONTENDERS[name].is_ours and times[name]:
            results.print_table(name)
    if not options.new:
        results.print_targets()
    if options.chart:
        import chart

        chart.draw(options.chart, [job for job in jobs if job in catalogue.CASES], results)


if __name__ == "__main__":
    main()
