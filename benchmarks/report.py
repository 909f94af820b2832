"""Tables of times and ratios, and the targets that they are held to."""

import itertools
from statistics import geometric_mean

from contenders import CONTENDERS
from jobs import CASES, SMALL

_MEAN_TARGETS = {
    "pageable>gpu": 4.5,
    "gpu>pageable": 4.5,
    "pinned>gpu": 1.9,
    "gpu>pinned": 1.9,
    "gpu>gpu": 1.2,
    "host>host": 2.0,
}


def print_target(label, figure, least=None, most=None):
    if least is most is None:
        print(f"       {label}: {figure:.2f}")
    else:
        is_met = figure <= most if least is None else figure >= least
        print(f"{'met   ' if is_met else 'MISSED'} {label}: {figure:.2f} (target {least or most:g})")


class Results:
    def __init__(self, jobs, directions, times, *, with_tuned_peers):
        """`times[contender][job name][direction]` is in microseconds."""
        self._jobs, self._directions, self._times = jobs, directions, times
        self._ours = [name for name in times if CONTENDERS[name].is_ours]
        self._peers = [
            name
            for name in times
            if name not in self._ours and (with_tuned_peers or CONTENDERS[name].is_one_line)
        ]

    def time(self, contender, job, direction):
        return self._times.get(contender, {}).get(job, {}).get(direction)

    def _best_peer(self, job, direction):
        peers = [name for name in self._peers if self.time(name, job, direction)]
        return min(peers, key=lambda name: self.time(name, job, direction), default=None)

    def ratio(self, ours, job, direction, peer=None, peer_job=None):
        """How many times faster we are than a peer, by default the best."""
        peer = peer or self._best_peer(job, direction)
        times = self.time(peer, peer_job or job, direction), self.time(ours, job, direction)
        return times[0] / times[1] if all(times) else None

    def _mean(self, ours, names, direction):
        ratios = [ratio for name in names if (ratio := self.ratio(ours, name, direction))]
        return geometric_mean(ratios) if ratios else None

    def _cell(self, ours, job, direction):
        time, ratio = self.time(ours, job, direction), self.ratio(ours, job, direction)
        if not time:
            return "-"
        digits = 1 if time < 100 else 0
        return f"{time:.{digits}f}" + (
            f" {ratio:5.2f}x {self._best_peer(job, direction)[:2]}" if ratio else " " * 10
        )

    def print_tables(self):
        for name in reversed(self._ours):
            if self._times[name]:
                self._print_table(name)

    def _print_table(self, ours):
        names = [job.name for job in self._jobs]
        rows = [[f"{ours}: us, ratio to the best peer", "MB", *self._directions]]
        for job in self._jobs:
            cells = [self._cell(ours, job.name, direction) for direction in self._directions]
            if set(cells) != {"-"}:
                rows.append([job.name, f"{job.nbytes / 1e6:.3g}", *cells])
        means = (self._mean(ours, names, direction) for direction in self._directions)
        rows.append(["geometric mean", "", *(f"{mean:.2f}x   " if mean else "-" for mean in means)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        print()
        for name, *cells in rows:
            print(
                name.ljust(widths[0]),
                *(cell.rjust(width + 1) for cell, width in zip(cells, widths[1:], strict=True)),
            )

    def _mean_of_all(self, names, direction):
        is_complete = all(self.ratio("offload", name, direction) for name in names)
        return self._mean("offload", names, direction) if is_complete else None

    def _targets(self):
        """(What, the measured figure or None, the least that will do.)"""
        cases = [job.name for job in CASES]
        for direction in self._directions:

            def ratio(job, peer=None, peer_job=None, direction=direction):
                return self.ratio("offload", job, direction, peer, peer_job)

            yield (
                f"{direction}: mean of the cases",
                self._mean_of_all(cases, direction),
                _MEAN_TARGETS[direction],
            )
            if "pageable" in direction:
                for job in CASES[:3]:
                    time = self.time("offload", job.name, direction)
                    yield f"{direction}: {job.name}, GB/s", time and job.nbytes / time / 1e3, 40
            worst = min((name for name in cases[:-1] if ratio(name)), key=ratio, default=None)
            yield f"{direction}: worst case, {worst}", worst and ratio(worst), 0.9
            for ours in self._ours:
                ratios = (self.ratio(ours, job.name, direction, "libgomp") for job in (CASES[-1], *SMALL))
                worst = min(filter(None, ratios), default=None)
                yield f"{direction}: {ours}, 1 to 64 KiB, the worst against libgomp", worst, 1 / 1.15
            yield f"{direction}: small, against NumPy", ratio("small", "numpy"), 0.5
            if direction == "gpu>gpu":
                yield (
                    "gpu>gpu: transpose, against a flat copy",
                    ratio("transpose", "driver", "flat-64MiB"),
                    0.8,
                )
                for size in (1, 3, 4, 8):
                    yield (
                        f"gpu>gpu: fill-{size}, against the driver's memset",
                        ratio(f"fill-{size}", "driver"),
                        1,
                    )
            elif "gpu" in direction:
                for job, least in (("faces-66", 5), ("faces-258", 2)):
                    yield f"{direction}: plan of {job}, against PyTorch", ratio(job, "torch"), least
            if "pinned" in direction:
                yield f"{direction}: pages, against a flat copy", ratio("pages", "driver", "flat-8MiB"), 0.8

    def print_targets(self):
        print()
        for label, figure, least in self._targets():
            if figure:
                print_target(label, figure, least=least)

    def all_ratios(self):
        cells = itertools.product((job.name for job in self._jobs), self._directions)
        return {cell: ratio for cell in cells if (ratio := self.ratio("offload", *cell))}


def print_cold_targets(results_by_threads):
    print()
    fewer = None
    for threads, results in sorted(results_by_threads.items()):
        if not (ratios := results.all_ratios()):
            continue
        label, worst = f"cold, {threads} threads", min(ratios, key=ratios.get)
        print_target(f"{label}: mean", geometric_mean(ratios.values()), least=2 if threads > 1 else 1.5)
        print_target(f"{label}: the worst, {' '.join(worst)}", ratios[worst], least=0.95)
        if fewer:
            gains = {cell: fewer.time("offload", *cell) / results.time("offload", *cell) for cell in ratios}
            worst = min(gains, key=gains.get)
            print_target(f"{label}: the worst against fewer, {' '.join(worst)}", gains[worst], least=0.95)
        fewer = results
