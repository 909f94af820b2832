"""`omp_target_memset`."""

from ..program import Program
from ..rectangles import Rectangle, flat
from .calls import memset
from .rule import each_device, left_open, required

_SECTION = "6.0, 25.8.1"


def _setting(program: Program, device: int, block: Rectangle, value: int = 0x5C) -> None:
    dst = program.buffer("dst", device, block.dst.nbytes)
    memset(program, dst + block.dst.start, value, block.volume[0])
    program.verify()


for _name, _statement, _examples in (
    ("count", "it sets `count` bytes", [flat(1), flat(4096)]),
    (
        "unaligned",
        "the pointer and the count need no alignment",
        [flat(n, n % 7) for n in (2, 3, 17, 40_001)],
    ),
    ("zero_count", "a count of 0 writes nothing", [flat(0, 5)]),
):
    required(f"memset.{_name}", _SECTION, _statement, each_device, examples=_examples)(_setting)
required(
    "memset.megabytes",
    _SECTION,
    "it sets more than a staging buffer is likely to hold",
    each_device,
    examples=[flat(9 * 2**20 + 5, 3)],
    is_large=True,
)(_setting)


@required("memset.value", _SECTION, "the value is cut to a byte", each_device, examples=[0, 255, 0x1AB, -2])
def _value(program: Program, device: int, value: int) -> None:
    _setting(program, device, flat(16), value)


@required("memset.result", _SECTION, "it returns its pointer", each_device, examples=[8, 0])
def _result(program: Program, device: int, count: int) -> None:
    dst = program.buffer("dst", device, 16) + 3
    program.expect(memset(program, dst, 1, count), "==", dst)


@left_open("memset.null", _SECTION, "the pointer is NULL", each_device, promise="returns NULL")
def _null(program: Program, device: int) -> None:
    program.observe(program.call("omp_target_memset", None, 1, 8, device))
