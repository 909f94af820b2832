"""Batches that change on every call, with all their set-up counted, beside tuned PyTorch and NumPy.

    python benchmarks/batches.py [kv] [crops] [tiles] [states] [pairs] [gathers] [costs]

Without a GPU, only the host's part of the last three runs.
"""

import itertools
import statistics
import sys
import time

import numpy as np
import torch
from report import print_target

import offload

HAS_GPU = torch.cuda.is_available()
SECONDS = 0.1  # for each contender
rng = np.random.default_rng(0)


def microseconds(call, arguments=((),), on_gpu=True):
    """The median of a call and a device synchronise. The calls take the sets of arguments in turn."""
    times, deadline = [], None
    for each in itertools.cycle(arguments):
        start = time.perf_counter()
        result = call(*each)
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        del result
        deadline = deadline or time.perf_counter() + SECONDS
        if len(times) > 3 and time.perf_counter() > deadline:
            return 1e6 * statistics.median(times[1:])


def listed(times):
    return ", ".join(f"{name} {each:.4g}" for name, each in times.items())


def speed_up(label, times, least):
    best = min(each for name, each in times.items() if name != "offload")
    print_target(f"{label} (us: {listed(times)})", best / times["offload"], least=least)


def random_tensor(shape, dtype, **place):
    bits = torch.randint(0, 64, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8, device="cuda")
    return torch.empty(shape, dtype=dtype, **place).copy_(bits.view(dtype))


def swap_with_torch(dsts, srcs, to, from_, on_gpu, pinned):
    """Each layer is gathered into one buffer, which crosses the bus at once, and is scattered."""
    shape = (len(srcs), 2, len(to), *srcs[0].shape[2:])
    here, there = (
        each[: np.prod(shape)].view(shape)
        for each in ((on_gpu, pinned) if srcs[0].is_cuda else (pinned, on_gpu))
    )
    to, from_ = torch.from_numpy(to).to(dsts[0].device), torch.from_numpy(from_).to(srcs[0].device)
    for src, packed in zip(srcs, here.unbind(), strict=True):
        torch.index_select(src, 1, from_, out=packed)
    there.copy_(here)
    for dst, packed in zip(dsts, there.unbind(), strict=True):
        dst.index_copy_(1, to, packed)


def swap_block_by_block(dsts, srcs, to, from_):
    for one, other in zip(to.tolist(), from_.tolist(), strict=True):
        torch._foreach_copy_(
            [dst[half, one] for dst in dsts for half in (0, 1)],
            [src[half, other] for src in srcs for half in (0, 1)],
            non_blocking=True,
        )


