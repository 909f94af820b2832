"""`copy_indexed`: pages, layers, padding, and indices in any memory."""

import itertools

import numpy as np
import pytest
from blocks import mirrored_array, random_dtype, random_shape, random_views
from gates import new_stream, stalled
from graphs import capturing
from machine import GPU, PLACES, intercepted, needs_gpu, overridden
from modes import (
    UNCAPTURED,
    blocking,
    in_a_graph,
    in_every_mode,
    index_in,
    on_a_stream,
    queued,
)

import offload
from offload.inflight import detached
from offload.native.cpython import TEMPORARY_REFERENCES
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING

DIRECTIONS = [
    *itertools.product(["host", "pinned", "gpu"], repeat=2),
    ("opaque", "gpu"),
    ("host", "opaque"),
    *([("gpu", "other-gpu")] if "other-gpu" in PLACES else []),
]
in_every_direction = pytest.mark.parametrize(("dst_place", "src_place"), DIRECTIONS)
HOSTILE = [8, -9, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, 2**61, 2**63 - 1, -(2**63)]  # for an axis of 8


def check_random_pages(rng, mode, places, items):
    """`places` are those of dst and src, and then of their indices if those are not on the host."""
    dst_place, src_place, *index_places = *places, "host", "host"
    shape, dtype = list(random_shape(rng, items)), random_dtype(rng)
    axis, count = int(rng.integers(len(shape) + 1)), int(rng.choice([0, 1, 2, 7, 300 if items < 50 else 20]))
    padding = int(rng.choice([-1, 0, 1000])) if rng.random() < 0.3 else None
    options, keys, shapes, is_kept = {"axis": axis, "padding": padding}, [], [], np.ones(count, bool)
    for name, place in zip(("dst_index", "src_index"), index_places, strict=False):
        length, key = count, np.arange(count)
        if rng.random() < 0.75:
            length += int(rng.integers(0, 5))
            key = rng.choice(length, count, replace=name == "src_index") - length * rng.integers(
                0, rng.integers(1, 3), count
            )
            if padding is not None:
                key[rng.random(count) < 0.3] = padding
                is_kept &= key != padding
            options[name] = (
                index_in(place, np.repeat(key, 2), rng.choice(["i4", "i8"]))[::2]
                if rng.random() < 0.5
                else index_in(place, key)
            )
        keys.append(key)
        shapes.append((*shape[:axis], length, *shape[axis:]))
    if 0 in shapes[0] + shapes[1]:
        return
    layers = []
    for _ in range(rng.choice([1, 1, 3])):
        seed = rng.integers(2)  # so that some layers have the same strides
        dst_memory, dst, expected_dst = random_views(
            np.random.default_rng([seed, count, axis]), dst_place, shapes[0], dtype
        )
        _, src, expected_src = random_views(
            rng if seed else np.random.default_rng(count), src_place, shapes[1], dtype, may_broadcast=True
        )
        dst_key, src_key = ((slice(None),) * axis + (key[is_kept],) for key in keys)
        expected_dst[dst_key] = expected_src[src_key]
        layers.append((dst_memory, dst, src))
    memories, dsts, srcs = zip(*layers, strict=True)
    mode("copy_indexed", *((dsts, srcs) if len(layers) > 1 else (dst, src)), **options)
    for memory in memories:
        memory.check()


@in_every_direction
def test_random_pages(dst_place, src_place, route):
    rng = np.random.default_rng(12)
    for _ in range(20):
        check_random_pages(rng, blocking, (dst_place, src_place), items=20)


@in_every_direction
def test_pages_in_many_chunks(dst_place, src_place, tiny_thresholds):
    rng = np.random.default_rng(13)
    for _ in range(20):
        check_random_pages(rng, blocking, (dst_place, src_place), items=400)


@pytest.mark.parametrize("items", [20, 300])
@in_every_mode(
    ("gpu", "gpu"),
    ("pinned", "gpu"),
    ("gpu", "gpu", "gpu", "gpu"),
    ("gpu", "pinned", "gpu", "host"),
    ("pinned", "gpu", "pinned", "gpu"),
    ("pinned", "pinned", "gpu", "managed"),
    ("gpu", "host", "gpu", "gpu"),
    ("host", "host", "gpu", "opaque"),
    ("opaque", "gpu", "host-device", "gpu"),
)
def test_random_pages_in_every_mode(mode, places, items, request):
    rng = np.random.default_rng(items)
    if items > 20:
        request.getfixturevalue("tiny_thresholds")
    for _ in range(8):
        check_random_pages(rng, mode, places, items)


