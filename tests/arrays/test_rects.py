"""`copy_rects`."""

import itertools

import numpy as np
import pytest
from blocks import mirrored_array, random_dtype, random_shape, random_views
from graphs import capturing
from machine import PLACES
from modes import blocking, in_a_graph, in_every_mode, index_in, queued

import offload


def window(offsets, volume):
    return tuple(slice(start, start + length) for start, length in zip(offsets, volume, strict=True))


def random_offsets(rng, shape, volume, count):
    return rng.integers(0, np.array(shape, int) - np.array(volume, int) + 1, (count, len(shape)))


def are_apart(offsets, volume):
    return not any((abs(one - other) < volume).all() for one, other in itertools.combinations(offsets, 2))


def keep_apart(offsets, volume):
    kept = offsets[:0]
    for each in offsets:
        kept = kept if (abs(kept - each) < volume).all(axis=1).any() else np.vstack([kept, each])
    return kept


def check_random_rects(rng, mode, places, items):
    dst_place, src_place, dst_offsets_place, src_offsets_place, *_ = *places, "host", "host"
    volume, dtype = random_shape(rng, items)[:4] or (3,), random_dtype(rng)
    dst_shape, src_shape = (
        tuple(length * rng.integers(1, 4) + rng.integers(3) for length in volume) for _ in range(2)
    )
    to = random_offsets(rng, dst_shape, volume, rng.choice([0, 1, 2, 40]))
    to = keep_apart(to - to % volume if rng.random() < 0.5 else to, volume)
    from_ = random_offsets(rng, src_shape, volume, len(to))
    memory, dst, expected_dst = random_views(rng, dst_place, dst_shape, dtype)
    _, src, expected_src = random_views(rng, src_place, src_shape, dtype, may_broadcast=True)
    offsets = {
        "dst_offsets": index_in(dst_offsets_place, to, "i4"),
        "src_offsets": index_in(src_offsets_place, from_.T).T,
    }
    mode("copy_rects", dst, src, volume=volume, **offsets)
    for one, other in zip(to, from_, strict=True):
        expected_dst[window(one, volume)] = expected_src[window(other, volume)]
    memory.check()


@pytest.mark.parametrize(
    "places", [*itertools.product(["host", "pinned", "gpu"], repeat=2), ("opaque", "gpu")], ids="-".join
)
def test_random_rects(places, route):
    rng = np.random.default_rng(1)
    for _ in range(12):
        check_random_rects(rng, blocking, places, items=30)


@in_every_mode(
    ("host", "host"),
    ("gpu", "host"),
    ("pinned", "gpu"),
    ("gpu", "gpu", "gpu", "gpu"),
    ("gpu", "pinned", "host", "gpu"),
    ("host", "gpu", "gpu", "opaque"),
)
def test_random_rects_in_many_chunks_and_every_mode(mode, places, tiny_thresholds):
    rng = np.random.default_rng(2)
    for _ in range(10):
        check_random_rects(rng, mode, places, items=100)


@pytest.mark.parametrize("src_place", ["host", "pinned", "gpu"])
def test_crops_to_planes(src_place, tiny_thresholds):
    _, images, pixels = mirrored_array(src_place, (5, 20, 24, 3), "u1")
    memory, batch, expected = mirrored_array("gpu", (9, 3, 16, 16), "u1")
    volume = (1, 16, 16, 3)
    corners, slots = (
        random_offsets(np.random.default_rng(0), images.shape, volume, 9),
        [(n, 0, 0, 0) for n in range(9)],
    )
    offload.copy_rects(
        batch.transpose(0, 2, 3, 1), images, volume=volume, dst_offsets=slots, src_offsets=corners
    )
    expected[...] = [pixels[window(corner, volume)][0].transpose(2, 0, 1) for corner in corners]
    memory.check()


@in_every_mode(("host", "host"), ("gpu", "gpu"), ("gpu", "gpu", "gpu"))
def test_rects_within_one_array_are_read_first(mode, places):
    memory, grid, expected = mirrored_array(places[0], (8, 8), "i4")
    to, from_, before = [(0, 0), (4, 1), (1, 5)], [(4, 2), (0, 1), (1, 1)], expected.copy()
    offsets = {"dst_offsets": index_in((*places, "host")[2], to), "src_offsets": from_}
    mode("copy_rects", grid, grid, volume=(3, 3), **offsets)
    for one, other in zip(to, from_, strict=True):
        expected[window(one, (3, 3))] = before[window(other, (3, 3))]
    memory.check()


@pytest.mark.parametrize("rank", [1, 2, 3, 5])
def test_overlap_is_decided_exactly(rank):
    rng, refusals = np.random.default_rng(rank), 0
    for _ in range(60):
        volume = rng.integers(1, 5, rank)
        dst = np.zeros(volume * round(200 ** (1 / rank)), "u1")
        to = random_offsets(rng, dst.shape, volume, 100)
        to = keep_apart(to - to % volume * rng.integers(0, 2, rank), volume)
        to = rng.permutation(np.vstack([to, random_offsets(rng, dst.shape, volume, 1)]))
        try:
            offload.copy_rects(dst, np.ones(volume, "u1"), volume=volume, dst_offsets=to, src_offsets=0 * to)
        except ValueError as error:
            one, other = (int(part.partition("]")[0]) for part in str(error).split("[")[1:])
            assert one < other and not are_apart(to[[one, other]], volume) and not dst.any()
            refusals += 1
        else:
            assert dst.sum() == len(to) * volume.prod()
    assert 0 < refusals < 60


