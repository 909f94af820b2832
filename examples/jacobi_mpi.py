"""A periodic 3-D Jacobi stencil in numba, split over MPI ranks, with its halos moved by plans.

    mpiexec -n 2 python examples/jacobi_mpi.py

Each step packs six faces into host buffers with one plan, lets MPI exchange them, and unpacks them with
another. MPI sees only host memory, so it need not know CUDA. On the host the whole time loop is one
compiled function. On a GPU, Python is left only the kernel's launch. Needs mpi4py 4, and numba-cuda for a
GPU.
"""

import argparse
import ctypes
import hashlib
import time

import numba
import numpy as np
from mpi4py import MPI

import offload

INTERIOR = (slice(1, -1),) * 3

# Compiled code cannot call mpi4py, but it can call the library beneath it.
_MPI, _INT, _POINTER = ctypes.CDLL(MPI.__file__), ctypes.c_int, ctypes.c_void_p
start_all = ctypes.CFUNCTYPE(_INT, _INT, _POINTER)(("MPI_Startall", _MPI))
wait_all = ctypes.CFUNCTYPE(_INT, _INT, _POINTER, _POINTER)(("MPI_Waitall", _MPI))


@numba.extending.register_jitable
def average(u, z, y, x):
    return (
        u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x] + u[z, y, x - 1] + u[z, y, x + 1]
    ) / 6


@numba.njit
def sweep_on_host(new, old):
    for z, y, x in np.ndindex(old[INTERIOR].shape):
        new[z + 1, y + 1, x + 1] = average(old, z + 1, y + 1, x + 1)


@numba.njit
def exchange_halos(pack, unpack, requests, statuses):
    pack()  # it follows the last sweep, which on a GPU is on the default stream
    if start_all(len(requests), requests.ctypes) or wait_all(len(requests), requests.ctypes, statuses.ctypes):
        raise RuntimeError("MPI could not exchange the halos")
    unpack()


@numba.njit(nogil=True)
def run_on_host(grids, plans, requests, statuses, first_step, last_step):
    for step in range(first_step, last_step):
        pack, unpack = plans[step % 2]
        exchange_halos(pack, unpack, requests, statuses)
        sweep_on_host(grids[1 - step % 2], grids[step % 2])


def gpu_sweep(new, old, gpu):
    np.row_stack = np.vstack  # numba-cuda 0.30 wants this name, which NumPy 2.5 has dropped
    from numba import cuda

    @cuda.jit
    def kernel(new, old):
        x, y, z = cuda.grid(3)
        x, y, z = np.uint32(x), np.uint32(y), np.uint32(z)  # spares the tests for negative indices
        if x < old.shape[2] - 2 and y < old.shape[1] - 2:
            new[z + 1, y + 1, x + 1] = average(old, z + 1, y + 1, x + 1)

    cuda.select_device(gpu.ordinal)
    depth, height, width = old[INTERIOR].shape
    launch = kernel.specialize(new, old)[(-(-width // 64), -(-height // 4), depth), (64, 4, 1)]
    return lambda: launch(new, old)


def face(grid, axis, position):
    return grid[(*INTERIOR[:axis], position, *INTERIOR[axis + 1 :])]


class Solver:
    """One rank's block of the grid, with a halo one cell thick."""

    def __init__(self, ranks, block):
        gpus = [device for device in offload.devices() if device.plugin == "nvptx"]
        gpu = gpus[ranks.rank % len(gpus)] if gpus else None
        device = gpu.number if gpu else offload.omp_initial_device
        self._grids = grids = tuple(offload.to_device(np.pad(block, 1), device=device) for _ in range(2))

        # What leaves through the low face of an axis arrives in a neighbour's high halo, and the reverse.
        sides = [(axis, step) for axis in range(3) for step in (-1, 1)]
        shapes = [face(grids[0], axis, 0).shape for axis, _ in sides]
        outgoing, incoming = (
            [offload.empty(shape, block.dtype, kind="pinned") for shape in shapes] for _ in range(2)
        )
        self._messages = []
        for tag, (axis, step) in enumerate(sides):
            source, target = ranks.Shift(axis, step)
            self._messages += (
                ranks.Recv_init(incoming[tag], source, tag),
                ranks.Send_init(outgoing[tag], target, tag),
            )

        handles = [message.handle for message in self._messages]
        self._requests = np.array(handles, np.uint64).astype(f"u{MPI._sizeof(MPI.Request)}")
        self._statuses = np.empty((len(handles), MPI._sizeof(MPI.Status)), np.uint8)

        def plans_for(grid):
            edges = [face(grid, axis, 1 if step < 0 else -2) for axis, step in sides]
            halos = [face(grid, axis, -1 if step < 0 else 0) for axis, step in sides]
            return offload.plan(zip(outgoing, edges, strict=True)), offload.plan(
                zip(halos, incoming, strict=True)
            )

        self._plans, self._steps = tuple(map(plans_for, grids)), 0
        self._launches = gpu and [gpu_sweep(new, old, gpu) for old, new in (grids, grids[::-1])]

    def run(self, steps):
        first, self._steps = self._steps, self._steps + steps
        if not self._launches:
            run_on_host(self._grids, self._plans, self._requests, self._statuses, first, self._steps)
            return
        for step in range(first, self._steps):
            exchange_halos(*self._plans[step % 2], self._requests, self._statuses)
            self._launches[step % 2]()

    def block(self):
        return offload.to_host(self._grids[self._steps % 2][INTERIOR])


def split_ranks():
    return MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, 3), periods=[True] * 3)


def share_of(rank, ranks, size):
    places = zip(ranks.Get_coords(rank), ranks.dims, strict=True)
    return tuple(slice(size * place // count, size * (place + 1) // count) for place, count in places)


def solve_with_numpy(grid, steps):
    for _ in range(steps):
        grid = sum(np.roll(grid, shift, axis) for axis in range(3) for shift in (1, -1)) / 6
    return grid


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=96, help="cells along each axis")
    parser.add_argument("--steps", type=int, default=30)
    options, ranks = parser.parse_args(), split_ranks()
    if options.size < max(ranks.dims) or options.steps < 2:
        parser.error("each rank needs a cell, and the timing two steps")

    start = np.random.default_rng(0).random((options.size,) * 3)
    solver = Solver(ranks, start[share_of(ranks.rank, ranks, options.size)])
    solver.run(1)  # the first one compiles
    began = time.perf_counter()
    solver.run(options.steps - 1)
    seconds = time.perf_counter() - began

    if blocks := ranks.gather(solver.block()):
        result = np.empty_like(start)
        for rank, block in enumerate(blocks):
            result[share_of(rank, ranks, options.size)] = block
        np.testing.assert_array_equal(result, solve_with_numpy(start, options.steps))
        print(f"{ranks.size} ranks, {1e3 * seconds / (options.steps - 1):.2f} ms a step")
        print(f"Checked against NumPy; digest {hashlib.sha256(result).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
