"""The plugin's kernels, emitted for the CPU, with every access checked for bounds, alignment and rights."""

import ctypes
import functools
import re

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from offload.conversion.formats import FORMATS
from offload.conversion.table import conversion_for
from offload.transfer.layouts import Layout
from offload_plugins.nvptx import kernels
from offload_plugins.nvptx.kernels.axes import UNITS
from offload_plugins.nvptx.kernels.emitter import I64, Emitter, Value

BYTEWISE = [
    kernels.ROWS_KERNEL,
    *kernels.TRICKLE_KERNELS.values(),
    kernels.FILL_KERNEL,
    *kernels.SINGLE_BLOCK_KERNELS.values(),
    *(
        kernel
        for bits in range(len(UNITS))
        for kernel in kernels.group_at(kernels.transposing_group(Layout(), bits))
    ),
    *kernels.group_at(kernels.page_group(Layout())),
]


def converting(dst, src):
    """All the kernels of the Conversion between the formats with these names."""
    formats = (
        FORMATS[name.removeprefix("swapped_")].swapped(name.startswith("swapped_")) for name in (dst, src)
    )
    layout = Layout(conversion=conversion_for(*formats))
    groups = (
        kernels.converting_rows_kernel(layout),
        kernels.page_group(layout),
        kernels.transposing_group(layout, 0),
    )
    return [kernel for first in groups for kernel in kernels.group_at(first)]


@functools.cache
def named(name):
    formats = re.fullmatch(r"[a-z]+(?:_[\dx]+)*_(\w+)_to_(\w+)", name)
    return next(
        each for each in (converting(formats[2], formats[1]) if formats else BYTEWISE) if each.name == name
    )


_READ, _WRITE = 1, 2
_BYTES = ir.IntType(8).as_pointer()

# The words of the `state` array. The reachable regions follow.
_FAULTS, _SHARED, _SHARED_BYTES, _SINK, _REGION_COUNT, _REGIONS = range(6)


@numba.cfunc("int64(CPointer(int64), int64, int64, int64, int64)")
def _translate(state, address, unit, is_shared, access):
    if address % unit == 0:
        if is_shared and 0 <= address <= state[_SHARED_BYTES] - unit:
            return state[_SHARED] + address
        for row in range(_REGIONS, _REGIONS + 4 * state[_REGION_COUNT], 4):
            if not is_shared and state[row] <= address <= state[row + 1] - unit and state[row + 3] & access:
                return address - state[row] + state[row + 2]
    state[_FAULTS] += 1
    return state[_SINK]


def _needing(access, method):
    def emit(self, *arguments, **options):
        self._access = access
        return method(self, *arguments, **options)

    return emit


class _CpuEmitter(Emitter):
    """Emits `run(parameter, state, blocks_x, blocks_y, threads)`, which takes a block phase by phase."""

    def __init__(self, module, kernel):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_BYTES, *[I64] * 4]), "run")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.parameter_bytes, self._state = function.args[:2]
        blocks_x, blocks_y, threads = (Value(self.builder, argument) for argument in function.args[2:])
        with self.loop(0, blocks_y) as self.thread_block_y, self.loop(0, blocks_x) as self.thread_block_x:
            for phase in kernel.phases:
                with self.loop(0, threads) as self.thread:
                    phase(self)
        self.builder.ret_void()

    load, load_integer = (_needing(_READ, method) for method in (Emitter.load, Emitter.load_integer))
    store, atomic_or, fill_if_zero = (
        _needing(_WRITE, method) for method in (Emitter.store, Emitter.atomic_or, Emitter.fill_if_zero)
    )

    def pointer(self, address, unit, is_shared):
        translate = self.builder.inttoptr(
            I64(_translate.address), ir.FunctionType(I64, [I64] * 5).as_pointer()
        )
        arguments = [self._state, address.ir, I64(unit), I64(int(is_shared)), I64(self._access)]
        return self.builder.inttoptr(self.builder.call(translate, arguments), _BYTES)


@functools.cache
@global_compiler_lock
def _compile(name):
    module = ir.Module()
    module.triple = binding.get_process_triple()
    _CpuEmitter(module, named(name))
    machine = binding.Target.from_triple(module.triple).create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine, ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 4)(
        engine.get_function_address("run")
    )


def run(name, parameter, blocks_x, blocks_y, threads, regions):
    """Returns how many accesses a GPU would have faulted on."""
    shared_bytes = named(name).shared_bytes
    scratch = np.zeros(shared_bytes + 64, np.uint8)
    sink = (scratch.ctypes.data + 16) & -16
    state = np.concatenate([[0, sink + 16, shared_bytes, sink, len(regions)], regions.ravel()])
    _compile(name)[1](parameter, state.ctypes.data, blocks_x, blocks_y, threads)
    return state[_FAULTS]
