"""Calls that would seem to succeed, and leave the wrong values or none."""

import ctypes
import datetime
import sys

import ml_dtypes
import numpy as np
import pytest
from machine import DEVICES, GPU, needs_gpu

import offload
from offload.fortran import assign
from offload.native.cpython import TEMPORARY_REFERENCES

ROWS = np.ones((2, 3))
can_tell_temporaries = pytest.mark.skipif(sys.version_info >= (3, 14), reason="calls borrow their arguments")
# Each calls the public function with the result of `make()`, as a user's expression would.
WRITERS = {
    "copy": lambda make: offload.copy(make(), ROWS),
    "fill": lambda make: offload.fill(make(), 1),
    "copy_indexed": lambda make: offload.copy_indexed(make(), ROWS, dst_index=[1, 0]),
    "assign": lambda make: assign(make(), ROWS),
    "queued copy": lambda make: offload.Queue(-1).copy(make(), ROWS).wait(),
    "queued fill": lambda make: offload.Queue(-1).fill(make(), 1).wait(),
    "queued copy_indexed": lambda make: offload.Queue(-1).copy_indexed(make(), ROWS).wait(),
    "fill2d": lambda make: offload.Queue(-1).fill2d(make(), 3, 1, 3, 2).wait(),
    "copy2d": lambda make: (
        offload.Queue(-1).copy2d(src=ROWS, src_pitch=3, dst=make(), dst_pitch=3, width=3, height=2).wait()
    ),
}


@pytest.fixture(params=["numpy", "torch", pytest.param("cupy", marks=needs_gpu)])
def grid(request):
    library = pytest.importorskip(request.param)
    return library.zeros((4, 3), dtype=library.float64)


@can_tell_temporaries
@pytest.mark.parametrize("writer", WRITERS)
def test_a_destination_that_nobody_can_see_is_refused(writer, grid):
    assert TEMPORARY_REFERENCES
    offload.to_host(grid)
    for make in (lambda: grid[[0, 2]], lambda: grid[:2] + 0):
        with pytest.raises(ValueError, match="temporary copy"):
            WRITERS[writer](make)


@can_tell_temporaries
def test_so_is_a_view_of_one():
    grid = np.zeros((2, 5))
    for make in (lambda: grid[:, [0, 2, 4]], lambda: grid.T.reshape(-1)[:6].reshape(2, 3)):
        with pytest.raises(ValueError, match="temporary copy"):
            offload.copy(make(), ROWS)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_temporary_view_of_a_named_array_is_written(writer, grid):
    WRITERS[writer](lambda: grid[1:3])
    assert offload.to_host(grid).sum() == 6


def test_memory_that_others_can_see_is_written_however_it_was_wrapped(tmp_path):
    torch = pytest.importorskip("torch")
    tensor, array, raw = torch.zeros(2, 3, dtype=torch.float64), np.zeros((2, 3)), bytearray(48)
    storage = torch.zeros(6, dtype=torch.float64).untyped_storage()
    for make in (
        tensor.detach,
        lambda: tensor.data,
        tensor.numpy,
        lambda: torch.from_numpy(array),
        lambda: torch.empty(0, dtype=torch.float64).set_(storage, 0, (2, 3)),
        lambda: torch.zeros(2, 3, dtype=torch.float64).share_memory_(),
        lambda: np.frombuffer(raw).reshape(2, 3),
        lambda: np.memmap(tmp_path / "file", "f8", "w+", shape=(2, 3)),
    ):
        offload.copy(make(), ROWS)
    assert tensor.all() and array.all() and any(raw) and np.fromfile(tmp_path / "file").all()


def test_other_faults_are_reported_first():
    with pytest.raises(TypeError, match="needs casting"):
        offload.copy(np.zeros(3, "f4"), np.zeros(3))
    with pytest.raises(ValueError, match="broadcast"):
        offload.Queue(-1).copy(np.zeros(3), np.zeros(4))


UNFIT = [
    *((value, "float8_e4m3fn") for value in (1000, -465.0, np.inf, "1", 1j)),
    (1e5, "float8_e5m2"),
    (-1, "float8_e8m0fnu"),
    (3.4e38, "bfloat16"),
    ([1, 1e39], "bfloat16"),
    *((value, "int4") for value in (8, 1.5)),
    (7.5, "float4_e2m1fn"),
]


@pytest.mark.parametrize(("value", "name"), UNFIT)
def test_a_narrow_type_refuses_what_it_cannot_hold(value, name):
    array = np.ones(2, getattr(ml_dtypes, name))
    with pytest.raises((TypeError, ValueError), match="does not fit"):
        offload.fill(array, value)
    assert (array.astype(float) == 1).all()


