"""A small language for writing kernels as Python that emits LLVM IR, and its translation to PTX.

A `Value` is a 64-bit integer, a condition, or a loaded unit. Comparisons look at the low 32 bits, the GPU's
native width, so they are for counts; `is_same` and `is_below` look at all 64. All that is particular to the
GPU is in `GpuEmitter`, so another `Emitter` can run the same kernels on the CPU.
"""

import abc
import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import binding, ir

from offload.native.numba_internals import cgutils, global_compiler_lock
from offload.native.vectors import Vector

I32, I64 = ir.IntType(32), ir.IntType(64)
_TRIPLE = "nvptx64-nvidia-cuda"
_OLDEST_GPU = "sm_70"
_GLOBAL_SPACE, _SHARED_SPACE = 1, 3


def _operator(instruction: str) -> Callable[["Value", "Value | int"], "Value"]:
    def apply(left: "Value", right: "Value | int") -> "Value":
        return Value(left.builder, getattr(left.builder, instruction)(left.ir, unwrap(right)))

    return apply


def _comparison(relation: str) -> Callable[["Value", "Value | int"], "Value"]:
    def compare(left: "Value", right: "Value | int") -> "Value":
        halves = (left.builder.trunc(unwrap(each), I32) for each in (left, right))
        return Value(left.builder, left.builder.icmp_signed(relation, *halves))

    return compare


