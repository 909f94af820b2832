"""The disk cache of compiled code, each time in a new process."""

import concurrent.futures
import shutil
import stat
from pathlib import Path

import pytest

import offload

# It runs one small function of ours, and says whether that came from the cache.
_FILL_THE_CACHE = """
    import numpy as np
    from offload.hostcopy.rows import repeat_row
    from offload.native import contexts
    row = np.array([7, 0], "u1")
    repeat_row(row.ctypes.data + 1, row.ctypes.data, 1, 1)
    print(row[1], "compiled" if contexts.target_context.cache_info().currsize else "cached")
"""
_COMPILED, _CACHED = "7 compiled", "7 cached"
# Permissions would not stop root.
_READ_ONLY = "\n    import numba, os; os.access = lambda *_, **__: False"
_FULL_DISK = "\n    import numba, resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"


def _files_in(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_processes_fill_the_cache_together(run_python, tmp_path):
    script = "import offload; print(offload.to_host(memoryview(b'abcd')[::-2]))"
    with concurrent.futures.ThreadPoolExecutor() as threads:
        runs = [threads.submit(run_python, script, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    assert [run.result() for run in runs] == ["[100  98]"] * 3
    written = {path: path.stat().st_mtime_ns for path in _files_in(tmp_path)}
    assert run_python(script, NUMBA_CACHE_DIR=str(tmp_path)) == "[100  98]"
    assert written == {path: path.stat().st_mtime_ns for path in _files_in(tmp_path)} != {}


@pytest.mark.parametrize("damage", [lambda data: data[:40], lambda data: data[:-64] + bytes(64)])
def test_a_damaged_cache_is_mended(run_python, tmp_path, damage):
    assert run_python(_FILL_THE_CACHE, NUMBA_CACHE_DIR=str(tmp_path)) == _COMPILED
    for path in _files_in(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    runs = [run_python(_FILL_THE_CACHE, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == [_COMPILED, _CACHED]


@pytest.mark.parametrize("obstacle", [_READ_ONLY, _FULL_DISK], ids=["read-only install", "full disk"])
def test_it_works_where_the_cache_cannot_be_written(run_python, tmp_path, obstacle):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    assert run_python(obstacle + _FILL_THE_CACHE, **settings) == _COMPILED
    assert not _files_in(tmp_path)


def test_a_read_only_cache_serves_another_user_and_another_copy_of_the_source(run_python, tmp_path):
    cache, elsewhere = tmp_path / "cache", tmp_path / "elsewhere"
    script = f"\n    import os; os.umask(0o022){_FILL_THE_CACHE}"
    assert run_python(script, NUMBA_CACHE_DIR=str(cache)) == _COMPILED
    assert all(path.stat().st_mode & stat.S_IROTH for path in cache.rglob("*"))
    shutil.copytree(Path(offload.__file__).parent, elsewhere / "offload", copy_function=shutil.copy)
    script = f"\n    import sys; sys.path.insert(0, {str(elsewhere)!r}){_READ_ONLY}{_FILL_THE_CACHE}"
    assert run_python(script, NUMBA_CACHE_DIR=str(cache), HOME="/nowhere") == _CACHED


def test_each_processor_has_its_own_code(run_python, tmp_path):
    generic = {"NUMBA_CPU_NAME": "generic"}
    runs = [
        run_python(_FILL_THE_CACHE, NUMBA_CACHE_DIR=str(tmp_path), **cpu) for cpu in ({}, generic, generic)
    ]
    assert runs == [_COMPILED, _COMPILED, _CACHED]


# Compiling everything would take half a minute, so only one small function of each package is left.
_COMPILE = """
    import sys
    from offload import __main__, precompile
    from offload.device import registry
    precompile._import_all_compiled_code()
    kept = "offload.hostcopy.rows.repeat_row", "offload_plugins.nvptx.modules.launch_kernel"
    precompile.UNITS = {symbol: precompile.UNITS[symbol] for symbol in kept}
    sys.argv[1:] = ["compile"]
    try:
        __main__.main()
    except SystemExit as error:
        print(error)
    assert registry._state.targets is None
"""


def test_compile_fills_the_cache_and_starts_no_device(run_python, tmp_path):
    output = run_python(_COMPILE, NUMBA_CACHE_DIR=str(tmp_path))
    assert f"1 of 2\n    2 of 2\nFilled {tmp_path}/offload\n" in output
    assert len(_files_in(tmp_path)) == 3  # with the PTX of the first kernels
    assert run_python(_FILL_THE_CACHE, NUMBA_CACHE_DIR=str(tmp_path)) == _CACHED


def test_ptx_is_generated_once_for_each_group_of_kernels(run_python, tmp_path):
    script = """
        from offload_plugins.nvptx import kernels, modules
        {}
        for kernel in (kernels.FILL_KERNEL, kernels.SINGLE_BLOCK_KERNELS[4]):
            print(f".entry {{kernel.name}}(".encode() in modules._cached_ptx([kernel]))
    """
    for change in ("", "del modules.to_ptx"):
        assert run_python(script.format(change), NUMBA_CACHE_DIR=str(tmp_path)) == "True\nTrue"


@pytest.mark.parametrize(
    ("obstacle", "message"), [(_READ_ONLY, "can be written; set NUMBA_CACHE_DIR"), (_FULL_DISK, "disk full?")]
)
def test_compile_says_why_it_cannot(run_python, tmp_path, obstacle, message):
    output = run_python(obstacle + _COMPILE, NUMBA_CACHE_DIR=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert output.splitlines()[-1].startswith("offload: compile: ")
    assert message in output and str(tmp_path) in output


def test_a_change_in_another_file_is_compiled_anew(run_python, tmp_path):
    package = tmp_path / "sample"
    package.mkdir()
    (package / "__init__.py").write_text(
        "from offload.native import compiled\nfrom .callee import answer\n"
        "@compiled\ndef ask() -> int: return answer()\n"
    )
    script = f"import sys; sys.path.append({str(tmp_path)!r}); import sample; print(sample.ask())"
    settings = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for value in ("1", "22"):
        (package / "callee.py").write_text(
            f"from offload.native import helper\n@helper\ndef answer() -> int: return {value}\n"
        )
        assert run_python(script, **settings) == value
