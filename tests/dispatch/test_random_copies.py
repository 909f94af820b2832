"""Random views match NumPy, and no byte outside the destination changes."""

import itertools
import os

import numpy as np
import pytest
from blocks import Mirrored, check_random_copies, mirrored_array, random_dtype, random_layout, random_shape
from machine import FAKE, PLACES

import offload

SCALE = 1 if FAKE else 4
# Forced, the driver takes some microseconds for each row of a reversed or permuted view.
SHRINK = 100 if os.environ.get("OFFLOAD_NVPTX_ROUTE") == "driver" else 1
GPU_DIRECTIONS = [("gpu", "host"), ("host", "gpu"), ("gpu", "pinned"), ("pinned", "gpu"), ("gpu", "gpu")]


@pytest.mark.parametrize(("dst", "src"), list(itertools.product(PLACES, repeat=2)))
def test_every_pair_of_places(dst, src):
    check_random_copies(1, dst, src, count=12, items=200)


@pytest.mark.parametrize(("dst", "src"), GPU_DIRECTIONS)
def test_every_route(dst, src, route):
    check_random_copies(2, dst, src, count=40 * SCALE, items=1500)


@pytest.mark.parametrize(("dst", "src"), [*GPU_DIRECTIONS, ("host", "host")])
def test_paths_of_large_blocks(dst, src, tiny_thresholds):
    check_random_copies(3, dst, src, count=150 * SCALE, items=20_000 // SHRINK)


@pytest.mark.parametrize(("dst", "src"), [*GPU_DIRECTIONS, ("host", "host")])
def test_large_blocks(dst, src):
    check_random_copies(4, dst, src, count=6 * SCALE, items=400_000 // SHRINK)


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize(
    "width", [*range(1, 20), 31, 32, 33, 63, 64, 65, 71, 127, 130, 511, 513, 1023, 1025, 5000]
)
def test_row_widths_at_odd_alignments(place, width, tiny_thresholds):
    dst_memory, dst, expected_dst = mirrored_array(place, (19, width + 7), "u1")
    _, src, expected_src = mirrored_array(place, (19, width + 10), "u1")
    offload.copy(dst[:, 3 : 3 + width], src[:, 10:])
    expected_dst[:, 3 : 3 + width] = expected_src[:, 10:]
    dst_memory.check()


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8, 16])
@pytest.mark.parametrize("shape", [(3, 2100), (2100, 3), (13, 600), (600, 13), (130, 67)])
def test_transposes_of_every_form(place, itemsize, shape, tiny_thresholds):
    dst_memory, dst, expected_dst = mirrored_array(place, (2, *shape), f"V{itemsize}")
    _, src, expected_src = mirrored_array(place, (2, *shape[::-1]), f"V{itemsize}")
    offload.copy(dst, src.transpose(0, 2, 1))
    expected_dst[...] = expected_src.transpose(0, 2, 1)
    dst_memory.check()


@pytest.mark.parametrize("place", ["host", "gpu", "host-device", "opaque"])
def test_overlapping_views_read_the_source_first(place):
    rng = np.random.default_rng(5)
    for _ in range(60):
        shape, dtype = random_shape(rng, 200), random_dtype(rng)
        layouts = [
            random_layout(rng, shape, dtype.itemsize, may_broadcast) for may_broadcast in (False, True)
        ]
        memory = Mirrored(place, max(nbytes for nbytes, _, _ in layouts), rng)
        (dst, expected_dst), (src, expected_src) = (
            memory.views(shape, dtype, *layout[1:]) for layout in layouts
        )
        offload.copy(dst, src)
        expected_dst[...] = expected_src.copy()
        memory.check()


@pytest.mark.parametrize(("dst_place", "src_place"), [*GPU_DIRECTIONS, ("host", "host")])
def test_many_axes(dst_place, src_place):
    shape = (2,) * 12 + (1,) * 52
    order = np.random.default_rng(6).permutation(64).tolist()
    dst_memory, dst, expected_dst = mirrored_array(dst_place, [shape[axis] for axis in order], "u2")
    _, src, expected_src = mirrored_array(src_place, shape, "u2")
    offload.copy(dst, src.transpose(order))
    expected_dst[...] = expected_src.transpose(order)
    dst_memory.check()


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "V8", "V16"])
@pytest.mark.parametrize("channels", [2, 3, 4, 5])
@pytest.mark.parametrize("columns", [np.s_[:], np.s_[16:64], np.s_[1:49], np.s_[:47]])
def test_interleaved_channels_and_planes(dtype, channels, columns, tiny_thresholds):
    pixel_memory, pixels, expected_pixels = mirrored_array("gpu", (3, 9, 80, channels), dtype)
    plane_memory, planes, expected_planes = mirrored_array("gpu", (3, channels, 10, 80), dtype)
    offload.copy(planes[:2, :, 1:, columns], pixels[1:, :, columns].transpose(0, 3, 1, 2))
    expected_planes[:2, :, 1:, columns] = expected_pixels[1:, :, columns].transpose(0, 3, 1, 2)
    offload.copy(pixels[0, :, columns].transpose(2, 0, 1), planes[2, :, :9, columns])
    expected_pixels[0, :, columns].transpose(2, 0, 1)[...] = expected_planes[2, :, :9, columns]
    pixel_memory.check()
    plane_memory.check()
