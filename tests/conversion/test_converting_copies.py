"""Conversion with every layout, memory, route and call. No byte outside the destination changes."""

import itertools
import os

import ml_dtypes
import numpy as np
import pytest
from astype import assert_same_bits, astype
from blocks import Mirrored, mirrored_array, random_layout, random_shape, random_views
from gates import new_stream, stalled
from machine import FAKE, GPU, PLACES, intercepted, needs_gpu, overridden
from modes import in_every_mode, index_in

import offload
from offload.hostcopy.pool import POOL
from offload_plugins.nvptx.gpus import GPUS

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# Narrower, wider and equal, by much and by little. Random bits never make a NaN in these destinations.
PAIRS = [("f4", "u1"), ("i2", "f4"), ("i4", ">i4"), ("u1", "c16"), (">f8", "i4")]
SCALE = 1 if FAKE else 3
IS_FORCED = "OFFLOAD_NVPTX_ROUTE" in os.environ
GPU_DIRECTIONS = [("gpu", "host"), ("host", "gpu"), ("gpu", "pinned"), ("pinned", "gpu"), ("gpu", "gpu")]


def check_random(seed, dst_place, src_place, count, items):
    rng = np.random.default_rng(seed)
    for dst_type, src_type in itertools.islice(itertools.cycle(PAIRS), count):
        shape = random_shape(rng, items)
        dst_memory, dst, expected_dst = random_views(rng, dst_place, shape, dst_type)
        src_memory, src, expected_src = random_views(rng, src_place, shape, src_type, may_broadcast=True)
        offload.copy(dst, src, casting="unsafe")
        expected_dst[...] = astype(expected_src, dst_type)
        dst_memory.check()
        src_memory.check()


@pytest.mark.parametrize(("dst", "src"), list(itertools.product(PLACES, repeat=2)))
def test_every_pair_of_places(dst, src):
    check_random(1, dst, src, count=10, items=200)


@pytest.mark.parametrize(("dst", "src"), GPU_DIRECTIONS)
def test_every_route(dst, src, route):
    check_random(2, dst, src, count=20 * SCALE, items=1500)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("dst", "src"), [*GPU_DIRECTIONS, ("host", "host")])
def test_paths_of_large_blocks(dst, src, threads, tiny_thresholds):
    with overridden(POOL, size=threads):
        check_random(3 + threads, dst, src, count=50 * SCALE, items=20_000)


@pytest.mark.parametrize(("dst", "src"), [*GPU_DIRECTIONS, ("host", "host")])
def test_large_blocks(dst, src):
    check_random(5, dst, src, count=5 * SCALE, items=400_000 if FAKE else 4_000_000)


@pytest.mark.parametrize(("dst", "src"), [("opaque", "other-opaque"), ("opaque", "host"), ("host", "opaque")])
def test_a_plain_plugin_gets_more_than_one_chunk(dst, src):
    dst_memory, wide, expected = mirrored_array(dst, (2_200_000,), "f8")
    _, narrow, values = mirrored_array(src, (2_200_000,), "i2")
    offload.copy(wide, narrow)
    expected[...] = values
    dst_memory.check()


def test_without_kernels_the_host_converts():
    offload.empty(1, "u1", device=GPU)
    with overridden(GPUS.by_ordinal[0], rows_kernel=0):
        check_random(6, "gpu", "gpu", count=5, items=30)
        check_random(6, "gpu", "pinned", count=5, items=30)


def test_a_kernel_that_cannot_be_loaded_is_done_without(run_python):
    script = """
        import numpy as np, offload
        from machine import GPU, intercepted
        narrow = offload.to_device(np.arange(99, dtype="u1"), device=GPU)
        with intercepted("cuModuleLoadData", lambda *_: 218):
            print(offload.to_host(offload.to_device(narrow, device=GPU, dtype="f4")).sum())
    """
    assert run_python(script) == "4851.0"


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize(("dst_type", "src_type"), [*PAIRS, ("u1", "i1"), ("f2", "u1")])
@pytest.mark.parametrize("shape", [(3, 2112), (2112, 3), (4, 2100), (2, 1024), (600, 13), (130, 67)])
def test_transposes_of_every_form(place, dst_type, src_type, shape, tiny_thresholds):
    dst_memory, dst, expected_dst = mirrored_array(place, (2, *shape), dst_type)
    _, src, expected_src = mirrored_array(place, (2, *shape[::-1]), src_type)
    offload.copy(dst, src.transpose(0, 2, 1), casting="unsafe")
    expected_dst[...] = astype(expected_src.transpose(0, 2, 1), dst_type)
    dst_memory.check()


