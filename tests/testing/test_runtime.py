"""`Runtime`, whose routines are called just as offload's are."""

import ctypes
import gc
import inspect
from pathlib import Path

import numba
import numpy as np
import pytest
from runtimes import REAL, needs_gcc, needs_pyomp, toy

import offload
from offload.testing import Runtime
from offload.testing.prototypes import PROTOTYPES


@pytest.fixture(params=["offload", pytest.param("toy", marks=needs_gcc), *REAL])
def omp(request):
    return (
        offload if request.param == "offload" else Runtime(toy() if request.param == "toy" else request.param)
    )


@pytest.fixture
def toy_runtime():
    return Runtime(Path(toy()))


@needs_gcc
def test_it_has_all_our_routines_with_their_parameters(toy_runtime):
    def parameters(routine):
        return [(each.name, each.default) for each in inspect.signature(routine).parameters.values()]

    ours = [name for name in offload.__all__ if name.startswith("omp_")]
    assert {name for name in ours if callable(getattr(offload, name))} == PROTOTYPES.keys()
    for name in PROTOTYPES:
        assert parameters(getattr(toy_runtime, name)) == parameters(getattr(offload, name))
    assert [getattr(toy_runtime, name) for name in ours if name not in PROTOTYPES] == [-5, -1, -4]


def test_every_spelling_of_a_pointer_and_a_list(omp):
    # Once PyTorch is imported, libgomp is its older one, in which a missing default device is not the host.
    host = omp.omp_get_initial_device()
    device = omp.omp_get_default_device() if omp.omp_get_num_devices() else host
    src, back = np.arange(12, dtype="i4").reshape(3, 4), (ctypes.c_int32 * 4)()
    there = omp.omp_target_alloc(size=np.int64(16), device_num=device)
    assert type(there) is int
    lists = np.array([2, 2], "u1"), (0, 0), [1, 2], [np.int8(2), 2], src.shape
    assert omp.omp_target_memcpy_rect(ctypes.c_void_p(there), src, 4, 2, *lists, device, host) == 0
    assert omp.omp_target_memcpy(back, np.uintp(there), 16, 0, 0, host, src_device_num=device) == 0
    assert list(back) == [6, 7, 10, 11]
    assert omp.omp_target_memcpy_rect(None, 0, 0, 0, *[None] * 5, host, host) >= 3
    assert omp.omp_target_alloc(2**60, host) == 0
    assert omp.omp_target_free(there, device) is None


def test_tasks_keep_their_arguments_alive(omp):
    if not hasattr(omp, "omp_target_memcpy_rect_async"):
        pytest.skip("it has no asynchronous routines")
    host, middle, result = omp.omp_get_initial_device(), np.zeros(4096), np.zeros(2)
    lists, writes = ([4096], [0], [0], [4096], [4096]), [omp.depobj("out", "token")]
    assert (
        omp.omp_target_memcpy_rect_async(middle, np.arange(4096.0), 8, 1, *lists, host, host, 1, writes) == 0
    )
    reads = iter([omp.depobj("in", "token")])
    assert omp.omp_target_memcpy_async(result, middle, 16, 0, 8 * 4094, host, host, depobj_list=reads) == 0
    gc.collect()
    overwriting = [np.full(4096, -1.0) for _ in range(8)]
    omp.taskwait()
    assert (result.tolist(), len(overwriting)) == ([4094, 4095], 8)


@needs_gcc
def test_what_c_cannot_express_is_refused(toy_runtime):
    copy, rect, a = toy_runtime.omp_target_memcpy, toy_runtime.omp_target_memcpy_rect, np.zeros((4, 4), "u1")
    for kind, message, bad_call in [
        (ValueError, "dst is not C-contiguous", lambda: copy(a.T, a, 1, 0, 0, 2, 2)),
        (ValueError, "src is not C-contiguous", lambda: copy(a, a[:, 0], 1, 0, 0, 2, 2)),
        (ValueError, "dst is read-only", lambda: copy(b"ab", a, 1, 0, 0, 2, 2)),
        (ValueError, "length is 18446744073709551616", lambda: copy(a, a, 2**64, 0, 0, 2, 2)),
        (ValueError, "does not fit in a C int", lambda: copy(a, a, 1, 0, 0, 2**32 + 2, 2)),
        (TypeError, "integer", lambda: copy(a, a, 1.0, 0, 0, 2, 2)),
        (TypeError, "not an array", lambda: copy("text", a, 1, 0, 0, 2, 2)),
        (TypeError, "missing a required argument", lambda: copy(a, a)),
        (ValueError, "volume must be a sequence of at least 2", lambda: rect(a, a, 1, 2, *[[1]] * 5, 2, 2)),
        (ValueError, "depobj_count is 1", lambda: toy_runtime.omp_target_memset_async(a, 1, 1, 2, 1, [])),
        (AttributeError, "not one of the OpenMP routines", lambda: toy_runtime.omp_target_memcopy),
        (ValueError, "no OpenMP runtime", lambda: Runtime("libm.so.6")),
    ]:
        with pytest.raises(kind, match=message):
            bad_call()
    assert not a.any()


@needs_pyomp
def test_llvms_host_library_alone_is_explained():
    with pytest.raises(ValueError, match="LLVM keeps them in libomptarget"):
        Runtime(Runtime("pyomp")._files[-1])


@needs_pyomp
def test_loading_llvms_runtime_again_adds_no_devices():
    assert Runtime("pyomp").omp_get_num_devices() == Runtime("pyomp").omp_get_num_devices() >= 1


@needs_pyomp
@pytest.mark.skipif(not numba.__version__.startswith(("0.66", "0.67")), reason="PyOMP needs an older numba")
def test_pyomp_keeps_its_devices_if_it_is_imported_later(run_python):
    script = """
        import offload
        runtime = offload.testing.Runtime("pyomp")
        import numba.openmp
        print(numba.openmp.omp_get_num_devices() == runtime.omp_get_num_devices() > 0)
    """
    assert run_python(script) == "True"


def test_importing_offload_loads_neither_the_rules_nor_pytest(run_python):
    script = "import offload, sys; print({'offload.testing.rules', 'pytest'} & sys.modules.keys())"
    assert run_python(script) == "set()"