@pytest.mark.parametrize("places", [("host", "host"), ("gpu", "gpu"), ("gpu", "host"), ("host", "gpu")])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 12, 16, 24, 40, 64, 65, 200, 1100])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_single_items_along_each_axis(places, width, axis, tiny_thresholds):
    rng, shape = np.random.default_rng(width), [3, 2]
    shape.insert(axis, 600 if width < 20 else 40)
    memory, dst, expected_dst = mirrored_array(places[0], shape, f"V{width}")
    _, src, expected_src = mirrored_array(places[1], (2, *shape), f"V{width}")
    order, key = rng.permutation(shape[axis]), (slice(None),) * axis
    offload.copy_indexed(dst, src[1], src_index=order, axis=axis)
    expected_dst[...] = expected_src[1][*key, order]
    memory.check()
    offload.copy_indexed(dst, src[0], dst_index=order, axis=axis)
    expected_dst[*key, order] = expected_src[0]
    memory.check()


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "u8", ">i4"])
@pytest.mark.parametrize("mode", [blocking, queued])
def test_an_index_may_have_any_integer_type(place, dtype, mode):
    memory, dst, expected_dst = mirrored_array("gpu", (4,), "i4")
    _, src, expected_src = mirrored_array("gpu", (256,), "i4")
    values = [255, 128, 0, 127] if dtype[0] == "u" else [-128, -1, 0, 127]
    if (place, dtype) == ("gpu", ">i4"):
        with pytest.raises(TypeError, match="native byte order"):
            mode("copy_indexed", dst, src, src_index=index_in(place, values, dtype))
    else:
        mode("copy_indexed", dst, src, src_index=index_in(place, values[::-1], dtype)[::-1])
        expected_dst[...] = expected_src[values]
    memory.check()


@pytest.mark.parametrize("index_place", ["host", "gpu"])
@in_every_mode(("host", "host"), ("gpu", "gpu"))
def test_pages_within_one_array_and_from_one_page(mode, places, index_place):
    memory, pool, expected = mirrored_array(places[0], (8, 40), "i4")
    for to, from_ in [
        ([0, 1, 2], [1, 2, 0]),
        ([3, 4], [5]),
        ([7, 0, 3], [1, 6, 2]),
        ([0, 2, 4], [7, 1, 3]),
        ([5, -1, 1], [1, 2, -1]),
    ]:
        indices = {"dst_index": index_in(index_place, to), "src_index": index_in(index_place, from_)}
        mode("copy_indexed", pool, pool, **indices, padding=-1)
        kept = [(one, other) for one, other in np.broadcast(to, from_) if -1 not in (one, other)]
        expected[[one for one, _ in kept]] = expected[[other for _, other in kept]]
        memory.check()
    value = index_in(places[0], [[7]], "i4")
    mode("copy_indexed", pool, value, dst_index=index_in(index_place, [9, 2]), axis=-1)
    expected[:, [9, 2]] = 7
    memory.check()


def test_pages_with_different_positions_may_still_be_the_same_bytes():
    storage = np.arange(40)
    dst, src = (np.lib.stride_tricks.as_strided(storage, (4, length), (32, 8)) for length in (4, 8))
    expected = dst.copy()
    expected[:, [3, 0, 1]] = src[:, [2, 7, 4]]
    offload.copy_indexed(dst[::-1], src[::-1], dst_index=[3, 0, 1], src_index=[2, 7, 4], axis=1)
    np.testing.assert_array_equal(dst, expected)


def test_pages_that_move_to_other_pages_of_their_array_stay_on_the_stream():
    layers, stream = [mirrored_array("gpu", (8, 40), "i4") for _ in range(3)], new_stream()
    pools = [pool for _, pool, _ in layers]
    offload.copy_indexed(pools, pools, dst_index=[], src_index=[], stream=stream)
    with stalled(stream):
        offload.copy_indexed(pools, pools, dst_index=[0, 2, 4], src_index=[7, 1, 3], stream=stream)
    for memory, _, expected in layers:
        expected[[0, 2, 4]] = expected[[7, 1, 3]]
        memory.check()


@pytest.mark.parametrize("mode", [blocking, queued])
@pytest.mark.parametrize("place", ["host", "gpu"])
def test_an_index_that_lies_in_dst_is_read_first(mode, place):
    order = np.random.default_rng(0).permutation(5000)
    dst = index_in(place, order)
    mode("copy_indexed", dst, index_in(place, np.arange(5000)), dst_index=dst)
    np.testing.assert_array_equal(offload.to_host(dst), np.argsort(order))


