"""Copies that convert, read files or write new arrays, beside tuned PyTorch and NumPy.

    python benchmarks/conversions.py [narrowing] [bus] [within] [new] [host] [files]

Without a GPU, only the last two run. `files` writes 512 MiB to the temporary directory, which must be a disk.
"""

import functools
import os
import statistics
import sys
import tempfile
import time

import ml_dtypes
import numpy as np
import torch
from batches import HAS_GPU, listed, microseconds, rng, speed_up
from report import print_target

import offload

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
convert = functools.partial(offload.copy, casting="unsafe")


def random_array(shape, dtype, **place):
    array = offload.empty(shape, dtype, **(place or {"device": -1}))
    values = rng.integers(0, 100, (min(len(array), 1 << 16), *[1] * (array.ndim - 1)), "u1")
    for start in range(0, len(array), len(values)):
        convert(array[start : start + len(values)], values[: len(array) - start])
    return array


def upload_through_pinned(dst, src, buffers, events):
    """PyTorch's threads convert into one pinned buffer while the other crosses the bus."""
    for number, (to, start) in enumerate(
        zip(dst.split(buffers.shape[1]), src.split(buffers.shape[1]), strict=True)
    ):
        events[number % 2].synchronize()
        to.copy_(buffers[number % 2, : len(start)].copy_(start), non_blocking=True)
        events[number % 2].record()


