"""What OpenMP leaves open about `omp_target_memcpy_rect`."""

from ..program import Program
from ..prototypes import PROTOTYPES
from ..rectangles import Rectangle, rectangle
from ..steps import Operand
from .calls import ask_rank, buffers_for, memcpy_rect, observe_copy, rect_operands
from .rectangular_copies import SECTION
from .rule import REFUSES, each_device, each_pair, left_open, once

_ROUTINE = "omp_target_memcpy_rect"
_COPIES, _IGNORES = "returns 0, copies", "returns 0, writes nothing"
_BLOCK = rectangle([2, 3], [1, 1], [0, 1], size=8)
_CUBE = rectangle([2, 3, 4])


@left_open("rect.highest_rank", SECTION, "the answer to the rank query", once, promise="returns 64")
def _highest_rank(program: Program) -> None:
    program.observe(ask_rank(program, program.host, program.host))


def _virtual_origin(program: Program, dst_device: int, src_device: int, origin: tuple[int, int]) -> None:
    """The base pointer of a mapped array section is such an origin. CUDA's driver refuses it."""
    rank, skipped = origin
    inner = [3] * (rank - 1)
    section, block = (
        rectangle([4, *inner], [first + 2, *inner], [first + 1, *inner], [1] * rank, size=2)
        for first in (0, skipped)
    )
    dst, src = buffers_for(program, dst_device, src_device, section)
    dst, src = dst - skipped * block.dst.strides[0], src - skipped * block.src.strides[0]
    observe_copy(program, memcpy_rect, dst, src, block)


for _name, _statement, _origin in (
    ("virtual_origin", "the arrays start before their allocations, and offsets lead back in", (2, 100_000)),
    ("virtual_origin_3d", "arrays of rank 3 have such a virtual origin", (3, 100_000)),
    ("wrapped_origin", "a virtual origin lies below address 0", (2, 2**46)),
):
    left_open(f"rect.{_name}", SECTION, _statement, each_pair, examples=[_origin], promise=_COPIES)(
        _virtual_origin
    )


def _upload_odd_block(program: Program, device: int, block: Rectangle) -> None:
    observe_copy(program, memcpy_rect, *buffers_for(program, device, program.host, block), block)


for _name, _statement, _block, _promise in (
    ("empty_rows", "the last number of `volume` is 0", _BLOCK._replace(volume=(2, 0)), _IGNORES),
    ("no_rows", "the first number of `volume` is 0", _BLOCK._replace(volume=(0, 3)), _IGNORES),
    ("first_dimension", "the first dimension is given as 0", _BLOCK._replace(dst_dimensions=(0, 4)), _COPIES),
    ("spilling_rows", "offset plus volume exceeds a dimension", _BLOCK._replace(dst_offsets=(1, 2)), _COPIES),
    ("wide_rows", "the volume exceeds a dimension", _BLOCK._replace(src_dimensions=(2, 2)), REFUSES),
    (
        "short_planes",
        "the volume has more rows than a plane",
        _CUBE._replace(src_dimensions=(2, 2, 4)),
        REFUSES,
    ),
):
    left_open(f"rect.{_name}", SECTION, _statement, each_device, examples=[_block], promise=_promise)(
        _upload_odd_block
    )


def _upload_with_bad_argument(program: Program, device: int, change: dict[str, Operand]) -> None:
    dst, src = buffers_for(program, device, program.host, _BLOCK)
    good = dict(zip(PROTOTYPES[_ROUTINE].parameters, rect_operands(dst, src, _BLOCK), strict=True))
    program.observe(program.call(_ROUTINE, *(good | change).values()))
    program.observe_contents(dst)


for _name, _statement, _change in (
    ("one_null", "only the source is NULL", {"src": None}),
    ("zero_element_size", "`element_size` is 0", {"element_size": 0}),
    ("zero_rank", "`num_dims` is 0", {"num_dims": 0}),
    ("null_list", "`dst_offsets` is NULL", {"dst_offsets": None}),
    ("product_overflows", "an offset times its stride exceeds 2^64", {"dst_offsets": (1, 2**61 + 1)}),
    ("sum_overflows", "the offsets in bytes add up to 2^64", {"dst_offsets": (2**58, 2**60)}),
):
    left_open(f"rect.{_name}", SECTION, _statement, each_device, examples=[_change], promise=REFUSES)(
        _upload_with_bad_argument
    )


@left_open("rect.overlap", SECTION, "the two blocks overlap", each_device, promise="returns 0, reads first")
def _overlap(program: Program, device: int) -> None:
    both = program.buffer("both", device, 90)
    program.observe(memcpy_rect(program, both, both, Rectangle(1, (7, 8), (2, 1), (0, 2), (9, 10), (9, 10))))
    program.observe_contents(both, "reads first")