def test_it_rounds_the_rest_with_or_without_ml_dtypes(monkeypatch):
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(2, dtype=torch.float8_e4m3fn)
    for _ in range(2):
        for value, rounded in ((np.float64(460), 448), (np.float64(0.3), 0.3125), (np.float64(1e-9), 0)):
            offload.fill(tensor, value)
            assert tensor.float().tolist() == [rounded] * 2
        offload.fill(tensor, np.float64("nan"))
        assert tensor.float().isnan().all()
        with pytest.raises(ValueError, match="does not fit"):
            offload.fill(tensor, np.float64(1000))
        monkeypatch.delitem(sys.modules, "ml_dtypes", raising=False)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ("3000-01-01", "M8[ns]"),
        ("3000-01-01T00:00:00.000000000", "M8[ns]"),
        (b"1000-01-01", "M8[ns]"),
        (np.datetime64("3000-01-01"), "M8[ns]"),
        (datetime.datetime(3000, 1, 1), "M8[ns]"),
        (datetime.date(3000, 1, 1), "M8[ns]"),
        ("2020-01-01T12", "M8[D]"),
        (np.timedelta64(400_000, "D"), "m8[ns]"),
        (datetime.timedelta(days=400_000), "m8[ns]"),
        (datetime.timedelta(hours=1), "m8[D]"),
        (("3000-01-01",), [("when", "M8[ns]")]),
    ],
)
def test_a_time_that_the_unit_cannot_hold_is_refused(value, dtype):
    array = np.zeros(2, dtype)
    with pytest.raises(ValueError, match="does not fit"):
        offload.fill(array, value)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *(
            (value, "M8[ns]")
            for value in ("2020-01-01", "NaT", None, 5, datetime.datetime(2020, 1, 1, 0, 0, 1))
        ),
        *((value, "M8[D]") for value in ("2020", "2020-01-01T00", np.datetime64("3000-01"))),
        *((value, "m8[s]") for value in (5, "5", datetime.timedelta(days=1), np.timedelta64("NaT", "D"))),
    ],
)
def test_any_other_time_is_taken(value, dtype):
    array = np.zeros(2, dtype)
    offload.fill(array, value)
    assert np.array_equal(array, np.array([value] * 2, dtype), equal_nan=True)


@pytest.mark.parametrize(
    "wrap",
    [
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int64,
        lambda address: ctypes.cast(address, ctypes.POINTER(ctypes.c_double)),
        lambda address: ctypes.byref(ctypes.c_char.from_address(address)),
    ],
)
def test_ctypes_pointers_are_addresses(wrap):
    src, result, address = np.arange(4), np.zeros(4, int), offload.omp_target_alloc(32, GPU)
    there, here = wrap(address), wrap(result.ctypes.data)
    assert offload.omp_target_memcpy(there, wrap(src.ctypes.data), 32, 0, 0, GPU, -1) == 0
    assert offload.to_host(offload.from_pointer(there, 4, int, device=GPU)).tolist() == [0, 1, 2, 3]
    offload.Queue(GPU).memcpy2d(here, 16, there, 16, 8, 2).wait()
    assert result.tolist() == [0, 0, 2, 0]
    assign(here, src[::-1], device=GPU)
    assert result.tolist() == [3, 2, 1, 0]
    assert offload.depobj("in", there).addresses.start == address
    offload.omp_target_free(there, GPU)
    assert offload.omp_target_memset(address, 0, 1, GPU) == 0


class Masked(np.ndarray):
    """As astropy's, which is no subclass of NumPy's."""

    mask = property(lambda self: np.ones(self.shape, bool))


class Quantity(np.ndarray):
    def __array_finalize__(self, parent):
        self.unit = getattr(parent, "unit", None)


def quantity(values, unit):
    array = np.array(values, float).view(Quantity)
    array.unit = unit
    return array


def test_any_masked_array_is_refused():
    plain, masked = np.zeros(2, int), np.zeros(2, int).view(Masked)
    for call in (
        lambda: offload.copy(plain, masked),
        lambda: offload.copy(masked, plain),
        lambda: offload.fill(plain, masked),
        lambda: offload.copy_indexed(plain, plain, src_index=masked),
    ):
        with pytest.raises(TypeError, match="mask"):
            call()


def test_units_must_agree_where_both_sides_have_one():
    metres, kilometres = quantity([0, 0], "m"), quantity([1, 2], "km")
    for write in (
        offload.copy,
        offload.fill,
        offload.copy_indexed,
        offload.Queue(-1).copy,
        assign,
        offload.explain,
    ):
        with pytest.raises(TypeError, match="dst is in m but src is in km"):
            write(metres, kilometres)
    with pytest.raises(TypeError, match="in km"):
        offload.plan([(metres, kilometres)])
    assert not metres.any()
    offload.copy(metres, offload.to_device(quantity([3, 4], "m")))
    offload.copy(metres[:1], quantity([5], "m"))
    assert metres.tolist() == [5, 4]
    records = np.rec.array([(1, 2), (3, 4)], names="unit,mask")
    offload.copy(records[:1], records[1:])
    assert records.tolist() == [(3, 4)] * 2


@pytest.mark.parametrize("place", ["gpu", "host-device"])
def test_a_stand_in_device_refuses_what_a_gpu_does(place):
    array = offload.to_device(np.arange(3), device=DEVICES[place])
    for call in (np.asarray, np.sum):
        with pytest.raises(TypeError, match="to_host"):
            call(array)


@can_tell_temporaries
def test_the_very_first_copy_is_refused_too(run_python):
    script = """
        import numpy as np, offload
        try:
            offload.copy(np.zeros(3)[[0, 2]], np.ones(2))
        except ValueError as error:
            print(error)
    """
    assert "temporary copy" in run_python(script)
