"""What we export and import, held against the specifications of DLPack and the CUDA array interface."""

import collections
import ctypes
import struct
import weakref

import ml_dtypes
import numpy as np
import pytest
from exporters import Exporter, by_dlpack
from machine import GPU, HOST_DEVICES

import offload
from offload.interop.dlpack import capsule_pointer

# DLManagedTensorVersioned, as dlpack.h lays it out.
_LAYOUT = struct.Struct("IIPPQ PiiiBBHPPQ")
Managed = collections.namedtuple(
    "Managed",
    "major minor manager deleter flags data device_type device_id ndim code bits lanes shape strides offset",
)
CPU, CUDA, READ_ONLY, IS_COPIED = 1, 2, 1, 2
GRID = np.arange(24, dtype="i2").reshape(4, 6)


def _memory_of(capsule):
    return (ctypes.c_char * _LAYOUT.size).from_address(capsule_pointer(capsule, b"dltensor_versioned"))


def exported(array, **options):
    capsule = array.__dlpack__(max_version=(1, 1), **options)
    fields = Managed._make(_LAYOUT.unpack(_memory_of(capsule)))
    shape, strides = ((ctypes.c_int64 * fields.ndim).from_address(each)[:] for each in fields[-3:-1])
    return fields._replace(shape=shape, strides=strides)


class Producer:
    """NumPy's capsule with some fields changed."""

    def __init__(self, array, **changes):
        self.array, self.changes, self.__dlpack_device__ = array, changes, array.__dlpack_device__

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        fields = Managed._make(_LAYOUT.unpack(_memory_of(capsule)))
        _LAYOUT.pack_into(_memory_of(capsule), 0, *fields._replace(**self.changes))
        return capsule


def test_an_exported_tensor_counts_strides_in_items():
    view = offload.to_device(GRID, device=GPU)[1:, ::-2]
    fields = exported(view)
    assert (fields.major, fields.flags, fields.data + fields.offset) == (1, 0, view.ptr)
    assert (fields.device_type, fields.device_id) == view.__dlpack_device__() == (CUDA, 0)
    assert (fields.shape, fields.strides, fields.lanes) == ([3, 3], [6, -2], 1)
    assert exported(view[:0]).data == 0


@pytest.mark.parametrize(
    ("dtype", "code", "bits"),
    [
        ("i1", 0, 8),
        ("u8", 1, 64),
        ("f2", 2, 16),
        (ml_dtypes.bfloat16, 4, 16),
        ("c16", 5, 128),
        ("?", 6, 8),
        (ml_dtypes.float8_e4m3fn, 10, 8),
        (ml_dtypes.float8_e5m2, 12, 8),
    ],
)
def test_type_codes(dtype, code, bits):
    fields = exported(offload.empty(2, dtype, device=GPU))
    assert (fields.code, fields.bits, fields.minor) == (code, bits, 1)


def test_a_copy_is_flagged_and_made_only_if_allowed():
    array = offload.to_device(GRID, device=GPU)
    assert exported(array, copy=False).data == exported(array, dl_device=(CUDA, 0)).data == array.ptr
    for options, device_type in (({"copy": True}, CUDA), ({"dl_device": (CPU, 0)}, CPU)):
        fields = exported(array, **options)
        assert (fields.flags, fields.device_type) == (IS_COPIED, device_type)
        assert fields.data != array.ptr
    for options in (
        {"dl_device": (CPU, 0), "copy": False},
        {"dl_device": (10, 0)},
        {"dl_device": (CPU, 0), "stream": 1},
    ):
        with pytest.raises(BufferError):
            array.__dlpack__(**options)


@pytest.mark.parametrize(("dtype", "strides"), [(">i2", None), ("g", None), ("u1,u1", None), ("i2", (3,))])
def test_what_dlpack_cannot_describe_is_a_buffer_error(dtype, strides):
    memory = offload.empty(64, "u1", device=GPU)
    with pytest.raises(BufferError):
        offload.from_pointer(memory.ptr, 4, dtype, strides=strides, device=GPU).__dlpack__()


def test_a_consumer_that_names_no_version_gets_the_old_capsule():
    capsule = offload.to_device(GRID, device=HOST_DEVICES[0]).__dlpack__()
    assert capsule_pointer(capsule, b"dltensor")


def test_an_import_reads_offsets_and_missing_strides():
    shifted = Producer(GRID, data=GRID.ctypes.data - 256, offset=256, strides=0)
    assert np.array_equal(offload.to_host(shifted), GRID)
    assert offload.to_host(Producer(GRID[1, 1, ...], shape=0, strides=0)) == 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"major": 2}, "version 2"),
        ({"lanes": 4}, "4 x 16 bits"),
        ({"code": 17, "bits": 4}, "type code 17"),
        ({"flags": READ_ONLY}, "read-only"),
        ({"flags": IS_COPIED}, "read-only"),
        ({"data": 0}, "null address"),
    ],
)
def test_an_import_that_cannot_be_written_is_refused(changes, message):
    array = GRID.copy()
    with pytest.raises((TypeError, ValueError), match=message):
        offload.fill(Producer(array, **changes), 0)
    assert np.array_equal(array, GRID)


def test_an_import_is_released_and_names_the_default_stream():
    array, streams = offload.to_device(GRID, device=GPU), []
    producer, host = by_dlpack(array), GRID.copy()
    producer.__dlpack__ = lambda stream, **options: streams.append(stream) or array.__dlpack__(**options)
    offload.copy(by_dlpack(host), producer)
    reference = weakref.ref(host)
    del host
    assert (streams, reference()) == ([1], None)


def test_the_cuda_array_interface_that_we_export():
    array = offload.to_device(GRID, device=GPU)
    common = {"version": 3, "typestr": "<i2", "descr": [("", "<i2")], "stream": None}
    for view, data, strides in (
        (array, array.ptr, None),
        (array.T[::-1], array.ptr + 10, (-2, 12)),
        (array[:0], 0, None),
    ):
        assert view.__cuda_array_interface__ == common | {
            "shape": view.shape,
            "strides": strides,
            "data": (data, False),
        }


@pytest.mark.parametrize(
    "optional", [{}, {"strides": None, "mask": None, "stream": None}, {"stream": 1}, {"stream": 2}]
)
@pytest.mark.parametrize("version", range(4))
def test_an_interface_needs_only_its_required_keys(version, optional):
    producer = Exporter(offload.to_device(GRID, device=GPU))
    required = {"shape": (4, 6), "typestr": "<i2", "data": (producer.array.ptr, True), "version": version}
    producer.__cuda_array_interface__ = required | optional
    assert np.array_equal(offload.to_host(producer), GRID)
