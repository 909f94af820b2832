"""From a Python function to LLVM IR, by the three stages of numba's compiler that our code needs.

They read the bytecode, infer the types, and write the instructions. numba's other passes serve arrays,
closures, exceptions and reference counts. One more is SSA, without which a variable has one type throughout
its function: it cannot hold a struct here and an integer there.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from . import machine_code
from .contexts import target_context, word_function
from .numba_internals import (
    ByteCode,
    ConfigStack,
    Flags,
    FunctionIdentity,
    Interpreter,
    Lower,
    PythonFunctionDescriptor,
    numba_ir,
    relies_on,
    type_inference_stage,
)
from .primitives import CallSite, symbol_of
from .signatures import signature_of

_helper_numbers = itertools.count()  # two helpers can have one name


@dataclass(frozen=True, eq=False)
class _Helper:
    symbol: str
    module: Any  # parsed and simplified
    helpers: tuple["_Helper", ...]


class _Module(ir.Module):  # type: ignore[misc]
    """One function's instructions, under its symbol. numba's lowering takes it for a library too."""

    def __init__(self, symbol: str) -> None:
        super().__init__(symbol)
        self.helpers: dict[_Helper, None] = {}  # those that it calls, directly or not, callees first

    def create_ir_module(self, name: str) -> "_Module":
        return self


def _with_plain_constants(block: Any) -> Iterator[Any]:
    """Its steps, changed so that a variable which is given a constant can later be given another."""
    for step in block.body:
        constant = getattr(step, "value", None)
        if isinstance(constant, numba_ir.Const | numba_ir.Global):
            if isinstance(constant.value, str):
                step.value = numba_ir.Const(constant.value, step.loc, use_literal_type=False)
            if not step.target.is_temp or step.target.name.startswith("$phi"):
                # numba converts to a variable's type only what comes from another variable.
                temporary = block.scope.make_temp(step.loc)
                yield numba_ir.Assign(step.value, temporary, step.loc)
                step.value = temporary
        yield step


class _Interpreter(Interpreter):  # type: ignore[misc]
    def post_process(self, peepholes: Any, steps: Any) -> Any:
        """In place of numba's peepholes, which look for `with`, dictionaries and starred arguments."""
        for block in steps.blocks.values():
            block.body = list(_with_plain_constants(block))
        return steps


relies_on(Interpreter, "post_process")
relies_on(Lower, "lower_normal_function")


def _lower(function: Callable[..., Any], symbol: str) -> _Module:
    context, declared, module = target_context(), signature_of(function), _Module(symbol)
    identity = FunctionIdentity.from_function(function)
    with ConfigStack().enter(Flags()), context.push_code_library(module):
        steps = _Interpreter(identity).interpret(ByteCode(identity))
        variables, result, calls, _ = type_inference_stage(
            context.typing_context, context, steps, declared.args, declared.return_type
        )
        description = PythonFunctionDescriptor.from_specialized_function(
            steps, variables, result, calls, mangler=None, inline=False, noalias=False, abi_tags=()
        )
        Lower(context, module, description, steps).lower_normal_function(description)
    return module


@functools.cache
def _translate_helper(function: Callable[..., Any], always_inline: bool) -> _Helper:
    module = _lower(function, f"{symbol_of(function)}.{next(_helper_numbers)}")
    if always_inline:
        module.get_global(module.name).attributes.add("alwaysinline")
    return _Helper(module.name, machine_code.simplify(module), tuple(module.helpers))


def call_helper(site: CallSite, function: Callable[..., Any], words: list[Any], always_inline: bool) -> Any:
    helper, module = _translate_helper(function, always_inline), site.builder.module
    module.helpers |= dict.fromkeys((*helper.helpers, helper))
    return site.builder.call(word_function(module, helper.symbol, len(words)), words)


def translate(function: Callable[..., Any]) -> Any:
    """An LLVM module with the function, under its symbol, and with all of its helpers."""
    source = _lower(function, symbol_of(function))
    module = machine_code.simplify(source)
    for helper in source.helpers:
        module.link_in(helper.module, preserve=True)
    return module
