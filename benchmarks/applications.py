"""Time three of the examples on a GPU, beside the same jobs written with CuPy or PyTorch alone."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import cupy
import cupyx
import numpy as np
import torch
from mpi4py import MPI
from report import print_target

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import jacobi_mpi
import memmap_slabs
import random_crops

_SWEEP = """
extern "C" __global__ void sweep(double* next, const double* u, int n) {
    int x = blockIdx.x * 64 + threadIdx.x + 1, y = blockIdx.y * 4 + threadIdx.y + 1, z = blockIdx.z + 1;
    long i = ((long)z * n + y) * n + x;
    if (x < n - 1 && y < n - 1)
        next[i] = (u[i - n * n] + u[i + n * n] + u[i - n] + u[i + n] + u[i - 1] + u[i + 1]) / 6;
}
"""


def compare(label, ours, peers, rounds, per=1):
    """The contenders take turns. The first round is not counted."""
    contenders = {"offload": ours} | peers
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, call in contenders.items():
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - start) / per)
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    listed = ", ".join(f"{name} {median:.3g}" for name, median in medians.items())
    print_target(f"{label} (ms: {listed})", min(map(medians.get, peers)) / medians["offload"], least=1)


class CupySolver:
    """A kernel packs each face into one buffer on the GPU, which crosses the bus in one pinned copy."""

    def __init__(self, ranks, block):
        n, sides = len(block), [(axis, step) for axis in range(3) for step in (-1, 1)]
        grids = [cupy.asarray(np.pad(block, 1)) for _ in range(2)]
        self._packed = cupy.empty((6, n, n))
        self._faces = list(self._packed)
        self._outgoing, self._incoming = (cupyx.empty_pinned((6, n, n)) for _ in range(2))
        self._sweep = cupy.RawKernel(_SWEEP, "sweep")
        self._launch, self._side = ((-(-n // 64), -(-n // 4), n), (64, 4, 1)), np.int32(n + 2)
        self._messages, self._turns = [], []
        for tag, (axis, step) in enumerate(sides):
            source, target = ranks.Shift(axis, step)
            self._messages.append(ranks.Recv_init(self._incoming[tag], source, tag))
            self._messages.append(ranks.Send_init(self._outgoing[tag], target, tag))
        for old, new in (grids, grids[::-1]):
            edges = [jacobi_mpi.face(old, axis, 1 if step < 0 else -2) for axis, step in sides]
            halos = [jacobi_mpi.face(old, axis, -1 if step < 0 else 0) for axis, step in sides]
            self._turns.append((old, new, edges, halos))

    def run(self, steps):
        for _ in range(steps):
            self._step()

    def _step(self):
        old, new, edges, halos = self._turns[0]
        for packed, edge in zip(self._faces, edges, strict=True):
            packed[...] = edge
        self._packed.get(out=self._outgoing)
        MPI.Prequest.Startall(self._messages)
        MPI.Request.Waitall(self._messages)
        self._packed.set(self._incoming)
        for packed, halo in zip(self._faces, halos, strict=True):
            halo[...] = packed
        self._sweep(*self._launch, (new, old, self._side))
        self._turns.reverse()

    def block(self):
        return self._turns[0][0][jacobi_mpi.INTERIOR].get()


def time_jacobi(size, steps=40):
    ranks, start = jacobi_mpi.split_ranks(), np.random.default_rng(0).random((size,) * 3)
    solvers = jacobi_mpi.Solver(ranks, start), CupySolver(ranks, start)
    ours, theirs = (lambda solver=solver: solver.run(steps) for solver in solvers)
    compare(f"Jacobi step, {size}^3", ours, {"CuPy": theirs}, rounds=5, per=steps)
    np.testing.assert_array_equal(*(solver.block() for solver in solvers))


def sum_with_cupy(frames, slab_frames):
    total = cupy.zeros(frames.shape[1:], "u8")
    for start in range(0, len(frames), slab_frames):
        total += cupy.asarray(frames[start : start + slab_frames]).sum(axis=0, dtype="u8")
    return total.get()


def sum_with_torch(frames, slab_frames):
    """Its threads pack each slab into one of two pinned buffers."""
    frames = torch.from_numpy(frames.view("i2"))
    total = torch.zeros(frames.shape[1:], dtype=torch.int64, device="cuda")
    buffers = torch.empty((2, slab_frames, *total.shape), dtype=frames.dtype, pin_memory=True)
    uploads = [torch.cuda.Event() for _ in buffers]
    for number, slab in enumerate(frames.split(slab_frames)):
        uploads[number % 2].synchronize()
        there = buffers[number % 2, : len(slab)].copy_(slab).to("cuda", non_blocking=True)
        uploads[number % 2].record()
        total += there.sum(0)
    return total.cpu().numpy()


def time_slabs(path, slab_frames):
    """Each run maps the file anew, as a program would; its pages are in the system's cache."""
    totals = {}

    def timed(function, *options):
        def run():
            frames = np.load(path, mmap_mode="c")[memmap_slabs.REGION]
            totals[function] = function(frames, slab_frames, *options)

        return run

    peers = {"CuPy": timed(sum_with_cupy), "PyTorch": timed(sum_with_torch)}
    compare(f"file in slabs of {slab_frames} frames", timed(memmap_slabs.sum_frames, iter), peers, rounds=3)
    for total in totals.values():
        np.testing.assert_array_equal(total, totals[sum_with_cupy])