@pytest.mark.parametrize(("dst_type", "src_type"), PAIRS)
def test_streamed_rows_of_every_length_and_alignment(dst_type, src_type, tiny_thresholds):
    _, src, values = mirrored_array("host", (700,), src_type)
    for offset, length in itertools.product(range(0, 70, 3), (512, 527, 577, 700)):
        memory = Mirrored("host", 6000)
        dst, expected = memory.views(length, dst_type, offset)
        offload.copy(dst, src[:length], casting="unsafe")
        expected[...] = astype(values[:length], dst_type)
        memory.check()


@in_every_mode(("host", "host"), ("gpu", "gpu"), ("pinned", "pinned"), ("opaque", "opaque"))
def test_overlap_is_read_first(mode, places):
    rng = np.random.default_rng(7)
    for dst_type, src_type in PAIRS * 2:
        shape = random_shape(rng, 60)
        layouts = [random_layout(rng, shape, np.dtype(each).itemsize) for each in (dst_type, src_type)]
        memory = Mirrored(places[0], max(layout[0] for layout in layouts), rng)
        (dst, expected_dst), (src, expected_src) = (
            memory.views(shape, dtype, *layout[1:])
            for dtype, layout in zip((dst_type, src_type), layouts, strict=True)
        )
        mode("copy", dst, src, casting="unsafe")
        expected_dst[...] = astype(expected_src.copy(), dst_type)
        memory.check()


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_swapping_bytes_in_place(place):
    memory, array, expected = mirrored_array(place, (50,), "u4")
    offload.copy(array, array.view(">u4"))
    expected.byteswap(inplace=True)
    memory.check()


MODES = in_every_mode(*GPU_DIRECTIONS, ("host", "host"), ("opaque", "gpu"))


@MODES
def test_a_batch_with_several_conversions(mode, places, tiny_thresholds):
    rng = np.random.default_rng(8)
    types = [*PAIRS, ("u2", "u2"), *[("f4", "u1")] * 9, *[("i2", "f4")] * 9]
    shapes = [random_shape(rng, 900) for _ in range(6)] + [(3, 20)] * 18
    dsts, srcs = (
        [mirrored_array(places[side], shape, pair[side]) for shape, pair in zip(shapes, types, strict=True)]
        for side in range(2)
    )
    mode("copy_many", [each[1] for each in dsts], [each[1] for each in srcs], casting="unsafe")
    for (memory, _, expected), (_, _, values) in zip(dsts, srcs, strict=True):
        expected[...] = astype(values, expected.dtype)
        memory.check()


@MODES
@pytest.mark.parametrize("index_place", ["host", "gpu"])
def test_pages_in_layers_of_different_types(mode, places, index_place, tiny_thresholds):
    rng = np.random.default_rng(9)
    for shape, axis in [((40, 32), 0), ((3, 40), 1), ((2, 40, 5), 1)]:
        to, start = rng.permutation(40)[:17], rng.integers(0, 40, 17)
        dsts, srcs = (
            [random_views(rng, places[side], shape, pair[side]) for pair in PAIRS[:3]]
            + [mirrored_array(places[side], shape, pair[side]) for pair in [PAIRS[0], PAIRS[0], ("f4", "i1")]]
            for side in range(2)
        )
        indices = {"dst_index": index_in(index_place, to), "src_index": index_in(index_place, start)}
        mode(
            "copy_indexed",
            [each[1] for each in dsts],
            [each[1] for each in srcs],
            **indices,
            axis=axis,
            casting="unsafe",
        )
        for (memory, _, expected), (_, _, values) in zip(dsts, srcs, strict=True):
            expected[(slice(None),) * axis + (to,)] = astype(values.take(start, axis), expected.dtype)
            memory.check()