def test_records_keep_their_gaps():
    dst, src = np.zeros((2, 6), "i4,i2,i8"), np.ones((2, 6), "i4,i2,i8")
    offload.copy_indexed(list(dst[["f0", "f2"]]), list(src[["f0", "f2"]]), dst_index=[4, 0, 1], src_index=[2])
    assert dst["f0"].tolist() == dst["f2"].tolist() == [[1, 1, 0, 0, 1, 0]] * 2
    assert not dst["f1"].any()


@pytest.mark.parametrize("index_place", ["host", "gpu"])
def test_layers_may_differ_and_may_interleave(index_place):
    memory, pool, expected = mirrored_array("gpu", (6, 20, 5), "i2")
    other_memory, other, expected_other = mirrored_array("host", (9, 2), "f8")
    src, other_src = np.arange(20 * 3 * 5, dtype="i2").reshape(20, 3, 5), np.ones((3, 2))
    dsts = [pool[:, layer] for layer in range(20)] + [other]
    offload.copy_indexed(dsts, [*src, other_src], dst_index=index_in(index_place, [5, 0, 3]))
    expected[[5, 0, 3]], expected_other[[5, 0, 3]] = src.swapaxes(0, 1), 1
    with pytest.raises(ValueError, match=r"dst_index holds 7, but the axis has length 6"):
        offload.copy_indexed(dsts[::-1], [other_src, *src], dst_index=index_in(index_place, [7, 0, 3]))
    with pytest.raises(ValueError, match=r"from the end|holds -1"):
        offload.copy_indexed(dsts, [*src, other_src], dst_index=index_in(index_place, [-1, 0, 3]))
    memory.check(), other_memory.check()


def test_bad_layers_write_nothing():
    dst, src, index = np.zeros((3, 4, 2)), np.ones((3, 4, 2)), {"dst_index": [3, 0, 1, 2]}
    for dsts, srcs, error, message in [
        ([dst[0], dst[1]], [src[0]], ValueError, "dst has 2 layers, but src has 1"),
        ([dst[0], dst[1]], src, TypeError, "two lists"),
        ([dst[0], dst[1]], [src[0], src[1].astype("i8")], TypeError, r"int64.*\(layer 1\)"),
        ([dst[0], dst[1]], [src[0], src[1, :3]], ValueError, r"src has length 3.*\(layer 1\)"),
        ([dst[0], dst[1, :, 0]], [src[0], src[1]], ValueError, r"equally many axes \(layer 1\)"),
        ([dst[0], dst[0]], [src[0], src[1]], ValueError, "destination of layer . overlaps the destination"),
        ([dst[0], dst[1]], [src[0], dst[0]], ValueError, "layer 0 overlaps the source of layer 1"),
    ]:
        with pytest.raises(error, match=message):
            offload.copy_indexed(dsts, srcs, **index)
    assert not dst.any()
    assert offload.copy_indexed([], [], **index) is None


@pytest.mark.parametrize("src_place", ["host", "gpu"])
@pytest.mark.parametrize("place", ["host", "gpu", "opaque"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dst_index": [0, 4]}, ValueError, r"dst_index holds 4, but the axis has length 4 \(entry 1\)"),
        ({"src_index": [-5, 0]}, ValueError, r"src_index holds -5.*\(entry 0\)"),
        ({"src_index": np.array([0, 2**64 - 1], "u8")}, ValueError, f"src_index holds {2**64 - 1}"),
        ({"src_index": np.array([0, 2**64 - 1], "u8"), "padding": -1}, ValueError, "src_index holds"),
        ({"dst_index": [3, -1]}, ValueError, r"position 3 twice \(entries 0 and 1\)"),
        ({"dst_index": [0, 1, 2]}, ValueError, "2 positions of src cannot fill 3"),
        ({"dst_index": [0.0, 1.0]}, TypeError, "integers"),
        ({"dst_index": [True, False]}, TypeError, "integers"),
        ({"dst_index": [[0, 1]]}, TypeError, "integers"),
        ({"padding": 0.0}, TypeError, "integer"),
        ({"axis": 2}, ValueError, "out of bounds"),
        ({"axis": -(2**70)}, ValueError, "out of bounds"),
    ],
)
def test_bad_indices_write_nothing(src_place, place, options, error, message, tiny_thresholds):
    memory, dst, _ = mirrored_array("gpu", (4, 3), "i4")
    options = {"dst_index": [0, 1], "src_index": [2, 3]} | options
    for name in ("dst_index", "src_index"):
        options[name] = index_in(place, options[name], None)
    with pytest.raises(error, match=message):
        offload.copy_indexed(dst, mirrored_array(src_place, (4, 3), "i4")[1], **options)
    memory.check()


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize("length", [1000, 3_000_000])
def test_one_repeat_among_many_is_found_on_a_short_axis_and_a_long_one(place, length, tiny_thresholds):
    memory, dst, expected = mirrored_array(place, (length,), "u1")
    src, index = (
        index_in(place, np.arange(700) % 251, "u1"),
        np.random.default_rng(0).choice(length, 700, replace=False),
    )
    offload.copy_indexed(dst, src, dst_index=index_in(place, index))
    expected[index] = np.arange(700) % 251
    index[600] = index[17]
    with pytest.raises(ValueError, match=r"entries 17 and 600"):
        offload.copy_indexed(dst, src[::-1], dst_index=index_in(place, index))
    memory.check()


