"""Sum a region of every frame in a memory-mapped file, uploading each slab while the last is being summed.

    python examples/memmap_slabs.py

The region goes straight from the file's pages to the device, and only two slabs are there at a time.
Needs tqdm, and CuPy for a GPU.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from tqdm import tqdm

import offload

FRAME = (1024, 1024)
REGION = np.s_[:, 100:900, 200:968]


def array_library():
    if any(device.plugin == "nvptx" for device in offload.devices()):
        import cupy

        return cupy
    return np


def write_frames(path, count):
    frames, rng = np.lib.format.open_memmap(path, "w+", "u2", (count, *FRAME)), np.random.default_rng(0)
    for frame in frames:
        frame[...] = rng.integers(0, 4096, FRAME, "u2")


def sum_frames(frames, slab_frames, progress=tqdm):
    xp = array_library()
    slabs = [frames[start : start + slab_frames] for start in range(0, len(frames), slab_frames)]
    buffers, total = xp.empty((2, *slabs[0].shape), frames.dtype), xp.zeros(frames.shape[1:], "u8")
    places = [buffers[number % 2, : len(slab)] for number, slab in enumerate(slabs)]
    with offload.Queue() as uploads:
        arrival = uploads.copy(places[0], slabs[0])
        for number in progress(range(len(slabs))):
            last_arrival = arrival
            if number + 1 < len(slabs):
                # It follows the kernels launched so far, so the sum that read this buffer is over first.
                arrival = uploads.copy(places[number + 1], slabs[number + 1])
            last_arrival.wait()
            total += places[number].sum(axis=0, dtype="u8")
    return offload.to_host(total)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--frames", type=int, default=250, help="of 2 MiB each")
    parser.add_argument("--slab", type=int, default=16, help="frames in a slab")
    options = parser.parse_args()
    if min(options.frames, options.slab) < 1:
        parser.error("the counts must be at least 1")

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "frames.npy")
        write_frames(path, options.frames)
        frames = np.load(path, mmap_mode="r")[REGION]
        sum_frames(frames[:1], 1, progress=iter)  # the first call compiles
        began = time.perf_counter()
        total = sum_frames(frames, options.slab)
        seconds = time.perf_counter() - began
        np.testing.assert_array_equal(total, frames.sum(axis=0, dtype="u8"))
    print(f"{frames.nbytes / 1e6:.0f} MB in {1e3 * seconds:.0f} ms")
    print("Checked against NumPy")


if __name__ == "__main__":
    main()
