"""The one description of converting items. The host's loops and the GPU's kernels are generated from it.

A result is `astype`'s: rounded once, to the nearest value and on a tie to the even one. Where C leaves a
float's conversion to an integer undefined, it saturates, and NaN gives 0.
"""

from ..native.vectors import Vector
from .formats import BOOL, COMPLEX, FLOAT, FORMATS, SIGNED, Format

_HALF, _SINGLE, _DOUBLE = (FORMATS[name] for name in ("float16", "float32", "float64"))


def _overflow_code(small: Format) -> int:
    """The bits of infinity; or of NaN, in a format that has none."""
    exponent = (1 << small.exponent_bits) - 1 << small.fraction_bits
    return exponent if small.has_infinity else (1 << small.bits - 1) - 1


def _widen(codes: Vector, small: Format) -> Vector:
    """Floats of 8 or 16 bits, given as integers, as float32."""
    codes = codes.resized(32)
    if small.exponent_bits == _SINGLE.exponent_bits:
        return (codes << 32 - small.bits).as_floats()
    magnitude = codes & (1 << small.bits - 1) - 1
    aligned = magnitude << _SINGLE.fraction_bits - small.fraction_bits
    normal = aligned + (_SINGLE.bias - small.bias << _SINGLE.fraction_bits)
    # With the smallest normal exponent, a subnormal gains a leading 1, which is then subtracted.
    subnormal = (normal + (1 << _SINGLE.fraction_bits)).as_floats() - 2.0 ** (1 - small.bias)
    result = normal.where(magnitude < 1 << small.fraction_bits, subnormal.as_integers())
    result = result.where(magnitude >= _overflow_code(small), aligned | _overflow_code(_SINGLE))
    return (result | codes >> small.bits - 1 << 31).as_floats()


def _narrow(values: Vector, small: Format) -> Vector:
    """float32 or float64, as the integers that are the bits of a float of 8 or 16."""
    wide, bits = _SINGLE if values.bits == 32 else _DOUBLE, values.as_integers()
    dropped, magnitude = wide.fraction_bits - small.fraction_bits, bits & (1 << wide.bits - 1) - 1

    def round_off(number: Vector) -> Vector:
        """A carry out of the fraction raises the exponent, just as it should."""
        return number + (1 << dropped - 1) - 1 + (number >> dropped & 1) >> dropped

    if small.exponent_bits == wide.exponent_bits:
        codes = round_off(bits)
    else:
        codes = round_off(magnitude - (wide.bias - small.bias << wide.fraction_bits))
        codes = codes.where(codes > _overflow_code(small), _overflow_code(small))
        # In a sum with this number, the last bit is worth one subnormal step, so the addition rounds for us.
        anchor = values.like(2.0 ** (1 - small.bias + dropped))
        subnormal = (magnitude.as_floats() + anchor).as_integers() - anchor.as_integers()
        codes = codes.where(magnitude.as_floats() < 2.0 ** (1 - small.bias), subnormal)
        codes |= bits >> wide.bits - 1 << small.bits - 1
    quiet_nan = _overflow_code(small) | 1 << small.fraction_bits - 1
    return codes.where(~values.equals(values), quiet_nan).resized(small.bits)


def _saturate(values: Vector, dst: Format) -> Vector:
    """Floats as integers."""
    is_signed, limit = dst.kind == SIGNED, 1 << dst.precision
    lowest, is_too_high = -limit if is_signed else 0, values >= limit
    fitting = values.where(values < lowest, lowest).where(is_too_high | ~values.equals(values), 0)
    integers = fitting.to_integers(max(dst.bits, 32), is_signed or dst.bits < 32)
    return integers.where(is_too_high, limit - 1).resized(dst.bits)


def _integers_as_floats(integers: Vector, src: Format, dst: Format) -> Vector:
    """For a `dst` below 32 bits they are wider than that, and rounding them again is as good as once."""
    is_signed = src.kind == SIGNED
    if dst.bits >= 32 or src.bits <= 16:
        return integers.to_floats(max(dst.bits, 32), is_signed)
    if src.bits == 64:
        # Past 53 bits, all that matters of the low bits is whether any is set. One bit can stand for them.
        low = (1 << 11) - 1
        is_long = (integers + (1 << 53 if is_signed else 0)) >= 1 << 53 + is_signed
        integers = integers.where(is_long, (integers | (integers & low) + low) & ~low)
    return integers.to_floats(64, is_signed)


def _decode(bits: Vector, src: Format, has_half: bool) -> Vector:
    """As integers, or as floats of at least 32 bits."""
    if src.kind == BOOL:  # any byte but 0 is true
        return bits.where(bits > 1, 1)
    if src.kind < FLOAT:
        return bits
    if src.bits >= 32 or (has_half and src.name == _HALF.name):
        return bits.as_floats().resized(max(src.bits, 32))
    return _widen(bits, src)


def _encode(values: Vector, src: Format, dst: Format, has_half: bool) -> Vector:
    if dst.kind == BOOL:
        return (~values.equals(0)).resized(8)
    if dst.kind < FLOAT:
        return _saturate(values, dst) if values.is_float else values.resized(dst.bits, src.kind == SIGNED)
    floats = values if values.is_float else _integers_as_floats(values, src, dst)
    if dst.bits >= 32 or (has_half and dst.name == _HALF.name and floats.bits == 32):
        return floats.resized(dst.bits).as_integers()
    return _narrow(floats, dst)


def _in_order(items: Vector, form: Format) -> Vector:
    """Integers of the format's width, with their bytes reversed if it is swapped."""
    if form.is_swapped:
        nbytes = items.count * items.bits // 8
        items = items.as_integers(8).shuffled([place ^ form.bits // 8 - 1 for place in range(nbytes)])
    return items.as_integers(form.bits)


def convert(items: Vector, dst: Format, src: Format, has_half: bool) -> Vector:
    """Turn the bytes of some items into those of the results. `has_half` says that LLVM may use float16."""
    parts = _in_order(items, src)
    if dst.name == src.name:
        return _in_order(parts, dst)
    if src.kind == COMPLEX != dst.kind:
        real, imaginary = (parts.shuffled([*range(first, parts.count, 2)]) for first in (0, 1))
        parts = real | imaginary if dst.kind == BOOL else real  # the or is 0.0 or -0.0 only if both are
    results = _encode(_decode(parts, src, has_half), src, dst, has_half)
    if dst.kind == COMPLEX != src.kind:
        order = [place // 2 + place % 2 * results.count for place in range(2 * results.count)]
        results = results.shuffled(order, results.like(0))
    return _in_order(results, dst)
