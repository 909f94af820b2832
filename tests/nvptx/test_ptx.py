"""The code that a GPU gets. The fake driver runs the kernels' logic, but not `GpuEmitter`'s output."""

import functools
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from fake_cuda.kernels import BYTEWISE, converting

from offload_plugins.nvptx.kernels.axes import THREADS
from offload_plugins.nvptx.kernels.channels import CHANNEL_WORD
from offload_plugins.nvptx.kernels.emitter import Kernel, to_ptx
from offload_plugins.nvptx.kernels.rows import SKEWED, SKEWED_WORD

CONVERTING = [
    *converting("bfloat16", "float32"),
    *converting("float32", "uint8"),
    *converting("complex128", "swapped_float16")[:5],
]
KERNELS = {kernel.name: kernel for kernel in BYTEWISE + CONVERTING}
every_kernel = pytest.mark.parametrize("name", KERNELS)


@functools.cache
def ptx_of(name):
    return to_ptx([KERNELS[name]])


def test_no_two_kernels_share_the_name_by_which_they_are_cached():
    alike = *converting("float32", "bfloat16"), *converting("complex128", "float16")
    kernels = {*BYTEWISE, *CONVERTING, *alike}
    assert len({kernel.name for kernel in kernels}) == len(kernels)


def find_ptxas():
    """That of NVIDIA's wheel, which the `test` extra installs; or else of a toolkit."""
    nvidia = importlib.util.find_spec("nvidia")
    wheels = [Path(folder, "cuda_nvcc/bin") for folder in nvidia.submodule_search_locations] if nvidia else []
    ptxas = shutil.which("ptxas", path=":".join(map(str, wheels))) or shutil.which("ptxas")
    assert ptxas, "install the `test` extra"
    return ptxas


@pytest.mark.parametrize("gpu", ["sm_75", "sm_90", "sm_120"])
def test_every_kernel_assembles_and_stays_in_registers(gpu, tmp_path):
    (tmp_path / "all.ptx").write_text(to_ptx(KERNELS.values()))
    command = [find_ptxas(), "--verbose", "--warning-as-error", f"--gpu-name={gpu}", "all.ptx"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    pattern = r"Function properties for (\w+)\s+(\d+) bytes stack frame.*?Used (\d+) registers"
    found = re.findall(pattern, result.stderr, re.DOTALL)
    assert {name: int(stack) for name, stack, _ in found} == dict.fromkeys(KERNELS, 0)
    assert max(int(registers) for _, _, registers in found) * THREADS <= 64 << 10  # a multiprocessor's


def test_threads_and_thread_blocks_get_their_own_numbers():
    def store_numbers(k):
        for address, number in ((8, k.thread), (16, k.thread_block_x), (24, k.thread_block_y)):
            k.store(k.thread * 0 + address, 8, number, only_if=k.thread >= 0)

    ptx = to_ptx([Kernel("probe", store_numbers, parameter_bytes=8)])
    moves = dict(re.findall(r"(?:mov|cvt)\.\S+\s+(%\w+), (\S+);", ptx))

    def origin(register):
        return origin(moves[register]) if register in moves else register

    stores = re.findall(r"st\.global\.\S+\s+\[(\S+)\], (\S+);", ptx)
    stored = {origin(address): origin(value) for address, value in stores}
    assert stored == {"8": "%tid.x", "16": "%ctaid.x", "24": "%ctaid.y"}


@every_kernel
def test_a_kernel_reads_the_dimensions_that_it_is_launched_with(name):
    expected = (
        {"%tid.x", "%ctaid.x", "%ctaid.y"}
        if re.match("rows$|rows_[a-z]|pages", name)
        else {"%tid.x", "%ctaid.x"}
    )
    assert set(re.findall(r"%n?(?:tid|ctaid)\.[xyz]", ptx_of(name))) == expected


@every_kernel
def test_a_kernel_declares_its_parameter_and_shared_memory(name):
    kernel, ptx = KERNELS[name], ptx_of(name)
    assert re.findall(r"\.entry (\w+)\(\s*\.param \.align 8 \.b8 \w+\[(\d+)\]\s*\)", ptx) == [
        (name, str(kernel.parameter_bytes))
    ]
    assert sum(map(int, re.findall(r"\.shared \.align 16 \.b8 \w+\[(\d+)\]", ptx))) == kernel.shared_bytes
    assert kernel.parameter_bytes <= 4 << 10
    assert kernel.shared_bytes <= 48 << 10


@pytest.mark.parametrize("dst", ["float16", "swapped_float16", "float32", "float64", "swapped_complex64"])
def test_no_byte_is_stored_from_a_floats_register(dst):
    """ptxas would convert the float's value to an integer, and store that."""
    ptx = to_ptx(converting(dst, "int16")[:1])
    origins = {register: instruction for instruction, register in re.findall(r"(\S+)\s+(%\w+),", ptx)}
    stored = re.findall(r"%\w+", " ".join(re.findall(r"st\.global(?:\.v\d)?\.b8\s+\[.*?\], (.*);", ptx)))
    assert {origins[register] for register in stored} == {"and.b16"}


def barriers_before(ptx):
    """Follow every path through a kernel. Yields each instruction, and the barriers passed on the way."""
    lines, paths, seen = [line.strip() for line in ptx.splitlines()], [(0, 0)], set()
    while paths:
        number, barriers = path = paths.pop()
        if path in seen or barriers > 2:
            continue
        seen.add(path)
        predicate, instruction, operand = re.match(r"(@\S+\s+)?([\w.]*)\s*([^;]*)", lines[number]).groups()
        yield instruction, barriers
        if instruction.startswith("bra"):
            paths.append((lines.index(f"{operand}:"), barriers))
        elif instruction == "bar.sync":
            paths.append((number + 1, barriers + 1))
        if predicate or not instruction.startswith(("bra", "bar.sync", "ret")):
            paths.append((number + 1, barriers))


@pytest.mark.parametrize("name", [name for name in KERNELS if name.startswith("tiles")])
def test_every_thread_passes_one_barrier_between_storing_a_tile_and_reading_it(name):
    expected = {("ld.global", 0), ("st.shared", 0), ("ld.shared", 1), ("st.global", 1), ("ret", 1)}
    found = {(instruction[:9], barriers) for instruction, barriers in barriers_before(ptx_of(name))}
    assert {step for step in found if step[0] in dict(expected)} == expected
    assert ptx_of(name).count("bar.sync") == 1  # threads must not wait at different ones


@pytest.mark.parametrize("name", [kernel.name for kernel in BYTEWISE if "_" in kernel.name])
def test_accesses_are_as_wide_as_the_kernels_unit(name):
    unit = CHANNEL_WORD if name.startswith(("pixels", "planes")) else int(name.split("_")[1])
    accesses = re.findall(r"(?:ld|st)\.(?:global|shared)(?:\.nc|\.cs)?(?:\.v(\d))?\.[bsu](\d+)", ptx_of(name))
    widths = {int(count or 1) * int(bits) // 8 for count, bits in accesses}
    entry_widths = {4, 8} if name.startswith("pages") else set()
    assert widths == ({1, SKEWED_WORD} if unit == SKEWED else {unit}) | entry_widths
    # A generic access would go to global memory too, but more slowly.
    assert set(re.findall(r"\b(?:ld|st)\.(\w+)", ptx_of(name))) <= {"param", "global", "shared"}
