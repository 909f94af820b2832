"""Time copies beside real kernels, on a caller's stream, and in graphs. It needs a GPU and PyTorch."""

import argparse
import contextlib
import ctypes
import functools
import multiprocessing
import statistics
import time

import jobs as catalogue
import numpy as np
import torch
from contenders import CONTENDERS, Offload, OffloadOnCupy, OffloadOnTensors, Torch, address
from measure import Bench
from queues import median_seconds, submission_us
from report import print_target

import offload
from offload_plugins.nvptx.driver import CUmemcpyAttributes

KiB, MiB = 1 << 10, 1 << 20
COPIED = 256 * MiB
PRODUCTS = {"long": 8192, "short": 2048}  # the side of the matrices; one product takes 1.4 ms, or 25 us
wrap = Torch().wrap


class Products:
    """A graph of bfloat16 matrix products, which fill the GPU for about this long."""

    def __init__(self, side, seconds):
        self._stream, self._ends = torch.cuda.Stream(), []
        self._matrices = torch.randn(3, side, side, device="cuda", dtype=torch.bfloat16)
        self._capture(4)
        self._capture(max(round(4 * seconds / self.beside(lambda: None)[0]), 1))

    def _capture(self, count):
        left, right, result = self._matrices
        torch.mm(left, right, out=result)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for _ in range(count):
                torch.mm(left, right, out=result)

    def start(self):
        """Returns an event for their end."""
        with torch.cuda.stream(self._stream):
            self._graph.replay()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def keep_running(self):
        while len(self._ends) < 4 or self._ends[-4].query():
            self._ends.append(self.start())

    def beside(self, job):
        """The medians of the seconds until both are done, and of those that the kernels took."""
        times = []
        for _ in range(7):
            torch.cuda.synchronize()
            start, began = (
                time.perf_counter(),
                self._stream.record_event(torch.cuda.Event(enable_timing=True)),
            )
            ended = self.start()
            job()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start, began.elapsed_time(ended) / 1e3))
        return [statistics.median(each) for each in zip(*times, strict=True)]


def drivers_batch(dst, src, dst_index, src_index, stream):
    """One `cuMemcpyBatchAsync` for all the pages, with the addresses worked out beforehand."""
    count, attributes = len(dst_index), CUmemcpyAttributes(src_access_order=1)
    lists = [
        address(array) + index * array.strides[0] for array, index in ((dst, dst_index), (src, src_index))
    ]
    lists += np.full(count, dst.strides[0]), np.zeros(2, np.int64)
    function = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync

    def call():
        dsts, srcs, sizes, zeros = map(address, lists)
        words = (
            dsts,
            srcs,
            sizes,
            count,
            ctypes.addressof(attributes),
            zeros,
            1,
            zeros + 8,
            stream.cuda_stream,
        )
        assert function(*map(ctypes.c_int64, words)) == 0

    return call


def torchs_copy(dst, src, stream):
    def call(dst=wrap(dst), src=wrap(src)):  # noqa: B008
        with torch.cuda.stream(stream):
            dst.copy_(src, non_blocking=True)

    return call


def drivers_copy(dst, src, stream):
    describe, function = CONTENDERS["driver"].describe, ctypes.CDLL("libcuda.so.1").cuMemcpy2DAsync_v2
    return functools.partial(function, ctypes.byref(describe(dst, src)), ctypes.c_int64(stream.cuda_stream))


