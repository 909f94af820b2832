"""numba's counted references, which it calls MemInfos. None of this needs the GIL."""

import ctypes

from .cpython import Py_DecRef, Py_IncRef, PyGILState_Ensure, PyGILState_Release
from .functions import address_of, compiled, helper
from .instructions import call
from .numba_internals import runtime_helpers
from .signatures import Object, call_c
from .structs import Struct, static


class _Functions(Struct):
    """The start of NRT_api_functions, in numba's nrt_external.h."""

    allocate: int
    allocate_external: int
    manage_memory: int
    acquire: int
    release: int


_NRT = static(_Functions)
ctypes.memmove(address_of(_NRT), call_c(runtime_helpers["get_api"], ()), ctypes.sizeof(_NRT))


@helper
def acquire(meminfo: int) -> None:
    call(_NRT.acquire, meminfo)


@helper
def release(meminfo: int) -> None:
    """The last one may take the GIL and run Python, so the caller must hold no mutex."""
    call(_NRT.release, meminfo)


@compiled
def _drop_object(instance: Object) -> None:
    thread = PyGILState_Ensure()
    Py_DecRef(instance)
    PyGILState_Release(thread)


@helper
def meminfo_for(instance: Object) -> int:
    """A new one, whose data is the object, and which keeps that alive; or 0. The caller holds the GIL."""
    meminfo = call(_NRT.manage_memory, instance, address_of(_drop_object))
    if meminfo:
        Py_IncRef(instance)
    return meminfo
