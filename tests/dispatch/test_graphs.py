"""Copies on a stream that is being captured are recorded, and each replay moves that moment's contents."""

import itertools

import numpy as np
import pytest
from blocks import mirrored_array, random_dtype, random_shape, random_views
from gates import new_stream, stalled
from graphs import ForeignEvent, capturing
from machine import GPU, PLACES, needs_gpu

import offload

IN_REACH = [*itertools.product(["gpu", "pinned"], repeat=2), ("managed", "gpu")]


def change(*memories):
    for memory in memories:
        memory.expected += 37
        offload.copy(memory.actual, memory.expected)


def filled(place, value, shape=(40, 50)):
    array = offload.empty(shape, "i4", **PLACES[place])
    offload.fill(array, value)
    return array


def values_of(array):
    return np.unique(offload.to_host(array)).tolist()


@pytest.mark.parametrize(("dst_place", "src_place"), IN_REACH)
def test_random_views(dst_place, src_place, tiny_thresholds):
    rng, stream = np.random.default_rng(5), new_stream()
    for _ in range(40):
        shape, dtype = random_shape(rng, 3000), random_dtype(rng)
        dst_memory, dst, expected_dst = random_views(rng, dst_place, shape, dtype)
        src_memory, src, expected_src = random_views(rng, src_place, shape, dtype, may_broadcast=True)
        with capturing(stream) as graph:
            offload.copy(dst, src, stream=stream)
        dst_memory.check()  # nothing has run yet
        for _ in range(2):
            change(src_memory)
            graph.replay()
            expected_dst[...] = expected_src
            dst_memory.check()


@pytest.mark.parametrize(("dst_place", "src_place"), IN_REACH)
@pytest.mark.parametrize(("pages", "page_bytes"), [(3, 8), (700, 12), (20, 40_000), (6, 300_000)])
def test_pages_keep_their_indices(dst_place, src_place, pages, page_bytes, route):
    memory, dst, expected_dst = mirrored_array(dst_place, (pages + 5, page_bytes), "u1")
    src_memory, src, expected_src = mirrored_array(src_place, (pages + 2, page_bytes), "u1")
    rng = np.random.default_rng(0)
    to, from_ = rng.permutation(pages + 5)[:pages], rng.integers(0, pages + 2, pages)
    with capturing() as graph:
        offload.copy_indexed(dst, src, dst_index=to.copy(), src_index=from_.copy(), stream=graph.stream)
    offload.copy_indexed(offload.to_device(dst, device=GPU), src, dst_index=to[::-1], src_index=from_)
    change(src_memory)
    graph.replay()
    expected_dst[to] = expected_src[from_]
    memory.check()


@pytest.mark.parametrize("place", ["gpu", "pinned"])
def test_a_shift_reads_its_source_first(place):
    memory, array, expected = mirrored_array(place, (300, 70), "i2")
    with capturing() as graph:
        offload.copy(array[1:, 2:], array[:-1, :-2], stream=graph.stream)
    for _ in range(3):
        graph.replay()
        expected[1:, 2:] = expected[:-1, :-2].copy()
        memory.check()


def test_a_plan_in_every_direction():
    arrays = [(filled(dst, 0), filled(src, 1)) for dst, src in IN_REACH]
    plan = offload.plan([(dst[:, 3:], src[:, :-3]) for dst, src in arrays])
    with capturing() as graph:
        plan(stream=graph.stream)
    for value, replay in ((2, graph.replay), (3, plan), (4, graph.replay)):
        for _, src in arrays:
            offload.fill(src, value)
        replay()
        assert [(values_of(dst[:, :3]), values_of(dst[:, 3:])) for dst, _ in arrays] == [([0], [value])] * 5


@pytest.mark.parametrize("place", ["gpu", "pinned"])
def test_a_fill_records_its_value(place, route):
    array, colour, stream = filled(place, 0), np.arange(50, dtype="i4"), new_stream()
    with offload.Queue(stream=stream) as queue, capturing(stream) as graph:
        offload.fill(array[0], 7, stream=stream)
        offload.fill(array[1, 1:2], 8, stream=stream)
        queue.fill(array[2:4], colour)
        queue.memset2d(array[4:], 200, 1, 4, 1).wait()
    colour[:] = -1
    graph.replay()
    expected = np.zeros((40, 50), "i4")
    expected[0], expected[1, 1], expected[2:4], expected[4, 0] = 7, 8, np.arange(50), 0x01010101
    assert np.array_equal(offload.to_host(array), expected)


def test_what_cannot_be_recorded_is_refused_whole():
    gpu, pinned, pageable, stream = filled("gpu", 1), filled("pinned", 2), filled("host", 3), new_stream()
    result, opaque = filled("gpu", 0), filled("opaque", 0)
    mixed = offload.plan([(gpu[0], pinned[0]), (gpu[1], pageable[1])])
    with offload.Queue(stream=stream) as queue, capturing(stream) as graph:
        for message, call in (
            ("src is pageable", lambda: offload.copy(gpu, pageable, stream=stream)),
            ("src is pageable", lambda: offload.copy(gpu, pageable[0], stream=stream)),
            ("src is pageable", lambda: offload.copy(gpu[0, :2], pageable[0, :2], stream=stream)),
            ("dst is pageable", lambda: queue.copy(pageable, gpu)),
            ("dst is pageable", lambda: queue.copy(pageable, pinned)),
            ("dst is pageable", lambda: offload.fill(pageable, 0, stream=stream)),
            ("src is pageable", lambda: queue.run(mixed)),
            ("is on device", lambda: queue.copy(opaque, gpu)),
        ):
            with pytest.raises(ValueError, match=message):
                call()
        queue.copy(result, gpu)
    graph.replay()
    assert [values_of(each) for each in (gpu, pinned, pageable, result)] == [[1], [2], [3], [1]]


