"""What a thread loads and stores in one step: the same unit, or items that it converts on the way."""

import functools
from dataclasses import dataclass

from offload.conversion.arithmetic import convert
from offload.conversion.formats import Format

from .axes import UNITS
from .emitter import Emitter, Value

Formats = tuple[Format, Format] | None  # the destination's and the source's, if the items are converted

# In place of a unit, for a block that converts. A word has as many items as fill 16 bytes on the wider side.
WORD_OF_ITEMS, ONE_ITEM, UNALIGNED_ITEM = CONVERTING_UNITS = (17, 18, 19)


@dataclass(frozen=True)
class Move:
    dst_bytes: int
    src_bytes: int
    formats: Formats = None
    is_aligned: bool = True  # if not, the bytes go singly, since a misaligned access would ruin the context

    @property
    def wider_bytes(self) -> int:
        return max(self.dst_bytes, self.src_bytes)

    def load(self, k: Emitter, address: Value, only_if: Value) -> Value:
        if self.is_aligned:
            return k.load(address, self.src_bytes, only_if=only_if)
        return k.assemble([k.load(address + byte, 1, only_if=only_if) for byte in range(self.src_bytes)])

    def store(self, k: Emitter, address: Value, loaded: Value, only_if: Value) -> None:
        with k.when(only_if):
            if self.formats:
                dst, src = self.formats
                loaded = k.compute(functools.partial(convert, dst=dst, src=src, has_half=k.has_half), loaded)
            unit = self.dst_bytes if self.is_aligned else 1
            for number, piece in enumerate([loaded] if self.is_aligned else k.split(loaded, 1)):
                k.store(address + number, unit, k.as_plain_bits(piece) if self.formats else piece)


def move_of(unit: int, formats: Formats = None) -> Move:
    if not formats:
        return Move(unit, unit)
    dst, src = (each.itemsize for each in formats)
    count = UNITS[-1] // max(dst, src) if unit == WORD_OF_ITEMS else 1
    return Move(count * dst, count * src, formats, unit != UNALIGNED_ITEM)


def kernel_name(name: str, formats: Formats) -> str:
    return f"{name}_{formats[1]}_to_{formats[0]}" if formats else name
