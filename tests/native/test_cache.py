"""The disk cache of compiled code, each time in a new process."""

import concurrent.futures

import pytest

# It compiles one small function of ours, and says whether that came from the cache.
_FILL_THE_CACHE = """
    import numpy as np
    from offload.hostcopy.rows import repeat_row
    from offload.native import functions
    row = np.array([7, 0], "u1")
    repeat_row(row.ctypes.data + 1, row.ctypes.data, 1, 1)
    print(row[1], functions._units[repeat_row]._code.cache_hits)
"""


def test_processes_fill_the_cache_together(run_python, tmp_path):
    script = "import offload; print(offload.to_host(memoryview(b'abcd')[::-2]))"
    with concurrent.futures.ThreadPoolExecutor() as threads:
        runs = [threads.submit(run_python, script, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    assert [run.result() for run in runs] == ["[100  98]"] * 3
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}
    assert run_python(script, NUMBA_CACHE_DIR=str(tmp_path)) == "[100  98]"
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")} != {}


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_mended(run_python, tmp_path, files):
    assert run_python(_FILL_THE_CACHE, NUMBA_CACHE_DIR=str(tmp_path)) == "7 0"
    for path in tmp_path.rglob(files):
        path.write_bytes(path.read_bytes()[:40])
    assert [run_python(_FILL_THE_CACHE, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["7 0", "7 1"]


@pytest.mark.parametrize(
    "obstacle",
    [
        # Permissions would not stop root.
        "import os, pathlib; os.makedirs = lambda *_, **__: pathlib.Path('/proc/read-only').mkdir()",
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
    ],
    ids=["read-only install", "full disk"],
)
def test_it_works_where_the_cache_cannot_be_written(run_python, tmp_path, obstacle):
    script = f"\n    import numba; {obstacle}{_FILL_THE_CACHE}"
    assert run_python(script, NUMBA_CACHE_DIR=str(tmp_path)) == "7 0"
    assert not list(tmp_path.rglob("*.nb?"))


@pytest.mark.parametrize("locators", ["", "InTreeCacheLocator"])
def test_a_change_in_another_file_is_compiled_anew(run_python, tmp_path, locators):
    package = tmp_path / "sample"
    package.mkdir()
    (package / "__init__.py").write_text(
        "from offload.native import compiled\nfrom .callee import answer\n"
        "@compiled\ndef ask() -> int: return answer()\n"
    )
    script = f"import sys; sys.path.append({str(tmp_path)!r}); import sample; print(sample.ask())"
    settings = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_CACHE_LOCATOR_CLASSES": locators}
    for value in ("1", "22"):
        (package / "callee.py").write_text(
            f"from offload.native import helper\n@helper\ndef answer() -> int: return {value}\n"
        )
        assert run_python(script, **settings) == value
