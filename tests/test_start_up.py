"""Start-up, settings and the command line, each in a new process."""

import errno

import pytest

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_host_copies_never_load_the_gpu_plugin(run_python):
    script = """
        import sys, numpy as np, offload
        a, b = np.zeros(4), np.arange(4.0)
        offload.copy(a, b[::-1])
        pointer = offload.omp_target_alloc(32, -1)
        offload.omp_target_memcpy(pointer, a, 32, 0, 0, -1, -1)
        result = offload.to_host(offload.from_pointer(pointer, 4, "f8", device=-1))
        print(result, "offload_plugins.nvptx" in sys.modules)
    """
    assert run_python(script) == "[3. 2. 1. 0.] False"


def test_a_first_copy_loads_neither_the_conformance_kit_nor_the_reader_of_tensors(run_python):
    script = """
        import sys, numpy as np, offload
        from llvmlite.binding import address_of_symbol
        dst = np.zeros(4)
        offload.copy(dst, np.ones(4))
        readers = "views.read_view", "tensors._read_plain_tensor"
        print([address_of_symbol(f"offload.interop.{name}") is not None for name in readers])
        print("offload.testing.runtime" in sys.modules, offload.testing.Runtime.__name__)
    """
    assert run_python(script) == "[True, False]\nFalse Runtime"


def test_fresh_gpu_memory_is_not_taken_for_the_hosts(run_python):
    script = """
        import machine, numpy as np, offload
        pointer = offload.omp_target_alloc(8, machine.GPU)
        print(offload.omp_target_memcpy(np.zeros(1), pointer, 8, 0, 0, -1, -1))
    """
    assert run_python(script) == str(errno.EINVAL)


def test_without_devices_the_default_is_the_host(run_python):
    script = """
        import offload
        kinds = {type(offload.empty(2, "u1", kind=kind)).__name__ for kind in ("device", "managed", "pinned")}
        print(offload.devices(), offload.omp_get_default_device(), offload.omp_get_initial_device(), kinds)
    """
    for variables in (NO_GPU, {"OMP_TARGET_OFFLOAD": "DISABLED", "OFFLOAD_HOST_DEVICES": "2"}):
        assert run_python(script, **variables) == "[] 0 0 {'ndarray'}"


@pytest.mark.parametrize(
    ("variables", "expression", "output"),
    [
        ({"OFFLOAD_HOST_DEVICES": "3", "OMP_DEFAULT_DEVICE": "2"}, "empty(1, 'u1').device", "2"),
        ({"OMP_DEFAULT_DEVICE": "-1"}, "omp_get_default_device()", "0"),
        ({"OMP_TARGET_OFFLOAD": "mandatory"}, "omp_get_default_device()", "-4"),
        ({"OMP_TARGET_OFFLOAD": "mandatory"}, "omp_target_alloc(8, 5)", "OffloadError"),
        ({"OMP_TARGET_OFFLOAD": "mandatory"}, "omp_target_alloc(8, 0) > 0", "True"),
        ({"OFFLOAD_HOST_DEVICES": "many"}, "devices()", "OFFLOAD_HOST_DEVICES is 'many'"),
        ({"OFFLOAD_NVPTX_ROUTE": "fast"}, "devices()", "one of auto, driver, kernel, staged"),
        ({"OFFLOAD_NUM_THREADS": "0"}, "to_host(b'a')", "OFFLOAD_NUM_THREADS is '0'"),
        ({"NUMBA_DISABLE_JIT": "1"}, "to_host(b'a')", "unset NUMBA_DISABLE_JIT"),
    ],
)
def test_settings(run_python, variables, expression, output):
    script = f"""
        import offload
        try:
            print(offload.{expression})
        except Exception as error:
            print([kind.__name__ for kind in type(error).__mro__], error)
    """
    result = run_python(script, **NO_GPU, **variables)
    assert result == output or (not output[-1].isdigit() and output in result)


@pytest.mark.parametrize(
    ("variables", "workers"), [({"OFFLOAD_NUM_THREADS": "5"}, 4), ({"OMP_NUM_THREADS": "1,4"}, 0)]
)
def test_workers_start_on_demand_and_then_sleep(run_python, variables, workers):
    script = """
        import os, time, numpy as np, offload
        src = np.random.rand(1000, 1000)
        offload.to_host(src[:1])
        before = len(os.listdir("/proc/self/task"))
        assert (offload.to_host(src) == src).all()
        time.sleep(0.2)
        started = time.process_time()
        time.sleep(0.3)
        print(len(os.listdir("/proc/self/task")) - before, time.process_time() - started < 0.1)
    """
    assert run_python(script, **variables) == f"{workers} True"


def test_a_plugins_exception_is_the_cause(run_python):
    script = """
        import machine, numpy as np, offload
        machine.OPAQUE_PLUGIN.copy = lambda *_: 1 / 0
        try:
            offload.to_device(np.ones(3), device=machine.OPAQUE_DEVICES[0])
        except offload.OffloadError as error:
            print(error, "|", type(error.__cause__.__cause__).__name__)
    """
    expected = (
        "to_device: the opaque plugin failed: ZeroDivisionError('division by zero') | ZeroDivisionError"
    )
    assert run_python(script) == expected


def test_info_says_why_devices_are_missing(run_python):
    output = run_python(None, "-m", "offload", "info", OFFLOAD_HOST_DEVICES="1", **NO_GPU)
    assert output.startswith("device 0: host device 0")
    assert "no devices from the nvptx plugin: " in output


def test_demo(run_python):
    assert "Checked: the block matches" in run_python(None, "-m", "offload", "demo")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            "del library.cuMemcpy2DAsync_v2",
            "the NVIDIA driver has no cuMemcpy2DAsync_v2; install a newer one",
        ),
        ("library.cuInit = mismatch", "cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
    ],
)
def test_a_driver_that_is_too_old_leaves_the_host_working(run_python, change, reason):
    script = f"""
        import ctypes, types, offload, offload.__main__
        from fake_cuda import FakeCuda
        from offload_plugins.nvptx import NvptxPlugin, driver
        fake, mismatch = FakeCuda(), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(lambda flags: 803)
        library = types.SimpleNamespace(**{{name: getattr(fake, name) for name in driver.TABLE.addresses}})
        {change}
        offload.plugin.register(NvptxPlugin(library))
        offload.__main__.info()
        print(offload.to_device(b"ab"))
    """
    assert run_python(script).endswith(f"no devices from the nvptx plugin: {reason}\n[97 98]")
