"""The conversions that this process has used. Each is compiled for the host when it is first asked for."""

import ctypes
import functools

from ..native.numba_internals import global_compiler_lock
from ..native.vectors import compile_loops, host_has_half_floats
from ..transfer.layouts import Conversion
from .arithmetic import convert
from .formats import FORMATS, Format

ITEMS_PER_STEP = 16  # of the host's loops, which take no fewer

_ALL_FORMATS = list(
    dict.fromkeys(each.swapped(is_swapped) for each in FORMATS.values() for is_swapped in (False, True))
)
CONVERSION_COUNT = len(_ALL_FORMATS) ** 2
_made: dict[int, Conversion] = {}


def formats_of(number: int) -> tuple[Format, Format]:
    """The destination's and the source's, for a `Conversion.number`."""
    dst, src = divmod(number, len(_ALL_FORMATS))
    return _ALL_FORMATS[dst], _ALL_FORMATS[src]


@global_compiler_lock  # type: ignore[untyped-decorator]
def conversion_for(dst: Format, src: Format) -> int:
    """The address of a Conversion, which lasts as long as the process."""
    number = _ALL_FORMATS.index(dst) * len(_ALL_FORMATS) + _ALL_FORMATS.index(src)
    if number not in _made:
        step = functools.partial(convert, dst=dst, src=src, has_half=host_has_half_floats())
        sizes = dst.itemsize, src.itemsize
        conversion = Conversion(
            number, *sizes, *compile_loops(f"{src}_to_{dst}", step, ITEMS_PER_STEP, sizes)
        )
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(conversion))  # native threads outlive the modules
        _made[number] = conversion
    return ctypes.addressof(_made[number])
