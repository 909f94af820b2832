"""What a conversion must give, by NumPy and ml_dtypes; and the values on which conversions go wrong."""

import functools
import warnings

import ml_dtypes
import numpy as np

SMALL_FLOATS = [
    np.dtype(each) for each in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16, "f2")
]
TYPES = [
    *map(np.dtype, ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8", "c8", "c16"]),
    *SMALL_FLOATS,
]


def is_float(dtype):
    return "float" in dtype.name


def astype(values, dtype):
    """But floats saturate as integers, and NaN gives 0."""
    dtype, values = np.dtype(dtype), values.astype(values.dtype.newbyteorder("="))
    with warnings.catch_warnings(action="ignore"):
        if values.dtype.kind == "b":
            values = values.view("u1") != 0
        if values.dtype in SMALL_FLOATS and dtype.name != values.dtype.name:
            values = values.astype("f4")  # it is exact, and ml_dtypes lacks some direct casts
        if dtype.kind not in "iu" or values.dtype.kind not in "fc":
            return values.astype(dtype.newbyteorder("=")).astype(dtype)
        real, limits = np.nan_to_num(values.real.astype("f8"), posinf=np.inf, neginf=-np.inf), np.iinfo(dtype)
        is_high, is_low = real >= float(limits.max + 1), real < limits.min
        result = np.where(is_high | is_low, 0, real).astype(dtype)
        result[is_high], result[is_low] = limits.max, limits.min
        return result


def assert_same_bits(actual, expected, given=None):
    """NaN's payload aside."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    native = actual.dtype.newbyteorder("=")
    part = np.dtype(f"f{native.itemsize // 2}") if native.kind == "c" else native
    ours, theirs = (np.ravel(each.astype(native)).view(part) for each in (actual, expected))
    with np.errstate(invalid="ignore"):
        is_wrong = (ours.view(f"u{part.itemsize}") != theirs.view(f"u{part.itemsize}")) & ~(
            (ours != ours) & (theirs != theirs)
        )
    wrong = np.flatnonzero(is_wrong)[:4]
    sources = None if given is None else np.ravel(given)[wrong * part.itemsize // native.itemsize]
    assert not len(wrong), f"{sources!r} gave {ours[wrong]}, not {theirs[wrong]}, at {wrong}"


def _with_neighbours(values):
    return np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])


@functools.cache
def _edge_floats():
    """Each small float's ties, subnormals and limits; and those of float32 and of the integers."""
    edges = [
        2.0 ** np.arange(-152, 130),
        2.0 ** np.arange(66) - 1,
        2.0 ** np.arange(53) - 0.5,
        [0, np.inf, np.nan],
    ]
    for dtype in [*SMALL_FLOATS, np.dtype("f4")]:
        top = int(np.array(ml_dtypes.finfo(dtype).max, dtype).view(f"u{dtype.itemsize}"))
        codes = np.unique([*range(40), *range(top - 9, top + 1), *range(0, top, top // 127 | 1)])
        numbers, lower = (
            each.astype(f"u{dtype.itemsize}").view(dtype).astype("f8")
            for each in (codes, np.maximum(codes, 1) - 1)
        )
        edges += [numbers, (numbers + lower) / 2, numbers + (numbers - lower) / 2]
    return np.concatenate([*edges, [5e-324, 1e300]])


@functools.cache
def edge_values(dtype):
    if dtype.itemsize == 1:
        return np.arange(256, dtype="u1").view(dtype)
    if dtype.kind in "iu":
        # At each size: powers of two, and the ties of every float's precision.
        powers = [
            (1 << high) + (odd << high - bits + 1) + (1 << high - bits)
            for high in range(64)
            for bits in (3, 4, 8, 11, 24, 53)
            if bits <= high
            for odd in (0, 1)
        ]
        near = [
            sign * (each + step)
            for each in [*powers, *(1 << n for n in range(65)), 65520]
            for step in (-1, 0, 1)
            for sign in (1, -1)
        ]
        return np.array([each for each in near if np.iinfo(dtype).min <= each <= np.iinfo(dtype).max], dtype)
    if dtype.kind == "c":
        parts = edge_values(np.dtype(f"f{dtype.itemsize // 2}"))
        return (
            np.stack([[*parts, 0, 0, -0.0], [*parts[::-1], 1, np.nan, -0.0]], 1)
            .astype(parts.dtype)
            .ravel()
            .view(dtype)
        )
    with np.errstate(all="ignore"):
        values = _edge_floats().astype(dtype)
        values = _with_neighbours(values) if dtype.itemsize > 2 else values
        return np.concatenate([values, -values])
