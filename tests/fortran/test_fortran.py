"""Descriptors, allocatables and assignment, and real descriptors from gfortran and flang."""

import ctypes
import itertools
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from blocks import Mirrored, random_views
from gates import opaque_copies
from machine import DEVICES, GPU, OPAQUE_DEVICES, PLACES, needs_gpu

import offload
from offload.fortran import Descriptor, assign, device_descriptor

GRID = np.asfortranarray(np.arange(24, dtype="i4").reshape(4, 6))
KINDS = ["device", "managed", "unified", "pinned"]


def values(descriptor):
    return offload.to_host(descriptor.array).tolist()


def placed(place, array, lower_bounds=None):
    copy = offload.empty(array.shape, array.dtype, order="F", **PLACES[place])
    offload.copy(copy, array)
    return Descriptor(copy, lower_bounds)


@pytest.mark.parametrize("place", ["host", "gpu"])
@pytest.mark.parametrize(
    ("subscripts", "key"),
    [
        ([(-1, 2), (5, 10)], np.s_[:, :]),
        ([(2, -1, -1), (6, 10, 3)], np.s_[::-1, 1::3]),
        ([(2, -2, -3), (5, 11, 5)], np.s_[::-3, ::5]),
        ([0, (None, 6)], np.s_[1, :2]),
        ([None, (99, 7)], np.s_[:, :0]),
        ([(None, None, -1), 5], np.s_[:0, 0]),
        ([2, 10], np.s_[3, 5]),
    ],
)
def test_sections(subscripts, key, place):
    section = placed(place, GRID, (-1, 5)).section(*subscripts)
    assert values(section) == GRID[key].tolist()
    assert (section.lower_bounds, section.upper_bounds) == ((1,) * GRID[key].ndim, GRID[key].shape)


def test_bad_sections_and_bounds():
    grid = Descriptor(GRID, (-1, 5))
    for kind, message, bad_call in [
        (IndexError, "outside the bounds -1:2 of dimension 1", lambda: grid.section((-2, 0), 5)),
        (IndexError, "outside the bounds 5:10 of dimension 2", lambda: grid.section(0, (5, 11, 3))),
        (IndexError, "rank 2", lambda: grid.section(0)),
        (ValueError, "step of dimension 1 is 0", lambda: grid.section((0, 1, 0), 5)),
        (TypeError, "integer", lambda: grid.section((0, 1.0), 5)),
        (ValueError, "must be 2 integers", lambda: Descriptor(GRID, [1])),
        (ValueError, "0 to 15", lambda: Descriptor.allocatable("i4", 16)),
        (ValueError, "kind is 'shared'", lambda: Descriptor.allocatable("i4", 1, kind="shared")),
        (ValueError, "not allocated", lambda: Descriptor.allocatable("i4", 1).section(1)),
        (TypeError, "owns its storage", grid.deallocate),
    ]:
        with pytest.raises(kind, match=message):
            bad_call()


@needs_gpu
def test_a_reversed_section_of_a_tensor_follows_the_current_stream():
    torch = pytest.importorskip("torch")
    tensor, result = torch.zeros(6, device="cuda"), np.zeros(2, "f4")
    section = Descriptor(tensor).section((6, 1, -1)).section((1, 2))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        tensor.fill_(3)
        assign(result, section)
    assert result.tolist() == [3, 3]