def batches_with_torch(images, all_corners, device):
    """Threads gather whole rows into pinned memory, and a side stream uploads and converts them."""
    count, side = all_corners.shape[1], random_crops.SIDE
    windows = torch.from_numpy(images).flatten(2).unfold(1, side, 1).unfold(2, 3 * side, 3)
    pinned = torch.empty((2, count, side, side, 3), dtype=torch.uint8, pin_memory=True)
    batches = [torch.empty((count, 3, side, side), device=device) for _ in range(2)]
    uploads, stream = [torch.cuda.Event() for _ in batches], torch.cuda.Stream()
    for step, corners in enumerate(all_corners):
        turn = step % 2
        uploads[turn].synchronize()
        key = torch.from_numpy(corners).unbind(1)[:3]
        torch.ops.aten.index.Tensor_out(windows, key, out=pinned[turn].flatten(2))
        with torch.cuda.stream(stream):
            there = pinned[turn].to(device, non_blocking=True)
            uploads[turn].record()
        there.record_stream(torch.cuda.current_stream())
        uploads[turn].wait()
        yield batches[turn].copy_(there.permute(0, 3, 1, 2))


def time_crops(count, steps=30):
    rng = np.random.default_rng(0)
    images, labels = random_crops.make_images(1024, rng)
    corners, trainer = random_crops.pick_corners(images, steps, count, rng), random_crops.Trainer("cuda")
    targets = torch.from_numpy(labels[corners[..., 0]]).cuda()

    def timed(feed):
        return lambda: [
            trainer.step(*each) for each in zip(feed(images, corners, "cuda"), targets, strict=True)
        ]

    ours, theirs = random_crops.batches_of_crops, batches_with_torch
    compare(f"training step on {count} crops", timed(ours), {"PyTorch": timed(theirs)}, rounds=3, per=steps)
    assert [*ours(images, corners, "cuda")][-1].equal([*theirs(images, corners, "cuda")][-1])


def main():
    for count in (64, 256):
        time_crops(count)
    for size in (64, 128, 256, 400):
        time_jacobi(size)
    with tempfile.TemporaryDirectory() as directory:
        memmap_slabs.write_frames(Path(directory, "frames.npy"), 512)
        for slab_frames in (2, 16, 64):
            time_slabs(Path(directory, "frames.npy"), slab_frames)


if __name__ == "__main__":
    main()
