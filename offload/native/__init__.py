"""The numba and LLVM machinery that lets the rest of the project read as plain Python.

In compiled code every value is one 64-bit word: an integer, or the address of a `Struct`, of an
array field or of a string literal. Nothing is reference counted, and nothing raises.
"""

from .builtins import builtin, preload, with_gil, without_gil
from .callbacks import call_python, callback, is_foreign_thread, users_callback
from .cpython import module_count
from .foreign import FunctionTable
from .functions import address_of, compiled, helper, inline
from .instructions import (
    atomic_add,
    atomic_exchange,
    atomic_load,
    atomic_store,
    call,
    fence,
    load_integer,
    move_bytes,
    pick_items,
    prefetch,
    prefetch_far,
    prefetch_to_write,
    product_overflows,
    stream_line,
    transpose_square,
)
from .interruptions import as_method, finaliser, prepare_finalisers, with_cleanup
from .signatures import Object
from .structs import (
    Atomic,
    HalfWord,
    Int32,
    Pointer,
    Struct,
    Text,
    Word,
    at,
    copy_struct,
    local,
    long_list,
    size_of,
    static,
    words,
)

__all__ = [
    "Atomic",
    "FunctionTable",
    "HalfWord",
    "Int32",
    "Object",
    "Pointer",
    "Struct",
    "Text",
    "Word",
    "address_of",
    "as_method",
    "at",
    "atomic_add",
    "atomic_exchange",
    "atomic_load",
    "atomic_store",
    "builtin",
    "call",
    "call_python",
    "callback",
    "compiled",
    "copy_struct",
    "fence",
    "finaliser",
    "helper",
    "inline",
    "is_foreign_thread",
    "load_integer",
    "local",
    "long_list",
    "module_count",
    "move_bytes",
    "pick_items",
    "prefetch",
    "prefetch_far",
    "prefetch_to_write",
    "preload",
    "prepare_finalisers",
    "product_overflows",
    "size_of",
    "static",
    "stream_line",
    "transpose_square",
    "users_callback",
    "with_cleanup",
    "with_gil",
    "without_gil",
    "words",
]