@MODES
def test_crops_to_planes_of_floats(mode, places, tiny_thresholds):
    _, images, values = mirrored_array(places[1], (5, 40, 50, 3), "u1")
    memory, batch, expected = mirrored_array(places[0], (7, 3, 16, 32), "f4")
    corners = np.random.default_rng(10).integers(0, [5, 25, 19, 1], (7, 4))
    offsets = {"dst_offsets": np.arange(7)[:, None] * [1, 0, 0, 0], "src_offsets": corners}
    mode("copy_rects", batch.transpose(0, 2, 3, 1), images, volume=(1, 16, 32, 3), **offsets)
    expected[...] = [values[n, y : y + 16, x : x + 32].transpose(2, 0, 1) for n, y, x, _ in corners]
    memory.check()


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_a_plan_converts_at_each_run_and_its_faces_may_share_edges(place):
    src, (memory, dst, expected) = np.zeros((6, 7)), mirrored_array(place, (6, 7), "f4")
    faces = [np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]]
    with pytest.raises(TypeError, match=r"casting='same_kind' \(pair 0\)"):
        offload.plan((dst[face], src[face]) for face in faces)
    plan = offload.plan(((dst[face], src[face]) for face in faces), casting="same_kind")
    for seed in range(2):
        src[...] = np.random.default_rng(seed).random(src.shape)
        plan()
        for face in faces:
            expected[face] = src[face]
        memory.check()


def test_conflicts_are_judged_by_each_sides_own_items():
    raw, values = np.zeros(64, "u1"), np.arange(1, 9, dtype="u2")
    shifted = np.ndarray(4, "u2", values, 1)
    for dsts, srcs in [
        ([raw[:16].view("u4"), raw[15:16]], [values[:4], raw[40:41]]),  # the last byte of a wide item
        ([np.empty(4, "u1"), raw[15:16]], [raw[:16].view("u4"), raw[40:41]]),
        ([raw[:16].view("u4"), raw[2:18].view("u4")], [values[:4], shifted]),
        ([raw[:16].view("u4"), raw[:16].view("f4")], [values[:4], values[:4]]),
    ]:
        with pytest.raises(ValueError, match="overlaps"):
            offload.copy_many(dsts, srcs, casting="unsafe")
    assert not raw.any()
    wide, narrow = np.zeros((3, 40), "f8"), np.ones((3, 40), "u1")
    with pytest.raises(ValueError, match="overlaps"):
        offload.copy_many([*wide.T, wide.view("u1")[:, 79]], [*narrow.T, narrow[:, 0]])


@pytest.mark.parametrize("places", [("host", "host"), ("gpu", "host"), ("pinned", "gpu"), ("gpu", "gpu")])
def test_records_in_another_byte_order(places):
    inner = [("a", "i2"), ("b", "S3"), ("c", "f4", 2)]
    fields = [
        ("x", "f8"),
        ("y", "f8"),
        ("flag", "?"),
        ("name", "U3"),
        ("when", "M8[s]"),
        ("z", "c8"),
        ("in", inner, 2),
    ]
    for dtype in (
        np.dtype(fields),
        np.dtype(fields, align=True),
        np.dtype(fields)[["y", "z"]],
        np.dtype("U2"),
    ):
        memory, dst, expected = mirrored_array(places[0], (9,), dtype)
        _, src, values = mirrored_array(places[1], (9,), dtype.newbyteorder())
        with pytest.raises(TypeError, match="casting='equiv'"):
            offload.copy(dst, src, casting="no")
        offload.copy(dst, src)
        assign_swapped(expected, values)
        memory.check()


def assign_swapped(dst, src):
    for name in dst.dtype.names or ():
        assign_swapped(dst[name], src[name])
    if not dst.dtype.names:
        dst.view(f"V{dst.itemsize}")[...] = src.byteswap().view(f"V{dst.itemsize}")