class Value:
    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value

    __add__ = __radd__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = __rmul__ = _operator("mul")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")  # shifts in zeros
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        return Value(self.builder, self.builder.neg(self.ir))

    def __invert__(self) -> "Value":
        return Value(self.builder, self.builder.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's values are not known yet; branch with `when`")

    def is_same(self, other: "Value | int") -> "Value":
        return Value(self.builder, self.builder.icmp_unsigned("==", self.ir, unwrap(other)))

    def is_below(self, limit: "Value") -> "Value":
        """Whether it is from 0 to below the limit."""
        return Value(self.builder, self.builder.icmp_unsigned("<", self.ir, limit.ir))

    def assume_32_bits(self) -> "Value":
        """Lets the compiler use the GPU's native width."""
        return self & 0xFFFF_FFFF

    def low_byte(self) -> "Value":
        return Value(self.builder, self.builder.trunc(self.ir, _unit_type(1)))


def unwrap(value: Value | int) -> Any:
    return value.ir if isinstance(value, Value) else I64(value)


class Variable:
    """A value that a loop changes."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(self._builder, I64)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.ir, self._slot)


class Parameter:
    """A part of the kernel's one parameter, read through the `Struct` that the launching code fills in."""

    def __init__(self, emitter: "Emitter", ctype: Any, offset: Value | int) -> None:
        self._emitter, self._ctype, self._offset = emitter, ctype, offset

    def __getattr__(self, name: str) -> Any:
        return self._part(self._ctype.field_types[name], getattr(self._ctype, name).offset)

    def __getitem__(self, index: Value | int) -> Any:
        element = self._ctype._type_ if issubclass(self._ctype, ctypes.Array) else self._ctype
        return self._part(element, index * ctypes.sizeof(element))

    def _part(self, ctype: Any, distance: Value | int) -> Any:
        if ctype is not ctypes.c_int64:
            return Parameter(self._emitter, ctype, self._offset + distance)
        builder = self._emitter.builder
        field = builder.gep(self._emitter.parameter_bytes, [unwrap(self._offset + distance)], inbounds=True)
        return Value(builder, builder.load(builder.bitcast(field, I64.as_pointer()), align=8))


class Kernel:
    """Its phases run in order, with a barrier between them. Only shared memory carries over."""

    def __init__(
        self, name: str, *phases: Callable[["Emitter"], None], parameter_bytes: int, shared_bytes: int = 0
    ) -> None:
        self.name, self.phases = name, phases
        self.parameter_bytes, self.shared_bytes = parameter_bytes, shared_bytes


def _unit_type(unit: int) -> Any:
    return ir.VectorType(I64, 2) if unit == 16 else ir.IntType(8 * unit)


def _size_of(kind: Any) -> int:
    return int(kind.count * _size_of(kind.element) if isinstance(kind, ir.VectorType) else kind.width // 8)


class Emitter(abc.ABC):
    has_half = False  # whether float16 has instructions of its own
    builder: Any
    parameter_bytes: Any
    thread: Value
    thread_block_x: Value
    thread_block_y: Value
    _open_loops = 0

    @abc.abstractmethod
    def pointer(self, address: Value, unit: int, is_shared: bool) -> Any:
        """An LLVM pointer to `unit` aligned bytes of global or shared memory."""

    def parameter(self, struct: type, offset: Value | int = 0) -> Any:
        return Parameter(self, struct, offset)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        branch: contextlib.AbstractContextManager[Any] = self.builder.if_then(condition.ir)
        return branch

    @contextlib.contextmanager
    def loop(self, start: int, stop: Value | int) -> Iterator[Value]:
        with cgutils.for_range_slice(self.builder, I64(start), unwrap(stop), I64(1)) as (index, _):
            self._open_loops += 1
            yield Value(self.builder, index)
            self._open_loops -= 1

    def select(self, condition: Value, if_true: Value | int, if_false: Value | int) -> Value:
        return Value(self.builder, self.builder.select(condition.ir, unwrap(if_true), unwrap(if_false)))

    def _as_items(self, word: Value, unit: int) -> Any:
        return self.builder.bitcast(
            word.ir, ir.VectorType(ir.IntType(8 * unit), _size_of(word.ir.type) // unit)
        )

    def _as_unit(self, items: Any) -> Value:
        return Value(self.builder, self.builder.bitcast(items, _unit_type(_size_of(items.type))))

    def split(self, word: Value, unit: int) -> list[Value]:
        """The items of a wider unit."""
        items = self._as_items(word, unit)
        return [
            Value(self.builder, self.builder.extract_element(items, I32(n))) for n in range(items.type.count)
        ]

    def assemble(self, items: list[Value]) -> Value:
        """Items of one size as a wider unit."""
        word = ir.Constant(ir.VectorType(items[0].ir.type, len(items)), ir.Undefined)
        for number, item in enumerate(items):
            word = self.builder.insert_element(word, item.ir, I32(number))
        return self._as_unit(word)

    def compute(self, function: Callable[[Vector], Vector], word: Value) -> Value:
        """The unit that `function` makes of this one's bytes."""
        return self._as_unit(function(Vector(self.builder, self._as_items(word, 1))).ir)

    def as_plain_bits(self, computed: Value) -> Value:
        """The same unit, ready to be stored."""
        return computed

    def _typed(self, address: Value, unit: int, is_shared: bool) -> Any:
        pointer = self.pointer(address, unit, is_shared)
        return self.builder.bitcast(pointer, _unit_type(unit).as_pointer(pointer.type.addrspace))

    def load(self, address: Value, unit: int, *, only_if: Value, is_shared: bool = False) -> Value:
        """Undefined where the condition is false. Loads with no store between them are in flight together."""
        skipped = self.builder.block
        with self.when(only_if):
            value = self.builder.load(self._typed(address, unit, is_shared), align=unit)
            taken = self.builder.block
        merged = self.builder.phi(value.type)
        merged.add_incoming(value, taken)
        # In a loop, an undefined value would keep its register from one turn to the next.
        merged.add_incoming(ir.Constant(value.type, None if self._open_loops else ir.Undefined), skipped)
        return Value(self.builder, merged)

    def load_integer(self, address: Value, unit: int) -> Value:
        """A signed one."""
        return Value(
            self.builder,
            self.builder.sext(self.builder.load(self._typed(address, unit, False), align=unit), I64),
        )

    def atomic_or(self, address: Value, bits: Value) -> Value:
        """Returns the old word."""
        return Value(
            self.builder, self.builder.atomic_rmw("or", self._typed(address, 8, False), bits.ir, "monotonic")
        )

    def fill_if_zero(self, address: Value, word: Value) -> Value:
        """Atomically. Returns the old word."""
        outcome = self.builder.cmpxchg(self._typed(address, 8, False), I64(0), word.ir, "monotonic")
        return Value(self.builder, self.builder.extract_value(outcome, 0))

    def store(
        self,
        address: Value,
        unit: int,
        value: Value,
        *,
        only_if: Value | None = None,
        is_shared: bool = False,
    ) -> None:
        with contextlib.nullcontext() if only_if is None else self.when(only_if):
            self.builder.store(value.ir, self._typed(address, unit, is_shared), align=unit)


class GpuEmitter(Emitter):
    """Adds one kernel to a module."""

    has_half = True

    def __init__(self, module: Any, kernel: Kernel) -> None:
        words = ir.ArrayType(I64, kernel.parameter_bytes // 8)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [words.as_pointer()]), kernel.name)
        function.calling_convention = "ptx_kernel"
        function.args[0].add_attribute("byval")
        function.args[0].attributes.align = 8
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.parameter_bytes = self.builder.bitcast(function.args[0], ir.IntType(8).as_pointer())
        self.thread, self.thread_block_x, self.thread_block_y = (
            Value(self.builder, self.builder.zext(self._intrinsic(f"read.ptx.sreg.{name}", I32), I64))
            for name in ("tid.x", "ctaid.x", "ctaid.y")
        )
        if kernel.shared_bytes:
            storage = ir.ArrayType(ir.IntType(8), kernel.shared_bytes)
            self._shared = ir.GlobalVariable(module, storage, f"{kernel.name}_shared", _SHARED_SPACE)
            self._shared.linkage, self._shared.align = "internal", 16
            self._shared.initializer = ir.Constant(storage, ir.Undefined)
        for number, phase in enumerate(kernel.phases):
            if number:
                self._intrinsic("barrier0", ir.VoidType())
            phase(self)
        self.builder.ret_void()

    def _intrinsic(self, name: str, result: Any) -> Any:
        prototype = ir.FunctionType(result, [])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, prototype, f"llvm.nvvm.{name}"), []
        )

    def load_integer(self, address: Value, unit: int) -> Value:
        """It is the first to leave the cache, so that a long index does not push out the pages."""
        instruction, prototype = f"ld.global.cs.s{8 * unit} $0, [$1];", ir.FunctionType(I64, [I64])
        return Value(
            self.builder, self.builder.asm(prototype, instruction, "=l,l", [address.ir], side_effect=True)
        )

    def as_plain_bits(self, computed: Value) -> Value:
        """LLVM stores a float's low byte straight from the float's register.

        NVIDIA's assembler (12.9 and 13.0 at least) takes that for a conversion of its value to an integer.
        An integer instruction that LLVM cannot see through keeps the two apart.
        """
        kind, short = computed.ir.type, ir.IntType(16)
        if _size_of(kind) > 2:
            return computed
        instruction, prototype = f"and.b16 $0, $1, {(1 << kind.width) - 1};", ir.FunctionType(short, [short])
        bits = self.builder.asm(
            prototype, instruction, "=h,h", [self.builder.zext(computed.ir, short)], False
        )
        return Value(self.builder, self.builder.trunc(bits, kind))

    def pointer(self, address: Value, unit: int, is_shared: bool) -> Any:
        if is_shared:
            return self.builder.gep(self._shared, [I32(0), self.builder.trunc(address.ir, I32)])
        return self.builder.inttoptr(address.ir, ir.IntType(8).as_pointer(_GLOBAL_SPACE))


@global_compiler_lock  # type: ignore[untyped-decorator]  # LLVM's context is shared with numba
def to_ptx(kernels: Iterable[Kernel]) -> str:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(_TRIPLE).create_target_machine(cpu=_OLDEST_GPU)
    source = ir.Module()
    source.triple, source.data_layout = _TRIPLE, str(machine.target_data)
    for kernel in kernels:
        GpuEmitter(source, kernel)
    module = binding.parse_assembly(str(source))
    return str(machine.emit_assembly(module))