def test_sections_of_other_libraries_arrays():
    tensor, numbers = pytest.importorskip("torch").zeros(5), (ctypes.c_float * 3)(1, 2, 3)
    assign(Descriptor(tensor).section((5, 1, -2)), Descriptor(numbers, [0]).section(None))
    assign(Descriptor(tensor).section((2, 4, 2)), 9)
    assert tensor.tolist() == [3, 9, 2, 9, 1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", DEVICES)
def test_the_left_side_is_allocated_and_reallocated(place, kind):
    left = Descriptor.allocatable("i4", 2, DEVICES[place], kind)
    assert (left.is_allocated, left.base_address) == (False, 0)
    assign(left, Descriptor(GRID, (-1, 5)))
    assert (values(left), left.lower_bounds, left.array.strides) == (GRID.tolist(), (-1, 5), GRID.strides)
    assert isinstance(left.array, np.ndarray) == (kind == "pinned" or place == "host")
    address = left.base_address
    assign(left, GRID * 2)
    assert (left.base_address, left.lower_bounds) == (address, (-1, 5))
    assign(left, left.section((2, 1, -1), (6, 7)))
    assert (values(left), left.lower_bounds) == ((2 * GRID[:1:-1, 1:3]).tolist(), (1, 1))
    assign(left, Descriptor(GRID[:0], (7, 7)))
    assert (left.shape, left.lower_bounds, left.base_address != 0) == ((0, 6), (1, 7), True)
    left.deallocate()
    left.allocate((1, 2), (0, 0))
    assign(left, 7)
    assert (values(left), left.upper_bounds) == ([[7, 7]], (0, 1))


def test_device_memory_can_be_made_managed(run_python):
    script = """
        import ctypes, machine, offload
        d = offload.fortran.Descriptor.allocatable("i4", 0, machine.GPU)
        offload.fortran.assign(d, 42)
        print(ctypes.c_int32.from_address(d.base_address).value)
    """
    assert run_python(script, OFFLOAD_DEVICE_IS_MANAGED="1") == "42"


@pytest.mark.parametrize(
    ("dst_place", "src_place"), [("gpu", "host"), ("host", "gpu"), ("gpu", "gpu"), ("opaque", "opaque")]
)
def test_elements_pair_up_in_fortran_order(dst_place, src_place):
    rng, shapes = np.random.default_rng(0), [(24,), (4, 6), (6, 4), (2, 3, 4), (1, 24), (3, 8)]
    for dst_shape, src_shape in itertools.product(shapes, shapes):
        memory, dst, expected = random_views(rng, dst_place, dst_shape, "i4")
        _, src, source = random_views(rng, src_place, src_shape, "i4")
        assign(Descriptor(dst), Descriptor(src))
        expected[...] = source.reshape(dst_shape, order="F")
        memory.check()


def test_a_longer_source_is_cut_only_on_request():
    left, longer = Descriptor.allocatable("i4", 2, GPU), Descriptor(GRID)
    left.allocate((1, 5))
    with pytest.raises(ValueError, match="has 5 elements, but src has 24; pass truncate=True"):
        assign(left, longer, realloc=False)
    assign(left, longer, truncate=True)
    assert values(left) == [[0, 6, 12, 18, 1]]
    assign(left, longer.section((1, 2), None), truncate=True)
    assert values(left) == GRID[:2].tolist()


def test_a_bad_assignment_changes_nothing():
    left, unallocated = Descriptor.allocatable("i4", 2, GPU), Descriptor.allocatable("i4", 2, GPU)
    assign(left, GRID)
    for kind, message, bad_call in [
        (TypeError, "convert one first", lambda: assign(left, GRID[:2].astype("f4"))),
        (ValueError, "counts must be equal", lambda: assign(left, GRID[:1], realloc=False)),
        (ValueError, "counts must be equal", lambda: assign(left, GRID[0])),
        (ValueError, "counts must be equal", lambda: assign(left.section(1, None), GRID[:2], truncate=True)),
        (ValueError, "does not fit", lambda: assign(left, 1.5)),
        (ValueError, "src is not allocated", lambda: assign(left, unallocated)),
        (ValueError, "dst is not allocated", lambda: assign(unallocated, 1)),
        (ValueError, "dst is not allocated", lambda: assign(unallocated, GRID[0])),
        (ValueError, "dst is not allocated", lambda: assign(unallocated, GRID, realloc=False)),
        (ValueError, "already allocated", lambda: left.allocate((1, 1))),
        (TypeError, "neither side is one", lambda: assign(left, GRID, nbytes=96)),
        (TypeError, "does not say what it holds", lambda: assign(left.base_address, 5)),
        (ValueError, "no whole number", lambda: assign(left, GRID.ctypes.data, nbytes=95)),
        (ValueError, "past its allocation", lambda: assign(left.base_address + 4, GRID)),
        (ValueError, "neither in host memory", lambda: assign(left, 4096, nbytes=96)),
        (ValueError, "not in any memory", lambda: assign(0, left)),
    ]:
        with pytest.raises(kind, match=message):
            bad_call()
    assert (values(left), unallocated.is_allocated) == (GRID.tolist(), False)


def test_a_failed_reallocation_keeps_the_old_array():
    left = Descriptor.allocatable("i4", 2, OPAQUE_DEVICES[0])
    assign(left, GRID)
    with opaque_copies(lambda: 1 / 0), pytest.raises(offload.OffloadError):
        assign(left, GRID[:1])
    assert values(left) == GRID.tolist()


@pytest.mark.parametrize(
    ("raw_place", "place"),
    [
        *itertools.product(["host", "pinned", "managed", "gpu"], ["host", "gpu"]),
        ("host-device", "host"),
        ("opaque", "opaque"),
    ],
)
def test_addresses(raw_place, place):
    raw, other, grid = Mirrored(raw_place, 60), Mirrored(place, 64), placed(place, GRID)
    device = PLACES[raw_place]["device"] if raw_place == "opaque" else None
    assign(raw.address + 4, grid.section((4, 1, -1), (1, 6, 2)))
    raw.expected[4:52].view("i4")[:] = GRID[::-1, ::2].ravel("F")
    assign(raw.address, np.int16(7), device=device)
    assign(raw.address + 52, np.float32(1.5), nbytes=8, device=device)
    raw.expected[:2].view("i2")[:], raw.expected[52:].view("f4")[:] = 7, 1.5
    raw.check()

    assign(other.address + 1, raw.address + 2, nbytes=9, device=device)
    assign(other.address, 0, nbytes=0)
    other.expected[1:10] = raw.expected[2:11]
    other.check()

    assign(grid.section((1, 2), None), raw.address + 4, nbytes=48)
    assert values(grid) == [*GRID[::-1, ::2].reshape(2, 6, order="F").tolist(), *GRID[2:].tolist()]
    vector = Descriptor.allocatable("i4", 1, PLACES[place]["device"])
    assign(vector, raw.address + 4, nbytes=8, device=device)
    assert values(vector) == [18, 12]


@pytest.mark.parametrize("place", DEVICES)
def test_the_devices_copy_of_a_descriptor_stays_current(place):
    left = Descriptor.allocatable("i4", 2, DEVICES[place])
    address = device_descriptor(left)

    def fields():
        return offload.to_host(offload.from_pointer(address, 9, "i8", device=DEVICES[place])).tolist()

    assert fields()[0] == 0
    for source, bounds in ((GRID, (-1, 5)), (GRID[:3, :2], (2, 0))):
        assign(left, Descriptor(source, bounds))
        rows, columns = source.shape
        assert fields()[:2] + fields()[3:] == [
            left.base_address,
            4,
            bounds[0],
            rows,
            4,
            bounds[1],
            columns,
            4 * rows,
        ]
    if place in ("host", "gpu"):
        on_host = np.array(fields())
        assert values(Descriptor.from_cfi(on_host.ctypes.data)) == GRID[:3, :2].tolist()
    left.deallocate()
    assert (fields()[0], device_descriptor(left)) == (0, address)


def test_broken_descriptors():
    def read(version=20240719, rank=1, extent=3, **options):
        double, other = 28, 0
        packed = struct.pack(
            "QQiBbBxqqq", numbers[2:].ctypes.data, 8, version, rank, double, other, -4, extent, -8
        )
        return Descriptor.from_cfi(np.frombuffer(packed, "u1").ctypes.data, **options)

    numbers = np.arange(3.0)
    assert (values(read()), read().lower_bounds) == ([2, 1, 0], (-4,))
    for change, message in [
        ({"version": 7}, "version is 7"),
        ({"rank": 16}, "rank is 16"),
        ({"extent": -1}, "assumed-size"),
        ({"dtype": "f4"}, "8 bytes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            read(**change)
    with pytest.raises(ValueError, match="not in host memory"):
        Descriptor.from_cfi(0)
    with pytest.raises(ValueError, match="counts must be equal"):
        assign(read(), np.zeros(2))


@pytest.fixture(scope="module", params=["gfortran", "flang"])
def fortran(request, tmp_path_factory):
    """Debian puts the release into the name of its flang."""
    names = [request.param, *(f"{request.param}-{release}" for release in range(30, 19, -1))]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if not compiler:
        pytest.skip(f"{request.param} is not installed, so there is nothing to make real descriptors with")
    directory = tmp_path_factory.mktemp("fortran")
    source = Path(__file__).with_name("sections.f90")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", "sections.so"], cwd=directory, check=True)
    return ctypes.CDLL(directory / "sections.so")


def callback(function):
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda address: function(Descriptor.from_cfi(address)))


@pytest.mark.parametrize("place", DEVICES)
def test_a_compilers_section_goes_to_a_device_and_back(fortran, place):
    there, seen = Descriptor.allocatable("f8", 2, DEVICES[place]), []

    def reverse(section):
        seen.append(section.is_allocated)
        if section.is_allocated:
            assign(there, section)
            assign(section, there.section((-2, -5, -1), (6, 3, -1)))

    assert fortran.pass_section(callback(reverse)) == 0
    assert (seen, there.lower_bounds) == ([True, False], (-5, 3))
    assert values(there.section(None, 3)) == [706, 406, 106, -194]


def test_a_compilers_types(fortran):
    seen = []
    fortran.pass_types(callback(lambda each: seen.append((each.dtype.str[1:], values(each)))))
    assert seen == [
        ("i2", [3, 1]),
        ("i2", []),
        ("c8", 1 + 2j),
        ("b1", [True, False]),
        ("S3", [b"abc", b"def"]),
        ("V8", [struct.pack("if", 1, 2)]),
    ]


def test_a_compilers_kinds(fortran):
    seen = []
    fortran.pass_kinds(callback(lambda each: seen.append((each.dtype.str[1:], values(each)))))
    assert seen == [
        *((kind, [-1, 2]) for kind in ("i1", "i4", "i8", "f4", "f8", "c16")),
        ("i4", [1, 0]),
        ("U2", ["ab", "cd"]),
    ]


def test_a_compilers_long_doubles_are_plain_bytes(fortran):
    seen = []
    fortran.pass_long_doubles(callback(lambda each: seen.append((each.dtype.str[1:], each.shape))))
    size = np.dtype(np.longdouble).itemsize
    assert seen == [(f"V{size}", (3, 2)), (f"V{2 * size}", (3, 2))]


def test_a_compilers_highest_rank_and_assumed_size(fortran):
    seen = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def read(address):
        try:
            each = Descriptor.from_cfi(address)
            seen.append((each.lower_bounds, each.shape, offload.to_host(each.array).ravel("F").tolist()))
        except ValueError as error:
            seen.append(str(error))

    fortran.pass_shapes(read)
    assert seen[0] == ((0,) * 15, (2, *[1] * 13, 3), [3, 1, 6, 4, 9, 7])
    assert "assumed-size" in seen[1]


def test_a_compilers_empty_allocatable(fortran):
    seen = []
    fortran.pass_empty(callback(lambda each: seen.append((each.is_allocated, each.shape))))
    assert seen == [(True, (0,))]


@pytest.mark.parametrize("fortran", ["gfortran"], indirect=True)
def test_a_device_descriptor_is_what_gfortran_writes(fortran):
    def after_the_address(address):
        return ctypes.string_at(address + 8, 16 + 2 * 24)

    theirs = []
    fortran.pass_long_doubles(
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda at: theirs.append(after_the_address(at)))
    )
    for dtype, expected in zip((np.longdouble, np.clongdouble), theirs, strict=True):
        ours = Descriptor(offload.empty((3, 2), dtype, device=DEVICES["host-device"], order="F"), (-1, 4))
        assert after_the_address(device_descriptor(ours)) == expected


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("S4", b"ab", b"ab  "),
        ("S2", np.bytes_(b""), b"  "),
        ("U3", "é", "é  "),
        ("S3,i4", (b"a", 1), (b"a  ", 1)),
    ],
)
def test_a_short_string_is_padded_with_blanks(dtype, value, expected):
    words = Descriptor(offload.empty(2, dtype, device=GPU))
    assign(words, value)
    assert values(words) == [expected] * 2
