"""How a kernel turns a thread's number into addresses."""

from typing import Annotated, Any

from offload.native import Struct

from .emitter import Emitter, Value, Variable

THREADS = 256  # in a thread block
UNITS = (1, 2, 4, 8, 16)  # the sizes of a load or a store
LAUNCH_LIMIT = 1 << 30  # bytes in one launch's block, so that every count fits in 31 bits


class GridAxis(Struct):
    """An axis as a kernel gets it, with its extent ready for division: a GPU has no instruction for that."""

    extent: int
    magic: int  # n // extent == n * magic >> shift, for n below 2**31
    shift: int
    dst_stride: int
    src_stride: int


GridAxes = Annotated[list[GridAxis], 32]  # more than a normalised block within the limit can have


def divide(number: Value, axis: Any) -> tuple[Value, Value]:
    quotient = (number.assume_32_bits() * axis.magic.assume_32_bits() >> axis.shift).assume_32_bits()
    return quotient, (number - quotient * axis.extent).assume_32_bits()


def unravel(k: Emitter, shape: Any, number: Value, dst: Value, src: Value) -> tuple[Value, Value, Value]:
    """Count `number` through the shape's axes. Returns what is left of it, and the addresses reached."""
    rest, dst_at, src_at = Variable(number), Variable(dst), Variable(src)
    with k.loop(0, shape.rank) as index:
        axis = shape.axes[index]
        rest.value, step = divide(rest.value, axis)
        dst_at.value += step * axis.dst_stride
        src_at.value += step * axis.src_stride
    return rest.value, dst_at.value, src_at.value
