"""Telling numba's type inference about a call of one of our functions in a user's `@njit` function."""

import inspect
from collections.abc import Callable
from typing import Any

from numba import TypingError, types

from .numba_internals import AbstractTemplate, signature

ArgumentTypes = dict[str, Any]  # by the parameters' names; one that was left out has numba's Omitted


def template_for(
    key: Any, function: Callable[..., Any], result_type: Callable[[ArgumentTypes, Any], Any], *receiver: Any
) -> type:
    """numba's typing rule for calls with the parameters of `function`. A method's has a `receiver` type.

    `result_type` gets the arguments' types, and the rule itself.
    """
    # numba mishandles keyword-only parameters.
    parameters = [
        each.replace(kind=each.POSITIONAL_OR_KEYWORD)
        for each in inspect.signature(function).parameters.values()
    ]
    python_signature = inspect.Signature(parameters)

    def generic(template: Any, arguments: tuple[Any, ...], keywords: ArgumentTypes) -> Any:
        try:
            given = python_signature.bind(*receiver, *arguments, **keywords).arguments
        except TypeError as error:
            raise TypingError(f"{function.__name__}: {error}") from None
        kinds = {each.name: given.get(each.name, types.Omitted(each.default)) for each in parameters}
        call = signature(result_type(kinds, template), *kinds.values()).replace(pysig=python_signature)
        return call.as_method() if receiver else call

    members = {"key": staticmethod(key), "generic": generic, "prefer_literal": True}
    return type(function.__name__, (AbstractTemplate,), members)


def takes_fancy_index(template: Any, position: int, keyword: str) -> bool:
    """Whether the function that is being typed calls by this rule with an argument such as `a[indices]`."""
    if not template.context.callstack:  # a later pass asks again
        return False
    inference = template.context.callstack[0].typeinfer

    def types_of(variable: Any) -> list[Any]:
        kinds = inference.typevars[variable.name].get()
        return [each for kind in kinds for each in (kind if isinstance(kind, types.BaseTuple) else [kind])]

    for block in inference.func_ir.blocks.values():
        selections = [
            each
            for each in block.find_exprs("getitem")
            if any(isinstance(kind, types.Array | types.List) for kind in types_of(each.index))
        ]
        fancy = {
            step.target.name
            for step in block.body
            if any(getattr(step, "value", None) is each for each in selections) and step.target.is_temp
        }
        for call in block.find_exprs("call") if fancy else ():
            argument = call.args[position] if position < len(call.args) else dict(call.kws).get(keyword)
            rules = [
                getattr(kind, "templates", [getattr(kind, "template", None)]) for kind in types_of(call.func)
            ]
            if argument and argument.name in fancy and any(type(template) in each for each in rules):
                return True
    return False
