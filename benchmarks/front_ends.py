"""Time data mapping and Fortran's `assign` on the default device, beside a plain `copy` of the same block."""

import functools
import statistics
import time

import numpy as np
from report import print_target

import offload
from offload.fortran import Descriptor, assign

BLOCKS = {  # of a (1024, 1024) float32 array
    "1 MB of whole rows": np.s_[100:356],
    "1 MB window": np.s_[100:612, 200:712],
    "1 KB window": np.s_[8:24, 8:24],
}


def medians_us(*calls, rounds=400):
    """The calls take turns, so that a change in the machine's mood hits all alike."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            record.append(time.perf_counter() - start)
    return [1e6 * statistics.median(record) for record in times]


def look_up_us(count):
    """Of `mapped`, on random rows of an array whose every row is a mapping."""
    rows, device = list(np.zeros((count, 8))), offload.omp_get_default_device()
    storage = offload.empty((count, 8), "f8")
    for number, row in enumerate(rows):
        assert offload.omp_target_associate_ptr(row, storage, 64, 64 * number, device) == 0
    picks = [rows[number][:] for number in np.random.default_rng(0).integers(count, size=20_000)]
    [total] = medians_us(lambda: all(offload.mapped(row) is not None for row in picks), rounds=5)
    for row in reversed(rows):
        offload.omp_target_disassociate_ptr(row, device)
    return total / len(picks)


def time_transfers(memory, host):
    with offload.target_data(to=[host]):
        for name, index in BLOCKS.items():
            here, there = host[index], offload.mapped(host[index])
            for direction, clause, pair in (("up", "to", (there, here)), ("down", "from_", (here, there))):
                plain, *others = medians_us(
                    functools.partial(offload.copy, *pair),
                    functools.partial(offload.target_update, **{clause: [here]}),
                    functools.partial(assign, *map(Descriptor, pair)),
                )
                for operation, taken in zip(("target_update", "assign"), others, strict=True):
                    label = f"{operation}, {name}, {memory}, {direction} ({taken:.1f} us; copy {plain:.1f})"
                    print_target(label, taken / plain, most=1.1 if "MB" in name else None)


def time_regions():
    for nbytes in (1 << 10, 1 << 20, 1 << 28):
        host, there = np.ones(nbytes, "u1"), offload.empty(nbytes, "u1")

        def region(host=host):
            with offload.target_data(tofrom=[host]):
                pass

        def copies(host=host, there=there):
            offload.copy(there, host)
            offload.copy(host, there)

        taken, plain = medians_us(region, copies, rounds=20)
        print_target(
            f"target_data, {nbytes} bytes both ways ({taken:.0f} us; copies {plain:.0f})", taken / plain
        )


def main():
    if not offload.devices():
        raise SystemExit("there is no device; set OFFLOAD_HOST_DEVICES=1 for a stand-in")
    few, many = look_up_us(1000), look_up_us(100_000)
    print_target(f"look-up among 100,000 mappings ({many:.2f} us; among 1,000 {few:.2f})", many / few, most=2)
    for memory, place in (("pageable", {"device": -1}), ("pinned", {"kind": "pinned"})):
        host = offload.empty((1024, 1024), "f4", **place)
        host[...] = 1
        time_transfers(memory, host)
    time_regions()


if __name__ == "__main__":
    main()
