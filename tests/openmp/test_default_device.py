"""`omp_default_device`, which stands for the calling thread's default device wherever a number goes."""

import concurrent.futures
import errno

import numba
import numpy as np
import pytest
from blocks import Mirrored
from callers import CALLERS
from gates import eventually, stalled_plugin
from machine import DEVICES, OPAQUE_DEVICES

import offload
from offload import omp_default_device as DEFAULT
from offload.device.device_table import require_open


@pytest.fixture(autouse=True)
def default_is_restored():
    before = offload.omp_get_default_device()
    yield
    offload.omp_set_default_device(before)


@pytest.mark.parametrize("caller", CALLERS)
def test_the_copying_routines_follow_the_default(caller):
    omp, src = CALLERS[caller], np.arange(1, 13, dtype="u1")
    for place, device in DEVICES.items():
        offload.omp_set_default_device(device)
        memory = Mirrored(place, 40)
        at, lists = memory.address, ([2, 2], [6, 1], [0, 0], [10, 4], [3, 4])
        assert omp.omp_target_memcpy(at, src.ctypes.data, 12, 0, 0, DEFAULT, -1) == 0
        assert omp.omp_target_memset(at + 12, 99, 3, DEFAULT) == at + 12
        assert omp.omp_target_memcpy_rect(at, at, 1, 2, *lists, DEFAULT, DEFAULT) == 0
        memory.expected[:15] = [*src, 99, 99, 99]
        memory.expected[[25, 26, 29, 30]] = 1, 2, 5, 6
        memory.check()


@pytest.mark.parametrize("caller", ["python", "njit"])
def test_allocation_follows_the_default_and_setting_it_changes_nothing(caller):
    omp = CALLERS[caller]
    for device in DEVICES.values():
        omp.omp_set_default_device(device)
        omp.omp_set_default_device(DEFAULT)
        assert omp.omp_get_default_device() == device
        pointer = omp.omp_target_alloc(8, DEFAULT)
        assert offload.omp_target_memset(pointer, 0, 8, device) == pointer != 0
        assert omp.omp_target_is_accessible(pointer, 8, DEFAULT) == 1
        omp.omp_target_free(pointer, DEFAULT)
        offload.omp_target_free(pointer, device)
        assert f"{pointer:#x} is not a live result" in offload.last_error()


def test_the_other_front_ends_follow_the_default():
    host = np.arange(4)
    for device in set(DEVICES.values()) - {-1}:
        offload.omp_set_default_device(device)
        there = offload.empty(4, "i8", device=DEFAULT)
        arrays = [
            there,
            offload.empty_like(host, device=DEFAULT),
            offload.to_device(host, device=np.int32(DEFAULT)),
            offload.from_pointer(there.ptr, 4, "i8", device=DEFAULT),
        ]
        allocatable = offload.fortran.Descriptor.allocatable("i8", 1, DEFAULT)
        offload.fortran.assign(allocatable, host)
        with offload.target_data(to=[host], device=DEFAULT), offload.Queue(DEFAULT) as queue:
            assert offload.omp_target_is_present(host, DEFAULT) == 1
            assert offload.omp_get_mapped_ptr(host, DEFAULT) == offload.mapped(host, device).ptr
            assert {each.device for each in [*arrays, allocatable.array, queue]} == {device}
        assert offload.omp_target_associate_ptr(host, there, 32, 0, DEFAULT) == 0
        assert offload.omp_get_mapped_ptr(host, device) == there.ptr
        assert offload.omp_target_disassociate_ptr(host, DEFAULT) == 0


def test_each_thread_has_its_own():
    def fill(place):
        memory = Mirrored(place, 8)
        if place != "opaque":  # that thread inherits the main thread's, in compiled code
            offload.omp_set_default_device(DEVICES[place])
        assert CALLERS["njit"].omp_target_memset(memory.address, 7, 8, DEFAULT) == memory.address
        memory.expected[:] = 7
        memory.check()

    offload.omp_set_default_device(DEVICES["opaque"])
    for place in DEVICES:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(fill, place).result()
    assert offload.omp_get_default_device() == DEVICES["opaque"]


def test_a_task_keeps_the_device_of_its_call():
    slow, quick = offload.empty(1, "u1", device=OPAQUE_DEVICES[0]), np.zeros(1, "u1")
    with stalled_plugin():
        offload.omp_set_default_device(slow.device)
        offload.omp_target_memset_async(slow, 1, 1, DEFAULT)
        offload.omp_set_default_device(-1)
        offload.omp_target_memset_async(quick, 2, 1, DEFAULT)
        assert eventually(quick.any)
    offload.taskwait()
    assert (offload.to_host(slow)[0], quick[0]) == (1, 2)


def test_a_bad_default_is_reported_by_its_own_number():
    dst = np.zeros(1, "u1")
    offload.omp_set_default_device(99)
    assert offload.omp_target_memcpy(dst, dst, 1, 0, 0, DEFAULT, -1) == errno.EINVAL
    assert "no device 99" in offload.last_error()
    offload.omp_set_default_device(offload.omp_invalid_device)
    with pytest.raises(offload.OffloadError, match="omp_invalid_device"):
        offload.omp_target_memset(dst, 1, 1, DEFAULT)


def test_it_is_no_index_into_the_device_table():
    with pytest.raises(ValueError, match="no device -5"):
        require_open(DEFAULT)


def test_compiled_code_runs_on_the_initial_device():
    ask = numba.njit(
        lambda: (offload.omp_is_initial_device(), offload.omp_get_device_num(), offload.omp_default_device)
    )
    assert ask() == (1, offload.omp_get_num_devices(), -5)
