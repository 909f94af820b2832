"""Every pair of types gives `astype`'s bits."""

import itertools

import numpy as np
import pytest
from astype import SMALL_FLOATS, TYPES, assert_same_bits, astype, edge_values, is_float
from machine import FAKE, PLACES

import offload
from offload.conversion.formats import CASTINGS


def converted(values, dtype, place):
    src, dst = (offload.empty(values.shape, each, **PLACES[place]) for each in (values.dtype, dtype))
    offload.copy(src, values)
    offload.copy(dst, src, casting="unsafe")
    return offload.to_host(dst)


def check(values, dtype, place):
    if values.dtype != dtype:
        assert_same_bits(converted(values, dtype, place), astype(values, dtype), values)


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize("src", TYPES, ids=str)
def test_edge_values(src, place):
    values = edge_values(src)
    for dst in TYPES:
        # A GPU takes a word of items at a time, but only from rows that have whole words.
        check(np.resize(values, -(-len(values) // 16) * 16), dst, place)
        check(np.resize(values, len(values) | 1), dst, place)


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize("dtype", [each for each in TYPES if each.itemsize > 1], ids=str)
def test_the_other_byte_order(dtype, place):
    swapped = dtype.newbyteorder()
    others = [np.dtype("f4" if dtype != "f4" else "i2")] if FAKE else TYPES
    for other in [dtype, *others]:
        check(edge_values(dtype).astype(swapped), other, place)
        check(edge_values(other), swapped, place)
    check(edge_values(dtype).astype(swapped), np.dtype(">c8"), place)


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize("small", SMALL_FLOATS, ids=str)
def test_every_small_float_and_every_tie_between_two(small, place):
    values = np.arange(256**small.itemsize).astype(f"u{small.itemsize}").view(small)
    check(values, np.dtype("f4"), place)
    with np.errstate(invalid="ignore"):
        exact = values.astype("f8")
        ties = (exact[1:] + exact[:-1]) / 2
    for wide in ("f4", "f8"):
        around = [np.nextafter(ties.astype(wide), end) for end in (-np.inf, np.inf)]
        check(np.concatenate([ties.astype(wide), *around]), small, place)


def test_floats_saturate_as_integers():
    values = np.array([np.nan, -np.inf, -129.0, -0.9, 127.9, 255.9, 1e30])
    assert offload.to_host(values, dtype="i1").tolist() == [0, -128, -128, 0, 127, 127, 127]
    assert offload.to_host(values, dtype="u1").tolist() == [0, 0, 0, 0, 127, 255, 255]
    assert offload.to_host(values, dtype="u8").tolist() == [0, 0, 0, 0, 127, 255, 2**64 - 1]


def test_a_processor_without_half_floats(run_python):
    script = """
        import numpy as np, offload
        from astype import assert_same_bits, astype, edge_values
        from offload.conversion.table import FORMATS, conversion_for
        from offload.transfer.layouts import Conversion
        from offload.native.signatures import call_c
        for dst, src in [("float16", "float32"), ("float32", "float16"), ("float16", "float64")]:
            values = edge_values(np.dtype(src))
            result = np.empty(len(values), dst)
            loop = Conversion.from_address(conversion_for(FORMATS[dst], FORMATS[src])).loop
            call_c(loop, (result.ctypes.data, values.ctypes.data, len(values), 0, 0))
            assert_same_bits(result, astype(values, dst))
    """
    assert run_python(script, NUMBA_CPU_NAME="generic") == ""


def is_allowed(dst, src, casting):
    try:
        offload.explain(np.empty(1, dst), np.empty(1, src), casting=casting)
    except TypeError:
        return False
    return True


def test_exact_allows_just_what_changes_no_value():
    for dst, src in itertools.product(TYPES, repeat=2):
        values = astype(edge_values(src), src)
        with np.errstate(invalid="ignore"):
            there, here = (
                each.astype("G" if each.dtype not in SMALL_FLOATS else "f8")
                for each in (astype(values, dst), values)
            )
            is_kept = ((there == here) | (there != there) & (here != here)).all()
        assert is_allowed(dst, src, "exact") == is_kept, (dst, src)


@pytest.mark.parametrize("casting", sorted({*CASTINGS} - {"exact"}))
def test_the_other_castings_are_numpys(casting):
    types = [each for each in TYPES if each.isbuiltin == 1] + [np.dtype(">f4"), np.dtype(">i8")]
    for dst, src in itertools.product(types, repeat=2):
        assert is_allowed(dst, src, casting) == np.can_cast(src, dst, casting), (dst, src)


def test_same_kind_covers_all_floats():
    for dst, src in itertools.product(filter(is_float, TYPES), repeat=2):
        assert is_allowed(dst, src, "same_kind")
