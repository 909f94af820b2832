"""Our declarations of the driver's interface, held against NVIDIA's own bindings."""

import ctypes
import inspect
import operator
import re
from pathlib import Path

import pytest

from offload.native import HalfWord, Int32, Word
from offload_plugins.nvptx import driver
from offload_plugins.nvptx.driver import CUDA_MEMCPY2D, CUDA_MEMCPY3D


def test_constants_match_cuda_bindings():
    bindings = pytest.importorskip("cuda.bindings.driver")
    theirs = {name: getattr(bindings, name) for name in dir(bindings) if name.startswith("CU_")}
    for enumeration in vars(bindings).values():
        theirs |= getattr(enumeration, "__members__", {}) if isinstance(enumeration, type) else {}
    ours = {
        name: value
        for name, value in vars(driver).items()
        if name.startswith("CU") and isinstance(value, int)
    }
    assert ours == {name: int(theirs[name]) for name in ours}


_SIDE_FIELDS = {"XInBytes": "x", "Y": "y", "MemoryType": "memory_type", "Host": "host", "Device": "device"}
_SIDE_FIELDS |= {"Array": "array", "Pitch": "pitch", "Z": "z", "LOD": "level_of_detail", "Height": "height"}


@pytest.mark.parametrize(("struct", "size"), [(CUDA_MEMCPY2D, 128), (CUDA_MEMCPY3D, 200)])
def test_structs_match_cuda_bindings(struct, size):
    bindings = pytest.importorskip("cuda.bindings.driver")
    paths = {
        side + theirs: f"{side}.{ours}" for side in ("src", "dst") for theirs, ours in _SIDE_FIELDS.items()
    }
    paths |= {"WidthInBytes": "width", "Height": "height", "Depth": "depth"}
    assert ctypes.sizeof(struct) == size
    for name in paths.keys() & dir(getattr(bindings, struct.__name__)):
        reference = getattr(bindings, struct.__name__)()
        value = bindings.CUmemorytype(2) if "MemoryType" in name else 2**40 + 7
        setattr(reference, name, value)
        ours = struct.from_buffer_copy(ctypes.string_at(reference.getPtr(), size))
        assert operator.attrgetter(paths[name])(ours) == int(value), name


def test_every_entry_point_is_in_cuda_bindings():
    bindings = pytest.importorskip("cuda.bindings.driver")
    assert {symbol.removesuffix("_v2") for symbol in driver.TABLE.addresses} <= set(dir(bindings))


_C_INTS = ("int", "unsigned int", "CUdevice", "CUresult", "CUpointer_attribute", "CUstreamCaptureStatus")
_C_INTS += ("CUstreamCaptureMode", "CUmemPool_attribute", "unsigned char")  # C widens the last to an int
# The bindings declare only the newest version. Ours is the one that every driver has.
_OLDER_VERSIONS = {
    "cuCtxCreate": "CUcontext* pctx, unsigned int flags, CUdevice dev",
    "cuMemcpyBatchAsync": "CUdeviceptr* dsts, CUdeviceptr* srcs, size_t* sizes, size_t count, "
    "CUmemcpyAttributes* attrs, size_t* attrsIdxs, size_t numAttrs, size_t* failIdx, CUstream hStream",
    "cuStreamGetCaptureInfo": "CUstream hStream, CUstreamCaptureStatus* status, cuuint64_t* id, "
    "CUgraph* graph, const CUgraphNode** dependencies, size_t* numDependencies",
}


def annotations_for(c_type):
    """Those that we may give a parameter of this type. Any pointer may be a plain address."""
    pointee = c_type.removeprefix("const ").removesuffix("*")
    if not c_type.endswith("*"):
        return [Int32] if c_type in _C_INTS else [int]
    if pointee in ("void", "char"):
        return [int]
    return [int, getattr(driver, pointee, HalfWord if pointee in _C_INTS else Word)]


@pytest.mark.parametrize("symbol", driver.TABLE.addresses)
def test_prototypes_match_cuda_bindings(symbol):
    bindings, name = pytest.importorskip("cuda.bindings.driver"), symbol.removesuffix("_v2")
    declarations = Path(bindings.__file__).with_name("cydriver.pxd").read_text()
    listed = _OLDER_VERSIONS.get(name) or re.search(rf"cdef CUresult {name}\((.*)\) ", declarations)[1]
    c_types = [each.rpartition(" ")[0] for each in listed.split(", ") if each]
    ours = [each.annotation for each in inspect.signature(getattr(driver, name)).parameters.values()]
    assert len(ours) == len(c_types)
    assert [
        c_type for c_type, own in zip(c_types, ours, strict=True) if own not in annotations_for(c_type)
    ] == []
