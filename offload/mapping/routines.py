"""OpenMP's routines that read or change the table of mappings."""

import functools
import operator
from collections.abc import Callable
from errno import EINVAL
from typing import Any, ParamSpec

from ..arrays.creation import from_pointer
from ..core.errors import recording_failure, report_as
from ..device import registry
from ..device.allocation import share
from ..interop.operand import device_of, is_contiguous
from ..interop.readers import as_pointer
from ..interop.storages import hold
from ..interop.views import addresses_of
from ..transfer.blocks import HOST
from .table import Mapping, table_for

P = ParamSpec("P")


def _returning(failure: int) -> Callable[[Callable[P, int]], Callable[P, int]]:
    """Make a bad argument set `last_error()` and return `failure`."""

    def decorate(routine: Callable[P, int]) -> Callable[P, int]:
        @functools.wraps(routine)
        def quietly(*arguments: P.args, **keywords: P.kwargs) -> int:
            try:
                return routine(*arguments, **keywords)
            except (TypeError, ValueError):
                with recording_failure():
                    raise
                report_as(routine.__name__)
                return failure

        return quietly

    return decorate


def _address(pointer: Any, name: str, device: int, nbytes: int = 0) -> int:
    """An array must be on `device`, and have `nbytes` side by side."""
    given = as_pointer(pointer)
    if isinstance(given, int):
        return given
    home, (address, start, stop) = device_of(given), addresses_of(given)
    if home != device:
        raise ValueError(f"{name} is an array on device {home}, not on device {device}")
    if nbytes and not is_contiguous(given):
        raise ValueError(f"{name} is not contiguous")
    if nbytes > stop - start:
        raise ValueError(f"{name} has only {stop - start} bytes, not {nbytes}")
    return int(address)


def _mapped_address(ptr: Any, device_num: int) -> tuple[int, object]:
    """The device's address, or 0; and the owner of the memory there."""
    target, address = registry.target(operator.index(device_num)), _address(ptr, "ptr", HOST)
    if target.number == HOST:
        return address, None
    mapping = table_for(target).look_up("ptr", address, address)
    return (address + mapping.shift, mapping.storage) if mapping else (0, None)


@_returning(0)
def omp_get_mapped_ptr(ptr: Any, device_num: int) -> int:
    """The device's address for a byte of mapped host memory, or 0. On the host it is the address in `ptr`."""
    address, owner = _mapped_address(ptr, device_num)
    share(owner)
    return address


@_returning(0)
def omp_target_is_present(ptr: Any, device_num: int) -> int:
    """1 if the byte at `ptr` is mapped on the device, as all but NULL is on the host; else 0."""
    return int(_mapped_address(ptr, device_num)[0] != 0)


@_returning(EINVAL)
def omp_target_associate_ptr(
    host_ptr: Any, device_ptr: Any, size: int, device_offset: int, device_num: int
) -> int:
    """Map `size` host bytes onto device memory of the caller's, copying nothing. Returns 0, or an errno.

    No construct changes this mapping's count, so only `always` and `target_update` copy it.
    """
    target = registry.target(operator.index(device_num))
    size, offset = operator.index(size), operator.index(device_offset)
    if target.number == HOST:
        raise ValueError("the device is the host")
    if size < 1 or offset < 0:
        raise ValueError(f"the size is {size} and the offset {offset}, but they must be at least 1 and 0")
    start = _address(host_ptr, "host_ptr", HOST, size)
    there = _address(device_ptr, "device_ptr", target.number, offset + size)
    if start == 0 or there == 0:
        raise ValueError("a pointer is NULL")
    from_pointer(start, size, "u1", device=HOST)
    here, device_array = as_pointer(host_ptr), as_pointer(device_ptr)
    share(getattr(device_array, "owner", None))
    owner = device_ptr, hold(device_array)
    storage, table = (
        from_pointer(there + offset, size, "u1", device=target.number, owner=owner),
        table_for(target),
    )

    def associate() -> None:
        mapping = table.holding("host_ptr", start, start + size)
        if mapping is None:
            table.add(Mapping(start, start + size, here, hold(here), None, storage.ptr - start, storage))
        elif start + mapping.shift != storage.ptr:
            raise ValueError(f"{start:#x} is mapped already, to {start + mapping.shift:#x}")

    table.when_free([range(start, start + size)], associate)
    return 0


@_returning(EINVAL)
def omp_target_disassociate_ptr(ptr: Any, device_num: int) -> int:
    """Undo `omp_target_associate_ptr`, copying and freeing nothing. Returns 0, or an errno."""
    table, start = table_for(registry.target(operator.index(device_num))), _address(ptr, "ptr", HOST)

    def disassociate() -> None:
        mapping = table.holding("ptr", start, start)
        if mapping is None or mapping.start != start or mapping.count is not None:
            raise ValueError(f"{start:#x} is not the start of a range from omp_target_associate_ptr")
        table.remove(mapping)

    table.when_free([range(start, start)], disassociate)
    return 0