def test_a_pinned_numpy_array_can_be_recorded():
    gpu, host = filled("gpu", 0), filled("host", 1)
    with offload.pin(host[:20]), offload.pin(host):
        with capturing() as graph:
            offload.copy(gpu, host, stream=graph.stream)
        host[:] = 6
        graph.replay()
    assert values_of(gpu) == [6]


def test_a_recorded_operation_does_not_let_go_of_earlier_ones():
    dst, src, stream = filled("gpu", 0), filled("pinned", 1), new_stream()
    with offload.Queue(stream=stream, sync_operands=False) as queue:
        queue.copy(dst, src).wait()
        with stalled(stream):
            earlier = queue.copy(dst, src)
            with capturing(stream):
                queue.copy(src, dst).wait()
            assert not earlier.done()


def test_work_from_before_the_capture_is_waited_for():
    dst, middle, src, slow = filled("gpu", 0), filled("gpu", 0), filled("pinned", 9), new_stream()
    stream = new_stream()
    with offload.Queue(stream=slow) as uploads, offload.Queue(stream=stream) as queue:
        with stalled(slow, briefly=True), capturing(stream) as graph:
            recorded = queue.copy(dst, middle, depends_on=uploads.copy(middle, src))
        graph.replay()
        assert values_of(dst) == [9]
        uploads.barrier(depends_on=recorded).wait()  # the capture is over, so there is nothing to follow


@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_second_stream_forks_from_the_capture_and_joins_it(is_foreign):
    first, second, third, side = filled("gpu", 1), filled("pinned", 0), filled("gpu", 0), new_stream()
    stream, old = new_stream(), ForeignEvent(side)
    with (
        offload.Queue(stream=stream) as main,
        offload.Queue(stream=side) as other,
        offload.Queue(GPU) as private,
    ):
        with capturing(stream) as graph:
            began = main.barrier(depends_on=old)
            began = ForeignEvent(stream) if is_foreign else began
            with pytest.raises(ValueError, match="being captured"):
                private.barrier(depends_on=began)
            private.barrier(depends_on=old).wait()
            copied = other.copy(second, first, depends_on=began)
            main.copy(third, second, depends_on=ForeignEvent(side) if is_foreign else copied)
        assert values_of(third) == [0]
        offload.fill(first, 5)
        graph.replay()
    assert values_of(third) == [5]


def test_a_blocking_call_is_recorded_on_the_current_stream(torch_on_gpu):
    gpu, pinned, other, side = (
        filled("gpu", 0),
        filled("pinned", 1),
        filled("pinned", 0),
        torch_on_gpu.cuda.Stream(),
    )
    mapped = filled("pinned", 0)
    with offload.target_data(alloc=[mapped], device=GPU):
        with torch_on_gpu.cuda.stream(side), capturing(side.cuda_stream) as graph:
            offload.copy(gpu[1:], pinned[1:])
            offload.fill(gpu[0], 3)
            offload.copy(other, pinned)
            offload.copy(offload.mapped(mapped, GPU), gpu)
            offload.target_update(from_=[mapped], device=GPU)
            with pytest.raises(ValueError, match="pageable"):
                offload.to_host(gpu)
            with pytest.raises(ValueError, match="outlive"):
                offload.target_enter_data(to=[other], device=GPU)
        assert values_of(gpu) == values_of(other) == [0]
        pinned[:] = 8
        graph.replay()
    assert (values_of(mapped[0]), values_of(mapped[1:]), values_of(other)) == ([3], [8], [8])


@needs_gpu
@pytest.mark.parametrize("names_stream", [False, True])
@pytest.mark.parametrize("rows", [16, 4096])
def test_a_pytorch_graph(names_stream, rows, torch_on_gpu):
    torch = torch_on_gpu
    given, result = (torch.zeros(rows, 1024).pin_memory() for _ in range(2))
    there, graph = torch.zeros(1024, rows, device="cuda").add_(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        options = {"stream": torch.cuda.current_stream()} if names_stream else {}
        offload.copy(there.T, given, **options)
        with pytest.raises(ValueError, match="pageable"):
            offload.copy(there, torch.zeros(1024, rows), **options)
        larger = there + 1
        offload.copy(larger[1:], larger[:-1], **options)
        offload.copy(result[:, 1:], larger.T[:, 1:], **options)
    for _ in range(3):
        given.uniform_()
        graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(result[:, 1:], given[:, :-1] + 1)


@needs_gpu
@pytest.mark.parametrize("names_stream", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_cupy_graph(names_stream, non_blocking, cupy):
    given, result, there = filled("pinned", 0), filled("pinned", 0), cupy.zeros((40, 100), "i4")
    there += 0
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        options = {"stream": stream} if names_stream else {}
        stream.begin_capture()
        offload.copy(there[:, ::2], given, **options)
        with pytest.raises(ValueError, match="pageable"):
            offload.copy(there, np.zeros(there.shape, "i4"), **options)
        there += 1
        offload.copy(result, there[:, ::2], **options)
        graph = stream.end_capture()
        for value in (4, 9):
            given[:] = value
            graph.launch()
            stream.synchronize()
            assert values_of(result) == [value + 1]
