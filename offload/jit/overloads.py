"""Which of our functions and methods compiled code can call, and what it is told about the others."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from numba import TypingError, types

from ..arrays import copying, creation, duplicates, explanation, indexed, many, pinning, plans
from ..core.errors import last_error
from ..device import allocation, registry
from ..interop.destinations import temporary_error
from ..mapping import constructs
from ..mapping import routines as mapping_routines
from ..native.numba_internals import infer_global, lower_builtin
from ..native.primitives import CallSite
from ..native.typing_rules import ArgumentTypes, takes_fancy_index, template_for
from ..openmp import dependences, routines, tasks
from ..pyomp import mapped as pyomp_mapped
from ..pyomp import target_update as pyomp_update
from ..queues.queue import Queue
from ..queues.task_queue import Event
from .calls import emit_operation
from .linking import QUEUED
from .marshalling import kind_of
from .types import DependenceType, EventType, PlanType, QueueType, device_array_type
from .values import ARRAY, CONSTANT

_INTEGER, _ADDRESS = types.int64, types.uintp


def _mapped_type(kinds: ArgumentTypes) -> Any:
    category, dtype, rank = kind_of(kinds["view"])
    if category != ARRAY:
        raise TypingError(f"mapped: the view is {kinds['view']}, but must be a NumPy array")
    return device_array_type(dtype, rank)


# The results: a numba type, or a function from the arguments' types to one.
_FUNCTIONS: dict[Callable[..., Any], Any] = {
    copying.copy: types.none,
    copying.fill: types.none,
    indexed.copy_indexed: types.none,
    indexed.copy_rects: types.none,
    many.copy_many: types.none,
    routines.omp_get_num_devices: _INTEGER,
    routines.omp_get_initial_device: _INTEGER,
    routines.omp_is_initial_device: _INTEGER,
    routines.omp_get_device_num: _INTEGER,
    routines.omp_get_default_device: _INTEGER,
    routines.omp_set_default_device: types.none,
    routines.omp_target_alloc: _ADDRESS,
    routines.omp_target_free: types.none,
    routines.omp_target_is_accessible: _INTEGER,
    routines.omp_target_memset: _ADDRESS,
    routines.omp_target_memcpy: _INTEGER,
    routines.omp_target_memcpy_rect: _INTEGER,
    tasks.omp_target_memset_async: _ADDRESS,
    tasks.omp_target_memcpy_async: _INTEGER,
    tasks.omp_target_memcpy_rect_async: _INTEGER,
    tasks.taskwait: types.none,
    dependences.depobj: DependenceType(),
    mapping_routines.omp_target_is_present: _INTEGER,
    mapping_routines.omp_get_mapped_ptr: _ADDRESS,
    pyomp_mapped: _mapped_type,
    pyomp_update: types.none,
}
_METHODS: dict[type, dict[Any, Any]] = {
    PlanType: {plans.Plan.__call__: types.none},
    QueueType: {
        **{getattr(Queue, name): EventType() for name in QUEUED},
        Queue.wait: types.none,
        Queue.close: types.none,
        Queue.supports: types.boolean,
    },
    EventType: {Event.wait: types.none, Event.done: types.boolean},
}
_PASS_IN = "call it in Python, and pass the result as an argument"
_AROUND = "call it in Python, before or after the compiled function"
_ADVICE: dict[Any, str] = {
    **dict.fromkeys((creation.empty, creation.empty_like, creation.from_pointer), _PASS_IN),
    **dict.fromkeys((plans.plan, plans.Plan, Queue, constructs.mapped), _PASS_IN),
    duplicates.to_device: "make the array in Python, pass it as an argument, and use `offload.copy`",
    duplicates.to_host: "use `offload.copy` into an array from `numpy.empty`",
    constructs.target_update: "pass the result of `offload.mapped` as an argument, and use `offload.copy`",
    **dict.fromkeys(
        (constructs.target_data, constructs.target_enter_data, constructs.target_exit_data), _AROUND
    ),
    **dict.fromkeys(
        (mapping_routines.omp_target_associate_ptr, mapping_routines.omp_target_disassociate_ptr), _AROUND
    ),
    **dict.fromkeys(
        (pinning.pin, explanation.explain, allocation.trim, registry.devices, last_error), _AROUND
    ),
}


def _check_arguments(name: str, kinds: ArgumentTypes) -> None:
    if "stream" in kinds and kind_of(kinds["stream"]).category != CONSTANT:
        raise TypingError(f"{name}: compiled code has no `stream`; pass it an `offload.Queue(stream=...)`")
    for parameter, kind in kinds.items() if name.startswith("omp_") else ():
        if any(
            isinstance(each, types.Float) for each in (kind if isinstance(kind, types.BaseTuple) else [kind])
        ):
            raise TypingError(
                f"{name}: {parameter} must be an integer, not {kind}; int64 and uint64 together make a float"
            )


def _declare(function: Callable[..., Any], result: Any, key: Any, *receiver: Any) -> type:
    name = ("pyomp." if function in (pyomp_mapped, pyomp_update) else "") + function.__qualname__

    def result_type(kinds: ArgumentTypes, template: Any) -> Any:
        _check_arguments(name, kinds)
        if "dst" in kinds and takes_fancy_index(template, list(kinds).index("dst") - len(receiver), "dst"):
            raise TypingError(str(temporary_error(function.__name__)))
        return result if isinstance(result, types.Type) else result(kinds)

    def lower(context: Any, builder: Any, call: Any, values: tuple[Any, ...]) -> Any:
        site = CallSite(context, builder, call.args, values)
        return emit_operation(site, name, inspect.signature(function).parameters, call.return_type)

    lower_builtin(key, types.VarArg(types.Any))(lower)
    return template_for(key, function, result_type, *receiver)


def _refuse(function: Any, advice: str) -> None:
    def refuse(*_: Any) -> NoReturn:
        raise TypingError(f"offload.{function.__name__} does not work in compiled code; {advice}")

    def takes_anything(*arguments: Any, **keywords: Any) -> None: ...

    infer_global(function, types.Function(template_for(function, takes_anything, refuse)))


for _function, _result in _FUNCTIONS.items():
    infer_global(_function, types.Function(_declare(_function, _result, _function)))
for _function, _advice in _ADVICE.items():
    _refuse(_function, _advice)
# numba looks for the code of a call of an object under its type's class.
METHOD_TEMPLATES = {
    (_owner, _method.__name__): _declare(
        _method, _result, _owner if _method.__name__ == "__call__" else _method, _owner()
    )
    for _owner, _methods in _METHODS.items()
    for _method, _result in _methods.items()
}
