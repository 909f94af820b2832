"""Time offload inside numba code, in numba.cuda launches and beside PyOMP. Each part runs if it can."""

import argparse
import ctypes
import importlib.util
import itertools
import statistics
import subprocess
import sys
import time

import numba
import numpy as np
from front_ends import medians_us
from report import print_target

import offload

_FIRST_FUNCTION = """
import time, numba, numpy as np, offload
a, b = np.zeros((2, 8, 8))
began = time.perf_counter()
numba.njit(lambda a, b: {})(a, b)
print(time.perf_counter() - began)
"""


def median_us(call, repeats, calls=1):
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / calls


@numba.njit(nogil=True)
def copy_windows(dst, src, height, width, count):
    for turn in range(count):
        top = turn & 7
        offload.copy(dst[top : top + height, 1 : 1 + width], src[3 : 3 + height, top : top + width])


@numba.njit(nogil=True)
def assign_windows(dst, src, height, width, count):
    for turn in range(count):
        top = turn & 7
        dst[top : top + height, 1 : 1 + width] = src[3 : 3 + height, top : top + width]


def time_calls():
    dst, src = np.zeros((2, 64, 64), "f4")
    for height, width in (1, 8), (8, 8), (16, 16), (16, 1), (5, 37):
        ours, numbas = (
            median_us(lambda f=f, h=height, w=width: f(dst, src, h, w, 10_000), 15) / 10_000
            for f in (copy_windows, assign_windows)
        )
        print_target(
            f"us for a host copy of {height} x {width} (numba's assignment: {numbas:.2f})", ours, most=0.15
        )

    take, there = numba.njit(lambda argument: 0), offload.empty((64, 64), "f4", device=0)
    plain, ours = (median_us(lambda each=each: take(each), 30, 2000) for each in (0, there))
    print_target(f"us that a DeviceArray adds to a call of {plain:.2f}", ours - plain, most=1)


def time_compiling():
    def seconds(expression):
        command = [sys.executable, "-c", _FIRST_FUNCTION.format(expression)]
        return min(float(subprocess.check_output(command)) for _ in range(2))

    without, ours = seconds("a[1:].size + b[1:].size"), seconds("offload.copy(a[1:], b[1:])")
    print_target(
        f"s that `copy` adds to a first function's {without:.2f}, loading included", ours - without, most=1
    )


@numba.njit
def queue_tiles(queue, dst, src, corners, side):
    for dst_top, dst_left, top, left in corners:
        queue.copy(
            dst[dst_top : dst_top + side, dst_left : dst_left + side],
            src[top : top + side, left : left + side],
        )
    queue.wait()


@numba.njit
def spawn_tiles(dst, dst_shape, src, corners, side):
    for corner in corners:
        offload.omp_target_memcpy_rect_async(
            dst, src, src.itemsize, 2, (side, side), corner[:2], corner[2:], dst_shape, src.shape, 0, -1
        )
    offload.taskwait()


def time_tiles(side, dtype, is_target):
    """The tiles of a square matrix go to lie one after another, in order and then shuffled."""
    across, rng = 64, np.random.default_rng(0)
    matrix = rng.integers(1, 256, (across * side,) * 2, "u1").astype(dtype)
    tiles = matrix.reshape(across, side, across, side).swapaxes(1, 2)
    there, back = offload.empty((across**2 * side, side), dtype, device=0), np.zeros_like(matrix)
    pinned = offload.empty(matrix.shape, dtype, kind="pinned")
    pinned[:] = matrix
    places = itertools.product(range(0, len(matrix), side), repeat=2)
    corners = np.array([(number * side, 0, *place) for number, place in enumerate(places)])
    shuffled, returning = rng.permutation(corners), np.roll(corners, 2, 1)
    label, most = f"ms for 4,096 {dtype} tiles of {side} x {side}", 6 if is_target else None
    print_target(
        f"{label}, as one copy", median_us(lambda: offload.copy(there.reshape(tiles.shape), tiles), 9) / 1e3
    )
    with offload.Queue(0) as queue:
        for name, call in {
            "queued": lambda: queue_tiles(queue, there, matrix, corners, side),
            "shuffled": lambda: queue_tiles(queue, there, matrix, shuffled, side),
            "pinned": lambda: queue_tiles(queue, there, pinned, corners, side),
            "as tasks": lambda: spawn_tiles(there, there.shape, matrix, corners, side),
            "as tasks on an address": lambda: spawn_tiles(there.ptr, there.shape, matrix, corners, side),
        }.items():
            offload.fill(there, 0)
            milliseconds = median_us(call, 9) / 1e3
            np.testing.assert_array_equal(offload.to_host(there.reshape(tiles.shape)), tiles)
            print_target(f"{label}, {name}", milliseconds, most=most)
        print_target(
            f"{label}, back",
            median_us(lambda: queue_tiles(queue, back, there, returning, side), 9) / 1e3,
            most=most,
        )
    np.testing.assert_array_equal(back, matrix)


