"""The ways to call the OpenMP routines, each with the blocking routines' names and arguments."""

import types

import numba
import numpy as np

import offload


@numba.njit
def _rect(dst, src, size, rank, volume, dst_at, src_at, dst_shape, src_shape, dst_device, src_device):
    return offload.omp_target_memcpy_rect(
        dst, src, size, rank, volume, dst_at, src_at, dst_shape, src_shape, dst_device, src_device
    )


def _rect_compiled(dst, src, size, rank, *rest):
    return _rect(dst, src, size, rank, *(np.array(each, np.int64) for each in rest[:5]), *rest[5:])


COMPILED = types.SimpleNamespace(
    omp_target_memcpy_rect=_rect_compiled,
    omp_target_memcpy=numba.njit(lambda *a: offload.omp_target_memcpy(*a)),
    omp_target_memset=numba.njit(lambda *a: offload.omp_target_memset(*a)),
    omp_target_alloc=numba.njit(lambda *a: offload.omp_target_alloc(*a)),
    omp_target_free=numba.njit(lambda *a: offload.omp_target_free(*a)),
    omp_target_is_accessible=numba.njit(lambda *a: offload.omp_target_is_accessible(*a)),
    omp_set_default_device=numba.njit(lambda *a: offload.omp_set_default_device(*a)),
    omp_get_default_device=numba.njit(lambda: offload.omp_get_default_device()),
    omp_get_num_devices=numba.njit(lambda: offload.omp_get_num_devices()),
    omp_get_initial_device=numba.njit(lambda: offload.omp_get_initial_device()),
)


def _awaited(routine):
    def call(*arguments):
        result = routine(*arguments)
        offload.taskwait()
        return result

    return call


TASKS = types.SimpleNamespace(
    omp_target_memcpy_rect=_awaited(offload.omp_target_memcpy_rect_async),
    omp_target_memcpy=_awaited(offload.omp_target_memcpy_async),
    omp_target_memset=_awaited(offload.omp_target_memset_async),
)
CALLERS = {"python": offload, "njit": COMPILED, "task": TASKS}
