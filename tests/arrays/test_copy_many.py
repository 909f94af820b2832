"""`copy_many`, the search for conflicts that it shares with plans, and mappings."""

import collections
import gc
import itertools
import sys
import types

import numpy as np
import pytest
from blocks import Mirrored, mirrored_array, random_dtype, random_shape, random_views
from gates import new_stream, stalled
from machine import DEVICES, GPU, intercepted, overridden
from modes import blocking, in_every_mode, index_in, queued

import offload
from offload.native.cpython import TEMPORARY_REFERENCES
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING

PAIRS_OF_PLACES = [
    *itertools.product(["host", "pinned", "gpu"], repeat=2),
    ("opaque", "gpu"),
    ("host-device", "host"),
]


@in_every_mode(*PAIRS_OF_PLACES)
def test_random_pairs(mode, places):
    rng, memories, dsts, srcs = np.random.default_rng(3), [], [], []
    for _ in range(12):
        shape, dtype = random_shape(rng, 100), random_dtype(rng)
        memory, dst, expected_dst = random_views(rng, places[0], shape, dtype)
        _, src, expected_src = random_views(rng, places[1], shape, dtype, may_broadcast=True)
        expected_dst[...] = expected_src
        memories.append(memory), dsts.append(dst), srcs.append(src)
    mode("copy_many", dsts, srcs)
    for memory in memories:
        memory.check()


@in_every_mode(*PAIRS_OF_PLACES)
def test_runs_of_like_pairs(mode, places, tiny_thresholds):
    """Evenly spaced or not, on either side; and with pairs that are repeated."""
    rng = np.random.default_rng(4)
    orders = [np.arange(20), np.arange(20)[::-1], rng.permutation(20)]
    for to, from_ in [*itertools.product(orders, [*orders, [3] * 20]), ([5] * 9, [2] * 9)]:
        shape, dtype = (20, *random_shape(rng, 20)), random_dtype(rng)
        memory, dst, expected_dst = random_views(rng, places[0], shape, dtype)
        _, src, expected_src = random_views(rng, places[1], shape, dtype)
        mode("copy_many", [dst[n, ...] for n in to], [src[n, ...] for n in from_])
        expected_dst[to] = expected_src[from_]
        memory.check()


def test_thousands_of_small_arrays_go_in_a_few_launches():
    memory, pool, expected = mirrored_array("gpu", (3000, 8), "i4")
    order, srcs = np.random.default_rng(0).permutation(3000), [np.full(8, n, "i4") for n in range(3000)]
    with overridden(TUNING, preferred_route=routes.AUTO), intercepted("cuLaunchKernel") as launches:
        offload.copy_many([pool[n] for n in order], srcs)
    expected[order] = srcs
    memory.check()
    assert len(launches) <= 2


def test_a_blocking_call_waits_only_for_the_pairs_that_share_its_bytes():
    _, pool, expected = mirrored_array("gpu", (40, 8), "i4")
    rows, src, stream = [0, 3, 4, 9, 11, 20, 21, 30, 39], index_in("gpu", range(8), "i4"), new_stream()
    offload.copy(pool[0], src, stream=stream)
    assert offload.to_host(pool[0]).tolist() == list(range(8))
    with stalled(stream):
        offload.copy_many([pool[n] for n in rows], [src] * 9, stream=stream)
        np.testing.assert_array_equal(offload.to_host(pool[12:20]), expected[12:20])
    assert offload.to_host(pool[21]).tolist() == list(range(8))


def random_slices(rng, shape, longest):
    starts = rng.integers(0, shape)
    return tuple(
        slice(start, start + rng.integers(1, longest + 1), rng.choice([1, 1, 2, 3])) for start in starts
    )