@pytest.mark.parametrize(
    ("dst", "src", "casting", "error", "message"),
    [
        ("f4", "f8", "exact", TypeError, "casting='same_kind'"),
        ("f8", "i8", "exact", TypeError, "casting='safe'"),
        ("u1", "f4", "same_kind", TypeError, "casting='unsafe'"),
        ("f4", "u1", "no", TypeError, "casting='exact'"),
        (BFLOAT16, "f2", "safe", TypeError, "casting='same_kind'"),
        ("M8[s]", "M8[ns]", "unsafe", TypeError, "no `casting`"),
        ("S4", "i4", "unsafe", TypeError, "no `casting`"),
        ("g", "f8", "unsafe", TypeError, "no `casting`"),
        ("f4,f4", "f8,f8", "unsafe", TypeError, "no `casting`"),
        ("f4", "f4", "Exact", ValueError, "use one of"),
        ("f4", "f4", ["no"], ValueError, "use one of"),
    ],
)
def test_a_refusal_names_the_casting_and_writes_nothing(dst, src, casting, error, message):
    (memory, dst, _), src = mirrored_array("gpu", (4,), dst), np.zeros(4, src)
    rects = {"volume": (4,), "dst_offsets": [[0]], "src_offsets": [[0]]}
    with offload.Queue(GPU) as queue:
        for caller in (offload, queue):
            for call in (
                lambda: caller.copy(dst, src, casting=casting),  # noqa: B023
                lambda: caller.copy_many([dst], [src], casting=casting),  # noqa: B023
                lambda: caller.copy_indexed(dst, src, src_index=[3, 1, 2, 0], casting=casting),  # noqa: B023
                lambda: caller.copy_rects(dst, src, **rects, casting=casting),  # noqa: B023
            ):
                with pytest.raises(error, match=message):
                    call()
    memory.check()


def test_a_casting_does_not_carry_over_to_the_next():
    dst, src = np.zeros(3, "f4"), np.ones(3)
    for _ in range(2):
        offload.copy(dst, src, casting="same_kind")
        with pytest.raises(TypeError):
            offload.copy(dst, src)


@pytest.mark.skipif(IS_FORCED, reason="a route is forced")
@pytest.mark.parametrize(("on_host", "on_gpu"), [("f4", "u1"), ("u1", "f4")])
@pytest.mark.parametrize("host", ["host", "pinned"])
@pytest.mark.parametrize("is_upload", [True, False])
def test_the_narrower_type_crosses_the_bus(on_host, on_gpu, host, is_upload, tiny_thresholds):
    here, there = offload.empty(4096, on_host, **PLACES[host]), offload.empty(4096, on_gpu, device=GPU)
    offload.fill(here, 1), offload.fill(there, 1)
    with overridden(POOL, size=2), intercepted("cuMemcpyAsync") as calls:
        offload.copy(*((there, here) if is_upload else (here, there)), casting="unsafe")
    assert sum(call[2] for call in calls) == 4096


@pytest.mark.skipif(IS_FORCED, reason="a route is forced")
@pytest.mark.parametrize("places", GPU_DIRECTIONS[2:])
def test_it_stays_on_a_callers_stream(places, tiny_thresholds):
    dst, src = (
        offload.empty(3000, BFLOAT16, **PLACES[places[0]]),
        offload.empty(3000, "f4", **PLACES[places[1]]),
    )
    stream = new_stream()
    with offload.Queue(GPU, stream=stream) as queue:
        queue.copy(dst, src, casting="same_kind").wait()  # loading a kernel waits
        offload.fill(src, 1.5)
        with stalled(stream):
            assert not queue.copy(dst, src, casting="same_kind").done()
    assert (offload.to_host(dst) == 1.5).all()


def test_a_copy_that_converts_nothing_loads_no_conversion(run_python):
    script = """
        import numpy as np, offload
        from machine import GPU
        from offload.conversion import table
        from offload.hostcopy.mover import CONVERTER
        offload.to_host(offload.to_device(np.ones(5), device=GPU))
        print(len(table._made), CONVERTER.convert_chunk)
        offload.to_host(np.ones(5), dtype="f4")
        print(len(table._made))
    """
    assert run_python(script).split() == ["0", "0", "1"]


@needs_gpu
def test_billions_of_items():
    count = 2**31 + 48
    narrow, wide = offload.empty(count, "u1", device=GPU), offload.empty(count, "f4", device=GPU)
    offload.fill(narrow, 3), offload.fill(narrow[-5:], 9)
    offload.copy(wide, narrow)
    assert_same_bits(offload.to_host(wide[-7:]), np.array([3, 3, 9, 9, 9, 9, 9], "f4"))
    assert (offload.to_host(wide[: -5 : 2**20 + 1]) == 3).all()
