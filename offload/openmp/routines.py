"""OpenMP's device and device memory routines, with its names, argument order, units and return values.

Each works from Python and from `@njit` code. A pointer is an integer address (NULL is 0 or None) or a
C-contiguous array. After a failure, `last_error()` gives the reason. Where OpenMP ends the program,
these raise OffloadError.
"""

from typing import Any

from ..device.registry import DEFAULT_DEVICE, INVALID_DEVICE
from ..entry.openmp import IS_ACCESSIBLE, MEMCPY, MEMCPY_RECT, MEMSET
from ..transfer.blocks import HOST
from . import from_numba  # noqa: F401  (users' caches need its symbols)
from .from_python import submit
from .services import ALLOC, FREE, GET_DEFAULT_DEVICE, GET_NUM_DEVICES, SET_DEFAULT_DEVICE, serve

omp_initial_device = HOST
omp_invalid_device = INVALID_DEVICE
omp_default_device = DEFAULT_DEVICE


def omp_get_num_devices() -> int:
    """How many devices there are, not counting the host."""
    return serve(GET_NUM_DEVICES, 0, 0)


def omp_get_initial_device() -> int:
    """The host's other number besides -1, which equals `omp_get_num_devices()`."""
    return omp_get_num_devices()


def omp_is_initial_device() -> int:
    """1, since the caller runs on the host."""
    return 1


def omp_get_device_num() -> int:
    """The device on which the caller runs, which is the host."""
    return omp_get_initial_device()


def omp_get_default_device() -> int:
    """This thread's default device. It starts as the main thread's, and that as `OMP_DEFAULT_DEVICE`."""
    return serve(GET_DEFAULT_DEVICE, 0, 0)


def omp_set_default_device(device_num: int) -> None:
    """Set this thread's default device. The number is checked when it is used."""
    serve(SET_DEFAULT_DEVICE, 0, device_num)


def omp_target_alloc(size: int, device_num: int) -> int:
    """The address of `size` new bytes; 0 on failure, and for a size of 0."""
    return serve(ALLOC, size, device_num)


def omp_target_free(device_ptr: int | None, device_num: int) -> None:
    """Free a result of `omp_target_alloc`. NULL is ignored; any other address only sets `last_error()`."""
    serve(FREE, device_ptr, device_num)


def omp_target_is_accessible(ptr: Any, size: int, device_num: int) -> int:
    """1 if the device can use these `size` bytes where they are, else 0."""
    return submit(IS_ACCESSIBLE, ptr, ptr, 1, 1, (size,), (0,), (0,), (0,), (0,), device_num, device_num)


def omp_target_memset(ptr: Any, val: int, count: int, device_num: int) -> int:
    """Set `count` bytes to the low byte of `val`. Returns the address in `ptr`, or 0 on failure."""
    return submit(MEMSET, ptr, 0, val, 1, (count,), (0,), (0,), (0,), (0,), device_num, HOST)


def omp_target_memcpy(
    dst: Any,
    src: Any,
    length: int,
    dst_offset: int,
    src_offset: int,
    dst_device_num: int,
    src_device_num: int,
) -> int:
    """Copy `length` bytes; the offsets are in bytes too. Returns 0 when `dst` is complete, or an errno."""
    return submit(
        MEMCPY,
        dst,
        src,
        1,
        1,
        (length,),
        (dst_offset,),
        (src_offset,),
        (0,),
        (0,),
        dst_device_num,
        src_device_num,
    )


def omp_target_memcpy_rect(
    dst: Any,
    src: Any,
    element_size: int,
    num_dims: int,
    volume: Any,
    dst_offsets: Any,
    src_offsets: Any,
    dst_dimensions: Any,
    src_dimensions: Any,
    dst_device_num: int,
    src_device_num: int,
) -> int:
    """Copy a block of shape `volume` between two C-ordered arrays whose shapes are the `dimensions`.

    `element_size` is in bytes, and the five lists count elements. Returns 0 when `dst` is complete, or
    an errno. With both pointers NULL it returns the greatest supported `num_dims`.
    """
    return submit(
        MEMCPY_RECT,
        dst,
        src,
        element_size,
        num_dims,
        volume,
        dst_offsets,
        src_offsets,
        dst_dimensions,
        src_dimensions,
        dst_device_num,
        src_device_num,
    )
