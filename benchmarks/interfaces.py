"""Time random shapes through each interface, beside a plain `copy` of the same bytes, and list the worst."""

import argparse
import functools
import itertools
from statistics import geometric_mean

import jobs as catalogue
import numpy as np
from contenders import Offload, on_host
from measure import Bench, has_gpu

import offload
from offload.fortran import Descriptor, assign


def queued(dst, src):
    queue = offload.Queue(-1 if on_host(dst) and on_host(src) else 0)
    return lambda: queue.copy(dst, src).wait()


def on_stream(dst, src):
    return None if on_host(dst) and on_host(src) else functools.partial(offload.copy, dst, src, stream=0)


def cut(shape):
    """The longest axis, the length of up to 64 equal parts of it, and where they start, in a random order."""
    axis = int(np.argmax(shape))
    length = shape[axis] // max(count for count in range(1, 65) if shape[axis] % count == 0)
    return axis, length, np.random.default_rng(0).permutation(range(0, shape[axis], length))


def as_pairs(dst, src):
    axis, length, starts = cut(dst.shape)
    parts = [(slice(None),) * axis + (slice(start, start + length),) for start in starts]
    return functools.partial(offload.copy_many, [dst[part] for part in parts], [src[part] for part in parts])


def as_rectangles(dst, src):
    axis, length, starts = cut(dst.shape)
    volume, offsets = list(dst.shape), np.zeros((len(starts), dst.ndim), int)
    volume[axis], offsets[:, axis] = length, starts
    return lambda: offload.copy_rects(dst, src, volume=volume, dst_offsets=offsets, src_offsets=offsets)


def as_pages(dst, src):
    """Only where they are few, since an index of single items is another job than a plain copy."""
    index = np.random.default_rng(0).permutation(min(len(dst), 4097))
    return len(index) <= 4096 and (lambda: offload.copy_indexed(dst, src, dst_index=index, src_index=index))


INTERFACES = {
    "Queue.copy": queued,
    "stream=": on_stream,
    "plan": lambda dst, src: offload.plan([(dst, src)]),
    "assign": lambda dst, src: functools.partial(assign, Descriptor(dst), Descriptor(src)),
    "copy_many": as_pairs,
    "copy_rects": as_rectangles,
    "copy_indexed": as_pages,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=int, default=40, metavar="COUNT", help="of shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--largest", type=float, default=32e6, metavar="BYTES", help="block")
    parser.add_argument("--worst", type=int, default=3, metavar="COUNT", help="to list for each interface")
    options = parser.parse_args()
    jobs = catalogue.sweep(options.seed, options.sweep, 1024, options.largest)
    bench, contender, rows = Bench(jobs, 0.001), Offload(), {name: [] for name in INTERFACES}
    for job, direction in itertools.product(jobs, catalogue.DIRECTIONS if has_gpu() else ["host>host"]):
        plain = bench.measure(Offload(), job, direction)
        for name, interface in INTERFACES.items():
            contender.copy = interface
            if taken := bench.measure(contender, job, direction):
                rows[name].append((taken, plain, f"{job.name}, {direction}"))
    for name, times in rows.items():
        small = [taken - plain for taken, plain, _ in times if plain < 50]
        large = [taken / plain for taken, plain, _ in times if plain >= 50]
        if small and large:
            added, factor = np.median(small), geometric_mean(large)
            print(f"{name}: {added:+.1f} us where `copy` takes under 50, and elsewhere {factor:.2f}x")
        for taken, plain, label in sorted(times, key=lambda row: (row[1] + 30) / row[0])[: options.worst]:
            print(f"    {label}: {taken:.0f} us, against {plain:.0f}")


if __name__ == "__main__":
    main()