def test_the_length_of_the_axis_costs_nothing():
    """A bitmap of this axis would take 16 TiB."""
    storage = np.zeros(8, "u1")
    dst = np.lib.stride_tricks.as_strided(storage, (2**47,), (1,))
    offload.copy_indexed(dst, np.array([1, 2, 3], "u1"), dst_index=[5, 0, 3])
    assert storage.tolist() == [2, 0, 0, 3, 0, 1, 0, 0]


@pytest.mark.parametrize("name", ["dst_index", "src_index"])
@pytest.mark.parametrize("page", [(), (3,), (259,)])
@in_every_mode(("gpu", "gpu"), ("pinned", "gpu"), ("gpu", "host"))
def test_a_hostile_index_on_the_gpu_is_never_followed(mode, places, page, name, tiny_thresholds):
    values = np.array([*HOSTILE[:4], 2, *HOSTILE[4:], -1])
    lengths = (8, len(values)) if name == "dst_index" else (len(values), 8)
    memory, dst, expected_dst = mirrored_array(places[0], (lengths[0], *page), "u1")
    _, src, expected_src = mirrored_array(places[1], (lengths[1], *page), "u1")
    index = {name: index_in("gpu", values)}
    if mode is in_a_graph:
        mode("copy_indexed", dst, src, **index)
    elif mode is on_a_stream and "host" not in places:
        with pytest.warns(RuntimeWarning, match="out of range, and was skipped"):
            mode("copy_indexed", dst, src, **index)
            detached._WATCHER.finish()
    else:
        with pytest.raises(
            ValueError, match=rf"{name} holds 8" if mode is blocking else rf"{name}\[\d+\] is out of range"
        ):
            mode("copy_indexed", dst, src, **index)
    if mode is not blocking:
        to, from_ = ([2, -1], [4, -1]) if name == "dst_index" else ([4, -1], [2, -1])
        expected_dst[to] = expected_src[from_]
    memory.check()


def test_a_skipped_entry_is_reported_once_and_the_queue_goes_on():
    dst, src = index_in("gpu", [0, 0]), index_in("gpu", [5, 6])
    with offload.Queue(GPU) as queue:
        queue.copy_indexed(dst, src, src_index=index_in("gpu", [1, 2]))
        with pytest.raises(offload.OffloadError, match=r"copy_indexed: src_index\[1\] is out of range"):
            queue.wait()
        assert offload.to_host(dst).tolist() == [6, 0]
        queue.copy_indexed(dst, src, src_index=index_in("gpu", [0, 1])).wait()
    assert offload.to_host(dst).tolist() == [5, 6]


@pytest.mark.parametrize("mode", UNCAPTURED)
def test_the_hosts_index_is_refused_at_once_beside_one_on_the_gpu(mode):
    memory, dst, _ = mirrored_array("gpu", (4,), "i8")
    with pytest.raises(ValueError, match="position 1 twice"):
        mode(
            "copy_indexed",
            dst,
            index_in("gpu", range(4)),
            dst_index=[1, 1],
            src_index=index_in("gpu", [0, 1]),
        )
    memory.check()


def test_a_replay_reads_an_index_on_the_gpu_anew_but_not_one_on_the_host():
    layers = [
        (mirrored_array("pinned", (2, 6, 50), "i2"), mirrored_array("gpu", (2, 9, 50), "i2"))
        for _ in range(3)
    ]
    dsts, srcs = ([layer[side][1] for layer in layers] for side in range(2))
    to, from_ = np.array([5, 0, 2]), index_in("gpu", [0, 0, 0], "i4")
    with capturing() as graph:
        offload.copy_indexed(
            dsts, srcs, dst_index=to, src_index=from_, axis=1, padding=-1, stream=graph.stream
        )
    to[:] = 1
    for values in ([8, 1, 4], [2, -1, 3], [9, 7, -1]):
        offload.copy(from_, np.array(values, "i4"))
        graph.replay()
        for (memory, _, expected_dst), (_, _, expected_src) in layers:
            for one, other in zip([5, 0, 2], values, strict=True):
                expected_dst[:, one] = expected_src[:, other] if 0 <= other < 9 else expected_dst[:, one]
            memory.check()


