"""What kind of memory a block lies in, and whether all of it does.

The driver checks the bounds of its own copies, but nothing checks a kernel's, and one wild access ruins
the context for the whole process.
"""

from errno import EINVAL
from typing import Annotated

from offload.core.contract import ELSEWHERE, UNANSWERED
from offload.core.errors import fail
from offload.core.transfer import HOST, Side, Span, Transfer, find_span, first_byte
from offload.native import (
    Int32,
    Struct,
    Text,
    Word,
    address_of,
    compiled,
    helper,
    libc,
    local,
    size_of,
    static,
)

from . import driver
from .driver import CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST, ok

# The values of `Side.memory`.
PAGEABLE = 0
CPU_ONLY = 1  # partly pinned, or not mapped here for this use: the driver or a kernel would trip over it
PINNED = 2
RING_SLOT = 3  # pinned, and ours
DEVICE = 4  # or managed
DEVICE_UNMAPPED = 5  # another context's, which only the driver's own copies reach

_SMALLEST_MAPPING = 64 << 10


class Attributes(Struct):
    """The driver's answers, in the order of `_QUESTIONS`. Some fill only the low half of their word."""

    memory_type: int
    device_pointer: int
    is_managed: int
    ordinal: int
    range_start: int
    range_size: int


_QUESTIONS = (
    driver.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    driver.CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
    driver.CU_POINTER_ATTRIBUTE_IS_MANAGED,
    driver.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    driver.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    driver.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
)
_COUNT = len(_QUESTIONS)


class _Questions(Struct):
    codes: Annotated[list[Int32], _COUNT]


class _Places(Struct):
    addresses: Annotated[list[int], _COUNT]


_ASKED = static(_Questions)
_ASKED.codes[:] = _QUESTIONS


@compiled
def read_attributes(attributes: Attributes, address: int) -> bool:
    """Pageable, freed and wild addresses all get a memory type of 0."""
    libc.memset(attributes, 0, size_of(Attributes))
    places = local(_Places)
    for number in range(_COUNT):
        places.addresses[number] = address_of(attributes) + 8 * number
    return ok(driver.cuPointerGetAttributes(_COUNT, _ASKED, places, address), "cuPointerGetAttributes")


@compiled
def locate(address: int) -> int:
    attributes = local(Attributes)
    if not read_attributes(attributes, address):
        return UNANSWERED
    if not attributes.memory_type:
        return ELSEWHERE
    return attributes.ordinal if attributes.memory_type == CU_MEMORYTYPE_DEVICE else HOST


@helper
def _is_read_only(address: int) -> bool:
    """A driver that is too old to answer has no such memory."""
    flags = local(Word)
    flags.value = 0
    driver.cuPointerGetAttribute(flags, driver.CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address)
    return flags.value == driver.CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ


@helper
def _is_written(transfer: Transfer, side: Side) -> bool:
    """A block is not copied onto its own start directly: that is only a question, or takes a temporary."""
    return address_of(side) == address_of(transfer.dst) and first_byte(side) != first_byte(transfer.src)


@helper
def _is_usable_throughout(span: Span, is_written: bool, name: Text) -> bool:
    """A reserved range may be mapped piece by piece, with holes, as PyTorch's expandable segments are."""
    start, size, address = local(Word), local(Word), span.first
    while address <= span.last:
        result = driver.cuMemGetAddressRange(start, size, address)
        if result == driver.CUDA_ERROR_NOT_FOUND:
            return fail(
                EINVAL, "%s at %#lx has a hole at %#lx, where nothing is mapped", name, span.first, address
            )
        if not ok(result, "cuMemGetAddressRange"):
            return False
        if is_written and _is_read_only(address):
            return fail(EINVAL, "%s is read-only at %#lx", name, address)
        address = start.value + size.value
    return True


@compiled
def classify(transfer: Transfer, side: Side, name: Text) -> bool:
    """Set `side.memory`, or fail if the side is not where its ordinal says."""
    span, first, last = local(Span), local(Attributes), local(Attributes)
    find_span(span, transfer, side)
    # The range that the driver reports is the reserved one, of which the end may not be mapped.
    if not (read_attributes(first, span.first) and read_attributes(last, span.last)):
        return False
    is_whole = last.memory_type == first.memory_type and last.range_start == first.range_start
    is_mapped = first.device_pointer == span.first and last.device_pointer == span.last
    is_written = _is_written(transfer, side)
    is_forbidden = is_written and is_mapped and (_is_read_only(span.first) or _is_read_only(span.last))
    if is_forbidden and side.ordinal != HOST:
        return fail(EINVAL, "%s is read-only at %#lx", name, span.first)

    if first.memory_type == CU_MEMORYTYPE_DEVICE:
        if not is_whole:
            template = "%s, of %ld bytes at %#lx, ends past its allocation of %ld bytes"
            return fail(EINVAL, template, name, span.last + 1 - span.first, span.first, first.range_size)
        if first.ordinal != side.ordinal and not first.is_managed:
            template = "%s at %#lx belongs to GPU %ld, not to device %ld"
            return fail(EINVAL, template, name, span.first, first.ordinal, side.device)
        side.memory = DEVICE if is_mapped else DEVICE_UNMAPPED
        may_have_holes = side.is_raw and is_mapped and span.last - span.first >= _SMALLEST_MAPPING
        return not may_have_holes or _is_usable_throughout(span, is_written, name)
    if first.memory_type == CU_MEMORYTYPE_HOST and is_whole and is_mapped and not is_forbidden:
        side.memory = PINNED
    elif side.ordinal != HOST:
        return fail(
            EINVAL, "%s at %#lx is not in a live allocation on device %ld", name, span.first, side.device
        )
    elif last.memory_type == CU_MEMORYTYPE_DEVICE:
        return fail(EINVAL, "%s at %#lx runs from host memory into a GPU's", name, span.first)
    else:
        side.memory = CPU_ONLY if first.memory_type or last.memory_type else PAGEABLE
    return True
