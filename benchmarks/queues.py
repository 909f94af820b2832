"""Time queues on a GPU: a submission, throughput beside blocking calls, and a double-buffered pipeline."""

import argparse
import functools
import statistics
import time

import jobs as catalogue
import torch
from contenders import Offload, Torch, address, on_host
from measure import Bench
from report import print_target

import offload


def median_seconds(call, repeats):
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def submission_us(call, wait):
    """The mean over bursts of 200, which includes letting go of finished operations."""
    times = []
    for _ in range(40):
        start = time.perf_counter()
        for _ in range(200):
            call()
        times.append((time.perf_counter() - start) / 200)
        wait()
    return 1e6 * statistics.median(times)


def time_submissions():
    places = {"gpu": {"device": 0}, "pinned": {"kind": "pinned"}, "pageable": {"device": -1}}
    wrap = Torch().wrap
    for direction in ("pinned>gpu", "gpu>pinned", "gpu>gpu", "pageable>gpu"):
        dst, src = (
            offload.empty((64, 64), "f4", **places[place]) for place in catalogue.DIRECTIONS[direction]
        )
        blocks = dst[8:24, 8:24], src[8:24, 8:24]
        tensors, addresses = [wrap(block) for block in blocks], [address(block) for block in blocks]
        devices = [-1 if on_host(array) else 0 for array in (dst, src)]
        rectangle = 4, 2, (16, 16), (0, 0), (0, 0), (64, 64), (64, 64), *devices
        with offload.Queue(0) as queue, offload.Queue(stream=torch.cuda.Stream()) as on_stream:
            calls = {
                "copy": functools.partial(queue.copy, *blocks),
                "copy, on a caller's stream": functools.partial(on_stream.copy, *blocks),
                "copy, of tensors": functools.partial(queue.copy, *tensors),
                "memcpy2d": functools.partial(queue.memcpy2d, addresses[0], 256, addresses[1], 256, 64, 16),
                "omp_target_memcpy_rect_async": functools.partial(
                    offload.omp_target_memcpy_rect_async, *addresses, *rectangle
                ),
                "PyTorch's non-blocking copy_": functools.partial(
                    tensors[0].copy_, tensors[1], non_blocking=True
                ),
            }
            for name, call in calls.items():
                cost = submission_us(
                    call,
                    lambda: (queue.wait(), on_stream.wait(), offload.taskwait(), torch.cuda.synchronize()),
                )
                is_held_to_target = "pageable" not in direction and "PyTorch" not in name
                print_target(
                    f"{direction}: submitting {name}, us", cost, most=10 if is_held_to_target else None
                )


class Queued(Offload):
    """Each call queues the job several times, and waits."""

    REPEATS = 8

    def __init__(self, queue):
        self._queue = queue

    def _repeated(self, submit):
        def call():
            for _ in range(self.REPEATS):
                submit()
            self._queue.wait()

        return call

    def copy(self, dst, src):
        return self._repeated(functools.partial(self._queue.copy, dst, src))

    def batch(self, pairs):
        return self._repeated(functools.partial(self._queue.run, offload.plan(pairs)))

    def pages(self, dst, src, indices):
        return self._repeated(functools.partial(self._queue.copy_indexed, dst, src, **indices[0]))

    def fill(self, dst, value):
        return self._repeated(functools.partial(self._queue.fill, dst, value))


def time_throughput(jobs, queue, label):
    bench, queued = Bench(jobs, 0.01), Queued(queue)
    print(
        f"\n{label}: speed, relative to the blocking call\n{'':28}",
        *(f"{name:>13}" for name in catalogue.DIRECTIONS),
    )
    ratios = []
    for job in jobs:
        cells = []
        for direction in catalogue.DIRECTIONS:
            calls = [bench.prepare(contender, job, direction) for contender in (Offload(), queued)]
            if calls[0]:
                blocking, in_queue = (bench.time(call, direction) for call in calls)
                ratios.append(blocking * Queued.REPEATS / in_queue)
            cells.append(f"{ratios[-1]:13.2f}" if calls[0] else f"{'-':>13}")
        print(f"{job.name[:28]:28}", *cells, flush=True)
    print_target(f"{label}: geometric mean", statistics.geometric_mean(ratios), least=0.95)


def run_pipeline(slabs, buffers, compute):
    """Upload slab n + 1 while slab n is being worked on."""
    with (
        offload.Queue(0, sync_operands=False) as uploads,
        offload.Queue(stream=torch.cuda.current_stream()) as kernels,
    ):
        uploaded = [uploads.copy(buffer, slab) for buffer, slab in zip(buffers, slabs, strict=False)]
        for number in range(len(slabs)):
            kernels.barrier(depends_on=uploaded[number])
            compute(buffers[number % 2])
            if number + 2 < len(slabs):
                uploaded.append(
                    uploads.copy(buffers[number % 2], slabs[number + 2], depends_on=kernels.barrier())
                )
    torch.cuda.synchronize()


def time_pipeline(place, rows, count, kind, share):
    """The kernels take `share` times as long as the copies. A `matmul` fills the GPU, unlike a `spin`."""
    grid = offload.empty((count * rows, 4096 + 64), "f4", **place)
    offload.fill(grid, 0.001)
    slabs = [grid[start : start + rows, 32:-32] for start in range(0, len(grid), rows)]
    buffers = [torch.zeros(rows, 4096, device="cuda") for _ in range(2)]
    copying = median_seconds(lambda: [offload.copy(buffers[0], slab) for slab in slabs], 3)

    def kernel_of(size):
        if kind == "spin":
            return lambda buffer: torch.cuda._sleep(1000 * size)
        weights, product = torch.zeros(4096, size, device="cuda"), torch.empty(rows, size, device="cuda")
        return lambda buffer: torch.mm(buffer, weights, out=product)

    def computing(compute):
        return median_seconds(lambda: ([compute(buffers[0]) for _ in slabs], torch.cuda.synchronize()), 3)

    compute = kernel_of(max(round(8 * share * copying / computing(kernel_of(1024))), 1) * 128)
    alone, together = computing(compute), median_seconds(lambda: run_pipeline(slabs, buffers, compute), 5)
    label = (
        f"{count} {'pinned' if 'kind' in place else 'pageable'} slabs of {slabs[0].nbytes >> 20} MiB, {kind}"
    )
    times = f"copy {1e3 * copying:.1f} ms, compute {1e3 * alone:.1f}, both {1e3 * together:.1f}"
    print_target(f"pipeline, {label} ({times})", together / max(copying, alone), most=1.2)


def time_pipelines():
    for place, rows, count in (
        ({"device": -1}, 4096, 16),
        ({"device": -1}, 512, 64),
        ({"kind": "pinned"}, 1024, 32),
    ):
        for kind, share in (("spin", 1), ("matmul", 0.5), ("matmul", 1), ("matmul", 2)):
            time_pipeline(place, rows, count, kind, share)


def main():
    parts = ["submissions", "throughput", "pipelines"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sweep", type=int, metavar="COUNT", help="take throughput on random shapes instead")
    options = parser.parse_args()
    if "submissions" in options.parts:
        time_submissions()
    if "throughput" in options.parts:
        jobs = (
            catalogue.sweep(0, options.sweep, 1024, 1e8)
            if options.sweep
            else catalogue.CASES + catalogue.FEATURES
        )
        time_throughput(jobs, offload.Queue(0), "a queue")
        time_throughput(jobs, offload.Queue(stream=torch.cuda.Stream()), "a caller's stream")
    if "pipelines" in options.parts:
        time_pipelines()


if __name__ == "__main__":
    main()
