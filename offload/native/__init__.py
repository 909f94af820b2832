"""The numba and LLVM machinery that lets the rest of the project read as plain Python.

In compiled code every value is one 64-bit word: an integer, or the address of a `Struct`, of an
array field or of a string literal. Nothing is reference counted, and nothing raises.
"""

from .callbacks import callback, users_callback
from .functions import FunctionTable, address_of, builtin, compiled, external, helper, inline
from .memory import (
    atomic_add,
    atomic_exchange,
    atomic_load,
    atomic_store,
    call,
    fence,
    move_bytes,
    pick_items,
    prefetch,
    prefetch_to_write,
    product_overflows,
    spin_hint,
    stream_line,
    transpose_square,
)
from .structs import Atomic, Int32, Struct, Text, Word, at, local, size_of, static, words

__all__ = [
    "Atomic",
    "FunctionTable",
    "Int32",
    "Struct",
    "Text",
    "Word",
    "address_of",
    "at",
    "atomic_add",
    "atomic_exchange",
    "atomic_load",
    "atomic_store",
    "builtin",
    "call",
    "callback",
    "compiled",
    "external",
    "fence",
    "helper",
    "inline",
    "local",
    "move_bytes",
    "pick_items",
    "prefetch",
    "prefetch_to_write",
    "product_overflows",
    "size_of",
    "spin_hint",
    "static",
    "stream_line",
    "transpose_square",
    "users_callback",
    "words",
]