@pytest.mark.parametrize("shape", [(3000,), (60, 50), (15, 14, 13), (5, 6, 4, 5, 6)])
def test_conflicts_among_many_views_are_decided_exactly(shape):
    rng, verdicts = np.random.default_rng(len(shape)), set()
    for _ in range(40):
        grid, numbers = np.zeros(shape, "i2"), np.arange(np.prod(shape)).reshape(shape)
        writers, pairs = np.zeros(shape, int), []
        for key in (random_slices(rng, shape, rng.choice([2, max(shape) // 3])) for _ in range(60)):
            if not writers[key].any():
                writers[key] += 1
                pairs.append((grid[key], np.ones((), "i2")))
        key = random_slices(rng, shape, 2)
        last = (
            (grid[key], np.full((), 2, "i2"))
            if rng.random() < 0.5
            else (np.zeros_like(numbers[key], "i2"), grid[key])
        )
        place = rng.integers(len(pairs))
        pairs.insert(place, last)
        verdicts.add(is_conflict := writers[key].any())
        if is_conflict:
            with pytest.raises(ValueError, match=rf"overlaps.*pair {place}\b|pair {place} overlaps"):
                offload.copy_many(*zip(*pairs, strict=True))
            assert not grid.any()
        else:
            offload.copy_many(*zip(*pairs, strict=True))
            assert ((grid == 1) == writers).all()
    assert verdicts == {False, True}


MANY = 100_000  # comparing each with each would take minutes


@pytest.mark.parametrize(
    "views_of",
    [
        lambda a: list(a.reshape(4, -1).T),
        lambda a: list(a.reshape(2, -1, 2).swapaxes(0, 1)),
        lambda a: list(a.reshape(2, 2, 250, -1).transpose(2, 3, 0, 1).reshape(-1, 2, 2)),
        lambda a: [tile for band in a.reshape(5, 2, -1, 2).swapaxes(1, 2) for tile in band],
        lambda a: [column[n % 2 :: 1 + n % 3] for n, column in enumerate(a.reshape(4, -1).T)],
    ],
    ids=["columns", "pages", "pillars", "tiles", "ragged"],
)
def test_very_many_views_that_interleave(views_of):
    dst, src, expected = np.zeros(4 * MANY, "i4"), np.arange(4 * MANY, dtype="i4"), np.zeros(4 * MANY, "i4")
    order = np.random.default_rng(0).permutation(MANY).tolist()
    dsts, srcs = views_of(dst), views_of(src)
    offload.copy_many([dsts[n] for n in order], [srcs[n] for n in order])
    expected[np.concatenate(srcs, axis=None)] = np.concatenate(srcs, axis=None)
    np.testing.assert_array_equal(dst, expected)


def test_very_many_pairs_with_one_source_or_all_alike():
    dst, src = np.zeros((MANY, 2)), np.ones(2)
    offload.copy_many([dst[0]] * MANY, [src] * MANY)
    assert dst.sum() == 2
    offload.plan((row, src) for row in dst)()
    assert dst.all()


def test_records_with_very_many_gaps():
    dtype = np.dtype([("parts", np.dtype("i1,i4", align=True), 30_000)])
    memory = Mirrored("host", 3 * dtype.itemsize)
    (dst, expected), src = memory.views(3, dtype), np.ones(3, dtype)
    offload.copy(dst, src)
    expected["parts"]["f0"] = expected["parts"]["f1"] = 1
    memory.check()


def test_a_bad_pair_is_named_and_nothing_is_written():
    dst, src, pointer = np.zeros((300, 2)), np.ones((300, 2)), offload.omp_target_alloc(16, GPU)
    freed = offload.from_pointer(pointer, 2, "f8", device=GPU)
    offload.omp_target_free(pointer, GPU)
    for to, from_, error, message in [
        (dst[200], np.ones(3), ValueError, "cannot broadcast"),
        (dst[200], np.ones(2, "i8"), TypeError, "int64"),
        (dst[200], None, TypeError, "not an array"),
        (np.broadcast_to(dst[200], 2), src[0], ValueError, "read-only"),
        (dst[200], freed, ValueError, "not in a live allocation"),
        (dst[7], 2 * src[200], ValueError, "other source bytes"),
    ]:
        dsts, srcs = [*dst[:200], to, *dst[201:]], [*src[:200], from_, *src[201:]]
        with pytest.raises(error, match=rf"{message}.*pair 200|pair 200.*{message}"):
            offload.copy_many(dsts, srcs)
    with pytest.raises(ValueError, match="2 destinations, but 1 sources"):
        offload.copy_many(dst[:2], src[:1])
    if TEMPORARY_REFERENCES:
        with pytest.raises(ValueError, match="temporary"):
            offload.copy_many([dst[:2], dst[[2, 3]]], [src[:2], src[:2]])
    assert not dst.any()


def test_any_iterables_will_do():
    dst = np.zeros((3, 2))
    offload.copy_many((row for row in dst), {n: np.full(2, n + 1.0) for n in range(3)}.values())
    offload.copy_many([], ())
    assert dst[:, 1].tolist() == [1, 2, 3]


@pytest.mark.parametrize("place", DEVICES)
def test_a_nested_mapping_goes_there_and_back(place):
    weights, groups = np.arange(24.0).reshape(4, 6), [{"lr": 0.1}]
    arrays = {
        "w": weights,
        "t": weights.T,
        "part": weights[::-2, 1:],
        "none": np.empty((0, 3)),
        "one": np.array(7),
        "records": np.ones(3, "i1,f8"),
        "gpu": index_in("gpu", [1, 2]),
    }
    others = {
        "step": 3,
        "name": "x",
        "raw": b"ab",
        "scale": np.float32(2),
        "groups": groups,
        "nothing": None,
        "kind": np.ndarray,
    }
    state = collections.OrderedDict(
        model=types.MappingProxyType(arrays), **others, head={0: {"w": weights[:]}}, empty={}
    )
    there = offload.to_device(state, device=DEVICES[place])
    for result in (there, offload.to_host(there)):
        assert (
            type(result) is type(result["model"]) is dict
            and list(result) == list(state)
            and result["empty"] == {}
        )
        assert all(result[key] is value for key, value in others.items())
        assert result["head"][0]["w"] is result["model"]["w"] is not weights
        for key, array in arrays.items():
            np.testing.assert_array_equal(
                offload.to_host(result["model"][key]), offload.to_host(array), strict=True
            )
        assert result["model"]["t"].strides == (8, 48)
    assert type(there["model"]["w"]) is (np.ndarray if place == "host" else offload.DeviceArray)
    assert place == "host" or there["model"]["w"].device == DEVICES[place]


def test_a_mappings_arrays_share_small_allocations_and_no_bytes():
    state = {n: np.full(size, n, "u1") for n, size in enumerate([1, 300, 17 << 20, *[100_001] * 200])}
    offload.trim()
    with intercepted("cuMemAlloc_v2") as allocations:
        there = offload.to_device(state, device=GPU)
    assert len(allocations) == 4 and all(array.ptr % 256 == 0 for array in there.values())
    last = there.pop(202)
    for key, array in offload.to_host(there).items():
        np.testing.assert_array_equal(array, state[key])
    del there
    offload.trim()
    assert (offload.to_host(last) == 202).all()


def test_a_bad_array_in_a_mapping_is_named():
    with pytest.raises(TypeError, match=r"holds references.*\(at \['a'\]\[1\]\)"):
        offload.to_device({"fine": np.ones(2), "a": {1: np.array([None])}})


def test_tensors_in_batches_follow_pytorchs_rules():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5)).to(torch.bfloat16)
    model[1].weight = model[0].weight
    there = offload.to_device(model.state_dict(), device=GPU)
    assert there["0.weight"] is there["1.weight"]
    dsts, srcs = (
        [torch.zeros(each.shape, dtype=torch.bfloat16) for each in there.values()],
        list(there.values()),
    )
    offload.copy_many(dsts, srcs)
    assert all(
        dst._version == 1 and dst.equal(src)
        for dst, src in zip(dsts, model.state_dict().values(), strict=True)
    )
    offload.copy_indexed(
        dsts, srcs, dst_index=torch.tensor([1, 0]), src_index=torch.tensor([0, 1], dtype=torch.int32)
    )
    assert [dst._version for dst in dsts] == [2, 2, 2] and dsts[2][1] == model[1].bias[0]
    with pytest.raises(TypeError, match=r"requires grad.*\(pair 1\)"):
        offload.copy_many([dsts[0], model[1].bias], srcs[1:])


@pytest.mark.parametrize("mode", [blocking, queued])
def test_batches_keep_nothing_whether_they_succeed_or_fail(mode):
    dst, src, index, wrong = np.zeros((4, 2)), np.ones((4, 2)), index_in("gpu", [1, 0]), np.ones(3)
    view = memoryview(src)

    def use_each():
        mode("copy_many", [dst[0], dst[1:]], [src[0], view[1:]])
        mode("copy_indexed", [dst], [view], dst_index=[2, 3], src_index=index)
        mode("copy_rects", dst, src, volume=(1, 1), dst_offsets=[(0, 0)], src_offsets=index[None])
        offload.plan([(dst, view)]), offload.to_host({0: view, 1: src})
        for bad in (wrong, None):
            with pytest.raises((TypeError, ValueError)):
                mode("copy_many", [dst, dst], [view, bad])
            with pytest.raises((TypeError, ValueError)):
                mode("copy_indexed", [dst, dst], [view, bad], dst_index=index, src_index=[0, 1])

    def holders():
        use_each(), gc.collect()
        return [sys.getrefcount(each) for each in (dst, src, view, index, wrong)]

    assert holders() == holders()
