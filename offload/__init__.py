"""Exact, fast copies of rectangular and strided blocks between host and GPU memory."""

from . import fortran, plugin, pyomp, testing
from . import jit as jit  # it teaches numba the names below
from .arrays.copying import copy, fill
from .arrays.creation import empty, empty_like, from_pointer
from .arrays.device_array import DeviceArray
from .arrays.duplicates import to_device, to_host
from .arrays.explanation import Explanation, explain
from .arrays.indexed import copy_indexed, copy_rects
from .arrays.many import copy_many
from .arrays.pinning import Pin, pin
from .arrays.plans import Plan, plan
from .core.errors import OffloadError, OutOfMemoryError, last_error
from .device.allocation import trim
from .device.registry import Device, devices
from .mapping.constructs import mapped, target_data, target_enter_data, target_exit_data, target_update
from .mapping.routines import (
    omp_get_mapped_ptr,
    omp_target_associate_ptr,
    omp_target_disassociate_ptr,
    omp_target_is_present,
)
from .openmp.dependences import depobj
from .openmp.routines import (
    omp_default_device,
    omp_get_default_device,
    omp_get_device_num,
    omp_get_initial_device,
    omp_get_num_devices,
    omp_initial_device,
    omp_invalid_device,
    omp_is_initial_device,
    omp_set_default_device,
    omp_target_alloc,
    omp_target_free,
    omp_target_is_accessible,
    omp_target_memcpy,
    omp_target_memcpy_rect,
    omp_target_memset,
)
from .openmp.tasks import (
    omp_target_memcpy_async,
    omp_target_memcpy_rect_async,
    omp_target_memset_async,
    taskwait,
)
from .queues.queue import Queue
from .queues.task_queue import Event

__version__ = "0.4.0.dev0"

__all__ = [
    "Device",
    "DeviceArray",
    "Event",
    "Explanation",
    "OffloadError",
    "OutOfMemoryError",
    "Pin",
    "Plan",
    "Queue",
    "copy",
    "copy_indexed",
    "copy_many",
    "copy_rects",
    "depobj",
    "devices",
    "empty",
    "empty_like",
    "explain",
    "fill",
    "fortran",
    "from_pointer",
    "last_error",
    "mapped",
    "omp_default_device",
    "omp_get_default_device",
    "omp_get_device_num",
    "omp_get_initial_device",
    "omp_get_mapped_ptr",
    "omp_get_num_devices",
    "omp_initial_device",
    "omp_invalid_device",
    "omp_is_initial_device",
    "omp_set_default_device",
    "omp_target_alloc",
    "omp_target_associate_ptr",
    "omp_target_disassociate_ptr",
    "omp_target_free",
    "omp_target_is_accessible",
    "omp_target_is_present",
    "omp_target_memcpy",
    "omp_target_memcpy_async",
    "omp_target_memcpy_rect",
    "omp_target_memcpy_rect_async",
    "omp_target_memset",
    "omp_target_memset_async",
    "pin",
    "plan",
    "plugin",
    "pyomp",
    "target_data",
    "target_enter_data",
    "target_exit_data",
    "target_update",
    "taskwait",
    "testing",
    "to_device",
    "to_host",
    "trim",
]