def test_a_queued_copy_reads_an_index_on_the_gpu_in_its_turn_and_keeps_it():
    dst, src, stream = index_in("gpu", [0, 0]), index_in("gpu", [5, 6, 7]), new_stream()
    index, values = index_in("gpu", [0, 0]), index_in("pinned", [2, 1])
    offload.copy_indexed(dst, src, src_index=index, stream=stream)
    with stalled(stream):
        offload.copy(index, values, stream=stream)
        offload.copy_indexed(dst, src, src_index=index, stream=stream)
        del index
        successor = index_in("gpu", [0, 0])
    assert (offload.to_host(dst).tolist(), offload.to_host(successor).tolist()) == ([7, 6], [0, 0])


@pytest.mark.parametrize("index_place", ["host", "gpu"])
def test_blocking_calls_follow_queued_work_on_an_index(index_place):
    dst, src, index = index_in("gpu", [0, 0]), index_in("gpu", [5, 6, 7]), index_in(index_place, [0, 0])
    with offload.Queue(GPU) as queue:
        queue.copy(index, index_in("pinned", [2, 1]))
        offload.copy_indexed(dst, src, src_index=index)
        assert offload.to_host(dst).tolist() == [7, 6]
        queue.copy_indexed(dst[::-1], src, src_index=index)
        offload.fill(index, 0)
    assert offload.to_host(dst).tolist() == [6, 7]


@pytest.mark.parametrize("index_place", ["host", "gpu"])
def test_many_layers_go_in_one_launch(index_place):
    dsts, srcs = ([mirrored_array("gpu", (2, 40, 16), "i4")[1] for _ in range(32)] for _ in range(2))
    index = index_in(index_place, np.random.default_rng(0).permutation(40))
    with overridden(TUNING, preferred_route=routes.AUTO), intercepted("cuLaunchKernel") as launches:
        queued("copy_indexed", dsts, srcs, dst_index=index, axis=1)
    assert len(launches) == 1


@pytest.mark.skipif(not TEMPORARY_REFERENCES, reason="a temporary cannot be told from a variable")
def test_a_temporary_layer_is_refused():
    pool, src = np.zeros((4, 2)), np.ones((2, 2))
    with pytest.raises(ValueError, match="temporary"):
        offload.copy_indexed([pool[:2], pool[[2, 3]]], [src, src], dst_index=[1, 0])
    assert not pool.any()


@needs_gpu
def test_pytorchs_graph_replays_a_swap_by_a_block_table_on_the_gpu(run_python):
    """In a new process, so that the kernels are loaded during the capture."""
    script = """
        import offload, torch
        cache = [torch.rand(2, 9, 64, device="cuda").bfloat16() for _ in range(3)]
        swapped = [torch.zeros(2, 3, 64, dtype=torch.bfloat16, pin_memory=True) for _ in range(3)]
        table, graph = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            offload.copy_indexed(swapped, cache, src_index=table + 1, axis=1, padding=0)
        table.copy_(torch.tensor([7, -1, 2]))
        graph.replay()
        torch.cuda.synchronize()
        swapped, cache = torch.stack(swapped), torch.stack(cache).cpu()
        print(swapped[:, :, ::2].equal(cache[:, :, [8, 3]]) and not swapped[:, :, 1].any())
    """
    assert run_python(script) == "True"


@needs_gpu
@pytest.mark.parametrize("index_place", ["host", "gpu"])
@pytest.mark.parametrize("shape", [(5, 2**30 + 16), (2**22 + 3, 1280)])
def test_pages_past_32_bits(shape, index_place):
    torch = pytest.importorskip("torch")
    src = torch.randint(0, 256, shape, dtype=torch.uint8, device="cuda")
    dst, order = torch.zeros_like(src), torch.randperm(shape[0], device="cuda")
    index = order if index_place == "gpu" else order.cpu()
    offload.copy_indexed(dst, src, src_index=index)
    assert dst.equal(src[order])
    offload.copy_indexed(dst, src, dst_index=index)
    assert dst[order].equal(src)
    del dst, src
    torch.cuda.empty_cache()