def hidden_jobs(stream):
    """Yields a label, a target, the arrays, the indices, and the best other way that we know of."""
    gpu, pinned = (offload.empty(2 * COPIED, "u1", kind=kind) for kind in ("device", "pinned"))
    pageable, rng = np.ones(2 * COPIED, "u1"), np.random.default_rng(0)

    def rows_of(array, width):
        shape, device = (2 * COPIED // width, width), 0 if array is gpu else -1
        return offload.from_pointer(address(array), shape, "u1", device=device)

    for direction in ("up", "down"):
        order = 1 if direction == "up" else -1
        for name, host, width in (
            ("pageable", pageable, 64 * KiB),
            ("pageable", pageable, KiB),
            ("pinned", pinned, 256),
            ("pinned", pinned, 4 * KiB),
        ):
            arrays = [rows_of(each, 2 * width)[:, :width] for each in (gpu, host)][::order]
            peer = drivers_copy(*arrays, stream) if host is pinned else torchs_copy(*arrays, stream)
            yield f"{name} rows of {width} B, {direction}", 1.15, arrays, None, peer
        for width, is_adjacent in ((2 * MiB, False), (256 * KiB, False), (32 * KiB, True), (32 * KiB, False)):
            arrays, count = [rows_of(each, width) for each in (gpu, pinned)][::order], COPIED // width
            there, here = (rng.permutation(2 * count)[:count] for _ in range(2))
            indices = [there, np.arange(count) if is_adjacent else here][::order]
            label = f"pages of {width // KiB} KiB{', adjacent on the host' * is_adjacent}, {direction}"
            target = 1.15 if width > 32 * KiB else 1.3 if is_adjacent else None
            yield label, target, arrays, indices, drivers_batch(*arrays, *indices, stream)


def time_hiding():
    """256 MiB are queued while about 5.5 ms of products run."""
    products, stream = {name: Products(side, 5.5e-3) for name, side in PRODUCTS.items()}, torch.cuda.Stream()
    queue = offload.Queue(0, sync_operands=False)
    for label, target, arrays, indices, peer in hidden_jobs(stream):
        operation = "copy_indexed" if indices else "copy"
        options = dict(zip(("dst_index", "src_index"), indices, strict=True)) if indices else {}
        ways = {
            "queued": lambda: getattr(queue, operation)(*arrays, **options).wait(),  # noqa: B023
            "stream=": functools.partial(getattr(offload, operation), *arrays, **options, stream=stream),
        }
        for kind, kernels in products.items():
            alone, by_peer = kernels.beside(lambda: None)[0], kernels.beside(peer)[0]
            for way, job in ways.items():
                copying = median_seconds(lambda: (job(), stream.synchronize()), 5)  # noqa: B023
                both, slowed = kernels.beside(job)
                times = (
                    f"copy {1e3 * copying:.1f} ms, kernels {1e3 * alone:.1f} and {slowed / alone:.2f}x that "
                    f"beside it, both {1e3 * both:.1f}, other way {1e3 * by_peer:.1f}"
                )
                ratio = both / max(copying, alone) if target else both / by_peer
                print_target(f"{label}, {way}, {kind} ({times})", ratio, most=target or 1)


def keep_busy(side, is_running, must_stop):
    products = Products(side, 0.02)
    while not must_stop.wait(0.005):
        products.keep_running()
        is_running.set()


@contextlib.contextmanager
def another_process(side):
    spawn = multiprocessing.get_context("spawn")
    is_running, must_stop = spawn.Event(), spawn.Event()
    process = spawn.Process(target=keep_busy, args=(side, is_running, must_stop))
    process.start()
    is_running.wait()
    try:
        yield
    finally:
        must_stop.set()
        process.join()


def blocking_us(call, nbytes, products):
    """The products of our own process are kept well ahead. PyTorch's last kernel is waited for."""
    times = []
    for _ in range(5 if nbytes > 8 * MiB else 21):
        if products:
            products.keep_running()
        start = time.perf_counter()
        call()
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def time_blocking_beside(label, products=None):
    for nbytes in (64 * KiB, 256 * KiB, MiB, 8 * MiB, 64 * MiB, 256 * MiB):
        for shape, columns in (("flat", 1024), ("rows of 4 KiB", 1056)):
            host, gpu = (
                np.ones((nbytes // 4096, columns), "f4"),
                offload.empty((nbytes // 4096, columns), "f4"),
            )
            for direction, arrays in (("up", (gpu, host)), ("down", (host, gpu))):
                arrays = [array[:, :1024] for array in arrays]
                ours, theirs = (
                    blocking_us(each.copy(*arrays), nbytes, products) for each in (Offload(), Torch())
                )
                job = (
                    f"{nbytes // KiB} KiB {shape}, {direction}, {label} ({ours:.0f} us, PyTorch {theirs:.0f})"
                )
                print_target(job, theirs / ours, least=0.9)


def time_blocking():
    time_blocking_beside("idle")
    for kind, side in PRODUCTS.items():
        time_blocking_beside(f"beside {kind} products", Products(side, 0.025))
        torch.cuda.synchronize()
    with another_process(PRODUCTS["long"]):
        time_blocking_beside("beside another process")


def time_submissions():
    import cupy

    stream, places = torch.cuda.Stream(), {"gpu": "device", "pinned": "pinned"}
    for direction in ("gpu>gpu", "pinned>gpu", "gpu>pinned"):
        arrays = [
            offload.empty((64, 64), "f4", kind=places[each]) for each in catalogue.DIRECTIONS[direction]
        ]
        blocks = [array[8:24, 8:24] for array in arrays]
        tensors = [
            torch.empty(64, 64, pin_memory=True)
            if isinstance(each, np.ndarray)
            else torch.empty(64, 64, device="cuda")
            for each in arrays
        ]
        tensors = [tensor[8:24, 8:24] for tensor in tensors]
        with torch.cuda.stream(stream):
            call = functools.partial(tensors[0].copy_, tensors[1], non_blocking=True)
            theirs = submission_us(call, stream.synchronize)
        in_cupy = [each if isinstance(each, np.ndarray) else cupy.asarray(each) for each in blocks]
        for name, (dst, src) in {"our arrays": blocks, "tensors": tensors, "CuPy's": in_cupy}.items():
            ours = submission_us(functools.partial(offload.copy, dst, src, stream=stream), stream.synchronize)
            label = f"{direction}: submitting {name} ({ours:.1f} us, PyTorch {theirs:.1f})"
            print_target(label, ours / theirs, most=1)


def time_within_gpu():
    """Bursts of calls that do not wait, with one synchronise at the end. All are on the default stream."""
    bench, ratios = Bench(catalogue.CASES, 0), {"our arrays": [], "tensors": [], "CuPy's": []}
    peers = {}
    for name in ("torch", "cupy", "nvmath"):
        with contextlib.suppress(ImportError):
            peers[name] = CONTENDERS[name]()

    def burst_us(call):
        return 1e6 / 50 * median_seconds(lambda: ([call() for _ in range(50)], torch.cuda.synchronize()), 5)

    for job in catalogue.CASES:
        best, peer = min(
            (burst_us(bench.prepare(each, job, "gpu>gpu")), name) for name, each in peers.items()
        )
        for name, contender in zip(ratios, (Offload(), OffloadOnTensors(), OffloadOnCupy()), strict=True):
            call = functools.partial(
                bench.prepare(contender, job, "gpu>gpu"), stream=torch.cuda.default_stream()
            )
            ratios[name].append(best / (ours := burst_us(call)))
            print_target(f"{job.name}, {name} ({ours:.1f} us, {peer} {best:.1f})", best / ours, least=0.9)
    for name, each in ratios.items():
        print_target(f"within the GPU, {name}: geometric mean", statistics.geometric_mean(each), least=1.15)


def time_graphs():
    jobs, stream = [job for job in catalogue.FEATURES if job.name.startswith("faces")], torch.cuda.Stream()
    bench, queue = Bench(jobs, 0), offload.Queue(stream=stream, sync_operands=False)
    for job in jobs:
        for direction in ("gpu>gpu", "pinned>gpu", "gpu>pinned"):
            plan, graph = bench.prepare(Offload(), job, direction), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                plan()
            with torch.cuda.stream(stream):
                replayed, queued = (
                    1e6 * median_seconds(lambda: (call(), stream.synchronize()), 200)  # noqa: B023
                    for call in (graph.replay, functools.partial(queue.run, plan))
                )
            label = f"{job.name}, {direction}: replayed {replayed:.1f} us, queued {queued:.1f}"
            print_target(label, replayed / queued, most=1)


def main():
    parts = {
        "hiding": time_hiding,
        "blocking": time_blocking,
        "submissions": time_submissions,
        "within-gpu": time_within_gpu,
        "graphs": time_graphs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        print(f"\n{name}", flush=True)
        parts[name]()


if __name__ == "__main__":
    main()
