"""What OpenMP leaves open: how the routines take arguments and refuse bad ones, from Python and `@njit`."""

import errno
import threading

import numba
import numpy as np
import pytest
from blocks import Mirrored
from callers import COMPILED
from machine import DEVICES, GPU, HOST_DEVICES

import offload

on_every_device = pytest.mark.parametrize("place", DEVICES)


@pytest.fixture(params=[offload, COMPILED], ids=["python", "njit"])
def omp(request):
    return request.param


_GOOD = {
    "element_size": 4,
    "num_dims": 2,
    "volume": [2, 3],
    "dst_offsets": [1, 1],
    "src_offsets": [0, 0],
    "dst_dimensions": [4, 5],
    "src_dimensions": [4, 5],
}


@on_every_device
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dst": 0}, "dst is NULL"),
        ({"src": 0}, "src is NULL"),
        ({"src": 0, "volume": [0, 0]}, "src is NULL"),
        ({"dst_device": 99}, "no device 99"),
        ({"src_device": -2}, "no device -2"),
        ({"dst_device": 2**40, "volume": [0, 0]}, "no device"),
        ({"element_size": 0}, "element_size is 0"),
        ({"num_dims": 0}, "num_dims is 0"),
        ({"num_dims": 65}, "at most 64"),
        ({"volume": [2]}, "volume must be a sequence of at least 2"),
        ({"src_dimensions": []}, "src_dimensions must be"),
        ({"volume": [2, -1]}, "volume[1] is -1"),
        ({"dst_offsets": [-1, 0]}, "dst_offsets[0] is -1"),
        ({"volume": [2, 6]}, "needs a dimension of 6, but it is 5"),
        ({"src_offsets": [0, 3]}, "on axis 1 of src"),
        ({"src_offsets": [3, 0]}, "ends at byte 92 of src, which has only 80"),
        ({"volume": [2**62, 3]}, "overflow"),
        ({"dst_offsets": [2**61, 0]}, "overflow"),
        ({"dst_dimensions": [4, 2**62]}, "overflow"),
        ({"element_size": 2**62}, "overflow"),
        ({"src": np.zeros((4, 10), "i4")[:, ::2]}, "not C-contiguous"),
        ({"src_device": GPU}, "is an array on device -1"),
        ({"dst": np.broadcast_to(np.zeros(20, "i4"), 20), "dst_device": -1}, "read-only"),
    ],
)
def test_a_bad_argument_moves_nothing(omp, place, change, reason):
    memory = Mirrored(place, 80)
    arguments = {
        "dst": memory.address,
        "src": np.zeros(20, "i4"),
        **_GOOD,
        "dst_device": DEVICES[place],
        "src_device": -1,
    }
    assert omp.omp_target_memcpy_rect(*(arguments | change).values()) == errno.EINVAL
    assert offload.last_error().startswith("omp_target_memcpy_rect: ")
    assert reason in offload.last_error()
    memory.check()


@pytest.mark.parametrize(
    "change",
    [
        {"volume": [2, 1.5]},
        {"volume": [2**64, 1]},
        {"volume": 3},
        {"volume": "ab"},
        {"num_dims": None},
        {"dst_device": 0.5},
        {"src": "a"},
        {"src": 2**64},
        {"src": np.zeros(20, object)},
    ],
)
def test_values_of_the_wrong_type_move_nothing(change):
    dst = np.zeros(20, "i4")
    arguments = {"dst": dst, "src": np.ones(20, "i4"), **_GOOD, "dst_device": -1, "src_device": -1}
    assert offload.omp_target_memcpy_rect(*(arguments | change).values()) == errno.EINVAL
    assert not dst.any()


@on_every_device
def test_memory_must_be_the_devices_own(omp, place):
    device, host = DEVICES[place], np.zeros(200, "u1")
    pointer = int(omp.omp_target_alloc(100, device))

    def refusal(length, offset, device):
        assert omp.omp_target_memcpy(host, pointer, length, 0, offset, -1, device) == errno.EINVAL
        return offload.last_error()

    assert "past its allocation" in refusal(100, 1, device)
    if "opaque" not in place:  # whose addresses mean nothing elsewhere
        for other in {-1, GPU, *HOST_DEVICES} - {device}:
            assert f"device {other}" in refusal(1, 0, other)
    omp.omp_target_free(pointer, device)
    if device != -1:
        assert "not in a live allocation" in refusal(1, 0, device)
    omp.omp_target_free(pointer, device)
    assert offload.last_error().startswith(f"omp_target_free: {pointer:#x} is not a live")


@pytest.mark.parametrize("place", sorted(DEVICES.keys() - {"host"}))
def test_a_devices_address_is_never_taken_for_the_hosts(omp, place):
    host, pointer = np.zeros(8, "u1"), int(omp.omp_target_alloc(1 << 26, DEVICES[place]))
    assert omp.omp_target_memcpy(host, pointer, 8, 0, 0, -1, -1) == errno.EINVAL
    omp.omp_target_free(pointer, DEVICES[place])
    if place != "host-device":  # whose memory the host may use again
        assert omp.omp_target_memcpy(pointer, host, 8, 0, 0, -1, -1) == errno.EINVAL
        assert "neither in host memory nor in a live allocation" in offload.last_error()


@pytest.mark.parametrize(("address", "length"), [(8, 1), (1 << 61, 1), (None, 1 << 60)])
def test_a_wild_host_address_is_refused(omp, address, length):
    host = np.ones(8, "u1")
    assert omp.omp_target_memset(address or host.ctypes.data, 0, length, -1) == 0
    assert "host memory" in offload.last_error()
    assert host.all()


