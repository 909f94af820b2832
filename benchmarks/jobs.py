"""What is timed: the standard cases, batches, pages, fills, and a random sweep."""

import math
from dataclasses import dataclass

import numpy as np

POOL_PER_PAGE = 16  # a job of pages moves one in this many
DIRECTIONS = {  # name: (dst, src)
    "pageable>gpu": ("gpu", "pageable"),
    "gpu>pageable": ("pageable", "gpu"),
    "pinned>gpu": ("gpu", "pinned"),
    "gpu>pinned": ("pinned", "gpu"),
    "gpu>gpu": ("gpu", "gpu"),
    "host>host": ("pageable", "pageable"),
}


@dataclass(frozen=True)
class Block:
    """`array[index]`, where the array's axes are stored in `order`, slowest first."""

    dtype: str
    shape: tuple
    index: tuple = ()
    order: tuple | None = None

    @property
    def array_bytes(self):
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def nbytes(self):
        return np.broadcast_to(np.empty((), self.dtype), self.shape)[self.index].nbytes

    @property
    def ranges(self):
        slices = self.index + (slice(None),) * (len(self.shape) - len(self.index))
        return [range(length)[each] for length, each in zip(self.shape, slices, strict=True)]

    @property
    def is_rectangle(self):
        return self.order is None and all(steps.step == 1 for steps in self.ranges)


@dataclass(frozen=True)
class Job:
    name: str
    pairs: tuple  # of (dst, src) Blocks
    operation: str = "copy"  # or new, batch, pages, fill

    @property
    def nbytes(self):
        nbytes = sum(dst.nbytes for dst, _ in self.pairs)
        return nbytes // POOL_PER_PAGE if self.operation == "pages" else nbytes


def _case(name, dtype, shape, index=(), src_order=None, operation="copy"):
    return Job(name, ((Block(dtype, shape, index), Block(dtype, shape, index, src_order)),), operation)


s = np.s_
CASES = [
    _case("whole", "f4", (8192, 8192)),
    _case("tile", "f4", (16384, 16384), s[1000:5096, 3000:7096]),
    _case("interior", "f8", (258, 258, 258), s[1:257, 1:257, 1:257]),
    _case("x-face", "f8", (512, 512, 512), s[:, :, 1:2]),
    _case("x-slab", "f4", (512, 512, 512), s[:, :, 4:8]),
    _case("y-face", "f8", (512, 512, 512), s[:, 1:2, :]),
    _case("columns", "f4", (2000000, 64), s[:, 8:16]),
    _case("rgb", "u1", (2160, 3840, 4), s[:, :, 0:3]),
    _case("roi", "u1", (2160, 3840, 3), s[500:1012, 701:1213, :]),
    _case("kv-cache", "f2", (32, 8, 4096, 128), s[:, :, 1024:1280, :]),
    _case("5-d", "f8", (24, 24, 24, 24, 48), s[2:22, 2:22, 2:22, 2:22, 4:28]),
    _case("transpose", "f4", (4096, 4096), src_order=(1, 0)),
    _case("hwc-chw", "u1", (3, 2160, 3840), src_order=(1, 2, 0)),
    _case("small", "f4", (64, 64), s[8:24, 8:24]),
]
SMALL = [
    _case(f"window-{side * side // 256}KiB", "f4", (300, 300), s[8 : 8 + side, 8 : 8 + side])
    for side in (32, 64, 128)
]
# These are timed with cold caches and sleeping threads, so their arrays are small enough to have many of.
COLD_CASES = [
    SMALL[-1],
    *(job for job in CASES if job.name in ("roi", "rgb")),
    *(_case(f"flat-{size}MiB", "f4", (256 * size, 1024)) for size in (1, 8, 64)),
    _case("thin-face", "f8", (258, 258, 258), s[1:257, 1:257, 1:2]),
    _case("kv-slab", "f2", (32, 8, 1024, 128), s[:, :, 256:512]),
]


def _batch(name, dtype, shape, indices):
    return Job(name, tuple((Block(dtype, shape, index),) * 2 for index in indices), "batch")


def _faces(n):
    inner = (slice(1, n - 1),) * 3
    faces = [(*inner[:axis], slice(at, at + 1), *inner[axis + 1 :]) for axis in range(3) for at in (1, n - 2)]
    return _batch(f"faces-{n}", "f8", (n, n, n), faces)


FEATURES = [
    *SMALL,
    _faces(66),
    _faces(258),
    _case("pages", "f2", (256 * POOL_PER_PAGE, 16384), operation="pages"),
    _case("tiny-pages", "f4", (131072 * POOL_PER_PAGE, 16), operation="pages"),
    *(job for job in COLD_CASES if job.name in ("flat-8MiB", "flat-64MiB")),
    *(
        _case(
            f"fill-{size}",
            dtype,
            (8192, 49152 // size),
            s[1000:5096, 3072 // size : 21504 // size],
            None,
            "fill",
        )
        for size, dtype in ((1, "u1"), (3, "S3"), (4, "f4"), (8, "f8"))
    ),
]


def _random_side(rng, dtype, shape, style):
    """A block of this shape inside a somewhat larger array."""
    whole, index = [], []
    stepped = rng.integers(len(shape))
    for axis, length in enumerate(shape):
        step = {"stepped": 2, "reversed": -1}.get(style, 1) if axis == stepped else 1
        margin = 0 if style == "dense" else int(rng.integers(0, 2 + min(length // 3, 40)))
        if style == "narrow" and axis == len(shape) - 1:
            margin = int(length * rng.integers(1, 8))
        start = int(rng.integers(0, margin + 1))
        whole.append(length * abs(step) + margin)
        stop = start + length * abs(step)
        index.append(
            slice(start, stop, step) if step > 0 else slice(stop - 1, start - 1 if start else None, -1)
        )
    order = tuple(rng.permutation(len(shape)).tolist()) if style == "permuted" else None
    return Block(dtype, tuple(whole), tuple(index), order)


def sweep(seed, count, smallest, largest):
    """Ranks 1 to 6, rows from one item to the whole block, and sizes in even ratios."""
    rng, jobs = np.random.default_rng(seed), []
    while len(jobs) < count:
        dtype = str(rng.choice(["u1", "f2", "f4", "f8"]))
        items = smallest * (largest / smallest) ** (len(jobs) / max(count - 1, 1)) / np.dtype(dtype).itemsize
        shape = [max(1, round(items**share)) for share in rng.dirichlet(np.ones(rng.integers(1, 7)))]
        shape[np.argmax(shape)] = max(1, round(items * max(shape) / math.prod(shape)))
        style = rng.choice(["window", "window", "narrow", "stepped", "reversed", "permuted"])
        sides = [_random_side(rng, dtype, shape, each) for each in (style, rng.choice(["dense", "window"]))]
        if max(side.array_bytes for side in sides) <= max(largest * 1.5, 1 << 30):
            rng.shuffle(sides)
            jobs.append(Job(f"{dtype} {'x'.join(map(str, shape))} {style}", (tuple(sides),)))
    return jobs
