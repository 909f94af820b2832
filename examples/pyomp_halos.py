"""Heat flow on a ring, in PyOMP, with its two halves on two devices and their halos moved by offload.

    python examples/pyomp_halos.py

The grid is cut between columns, so each halo is a column: a strided section, which PyOMP's own `target
update` cannot name. It would have to move both halves whole on every step. Needs PyOMP 0.6.
"""

import argparse
import time

import numpy as np
from numba.openmp import find_device_ids, njit
from numba.openmp import openmp_context as openmp

import offload


def sweep_on(device):
    """PyOMP needs to know a directive's device when it compiles."""
    directive = f"target teams distribute parallel for device({device})"

    @njit
    def sweep(new, old):
        height, width = old.shape
        with openmp(directive):
            for y in range(1, height - 1):
                for x in range(1, width - 1):
                    new[y, x] = (old[y - 1, x] + old[y + 1, x] + old[y, x - 1] + old[y, x + 1]) / 4

    return sweep


@njit
def exchange_halos(left, right, left_device, right_device):
    offload.pyomp.target_update(from_=[left[:, 1], left[:, -2]], device=left_device)
    offload.pyomp.target_update(from_=[right[:, 1], right[:, -2]], device=right_device)
    left[:, 0], left[:, -1] = right[:, -2], right[:, 1]
    right[:, 0], right[:, -1] = left[:, -2], left[:, 1]
    offload.pyomp.target_update(to=[left[:, 0], left[:, -1]], device=left_device)
    offload.pyomp.target_update(to=[right[:, 0], right[:, -1]], device=right_device)


def solver_on(left_device, right_device):
    sweep_left, sweep_right = sweep_on(left_device), sweep_on(right_device)
    map_left = f"target data map(tofrom: left) map(to: left_spare) device({left_device})"
    map_right = f"target data map(tofrom: right) map(to: right_spare) device({right_device})"

    @njit
    def solve(left, right, double_steps):
        left_spare, right_spare = left.copy(), right.copy()
        with openmp(map_left):  # noqa: SIM117  (PyOMP takes one directive at a time)
            with openmp(map_right):
                for _ in range(double_steps):
                    exchange_halos(left, right, left_device, right_device)
                    sweep_left(left_spare, left)
                    sweep_right(right_spare, right)
                    exchange_halos(left_spare, right_spare, left_device, right_device)
                    sweep_left(left, left_spare)
                    sweep_right(right, right_spare)

    return solve


def solve_with_numpy(grid, steps):
    grid = grid.copy()
    for _ in range(steps):
        inner = grid[1:-1]
        grid[1:-1] = (grid[:-2] + grid[2:] + np.roll(inner, 1, 1) + np.roll(inner, -1, 1)) / 4
    return grid


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=256, help="the rows, and the columns of each half")
    parser.add_argument("--steps", type=int, default=20, help="an even number")
    options = parser.parse_args()
    if options.size < 3 or options.steps < 2 or options.steps % 2:
        parser.error("it needs three rows, and an even number of steps")

    devices = find_device_ids(type="host")[:2]
    start = np.random.default_rng(0).random((options.size, 2 * options.size))
    halves = [np.pad(half, ((0, 0), (1, 1))) for half in np.hsplit(start, 2)]
    solve = solver_on(*devices)
    solve(*map(np.copy, halves), 1)  # it compiles
    began = time.perf_counter()
    solve(*halves, options.steps // 2)
    seconds = time.perf_counter() - began

    result = np.hstack([half[:, 1:-1] for half in halves])
    np.testing.assert_array_equal(result, solve_with_numpy(start, options.steps))
    print(f"PyOMP's devices {devices}, {1e3 * seconds / options.steps:.2f} ms a step")
    print("Checked against NumPy")


if __name__ == "__main__":
    main()
