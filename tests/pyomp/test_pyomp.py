"""`offload.pyomp`, on PyOMP's own devices. Its runtime stays out of this process, which has others loaded."""

import importlib.util

import pytest

import offload

HAS_PYOMP = importlib.util.find_spec("numba.openmp") is not None
needs_pyomp = pytest.mark.skipif(not HAS_PYOMP, reason="needs PyOMP")

_START = """
    import numba, numpy as np, offload
    from numba import openmp as omp
    from numba.openmp import njit, openmp_context as openmp
    from offload import pyomp

    def failure(function, *arguments, **options):
        try:
            function(*arguments, **options)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    devices = omp.find_device_ids(vendor="nvidia")[:1] + omp.find_device_ids(type="host")[1:2]
"""


@pytest.mark.skipif(HAS_PYOMP, reason="PyOMP is installed")
def test_without_pyomp_the_error_says_so():
    with pytest.raises(ModuleNotFoundError, match="needs PyOMP"):
        offload.pyomp.mapped(b"")


@needs_pyomp
def test_from_python(run_python):
    script = """
    for device in devices:
        entering = f"target enter data map(to: a) device({device})"
        leaving = f"target exit data map(from: a) device({device})"

        @njit
        def enter(a):
            with openmp(entering):
                pass

        @njit
        def leave(a):
            with openmp(leaving):
                pass

        a = np.arange(48.0).reshape(6, 8)
        expected, unmapped = a.copy(), np.zeros(3)
        enter(a[:4])
        a[:] = -a
        pyomp.target_update(to=[a[:4, 1], a[3::-2, 4:].T, unmapped], device=device)
        expected[:4, 1], expected[3::-2, 4:] = a[:4, 1], a[3::-2, 4:]
        assert np.array_equal(offload.to_host(pyomp.mapped(a[:4], device)), expected[:4])
        offload.fill(pyomp.mapped(a[0, ::2], device), 99)
        pyomp.target_update(from_=a[0, 2:], device=device)
        assert a[0].tolist() == [0, -1, 99, 3, 99, 5, 99, 7]
        assert "only partly mapped" in failure(pyomp.target_update, to=[a[:, 0]], device=device)
        assert "not mapped" in failure(pyomp.target_update, to=[unmapped], device=device, present=True)
        assert "not mapped" in failure(pyomp.mapped, a[0], omp.omp_get_num_devices() - 1)
        assert pyomp.mapped(a[:0], device).shape == (0, 8)
        omp.omp_set_default_device(device)
        assert pyomp.mapped(a[0]).ptr == pyomp.mapped(a[0], device).ptr
        leave(a[:4])
        assert a[0, 0] == 99 and "not mapped" in failure(pyomp.mapped, a[0])
    assert pyomp.mapped(a, -1) is pyomp.mapped(a, omp.omp_get_initial_device()) is a
    print(failure(pyomp.mapped, a, 99))
    """
    assert run_python(_START + script).startswith("ValueError: PyOMP has no device 99")


@needs_pyomp
def test_from_pyomps_functions(run_python):
    script = """
    @njit
    def copy_edges(edges, there, first_row):
        with openmp("parallel for"):
            for row in range(len(edges)):
                offload.copy(edges[row], there[first_row + row, ::7])

    @numba.njit
    def upload(view, device):
        pyomp.target_update(to=view, device=device, present=True)

    @numba.njit
    def try_upload(view, device):
        try:
            pyomp.target_update(to=view, device=device, present=True)
        except Exception:
            return False
        return True

    for device in devices:
        mapping = f"target data map(tofrom: a) device({device})"

        @njit
        def exchange(a, edges, device):
            with openmp(mapping):
                a[:] = -a
                pyomp.target_update(to=[a[:, 0], a[:, -1]], device=device)
                pyomp.target_update(from_=(a[1], a[2:4, 2:4]), device=device)
                there = pyomp.mapped(a, device)
                copy_edges(edges, there, 0)
                offload.fill(there[0, 1:-1], a[1, 1] + a[2, 2])

        @njit
        def mistake(a, view, edges, first_row):
            with openmp(mapping):
                a[0, 0] = 0  # PyOMP does not map an array that its block never names
                copy_edges(edges, pyomp.mapped(view, device), first_row)

        @njit
        def mistake_in_helper(a, view):
            with openmp(mapping):
                a[0, 0] = 0
                upload(view, device)

        a, edges = np.arange(48.0).reshape(6, 8), np.zeros((6, 2))
        expected = a.copy()
        expected[:, ::7] *= -1
        expected[0, 1:-1] = 9 + 18
        exchange(a, edges, device)
        assert np.array_equal(a, expected) and np.array_equal(edges, a[:, ::7])
        assert "are not mapped" in failure(mistake, a, a.copy(), edges, 0)
        assert failure(mistake, a, a, edges, 1).startswith("IndexError: index 6 is out of bounds")
        assert "are not mapped" in failure(mistake_in_helper, a, edges) == failure(upload, edges, device)
        assert not try_upload(edges, device) and failure(mistake_in_helper, a, a) is None
    print("checked")
    """
    assert run_python(_START + script) == "checked"