def time_launches():
    np.row_stack = np.vstack  # numba-cuda 0.30 wants this name, which NumPy 2.5 has dropped
    from numba import cuda

    @cuda.jit
    def add(dst, src):
        dst[0, cuda.threadIdx.x] += src[0, cuda.threadIdx.x]

    def launches(make_arrays):
        def call():
            for _ in range(50):
                add[132, 32](*make_arrays())
            cuda.synchronize()

        return call

    arrays = list(np.zeros((2, 64, 64), "f4"))
    numbas, ours = ([to_device(each) for each in arrays] for to_device in (cuda.to_device, offload.to_device))
    with offload.target_data(to=arrays):
        views = [offload.mapped(each) for each in arrays]
        makers = {
            "numba's arrays": lambda: numbas,
            "DeviceArrays": lambda: ours,
            "mapped views": lambda: views,
            "views that are mapped anew": lambda: map(offload.mapped, arrays),
            "numba's new slices": lambda: [each[1:] for each in numbas],
            "our new slices": lambda: [each[1:] for each in ours],
        }
        times = medians_us(*map(launches, makers.values()), rounds=21)
    for name, taken in zip(makers, times, strict=True):
        most = 1.5 if name in ("DeviceArrays", "mapped views") else None
        print_target(f"a launch on {name} ({taken / 50:.1f} us), to numba's", taken / times[0], most=most)


def time_pyomp():
    from llvmlite import binding
    from numba.openmp import find_device_ids, njit, omp_get_initial_device
    from numba.openmp import openmp_context as openmp

    device = (find_device_ids(vendor="nvidia") + find_device_ids(type="host"))[0]
    entering, updating = (
        f"target enter data map(to: a) device({device})",
        f"target update to(a) device({device})",
    )

    @njit
    def enter(a):
        with openmp(entering):
            pass

    @njit
    def update_whole(a):
        with openmp(updating):
            pass

    @njit
    def update_columns(a, width):
        offload.pyomp.target_update(to=a[:, 5 : 5 + width], device=device)

    parameters = (
        *[ctypes.c_void_p] * 2,
        ctypes.c_size_t,
        ctypes.c_int,
        *[ctypes.c_void_p] * 5,
        *[ctypes.c_int] * 2,
    )
    llvms = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(binding.address_of_symbol("omp_target_memcpy_rect"))
    a, host = np.zeros((4096, 4096)), omp_get_initial_device()
    enter(a)
    there = offload.pyomp.mapped(a, device)
    print_target(f"us for PyOMP's whole update on its device {device}", median_us(lambda: update_whole(a), 3))
    for width in 1, 2, 64:
        view, device_view = a[:, 5 : 5 + width], there[:, 5 : 5 + width]
        lists = np.array([view.shape, (0, 5), (0, 5), a.shape, a.shape])
        rectangle = there.ptr, a.ctypes.data, 8, 2, *(each.ctypes.data for each in lists), device, host
        view += 1
        python = median_us(lambda view=view: offload.pyomp.target_update(to=[view], device=device), 50)
        np.testing.assert_array_equal(offload.to_host(device_view), view)
        compiled = median_us(lambda width=width: update_columns(a, width), 50)
        copy = median_us(lambda pair=(device_view, view): offload.copy(*pair), 50)
        theirs = median_us(lambda rectangle=rectangle: llvms(*rectangle), 3)
        times = f"{python:.0f} us; compiled {compiled:.0f}; copy {copy:.0f}; LLVM {theirs:.0f}"
        label = f"{width} of 4,096 columns ({times})"
        print_target(f"{label}, to `copy`", max(python, compiled) / copy, most=1.15)
        print_target("times as fast as LLVM", theirs / max(python, compiled), least=50 if width < 8 else None)


def main():
    parts = ["calls", "compiling", "tiles", "launches", "pyomp"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    wanted = parser.parse_args().only
    if not offload.devices():
        parser.error("it needs a GPU, or OFFLOAD_HOST_DEVICES=1")
    has_gpu = offload.devices()[0].plugin == "nvptx"
    if "calls" in wanted:
        time_calls()
    if "compiling" in wanted:
        time_compiling()
    if "tiles" in wanted:
        for side, dtype in (64, "f4"), (64, "f8"), (11, "u1"):
            time_tiles(side, dtype, has_gpu and (side, dtype) == (64, "f4"))
    if "launches" in wanted and has_gpu:
        time_launches()
    if "pyomp" in wanted and importlib.util.find_spec("numba.openmp"):
        time_pyomp()


if __name__ == "__main__":
    main()
