"""Single machine operations that Python has no words for. They exist only in compiled code."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types

from .numba_internals import cgutils
from .primitives import I32, I64, CallSite, compiled_only, pointer, primitive

_BYTE = ir.IntType(8)
_LINE = ir.VectorType(I64, 8)


def _operation(emit: Callable[[CallSite], Any], returns: Any = types.void) -> Callable[..., Any]:
    return primitive(emit, returns)(compiled_only(emit.__name__))


def _word_operation(emit: Callable[[CallSite], Any]) -> Callable[..., int]:
    return _operation(emit, types.int64)


@_operation
def move_bytes(site: CallSite) -> None:
    """move_bytes(dst, src, nbytes): memcpy, which becomes plain loads and stores for a constant size."""
    dst, src, nbytes = site.words()
    builder = site.builder
    cgutils.raw_memcpy(builder, pointer(builder, dst, _BYTE), pointer(builder, src, _BYTE), nbytes, 1)


def mark_as_streaming(builder: Any, store: Any) -> None:
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@_operation
def stream_line(site: CallSite) -> None:
    """stream_line(dst, src): copy 64 bytes to an aligned `dst`, past the cache. A `fence` publishes them."""
    dst, src = (pointer(site.builder, address, _LINE) for address in site.words())
    mark_as_streaming(site.builder, site.builder.store(site.builder.load(src, align=1), dst, align=64))


@_operation
def pick_items(site: CallSite) -> None:
    """pick_items(dst, src, unit, step, count): lay side by side `count` items that are `step` items apart.

    The last three are literals. It reads the gaps too, the one after the last item included.
    """
    builder, (dst, src, *_) = site.builder, site.words()
    unit, step, count = (kind.literal_value for kind in site.types[-3:])
    lowest, item = min(step * (count - 1), 0), ir.IntType(8 * unit)
    span = pointer(builder, builder.add(src, I64(lowest * unit)), ir.VectorType(item, abs(step) * count))
    items, mask = builder.load(span, align=1), [number * step - lowest for number in range(count)]
    picked = builder.shuffle_vector(items, items, ir.Constant(ir.VectorType(I32, count), mask))
    builder.store(picked, pointer(builder, dst, picked.type), align=1)


@_operation
def transpose_square(site: CallSite) -> None:
    """transpose_square(dst, dst_pitch, src, src_pitch, unit, side): transpose side x side items in registers.

    `unit`, an item's bytes, and `side` are literal powers of two.
    """
    builder, (dst, dst_pitch, src, src_pitch, _, _) = site.builder, site.words()
    unit, side = (kind.literal_value for kind in site.types[-2:])
    vector, half = ir.VectorType(ir.IntType(8 * unit), side), side // 2

    def line(first: Any, pitch: Any, number: int) -> Any:
        return pointer(builder, builder.add(first, builder.mul(pitch, I64(number))), vector)

    def interleave(one: Any, other: Any, start: int) -> Any:
        mask = [start + item // 2 + item % 2 * side for item in range(side)]
        return builder.shuffle_vector(one, other, ir.Constant(ir.VectorType(I32, side), mask))

    lines = [builder.load(line(src, src_pitch, number), align=1) for number in range(side)]
    for _ in range(half.bit_length()):  # log2(side) perfect shuffles make a transpose
        lines = [interleave(lines[n], lines[n + half], start) for n in range(half) for start in (0, half)]
    for number, value in enumerate(lines):
        builder.store(value, line(dst, dst_pitch, number), align=1)


def emit_prefetch(builder: Any, word: Any, for_writing: bool, locality: int = 3) -> None:
    address = pointer(builder, word, _BYTE)
    prototype = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
    data_cache = I32(1)
    builder.call(function, [address, I32(int(for_writing)), I32(locality), data_cache])


@_operation
def prefetch(site: CallSite) -> None:
    """prefetch(address): start loading a cache line. Any address is safe."""
    emit_prefetch(site.builder, site.word(0), for_writing=False)


@_operation
def prefetch_far(site: CallSite) -> None:
    """The same, but only into the second-level cache, which can wait for more lines at a time."""
    emit_prefetch(site.builder, site.word(0), for_writing=False, locality=2)


@_operation
def prefetch_to_write(site: CallSite) -> None:
    """The same, and take the line away from other caches, which a write would have to wait for."""
    emit_prefetch(site.builder, site.word(0), for_writing=True)


@_operation
def fence(site: CallSite) -> None:
    site.builder.fence("seq_cst")


@_operation
def spin_hint(site: CallSite) -> None:
    """Tell the processor that this is a waiting loop, so that its other hardware thread can run."""
    binding.initialize_native_asmparser()
    instruction = {"x86_64": "pause", "aarch64": "yield"}.get(platform.machine(), "")
    site.builder.asm(ir.FunctionType(ir.VoidType(), []), instruction, "", [], side_effect=True)


@_word_operation
def atomic_load(site: CallSite) -> Any:
    return site.builder.load_atomic(pointer(site.builder, site.word(0)), "seq_cst", 8)


@_operation
def atomic_store(site: CallSite) -> None:
    """atomic_store(field, value): publishes earlier writes, but later reads may overtake it."""
    site.builder.store_atomic(site.word(1), pointer(site.builder, site.word(0)), "release", 8)


@_word_operation
def atomic_add(site: CallSite) -> Any:
    """atomic_add(field, amount): returns the old value."""
    return site.builder.atomic_rmw("add", pointer(site.builder, site.word(0)), site.word(1), "seq_cst")


@_word_operation
def atomic_exchange(site: CallSite) -> Any:
    """atomic_exchange(field, value): returns the old value."""
    return site.builder.atomic_rmw("xchg", pointer(site.builder, site.word(0)), site.word(1), "seq_cst")


@_word_operation
def load_integer(site: CallSite) -> Any:
    """load_integer(address, nbytes): a signed integer at any alignment. `nbytes` is a literal."""
    kind = ir.IntType(8 * site.types[-1].literal_value)
    return site.builder.sext(site.builder.load(pointer(site.builder, site.word(0), kind), align=1), I64)


@_word_operation
def product_overflows(site: CallSite) -> Any:
    """product_overflows(a, b): whether a * b needs more than 64 signed bits."""
    return site.builder.zext(
        site.builder.extract_value(site.builder.smul_with_overflow(*site.words()), 1), I64
    )


@_word_operation
def call(site: CallSite) -> Any:
    """call(address, *arguments): call the C function at `address`, which returns a word."""
    address, *arguments = site.words()
    return site.call(address, arguments)