def time_kv(layers=32, shape=(2, 128, 16, 8, 128)):
    places = {"gpu": {"device": "cuda"}, "host": {"pin_memory": True}}
    stacked = {
        name: random_tensor((layers, *shape), torch.bfloat16, **place) for name, place in places.items()
    }
    separate = {
        name: [random_tensor(shape, torch.bfloat16, **place) for _ in range(layers)]
        for name, place in places.items()
    }
    buffers = [
        torch.empty(stacked["gpu"].numel() // 2, dtype=torch.bfloat16, **place) for place in places.values()
    ]
    for count, (way, to, from_) in itertools.product(
        (1, 2, 8, 64), [("out", "host", "gpu"), ("in", "gpu", "host")]
    ):
        picks = [tuple(rng.choice(shape[1], count, replace=False) for _ in range(2)) for _ in range(50)]
        dsts, srcs = separate[to], separate[from_]

        def ours(i, j, dst=dsts, src=srcs, axis=1):
            offload.copy_indexed(dst, src, dst_index=i, src_index=j, axis=axis)

        ours(*picks[0])
        assert all(
            dst[:, picks[0][0]].cpu().equal(src[:, picks[0][1]].cpu())
            for dst, src in zip(dsts, srcs, strict=True)
        )
        times = {
            "offload": microseconds(ours, picks),
            "PyTorch packed": microseconds(
                swap_with_torch, [(dsts, srcs, *pick, *buffers) for pick in picks]
            ),
            "by blocks": microseconds(swap_block_by_block, [(dsts, srcs, *pick) for pick in picks]),
        }
        speed_up(f"KV swap {way}, {count} blocks of {layers} layers", times, 2.5 if count == 1 else 1)
        in_one = microseconds(ours, [(*pick, stacked[to], stacked[from_], 2) for pick in picks])
        print_target(f"  against one tensor ({in_one:.4g} us)", times["offload"] / in_one, most=1.25)


def time_crops(count=256, side=224):
    images = rng.integers(0, 256, (1024, 256, 256, 3), np.uint8)
    batch = torch.empty((count, 3, side, side), dtype=torch.uint8, device="cuda")
    pinned = torch.empty((count, side, side, 3), dtype=torch.uint8, pin_memory=True)
    volume, slots = (1, side, side, 3), np.arange(count)[:, None] * [1, 0, 0, 0]
    corners = [(rng.integers(0, np.subtract(images.shape, volume) + 1, (count, 4)),) for _ in range(20)]
    for name, source in (("pageable", torch.from_numpy(images)), ("GPU", torch.from_numpy(images).cuda())):
        # Every crop, as a view: indexing it gathers whole rows.
        windows = source.flatten(2).unfold(1, side, 1).unfold(2, 3 * side, 3)

        def ours(offsets, source=source):
            offload.copy_rects(
                batch.permute(0, 2, 3, 1), source, volume=volume, dst_offsets=slots, src_offsets=offsets
            )

        def by_indexing(offsets, windows=windows):
            key = torch.from_numpy(offsets).to(windows.device).unbind(1)[:3]
            crops = (
                windows[key]
                if windows.is_cuda
                else torch.ops.aten.index.Tensor_out(windows, key, out=pinned.flatten(2))
            )
            batch.copy_(crops.to("cuda", non_blocking=True).view(pinned.shape).permute(0, 3, 1, 2))

        def by_stacking(offsets, source=source):
            crops = [source[n, y : y + side, x : x + side] for n, y, x, _ in offsets.tolist()]
            stacked = torch.stack(crops, out=None if source.is_cuda else pinned)
            batch.copy_(stacked.to("cuda", non_blocking=True).permute(0, 3, 1, 2))

        times, results = {}, []
        for label, call in {"offload": ours, "PyTorch's indexing": by_indexing, "stack": by_stacking}.items():
            times[label] = microseconds(call, corners)
            call(*corners[0])
            results.append(batch.clone())
        assert all(each.equal(results[0]) for each in results)
        speed_up(f"{count} new crops to CHW, from {name} memory", times, 2.5 if name == "pageable" else 1)


def time_tiles(side=64):
    places = {"pageable": {"device": -1}, "pinned": {"kind": "pinned"}, "GPU": {}}
    grid = side * np.mgrid[:64, :64].reshape(2, -1).T
    offsets = [(rng.permutation(grid), rng.permutation(grid)) for _ in range(10)]
    for to, from_ in [
        ("GPU", "pageable"),
        ("pageable", "GPU"),
        ("GPU", "pinned"),
        ("pinned", "GPU"),
        ("GPU", "GPU"),
        ("pageable", "pageable"),
    ]:
        dst, src = (offload.empty((64 * side,) * 2, "f4", **places[place]) for place in (to, from_))
        offload.fill(dst, 0), offload.fill(src, 1)
        ours = microseconds(
            lambda i, j, dst=dst, src=src: offload.copy_rects(
                dst, src, volume=(side, side), dst_offsets=i, src_offsets=j
            ),
            offsets,
        )
        assert offload.to_host(dst).all()
        whole = microseconds(offload.copy, [(dst, src)])
        print_target(
            f"4,096 tiles, {from_} to {to} (us: {ours:.4g}, one copy {whole:.4g})", ours / whole, most=1.5
        )


def time_states():
    shapes = [(64 << n % 3, 32 << n % 4, 3, 3) if n % 5 == 0 else (64 << n % 4,) for n in range(320)]
    state = {f"layer{n}": torch.rand(shape) for n, shape in enumerate(shapes)}
    megabytes = sum(each.nbytes for each in state.values()) / 1e6
    there = offload.to_device(state)
    assert all(torch.from_dlpack(there[name]).cpu().equal(each) for name, each in state.items())
    times = {
        "offload": microseconds(offload.to_device, [(state,)]),
        ".to": microseconds(lambda: {name: each.to("cuda") for name, each in state.items()}),
        "non-blocking": microseconds(
            lambda: {name: each.to("cuda", non_blocking=True) for name, each in state.items()}
        ),
    }
    print_target(
        f"320 tensors, {megabytes:.0f} MB, to the GPU (us: {listed(times)})",
        times[".to"] / times["offload"],
        least=3,
    )
    state = {name: each.cuda() for name, each in state.items()}
    times = {
        "offload": microseconds(offload.to_host, [(state,)]),
        ".cpu": microseconds(lambda: {name: each.cpu() for name, each in state.items()}),
    }
    speed_up("the same to the host", times, 1)


def time_pairs():
    """Each pair has 64 bytes, and they come in a random order."""
    kinds = {
        "NumPy arrays": (lambda n: [np.ones(16, "f4") for _ in range(n)],) * 2,
        "NumPy columns": (lambda n: list(np.ones((16, n), "f4").T),) * 2,
        "tensors": (lambda n: [torch.ones(16) for _ in range(n)],) * 2,
    }
    if HAS_GPU:
        kinds["NumPy arrays to GPU rows"] = (
            lambda n: list(offload.empty((n, 16), "f4")),
            kinds["NumPy arrays"][0],
        )
        kinds["tensors to GPU tensors"] = (
            lambda n: [torch.empty(16, device="cuda") for _ in range(n)],
            kinds["tensors"][0],
        )
    for name, makers in kinds.items():
        for count in (10, 100, 10_000, 100_000 if "GPU" in name else 1_000_000):
            order = rng.permutation(count).tolist()
            dsts, srcs = ([made[n] for n in order] for made in (make(count) for make in makers))
            times = {
                "copy_many": microseconds(offload.copy_many, [(dsts, srcs)], "GPU" in name) / count,
                "plan": microseconds(offload.plan, [(list(zip(dsts, srcs, strict=True)),)], False) / count,
            }
            label = f"{count:,} pairs of {name} (us a pair: {listed(times)})"
            print_target(label, max(times.values()), most=2 if "tensors" in name else 1)


GATHERS = [  # the source's shape, the axis, and how many positions
    ((1000,), 0, 100),
    ((10_000,), 0, 10_000),
    ((1_000_000,), 0, 1_000_000),
    ((10_000_000,), 0, 10_000_000),
    ((1_000_000, 4), 0, 500_000),
    ((200_000, 64), 0, 100_000),
    ((4096, 4096), 1, 2048),
    ((1_000_000, 16), 1, 3),
    ((64, 20_000, 3), 1, 10_000),
]


def time_gather_on_host(shape, axis, count):
    src, picks = rng.random(shape, "f4"), [(rng.permutation(shape[axis])[:count],) for _ in range(3)]
    packed = np.empty_like(src.take(*picks[0], axis))
    offload.copy_indexed(packed, src, src_index=picks[0][0], axis=axis)
    assert (packed == src.take(*picks[0], axis)).all()
    return {
        "gather": microseconds(
            lambda i: offload.copy_indexed(packed, src, src_index=i, axis=axis), picks, False
        ),
        "scatter": microseconds(
            lambda i: offload.copy_indexed(src, packed, dst_index=i, axis=axis), picks, False
        ),
        "take": microseconds(lambda i: np.take(src, i, axis), picks, False),
        "a[i] = b": microseconds(
            lambda i: src.__setitem__((slice(None),) * axis + (i,), packed), picks, False
        ),
    }


def time_gather_on_gpu(shape, axis, count):
    src, picks = (
        torch.rand(shape, device="cuda"),
        [(torch.randperm(shape[axis], device="cuda")[:count],) for _ in range(3)],
    )
    packed = torch.empty_like(src.index_select(axis, *picks[0]))
    offload.copy_indexed(packed, src, src_index=picks[0][0], axis=axis)
    assert packed.equal(src.index_select(axis, *picks[0]))
    stream = torch.cuda.current_stream()
    return {
        "gather": microseconds(lambda i: offload.copy_indexed(packed, src, src_index=i, axis=axis), picks),
        "scatter": microseconds(lambda i: offload.copy_indexed(src, packed, dst_index=i, axis=axis), picks),
        "index_select": microseconds(lambda i: torch.index_select(src, axis, i, out=packed), picks),
        "index_copy_": microseconds(lambda i: src.index_copy_(axis, i, packed), picks),
        "gather, stream=": microseconds(
            lambda i: offload.copy_indexed(packed, src, src_index=i, axis=axis, stream=stream), picks
        ),
        "scatter, stream=": microseconds(
            lambda i: offload.copy_indexed(src, packed, dst_index=i, axis=axis, stream=stream), picks
        ),
    }


def time_gathers():
    for function, peer in [(time_gather_on_host, "take"), *[(time_gather_on_gpu, "index_select")] * HAS_GPU]:
        for shape, axis, count in GATHERS:
            times = function(shape, axis, count)
            print_target(
                f"gathering {count:,} along axis {axis} of {shape} (us: {listed(times)})",
                times[peer] / times["gather"],
                least=0.9,
            )
            print_target("  scattering them", times[peer] / times["scatter"], least=0.9)


def time_costs():
    """Ten times the job should take little more than ten times as long."""

    def pages(n):
        return offload.plan, (list(zip(np.zeros((2, n, 4)).swapaxes(0, 1), np.ones((n, 2, 4)), strict=True)),)

    def records(n):
        dtype = np.dtype([("parts", np.dtype("i1,i4", align=True), n)])
        return offload.copy, (np.zeros(4, dtype), np.ones(4, dtype))

    def bricks(n):
        to = rng.permutation(
            [(row, 2 * column + row % 2) for row in range(n // 100) for column in range(100)]
        )
        dst, src = np.zeros((n // 100, 201)), np.ones((1, 2))
        return lambda: offload.copy_rects(dst, src, volume=(1, 2), dst_offsets=to, src_offsets=0 * to), ()

    for job in (pages, records, bricks):
        small, large = (
            microseconds(call, [arguments], False) for call, arguments in map(job, (1000, 10_000))
        )
        print_target(
            f"10,000 {job.__name__} against 1,000 (us: {large:.4g}, {small:.4g})", large / small, most=20
        )
    items, index = np.ones(4, "u1"), np.array([7, 999_999, 5, 70_000])
    short, long = (
        microseconds(
            lambda dst: offload.copy_indexed(dst, items, dst_index=index), [(np.zeros(length, "u1"),)], False
        )
        for length in (1_000_000, 200_000_000)
    )
    print_target(
        f"four items into an axis of 2e8 against 1e6 (us: {long:.3g}, {short:.3g})", long / short, most=1.25
    )


ON_GPU = {"kv": time_kv, "crops": time_crops, "tiles": time_tiles, "states": time_states}
JOBS = (ON_GPU if HAS_GPU else {}) | {"pairs": time_pairs, "gathers": time_gathers, "costs": time_costs}

if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        JOBS[name]()
