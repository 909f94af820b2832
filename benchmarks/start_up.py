"""Time a new process up to the end of its first copy, with an empty cache of machine code and a full one."""

import concurrent.futures
import os
import statistics
import subprocess
import sys
import tempfile
import time

from report import print_target

import offload

_WARM_RUNS = 3
_FIRST_COPY = """
import time, numpy as np, offload
src, dst = np.ones((128, 128)), {}
offload.copy(dst[:100, :100], src[:100, :100])
print(time.monotonic())
"""
_DESTINATIONS = {
    "on the host": "np.empty((128, 128))",
    "to a GPU": "offload.empty((128, 128), 'f8', device=0)",
}


def seconds_to_first_copy(place, cache):
    """The driver's cache of assembled kernels starts empty too."""
    settings = {"NUMBA_CACHE_DIR": f"{cache}/{place}", "CUDA_CACHE_PATH": f"{cache}/kernels"}
    settings["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode
    command = [sys.executable, "-c", _FIRST_COPY.format(_DESTINATIONS[place])]
    began = time.monotonic()
    return float(subprocess.check_output(command, env=os.environ | settings)) - began


def main():
    has_gpu = any(device.plugin == "nvptx" for device in offload.devices())
    places = list(_DESTINATIONS)[: 2 if has_gpu else 1]
    with tempfile.TemporaryDirectory() as cache, concurrent.futures.ThreadPoolExecutor() as threads:
        cold = list(threads.map(seconds_to_first_copy, places, [cache] * len(places)))
        for place, seconds in zip(places, cold, strict=True):
            print_target(f"seconds to the first copy {place}, cold", seconds, most=6)
            warm = statistics.median(seconds_to_first_copy(place, cache) for _ in range(_WARM_RUNS))
            print_target(f"seconds to the first copy {place}, warm", warm, most=0.7)


if __name__ == "__main__":
    main()