def test_device_arrays_are_pointers():
    array = offload.to_device(np.zeros((3, 4), "i4"), device=GPU)
    lists = (2, 2), np.array([1, 2], np.uint8), [np.int16(0)] * 2, (2**64, 4), range(1, 3)
    assert offload.omp_target_memcpy_rect(array, np.arange(4, dtype="i4"), 4, 2, *lists, GPU, -1) == 0
    assert offload.to_host(array).tolist() == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 2, 3]]
    assert offload.omp_target_memset(array, 0, 4, -1) == 0


def test_alloc_returns_null_on_failure(omp):
    for size, device in ((0, GPU), (0, -1), (-1, GPU), (2**55, GPU), (2**55, -1), (8, 99)):
        assert omp.omp_target_alloc(size, device) == 0
    omp.omp_target_free(0, GPU)
    assert "no device 99" in offload.last_error()


def test_is_accessible(omp):
    memories = {place: Mirrored(place, 64) for place in ("host", "pinned", "managed", "gpu")}
    answers = {
        place: tuple(omp.omp_target_is_accessible(memory.address, 64, device) for device in (-1, GPU))
        for place, memory in memories.items()
    }
    assert answers == {"host": (1, 0), "pinned": (1, 1), "managed": (1, 1), "gpu": (0, 1)}
    for pointer, size in ((0, 1), (memories["gpu"].address, 0), (memories["gpu"].address, 65)):
        assert omp.omp_target_is_accessible(pointer, size, GPU) == 0


def test_the_invalid_device_raises(omp):
    with pytest.raises(offload.OffloadError):
        omp.omp_target_alloc(8, offload.omp_invalid_device)
    with pytest.raises(offload.OffloadError):
        omp.omp_target_memcpy(np.zeros(1), np.zeros(1), 8, 0, 0, -1, offload.omp_invalid_device)
    assert "omp_invalid_device" in offload.last_error()


def test_device_numbers(omp):
    devices = offload.devices()
    assert omp.omp_get_num_devices() == omp.omp_get_initial_device() == len(devices)
    assert [device.number for device in devices] == list(range(len(devices)))
    assert list(dict.fromkeys(device.plugin for device in devices)) == ["nvptx", "host", "opaque"]


def test_the_default_device_and_the_last_error_are_per_thread(omp):
    seen = []

    def other_thread():
        seen.extend([omp.omp_get_default_device(), offload.last_error()])
        omp.omp_set_default_device(-1)
        seen.append(type(offload.empty(1, "u1")))

    omp.omp_target_alloc(1, 99)
    omp.omp_set_default_device(HOST_DEVICES[1])
    try:
        thread = threading.Thread(target=other_thread)
        thread.start()
        thread.join()
        assert offload.empty(1, "u1").device == HOST_DEVICES[1]
    finally:
        omp.omp_set_default_device(0)
    assert seen == [HOST_DEVICES[1], None, np.ndarray]


def test_compiled_callers_take_any_integer_sequences():
    @numba.njit(nogil=True)
    def corner(dst, src):
        rank = offload.omp_target_memcpy_rect(None, None, 0, 0, None, None, None, (), (), -1, -1)
        volume, shape = (np.uint8(2), np.int32(2)), np.array(src.shape, np.uint64)
        return rank, offload.omp_target_memcpy_rect(
            dst.ctypes.data, src, 8, 2, volume, [0, 0], (1, 1), dst.shape, shape, -1, -1
        )

    dst = np.zeros((2, 2))
    assert corner(dst, np.arange(9.0).reshape(3, 3)) == (64, 0)
    assert dst.tolist() == [[4, 5], [7, 8]]


def test_a_cached_parallel_caller_starts_the_runtime(run_python, tmp_path):
    (tmp_path / "user.py").write_text("""
import numba, numpy as np
from offload import omp_target_alloc, omp_target_free, omp_target_memcpy

@numba.njit(cache=True, parallel=True)
def reverse_rows(dst, src):
    failures = 0
    for row in numba.prange(len(src)):
        pointer = omp_target_alloc(80, 0)
        there = omp_target_memcpy(pointer, src, 80, 0, 80 * row, 0, -1)
        failures += there + omp_target_memcpy(dst, pointer, 80, 80 * (len(src) - 1 - np.int64(row)), 0, -1, 0)
        omp_target_free(pointer, 0)
    return failures

src = np.random.rand(50, 10)
dst = np.zeros_like(src)
print(reverse_rows(dst, src), (dst == src[::-1]).all(), len(reverse_rows.stats.cache_hits))
""")
    outputs = [run_python(None, tmp_path / "user.py", OFFLOAD_HOST_DEVICES="1") for _ in range(2)]
    assert outputs == ["0 True 0", "0 True 1"]


def test_last_error_tells_of_a_failure_on_a_thread_of_a_prange_loop(run_python):
    script = """
        import numba, numpy as np, offload

        @numba.njit(parallel=True)
        def fail_in_last_turn(array, allocates):
            for turn in numba.prange(8):
                if turn == 7 and allocates:
                    offload.omp_target_alloc(-5, -1)
                elif turn == 7:
                    offload.omp_target_memset(array, 0, 99, -1)

        for allocates in (False, True):
            offload.omp_target_alloc(1, 77)
            fail_in_last_turn(np.zeros(1), allocates)
            print(offload.last_error(), offload.last_error() is not None)
    """
    first, second = run_python(script, NUMBA_NUM_THREADS="2").splitlines()
    assert first.startswith("omp_target_memset: the block ends at byte 99") and first.endswith("True")
    assert second.startswith("omp_target_alloc: the size is -5")