def time_narrowing():
    for (wide, narrow), nbytes in [
        (types, nbytes)
        for types in [(torch.float32, torch.bfloat16), (torch.float64, torch.float32)]
        for nbytes in (1 << 20, 16 << 20, 1 << 30)
    ]:
        count, events = nbytes // wide.itemsize, [torch.cuda.Event() for _ in range(2)]
        src, dst = (
            torch.rand(count, dtype=wide, device="cuda").cpu(),
            torch.empty(count, dtype=narrow, device="cuda"),
        )
        convert(dst, src)
        assert dst.equal(src.cuda().to(narrow))
        tuned = [
            microseconds(
                upload_through_pinned,
                [(dst, src, torch.empty((2, items), dtype=narrow, pin_memory=True), events)],
            )
            for items in {min(count, each) for each in (max(count // 4, 1), 1 << 22, 1 << 24)}
        ]
        times = {
            "offload": microseconds(convert, [(dst, src)]),
            "PyTorch tuned": min(tuned),
            "plain": microseconds(dst.copy_, [(src,)]),
        }
        speed_up(f"{nbytes >> 20} MiB of pageable {wide} to {narrow} on the GPU", times, 2)
        if nbytes == 1 << 30:
            print_target("  GB/s of source bytes", nbytes / times["offload"] / 1e3, least=55)


def time_bus():
    """The copy with no conversion has the type that crosses the bus on both sides."""
    for memory, place in [("pageable", {"device": -1}), ("pinned", {"kind": "pinned"})]:
        for label, shape, on_host, on_gpu, axes in [
            ("u1 to f4", (64 << 20,), "u1", "f4", (0,)),
            ("bfloat16 to f4", (32 << 20,), BFLOAT16, "f4", (0,)),
            ("i2 to f4, 2 MiB", (1 << 20,), "i2", "f4", (0,)),
            ("big-endian f4", (64 << 20,), ">f4", "f4", (0,)),
            ("u1 HWC to f4 CHW", (4, 1080, 1920, 3), "u1", "f4", (0, 3, 1, 2)),
            ("f4 to bfloat16", (32 << 20,), "f4", BFLOAT16, (0,)),
        ]:
            narrower = min(np.dtype(on_gpu), np.dtype(on_host), key=lambda dtype: dtype.itemsize)
            here, plain_here = (
                random_array(shape, dtype, **place).transpose(axes) for dtype in (on_host, narrower)
            )
            there, plain_there = (offload.empty(here.shape, dtype) for dtype in (on_gpu, narrower))
            for way, pairs in [
                ("up", [(there, here), (plain_there, plain_here)]),
                ("and back", [(here, there), (plain_here, plain_there)]),
            ]:
                ours, plain = (microseconds(convert, [pair]) for pair in pairs)
                name = f"{label} {way}, {memory} (us: {ours:.4g}, unconverted {plain:.4g})"
                print_target(
                    name, ours / plain, most=1.15 if narrower != BFLOAT16 or on_host == BFLOAT16 else None
                )


LAYOUTS = {  # the source's shape, and the view of it that is copied
    "flat": ((16 << 20,), lambda a: a),
    "window": ((4096, 4096), lambda a: a[100:3100, 99:3100]),
    "every other": ((4096, 4096), lambda a: a[:, ::2]),
    "columns": ((1 << 20, 16), lambda a: a[:, 2:7]),
    "transposed": ((4096, 4096), lambda a: a.T),
    "HWC to CHW": ((1080, 1920, 3), lambda a: a.swapaxes(0, 2).swapaxes(1, 2)),
    "small": ((64, 64), lambda a: a[:16, :16]),
}


def time_within():
    for wide, narrow in [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.uint8),
        (torch.float64, torch.float16),
    ]:
        for (name, (shape, view)), (to, start) in [
            (layout, types) for layout in LAYOUTS.items() for types in [(wide, narrow), (narrow, wide)]
        ]:
            src = view(torch.randint(0, 100, shape, device="cuda").to(start))
            dst, stream = torch.empty(src.shape, dtype=to, device="cuda"), torch.cuda.current_stream()
            convert(dst, src)
            assert dst.equal(src.to(to))
            calls = {"offload": functools.partial(convert, stream=stream), "copy_": torch.Tensor.copy_}
            times = {
                label: microseconds(lambda call=call, dst=dst, src=src: [call(dst, src) for _ in range(10)])
                / 10
                for label, call in calls.items()
            }
            speed_up(f"{name}, {start} to {to} within the GPU", times, 0.95)


def time_new(nbytes=2_000_000_000):
    src, touched = random_array((nbytes // 4,), "f4", device=0), np.ones(nbytes // 4, "f4")
    times = {
        "touched": microseconds(offload.copy, [(touched, src)]),
        "array": microseconds(offload.to_host, [(src,)]),
        "tensor": microseconds(lambda: offload.to_host(src, xp=torch)),
    }
    for name in ("array", "tensor"):
        print_target(
            f"2 GB into a new {name} (us: {listed(times)})", times[name] / times["touched"], most=1.5
        )


def time_host():
    for to, start in [
        ("f4", "u1"),
        ("f4", ">f4"),
        ("f4", "f8"),
        ("f2", "f4"),
        (BFLOAT16, "f4"),
        ("i2", "f4"),
    ]:
        for name, (shape, view) in LAYOUTS.items():
            src = view(random_array(shape, start))
            dst = np.ones(src.shape, to)
            convert(dst, src)
            assert (dst == src.astype(to)).all()
            times = {
                "offload": microseconds(
                    lambda dst=dst, src=src: offload.copy(dst, src, casting="unsafe"), on_gpu=False
                ),
                "copyto": microseconds(
                    lambda dst=dst, src=src: np.copyto(dst, src, casting="unsafe"), on_gpu=False
                ),
            }
            speed_up(f"{name}, {start} to {to} on the host", times, 1 if name == "small" else 2)


def time_files(shape=(256, 1024, 1024), dtype=np.dtype("u2")):  # noqa: B008
    frame_bytes, row_bytes = shape[1] * shape[2] * dtype.itemsize, shape[2] * dtype.itemsize
    with tempfile.NamedTemporaryFile() as file:
        file.write(random_array(shape, dtype)), file.flush(), os.fsync(file.fileno())

        def by_mapping(dst, rows):
            offload.copy(dst, np.memmap(file.name, dtype, "r", shape=shape)[:, rows])

        def by_preadv(dst, rows):
            for number, frame in enumerate(dst):
                os.preadv(file.fileno(), [frame], number * frame_bytes + rows.start * row_bytes)

        for count in (4, 64, 512):
            rows, times = slice(300, 300 + count), {"offload": [], "preadv": []}
            results = [np.ones((shape[0], count, shape[2]), dtype) for _ in times]
            for _ in range(5):
                for call, dst, each in zip((by_mapping, by_preadv), results, times.values(), strict=True):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    start = time.perf_counter()
                    call(dst, rows)
                    each.append(1e6 * (time.perf_counter() - start))
            assert (results[0] == results[1]).all()
            medians = {name: statistics.median(each) for name, each in times.items()}
            speed_up(f"{count} rows of each of {shape[0]} frames, not cached", medians, 1)


ON_GPU = {"narrowing": time_narrowing, "bus": time_bus, "within": time_within, "new": time_new}
JOBS = (ON_GPU if HAS_GPU else {}) | {"host": time_host, "files": time_files}

if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        JOBS[name]()
