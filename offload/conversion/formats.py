"""The number formats that a copy can convert between, and which `casting` each conversion needs."""

from dataclasses import dataclass, replace

BOOL, UNSIGNED, SIGNED, FLOAT, COMPLEX = range(5)  # "same_kind" allows a step to any later one

# Each allows what those before it do. All but "exact" are NumPy's.
CASTINGS = ("no", "equiv", "exact", "safe", "same_kind", "unsafe")


@dataclass(frozen=True)
class Format:
    name: str
    kind: int
    bits: int  # of a complex number, those of each part
    exponent_bits: int = 0
    has_infinity: bool = True  # if not, the top exponent holds numbers too, and all ones is the only NaN
    is_swapped: bool = False  # its bytes are not in the machine's order

    def __str__(self) -> str:
        return f"swapped_{self.name}" if self.is_swapped else self.name

    @property
    def itemsize(self) -> int:
        return self.bits // 8 * (2 if self.kind == COMPLEX else 1)

    @property
    def fraction_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def precision(self) -> int:
        """It holds every natural number of so many bits."""
        if self.kind >= FLOAT:
            return self.fraction_bits + 1
        return 1 if self.kind == BOOL else self.bits - (self.kind == SIGNED)

    def swapped(self, is_swapped: bool = True) -> "Format":
        return replace(self, is_swapped=is_swapped and self.bits > 8)


FORMATS = {
    each.name: each
    for each in (
        Format("bool", BOOL, 8),
        *(Format(f"uint{bits}", UNSIGNED, bits) for bits in (8, 16, 32, 64)),
        *(Format(f"int{bits}", SIGNED, bits) for bits in (8, 16, 32, 64)),
        Format("float8_e4m3fn", FLOAT, 8, 4, has_infinity=False),
        Format("float8_e5m2", FLOAT, 8, 5),
        Format("float16", FLOAT, 16, 5),
        Format("bfloat16", FLOAT, 16, 8),
        Format("float32", FLOAT, 32, 8),
        Format("float64", FLOAT, 64, 11),
        Format("complex64", COMPLEX, 32, 8),
        Format("complex128", COMPLEX, 64, 11),
    )
}


def casting_needed(dst: Format, src: Format) -> str:
    if dst.name == src.name:
        return "no" if dst == src else "equiv"
    if dst.kind < src.kind:
        return "unsafe"
    if dst.precision >= src.precision and dst.exponent_bits >= src.exponent_bits:
        return "exact"
    # NumPy calls it safe to round a 64-bit integer to the widest float.
    return "safe" if src.kind < FLOAT <= dst.kind and dst.bits == 64 else "same_kind"