def test_a_wall_of_very_many_bricks_is_checked_quickly():
    """Comparing each with each would take minutes."""
    rows, columns = np.mgrid[:600, :600].reshape(2, -1)
    to = np.random.default_rng(0).permutation(np.stack([rows, 2 * columns + rows % 2], axis=1))
    dst = np.zeros((600, 1201), "u1")
    offload.copy_rects(dst, np.ones((1, 2), "u1"), volume=(1, 2), dst_offsets=to, src_offsets=0 * to)
    assert dst.sum() == 600 * 1200


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"dst_offsets": [(0, 0), (2, 4)]},
            ValueError,
            r"dst_offsets\[1\] is out of range on axis 1.* 0 to 3",
        ),
        ({"src_offsets": [(-1, 0), (0, 0)]}, ValueError, r"src_offsets\[0\] is out of range on axis 0"),
        ({"src_offsets": [(0, 0), (2**63 - 1, 0)]}, ValueError, r"src_offsets\[1\]"),
        ({"dst_offsets": [(1, 1), (2, 3)]}, ValueError, r"dst_offsets\[0\] and dst_offsets\[1\] overlap"),
        ({"dst_offsets": [(2, 3), (2, 3)]}, ValueError, "overlap"),
        ({"dst_offsets": [(0, 0)]}, ValueError, "dst_offsets has 1 rows, but src_offsets has 2"),
        ({"dst_offsets": [(0, 0, 0), (2, 3, 0)]}, ValueError, "3 columns"),
        ({"dst_offsets": [0, 2]}, TypeError, "integers of shape"),
        ({"dst_offsets": [(0.0, 0.0), (2, 3)]}, TypeError, "integers"),
        ({"volume": (5, 3)}, ValueError, "volume is 5 on axis 0, where dst has length 4"),
        ({"volume": (-1, 3)}, ValueError, "volume"),
        ({"volume": (2**64, 3)}, ValueError, "volume"),
        ({"volume": (2.0, 3)}, TypeError, "integer"),
        (
            {"volume": (2,), "dst_offsets": [(0,)], "src_offsets": [(0,)]},
            ValueError,
            "the arrays have 2 axes",
        ),
    ],
)
def test_bad_rects_write_nothing(place, options, error, message):
    memory, dst, _ = mirrored_array("gpu", (4, 6), "i4")
    options = {"volume": (2, 3), "dst_offsets": [(0, 0), (2, 3)], "src_offsets": [(1, 1), (0, 0)]} | options
    for name in ("dst_offsets", "src_offsets"):
        options[name] = index_in(place, options[name], None)
    with pytest.raises(error, match=message):
        offload.copy_rects(dst, offload.empty((4, 6), "i4", **PLACES["gpu"]), **options)
    memory.check()


def test_nothing_to_copy_and_no_axes():
    dst, src = np.zeros((4, 6)), np.ones((4, 6))
    offload.copy_rects(dst, src, volume=(2, 3), dst_offsets=[], src_offsets=[])
    offload.copy_rects(dst, src, volume=(0, 3), dst_offsets=[(4, 0)] * 2, src_offsets=[(0, 0)] * 2)
    assert not dst.any()
    offload.copy_rects(
        dst[0, 0, ...],
        src[0, 0, ...],
        volume=(),
        dst_offsets=np.zeros((1, 0), int),
        src_offsets=np.zeros((1, 0), int),
    )
    assert dst.sum() == 1


@pytest.mark.parametrize("name", ["dst_offsets", "src_offsets"])
@pytest.mark.parametrize("mode", [queued, in_a_graph])
def test_hostile_offsets_on_the_gpu_are_never_followed(mode, name):
    """Some would land inside the array, but with their rows wrapped around."""
    memory, dst, expected_dst = mirrored_array("gpu", (12, 6), "i4")
    _, src, expected_src = mirrored_array("gpu", (13, 6), "i4")
    hostile = [(0, 4), (1, -1), (3, 1), (2**62, 0), (-(2**63), 0), (0, 2**32)]
    offsets = dict.fromkeys(["dst_offsets", "src_offsets"], tuple((2 * n, 0) for n in range(6))) | {
        name: index_in("gpu", hostile)
    }
    if mode is queued:
        with pytest.raises(offload.OffloadError, match=rf"{name}\[\d\] is out of range"):
            mode("copy_rects", dst, src, volume=(2, 3), **offsets)
    else:
        mode("copy_rects", dst, src, volume=(2, 3), **offsets)
    to, from_ = ((3, 1), (4, 0)) if name == "dst_offsets" else ((4, 0), (3, 1))
    expected_dst[window(to, (2, 3))] = expected_src[window(from_, (2, 3))]
    memory.check()


def test_a_replay_reads_offsets_on_the_gpu_anew():
    memory, dst, expected_dst = mirrored_array("gpu", (2, 3), "i4")
    _, src, expected_src = mirrored_array("pinned", (9, 9), "i4")
    corner = index_in("gpu", [(0, 0)])
    with capturing() as graph:
        offload.copy_rects(
            dst, src, volume=(2, 3), dst_offsets=[(0, 0)], src_offsets=corner, stream=graph.stream
        )
    for values in ((7, 6), (3, 1)):
        offload.copy(corner, np.array([values]))
        graph.replay()
        expected_dst[...] = expected_src[window(values, (2, 3))]
        memory.check()
