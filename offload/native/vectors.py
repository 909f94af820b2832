"""Arithmetic on short vectors, written as Python that emits LLVM IR, and a host loop around such code.

The same IR serves the CPU and the GPU, so a computation that both need is written once.
"""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from .instructions import emit_prefetch, mark_as_streaming
from .numba_internals import cgutils, cpu_target, global_compiler_lock
from .primitives import I32, I64, pointer

_FLOATS = {16: ir.HalfType(), 32: ir.FloatType(), 64: ir.DoubleType()}
_FLOAT_BITS = {kind: bits for bits, kind in _FLOATS.items()}
_LINE = 64  # bytes in a cache line
_never_freed: list[object] = []


def _operator(for_integers: str, for_floats: str = "") -> Callable[["Vector", "Vector | float"], "Vector"]:
    def apply(left: "Vector", right: "Vector | float") -> "Vector":
        instruction = getattr(left.builder, for_floats if left.is_float else for_integers)
        return left._wrap(instruction(left.ir, left.like(right).ir))

    return apply


def _comparison(relation: str) -> Callable[["Vector", "Vector | float"], "Vector"]:
    def compare(left: "Vector", right: "Vector | float") -> "Vector":
        instruction = left.builder.fcmp_ordered if left.is_float else left.builder.icmp_unsigned
        return left._wrap(instruction(relation, left.ir, left.like(right).ir))

    return compare


class Vector:
    """Integers, floats or conditions. Integers compare as unsigned, and any comparison with NaN is false."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        self.count: int = value.type.count
        self.is_float = value.type.element in _FLOAT_BITS
        self.bits: int = _FLOAT_BITS[value.type.element] if self.is_float else value.type.element.width

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")  # shifts in zeros
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __invert__(self) -> "Vector":
        return self._wrap(self.builder.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a vector's values are not known yet; choose with `where`")

    def _wrap(self, value: Any) -> "Vector":
        return Vector(self.builder, value)

    def _cast(self, instruction: str, element: Any, count: int = 0) -> "Vector":
        return self._wrap(
            getattr(self.builder, instruction)(self.ir, ir.VectorType(element, count or self.count))
        )

    def like(self, value: "Vector | float") -> "Vector":
        """A constant, as a Vector of this one's type."""
        if isinstance(value, Vector):
            return value
        return self._wrap(ir.Constant(self.ir.type, [float(value) if self.is_float else value] * self.count))

    def where(self, condition: "Vector", value: "Vector | float") -> "Vector":
        """This one, but with `value` where the condition holds."""
        return self._wrap(self.builder.select(condition.ir, self.like(value).ir, self.ir))

    def as_integers(self, bits: int = 0) -> "Vector":
        """The same bytes, as integers of these many bits; by default, one for each element."""
        bits = bits or self.bits
        return self._cast("bitcast", ir.IntType(bits), self.count * self.bits // bits)

    def as_floats(self) -> "Vector":
        """The same bytes, as IEEE floats."""
        return self._cast("bitcast", _FLOATS[self.bits])

    def resized(self, bits: int, is_signed: bool = False) -> "Vector":
        """Floats are rounded to the nearest, and integers lose their high bits."""
        if bits == self.bits:
            return self
        if self.is_float:
            return self._cast("fpext" if bits > self.bits else "fptrunc", _FLOATS[bits])
        return self._cast("trunc" if bits < self.bits else "sext" if is_signed else "zext", ir.IntType(bits))

    def to_floats(self, bits: int, is_signed: bool) -> "Vector":
        return self._cast("sitofp" if is_signed else "uitofp", _FLOATS[bits])

    def to_integers(self, bits: int, is_signed: bool) -> "Vector":
        """Towards zero. The result is undefined where it does not fit."""
        return self._cast("fptosi" if is_signed else "fptoui", ir.IntType(bits))

    def shuffled(self, order: list[int], other: "Vector | None" = None) -> "Vector":
        """The elements at these places, which count on into `other`."""
        mask = ir.Constant(ir.VectorType(I32, len(order)), order)
        return self._wrap(self.builder.shuffle_vector(self.ir, (self if other is None else other).ir, mask))


def host_has_half_floats() -> bool:
    """Whether the CPU converts float16 itself. If not, LLVM would call a library that may be missing."""
    *_, features = cpu_target.target_context.codegen().magic_tuple()
    return "+f16c" in features.split(",") or platform.machine() == "aarch64"


def _emit_loop(
    function: Any, step: Callable[[Vector], Vector], count: int, sizes: tuple[int, int], is_streaming: bool
) -> None:
    builder, (dst, src, length, dst_ahead, src_ahead) = (
        ir.IRBuilder(function.append_basic_block()),
        function.args,
    )
    dst_size, src_size = sizes
    with cgutils.for_range_slice(builder, I64(0), length, I64(count)) as (index, _):
        last = builder.sub(length, I64(count))
        first = builder.select(builder.icmp_signed("<", index, last), index, last)
        to, start = (
            builder.add(address, builder.mul(first, I64(size)))
            for address, size in ((dst, dst_size), (src, src_size))
        )
        for offset in range(0, count * src_size, _LINE):
            emit_prefetch(builder, builder.add(builder.add(start, src_ahead), I64(offset)), False)
        for offset in range(0, 0 if is_streaming else count * dst_size, _LINE):
            emit_prefetch(builder, builder.add(builder.add(to, dst_ahead), I64(offset)), True)
        loaded = builder.load(
            pointer(builder, start, ir.VectorType(ir.IntType(8), count * src_size)), align=1
        )
        result = step(Vector(builder, loaded)).ir
        alignment = min(count * dst_size, _LINE) if is_streaming else 1
        store = builder.store(result, pointer(builder, to, result.type), align=alignment)
        if is_streaming:
            mark_as_streaming(builder, store)
    builder.ret(I64(0))


@global_compiler_lock  # type: ignore[untyped-decorator]
def compile_loops(
    name: str, step: Callable[[Vector], Vector], count: int, sizes: tuple[int, int]
) -> list[int]:
    """The addresses of two loops over items that have these sizes in dst and in src.

    They take `(dst, src, length, dst_ahead, src_ahead)`, of which the last two say how far ahead to prefetch.
    `step` turns the bytes of `count` items into the result's. A length is 0 or at least `count`, since the
    last step overlaps the one before. The second loop stores whole cache lines past the cache.
    """
    library = cpu_target.target_context.codegen().create_library(name)
    module, symbols = library.create_ir_module(name), [f"offload.{name}", f"offload.{name}.streaming"]
    for is_streaming, symbol in enumerate(symbols):
        function = ir.Function(module, ir.FunctionType(I64, [I64] * 5), symbol)
        _emit_loop(function, step, count, sizes, bool(is_streaming))
    library.add_ir_module(module)
    _never_freed.append(library)
    return [library.get_pointer_to_function(symbol) for symbol in symbols]
