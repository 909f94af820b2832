"""Time offload where it shares the machine: beside a running kernel, busy processes, and very many tasks.

The parts that need a GPU also need PyTorch, which is both the peer and the source of kernels.
"""

import concurrent.futures
import contextlib
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import threading
import time

import numpy as np
from measure import has_gpu
from report import print_target

import offload

MB = 1_000_000
CYCLES_PER_MS = 2_000_000


def time_us(call):
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def makers(torch, nbytes):
    """Ours give their address away, as they must to be of any use to a kernel."""

    def on_device():
        array = offload.empty(nbytes, "u1")
        return array.ptr and array

    return {
        "device": (on_device, lambda: torch.empty(nbytes, dtype=torch.uint8, device="cuda")),
        "pinned": (
            lambda: offload.empty(nbytes, "u1", kind="pinned"),
            lambda: torch.empty(nbytes, dtype=torch.uint8, pin_memory=True),
        ),
    }


def time_drops(torch):
    side, counter = torch.cuda.Stream(), torch.zeros(1, device="cuda").add_(1)

    def drop_and_launch_us(make):
        holder = [make()]
        with torch.cuda.stream(side):
            torch.cuda._sleep(30 * CYCLES_PER_MS)
        dropping = time_us(holder.clear)
        time.sleep(0.005)
        launching = time_us(lambda: counter.add_(1))
        torch.cuda.synchronize()
        time.sleep(0.12)  # long enough for our thread to fall asleep, so that the next drop must wake it
        return dropping, launching

    for nbytes in (1024, 400 * MB):
        for kind, pair in makers(torch, nbytes).items():
            (ours, launch), (theirs, their_launch) = (
                np.median([drop_and_launch_us(make) for _ in range(5)], axis=0) for make in pair
            )
            label = f"drop behind a kernel, {kind}, {nbytes} B (PyTorch {theirs:.1f} us)"
            print_target(label, ours, most=50)
            print_target(f"  a launch after it (after PyTorch's {their_launch:.1f} us)", launch)


def time_loops(torch):
    def on_host():
        deadline = time.perf_counter() + 0.001
        while time.perf_counter() < deadline:
            pass

    def on_gpu():
        torch.cuda._sleep(CYCLES_PER_MS)
        torch.cuda.current_stream().synchronize()

    for name, work in {"Python": on_host, "sleep": lambda: time.sleep(0.001), "a kernel": on_gpu}.items():
        for kind, pair in makers(torch, 16 * MB).items():
            offload.trim()
            ours, theirs = ([(work(), time_us(make))[1] for _ in range(320)][20:] for make in pair)
            label = f"make and drop 16 MB, {kind}, 1 ms of {name} a step"
            detail = f"mean {np.mean(ours):.1f}; PyTorch {np.median(theirs):.1f} us"
            print_target(f"{label} ({detail})", np.median(ours), most=15)


def time_passing_upload():
    long, short = np.ones(768 << 20, "u1"), np.ones(256 << 10, "u1")
    there, near, times = offload.to_device(long), offload.to_device(short), []
    with offload.Queue() as queue:
        for _ in range(9):
            event = queue.copy(there, long)
            time.sleep(0.003)
            times.append(time_us(lambda: offload.copy(near, short)))
            event.wait()
    print_target("256 KiB upload during a queued one of 768 MiB, us", statistics.median(times), most=1000)


@contextlib.contextmanager
def every_core_busy():
    processes = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)
    ]
    try:
        time.sleep(0.5)
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def time_busy_machine(device):
    with every_core_busy(), offload.Queue(device) as queue, concurrent.futures.ThreadPoolExecutor(1) as pool:
        for nbytes in (4 << 10, 64 << 10, 4 << 20):
            src, here = np.ones(nbytes, "u1"), np.ones(nbytes, "u1")
            there = offload.to_device(src, device=device)
            calls = (
                lambda there=there, src=src: queue.copy(there, src).wait(),
                lambda here=here, src=src: pool.submit(np.copyto, here, src).result(),
            )
            ours, theirs = ([time_us(call) for _ in range(1005)][5:] for call in calls)
            label = f"queued copy and wait, busy cores, {nbytes} B to device {device}"
            detail = f"median {np.median(ours):.1f} us, mean {np.mean(ours):.1f}; "
            detail += f"the pool's {np.median(theirs):.1f}, {np.mean(theirs):.1f}"
            print_target(f"{label} ({detail})", np.mean(ours) / np.mean(theirs), most=3)


class Gate(offload.plugin.Plugin):
    """A device whose copies wait until `is_open` is set, and so keep all that follows them pending."""

    is_open = threading.Event()

    def device_count(self):
        return 1

    def allocate(self, ordinal, nbytes):
        return 4096

    def free(self, ordinal, address):
        pass

    def copy(self, *_):
        self.is_open.wait()


def writers_then_readers(rows, gate):
    offload.omp_target_memset_async(gate, 0, 1, gate.device, depobj_list=[offload.depobj("out", rows)])
    for row in rows:
        offload.omp_target_memset_async(row, 1, row.nbytes, -1, depobj_list=[offload.depobj("out", row)])
    for result in np.zeros_like(rows):
        offload.omp_target_memcpy_async(
            result, rows, 8, 0, 0, -1, -1, depobj_list=[offload.depobj("in", rows)]
        )
    return [offload.taskwait]


def queues_with_one_copy(rows, gate):
    first = offload.Queue(-1).fill(gate, 0)
    return [offload.Queue(-1).fill(row, 1, depends_on=first).wait for row in rows]


def blocking_copies_among_tasks(rows, gate):
    queue = offload.Queue(-1)
    queue.fill(gate, 0)
    for row in rows:
        queue.fill(row[:4], 1)
    for row in rows:
        offload.copy(row[4:6], row[6:])
    return [queue.wait]


def cost_of(job, count):
    """Seconds and bytes, in a process of its own."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    offload.plugin.register(Gate())
    gate = offload.empty(1, "u1", device=0)
    for rows in (np.zeros((50, 8)), np.zeros((count, 8))):
        Gate.is_open.clear()
        before, start = resident_bytes(), time.perf_counter()
        waits = job(rows, gate)
        grown = resident_bytes() - before
        Gate.is_open.set()
        for wait in waits:
            wait()
    return time.perf_counter() - start, grown


def resident_bytes():
    with open("/proc/self/statm") as statistics:
        return int(statistics.read().split()[1]) * resource.getpagesize()


def time_growth():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        for job in (writers_then_readers, queues_with_one_copy, blocking_copies_among_tasks):
            few, many = (np.array(processes.apply(cost_of, (job, count))) for count in (3_000, 30_000))
            for name, unit, ratio, value in zip(
                ("time", "memory"), ("s", "B"), many / few, many, strict=True
            ):
                print_target(
                    f"{job.__name__}, {name} for 30,000 ({value:.3g} {unit}) over 3,000", ratio, most=15
                )


def main():
    if has_gpu():
        import torch

        time_drops(torch)
        time_loops(torch)
        time_passing_upload()
        time_busy_machine(0)
    time_busy_machine(-1)
    time_growth()


if __name__ == "__main__":
    main()
