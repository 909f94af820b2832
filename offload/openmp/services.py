"""The routines that are set-up rather than copying."""

import operator
from typing import Any

from ..core.errors import exception_for, recording_failure, report_as
from ..device import allocation, registry
from ..inflight import reaper
from ..interop import readers
from ..native import Word, users_callback
from .from_python import must_raise


def _allocate(size: Any, device_num: Any) -> int:
    registry.target(operator.index(device_num))
    if operator.index(size) < 0:
        raise ValueError(f"the size is {size}, but must be at least 0")
    return allocation.allocate(device_num, int(size)) if size else 0


def _free(address: Any, device_num: Any) -> None:
    registry.target(operator.index(device_num))
    if address := 0 if address is None else readers.as_address(address):
        # A queue cannot keep a bare address alive, so queued work may still use it. cuMemFree waits too.
        reaper.finish_everything()
        allocation.free(device_num, address)


# Callers' cached machine code holds these numbers, so new services go at the end.
GET_NUM_DEVICES, GET_DEFAULT_DEVICE, SET_DEFAULT_DEVICE, ALLOC, FREE = range(5)
_SERVICES: dict[int, tuple[str, Any]] = {
    GET_NUM_DEVICES: ("omp_get_num_devices", lambda *_: len(registry.targets())),
    GET_DEFAULT_DEVICE: ("omp_get_default_device", lambda *_: registry.default_device()),
    SET_DEFAULT_DEVICE: ("omp_set_default_device", lambda _, number: registry.set_default_device(number)),
    ALLOC: ("omp_target_alloc", _allocate),
    FREE: ("omp_target_free", _free),
}


def _attempt(service: int, value: Any, device_num: Any) -> tuple[int, int]:
    """The result, and the errno to raise if there is one. Only the memory routines can fail quietly."""
    name, function = _SERVICES[service]
    with recording_failure():
        return function(value, device_num) or 0, 0
    error = report_as(name)
    return 0, error if must_raise(error) or service not in (ALLOC, FREE) else 0


def serve(service: int, value: Any, device_num: Any) -> int:
    result, error = _attempt(service, value, device_num)
    if error:
        raise exception_for(error)
    return result


@users_callback
def serve_compiled(result: Word, service: int, value: int, device_num: int) -> bool:
    """For the callers in `from_numba`'s comment. False tells them to raise, for the errno in `result`."""
    answer, error = _attempt(service, value, device_num)
    result.value = error or answer
    return not error
