"""Compiling a call of one of our functions into a user's `@njit` function.

All that goes there is the same few steps, written straight as LLVM IR, since an `@overload` compiles slowly:

1. At the first run, unpickle a request, which gives the address of a `links.Link`.
2. Offer the arguments to the Link's compiled entry.
3. If that declines, take the GIL, box the arguments, and call the Link's Python function.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from .links import ABANDONED, CATCHES, DECLINED, DONE, DROPS, GATEWAY, PASSES_ON, RAISED, CompiledFailure
from .numba_internals import cgutils
from .primitives import I64, CallSite, pointer, stack_slot, symbol_address


def call_cpython(builder: Any, name: str, result: Any, argument: Any) -> Any:
    prototype = ir.FunctionType(result, [argument.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), [argument])


def _private_word(builder: Any, name: str, kind: Any) -> Any:
    """A variable of the user's machine code, which starts as 0 in each process."""
    word = cgutils.add_global_variable(builder.module, kind, name)
    word.linkage, word.initializer = "internal", kind(None)
    return word


def interned(context: Any, builder: Any, text: str) -> Any:
    """A borrowed string, made at its first use. Making an attribute's name takes longer than the look-up."""
    slot = _private_word(builder, f"offload.interned.{text}", context.get_python_api(builder).pyobj)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(slot))):
        characters = context.insert_const_string(builder.module, text)
        builder.store(call_cpython(builder, "PyUnicode_InternFromString", slot.value_type, characters), slot)
    return builder.load(slot)


@dataclass(frozen=True, eq=False)
class UserCall:
    make_link: Callable[..., int]  # it is pickled by its name, which must therefore stay
    request: tuple[Any, ...]  # its arguments
    boxed: Sequence[int]  # the positions of the arguments that the Python function gets
    result_type: Any
    put_values: Callable[[CallSite], Any]  # lays the arguments out for the entry, and gives their address
    read_result: Callable[[CallSite, Any, Any], Any]  # makes a value of a type from the entry's word

    def __reduce__(self) -> tuple[Any, ...]:
        return self.make_link, self.request


class _Constants:
    """The Python objects that boxing needs, such as dtypes. They are unpickled once, along with the request.

    numba would read some from the function's environment, which the body of a `prange` loop can lack. The
    others it would unpickle on each call, and lose a Ctrl-C that came then.
    """

    def __init__(self, site: CallSite) -> None:
        self.python = site.context.get_python_api(site.builder)
        self.python.serialize_object, self.python.unserialize = self.add_const, self._new_reference
        self.slot = _private_word(site.builder, f"{site.builder.function.name}.constants", self.python.pyobj)
        self.objects: list[object] = []

    def add_const(self, constant: object) -> int:
        self.objects.append(constant)
        return len(self.objects) - 1

    def read_const(self, place: int) -> Any:
        return self.python.tuple_getitem(self.python.builder.load(self.slot), place)

    def _new_reference(self, place: int) -> Any:
        constant = self.read_const(place)
        self.python.incref(constant)
        return constant


