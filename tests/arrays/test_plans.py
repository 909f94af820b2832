"""`plan`."""

import copy
import itertools

import numpy as np
import pytest
from blocks import mirrored_array, random_dtype, random_shape, random_views
from machine import GPU, PLACES, intercepted, overridden

import offload
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING

DIRECTIONS = [
    *itertools.product(["host", "pinned", "gpu"], repeat=2),
    ("opaque", "gpu"),
    ("host", "opaque"),
    *([("gpu", "other-gpu")] if "other-gpu" in PLACES else []),
]
in_every_direction = pytest.mark.parametrize(("dst_place", "src_place"), DIRECTIONS)


def check_random_plan(rng, places, items):
    memories, pairs = [], []
    for dst_place, src_place in places:
        shape, dtype = random_shape(rng, items), random_dtype(rng)
        memory, dst, expected_dst = random_views(rng, dst_place, shape, dtype)
        _, src, expected_src = random_views(rng, src_place, shape, dtype, may_broadcast=True)
        expected_dst[...] = expected_src
        memories.append(memory)
        pairs.append((dst, src))
    offload.plan(pairs)()
    for memory in memories:
        memory.check()


@in_every_direction
def test_random_plans(dst_place, src_place, route):
    check_random_plan(np.random.default_rng(9), [(dst_place, src_place)] * 40, items=300)


@in_every_direction
def test_plans_of_many_chunks(dst_place, src_place, tiny_thresholds):
    check_random_plan(np.random.default_rng(10), [(dst_place, src_place)] * 30, items=3000)


def test_a_plan_may_mix_directions():
    check_random_plan(np.random.default_rng(11), list(itertools.product(PLACES, repeat=2)) * 2, items=100)


@in_every_direction
@pytest.mark.parametrize("src_order", [(0, 1, 2), (2, 0, 1)])
def test_faces_share_their_edges(dst_place, src_place, src_order):
    memory, dst, expected_dst = mirrored_array(dst_place, (9, 9, 9), "i8")
    src_memory, src, expected_src = mirrored_array(src_place, (9, 9, 9), "i8")
    faces = [
        (slice(1, -1),) * axis + (at,) + (slice(1, -1),) * (2 - axis) for axis in range(3) for at in (1, -2)
    ]
    plan = offload.plan((dst[face], src.transpose(src_order)[face]) for face in faces)
    for _ in range(2):  # each run reads the source anew
        src_memory.expected += 1
        offload.copy(src_memory.actual, src_memory.expected)
        plan()
        for face in faces:
            expected_dst[face] = expected_src.transpose(src_order)[face]
        memory.check()


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_periodic_halos_and_a_pair_that_overlaps_itself(place):
    memory, grid, expected = mirrored_array(place, (12, 8), "i4")
    moves = [(np.s_[:6, 0], np.s_[:6, -2]), (np.s_[:6, -1], np.s_[:6, 1]), (np.s_[7:], np.s_[6:-1])]
    offload.plan([(grid[to], grid[from_]) for to, from_ in moves])()
    for to, from_ in moves:
        expected[to] = expected[from_]
    memory.check()


def test_conflicts_are_refused():
    a, b, c = np.arange(108.0).reshape(3, 6, 6)
    with pytest.raises(ValueError, match="destination of pair 1 overlaps the source of pair 0"):
        offload.plan([(c[0], a[:, 2]), (a[3], b[0])])
    for pairs in (
        [(a[0], b[0]), (a[:, 0], c[0])],
        [(a[0], b[0]), (a[0], b[0, ::-1])],
        [(a[1], b[1]), (a[:, 2], b.T[:, 2])],
    ):
        with pytest.raises(ValueError, match="with other source bytes"):
            offload.plan(pairs)
    with pytest.raises(ValueError, match="plan: cannot broadcast"):
        offload.plan([(a, b), (c, b[:2])])
    assert len(offload.plan([(a[0], b[0])] * 2)) == 2


def test_a_plans_numpy_arrays_cannot_move():
    dst = np.zeros(4)
    plan = offload.plan([(dst, np.ones(4))])
    with pytest.raises(ValueError, match="cannot resize"):
        dst.resize(10**6, refcheck=False)
    plan()
    assert dst.tolist() == [1] * 4


def test_a_duplicate_of_a_plan_writes_to_its_own_arrays():
    dst = np.zeros(4)
    duplicate_dst, duplicate = copy.deepcopy((dst, offload.plan([(dst, np.ones(4))])))
    duplicate()
    assert (dst.sum(), duplicate_dst.sum()) == (0, 4)


def test_an_empty_plan_runs():
    for pairs in ([], [(np.empty(0), np.empty(0))]):
        assert offload.plan(pairs)() is None


def test_a_plan_refuses_memory_that_was_freed():
    pointer, host = offload.omp_target_alloc(8, GPU), np.zeros(2)
    plan = offload.plan(
        [(host[:1], np.ones(1)), (host[1:], offload.from_pointer(pointer, 1, "f8", device=GPU))]
    )
    offload.omp_target_free(pointer, GPU)
    with pytest.raises(ValueError, match="not in a live allocation"):
        plan()
    assert not host.any()


@pytest.mark.parametrize("src_place", ["host", "pinned", "gpu"])
def test_small_blocks_go_in_one_launch(src_place):
    dst, src = (mirrored_array(place, (64, 100), "u1")[1] for place in ("gpu", src_place))
    windows = [np.s_[row : row + 2, 3 : 30 + row] for row in range(0, 40, 2)]
    plan = offload.plan([(dst[window], src[window]) for window in windows])
    with overridden(TUNING, preferred_route=routes.AUTO), intercepted("cuLaunchKernel") as launches:
        plan()
    assert len(launches) == 1