class _Body:
    """Writes the three steps, as a function with numba's calling convention."""

    def __init__(self, site: CallSite, call: UserCall, handling: int) -> None:
        self._site, self._call, self._handling = site, call, handling
        self._builder, self._convention = site.builder, site.context.call_conv
        self._python = site.context.get_python_api(site.builder)
        self._constants = _Constants(site)
        self._outcome = cgutils.alloca_once_value(site.builder, I64(DECLINED))
        self._result = stack_slot(site.builder, 8)

    @contextlib.contextmanager
    def _if_outcome(self, outcome: int) -> Iterator[None]:
        with self._builder.if_then(
            self._builder.icmp_signed("==", self._builder.load(self._outcome), I64(outcome))
        ):
            yield

    def _load(self, address: Any) -> Any:
        return self._builder.load(pointer(self._builder, address))

    def _gateway(self) -> Any:
        return self._load(symbol_address(self._builder, GATEWAY.symbol_name))

    def _pass_to_gateway(self, link: Any, boxed: Any) -> None:
        arguments = [link, self._builder.load(self._outcome), boxed, self._result, I64(self._handling)]
        self._builder.store(self._site.call(self._gateway(), arguments), self._outcome)

    def _leave(self) -> None:
        with self._if_outcome(RAISED):
            self._convention.return_user_exc(self._builder, CompiledFailure)
        self._convention.return_exc(self._builder)

    def _make_link(self, slot: Any) -> None:
        builder, python = self._builder, self._python
        gil = python.gil_ensure()
        constants = python.unserialize(python.serialize_object((*self._constants.objects, self._call)))
        with builder.if_then(cgutils.is_null(builder, constants)):
            with builder.if_then(cgutils.is_not_null(builder, self._gateway())):
                self._pass_to_gateway(I64(0), I64(0))
            python.gil_release(gil)
            self._leave()
        builder.store(constants, self._constants.slot)
        address = python.long_as_longlong(python.tuple_getitem(constants, len(self._constants.objects)))
        builder.store_atomic(address, slot, "release", 8)
        python.gil_release(gil)

    def _try_entry(self, link: Any) -> None:
        site, call, entry = self._site, self._call, self._load(link)
        with cgutils.if_likely(self._builder, cgutils.is_not_null(self._builder, entry)):
            self._builder.store(site.call(entry, [link, call.put_values(site), self._result]), self._outcome)
            with self._if_outcome(DONE):
                result = call.read_result(site, call.result_type, self._load(self._result))
                self._convention.return_value(self._builder, self._for_return(result))

    def _for_return(self, value: Any) -> Any:
        return self._site.context.get_return_value(self._builder, self._call.result_type, value)

    def _box(self, position: int, slot: Any) -> None:
        builder, python, constants = self._builder, self._constants.python, self._constants
        kind, value = self._site.types[position], self._site.values[position]
        builder.store(python.get_null_object(), slot)
        with builder.if_then(cgutils.is_null(builder, python.err_occurred())):
            python.reflect_native_value(kind, value, constants)  # a list from Python may have been changed
            self._site.context.nrt.incref(builder, kind, value)  # boxing takes a reference away
            builder.store(python.from_native_value(kind, value, constants), slot)

    def _call_python(self, link: Any) -> None:
        builder, python, call = self._builder, self._python, self._call
        boxed = cgutils.alloca_once(builder, python.pyobj, max(len(call.boxed), 1))
        slots = [cgutils.gep(builder, boxed, number) for number in range(len(call.boxed))]
        gil = python.gil_ensure()
        for position, slot in zip(call.boxed, slots, strict=True):
            self._box(position, slot)
        self._pass_to_gateway(link, builder.ptrtoint(boxed, I64))
        for slot in slots:
            python.decref(builder.load(slot))
        with self._if_outcome(DONE):
            answer = builder.inttoptr(self._load(self._result), python.pyobj)
            result = python.to_native_value(call.result_type, answer)
            python.decref(answer)
            with cgutils.if_likely(builder, builder.not_(result.is_error)):
                python.gil_release(gil)
                self._convention.return_value(builder, self._for_return(result.value))
            builder.store(I64(ABANDONED), self._outcome)
            self._pass_to_gateway(link, I64(0))
        python.gil_release(gil)
        self._leave()

    def write(self) -> None:
        """The first step is written last, when the constants are known."""
        builder = self._builder
        slot = _private_word(builder, f"{builder.function.name}.link", I64)
        unlinked, linked = map(builder.append_basic_block, ("unlinked", "linked"))
        builder.cbranch(cgutils.is_null(builder, builder.load_atomic(slot, "acquire", 8)), unlinked, linked)
        builder.position_at_end(linked)
        link = builder.load_atomic(slot, "acquire", 8)
        self._try_entry(link)
        self._call_python(link)
        builder.position_at_end(unlinked)
        self._make_link(slot)
        builder.branch(linked)


def _handling_at(builder: Any) -> int:
    """Exceptions are dropped in the body of a `prange` loop, and in PyOMP's `with openmp(...)` blocks."""
    if (
        getattr(builder, "_lowerer_push_alloca_callbacks", 0) > 0
        or "numba_parfor_gufunc" in builder.function.name
    ):
        return DROPS
    return CATCHES if hasattr(builder, "_in_try_block") else PASSES_ON


def _propagate(site: CallSite, status: Any) -> None:
    """numba leaks the references that a function holds when it raises, unless its optimiser has removed them.

    That removes more of them if the way out is marked as a `raise` statement's is.
    """
    block = site.builder.block
    site.context.call_conv.return_status_propagate(site.builder, status)
    if _handling_at(site.builder) == CATCHES:
        return
    for store in (each for each in block.instructions if isinstance(each, ir.StoreInstr)):
        store.set_metadata("numba_exception_output", block.module.add_metadata([cgutils.true_bit]))


def _name_entry_blocks(module: Any) -> None:
    """PyOMP 0.6 fails on a function whose first block has another name, as that which frees a list does."""
    for function in module.functions:
        if function.name.startswith(".dtor.list") and function.blocks and function.blocks[0].name != "entry":
            function.blocks[0].name = "entry"


def emit_user_call(site: CallSite, call: UserCall) -> Any:
    """Returns a new reference. If an exception is dropped, the user's function goes on with all zeros."""
    convention, module, handling = site.context.call_conv, site.builder.module, _handling_at(site.builder)
    identity = pickle.dumps((call.request, str(site.types), handling))
    name = f"offload.call.{hashlib.sha256(identity).hexdigest()[:16]}"
    _name_entry_blocks(module)
    function = module.globals.get(name)
    if function is None:
        function = ir.Function(module, convention.get_function_type(call.result_type, site.types), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block("entry"))
        values = convention.decode_arguments(builder, site.types, function)
        _Body(CallSite(site.context, builder, site.types, values), call, handling).write()
    status, result = convention.call_function(
        site.builder, function, call.result_type, site.types, site.values
    )
    with cgutils.if_unlikely(site.builder, status.is_error):
        _propagate(site, status)
    return result
