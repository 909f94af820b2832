"""What kind of memory a block lies in, and whether all of it does.

The driver checks the bounds of its own copies, but nothing checks a kernel's, and one wild access ruins
the context for the whole process.
"""

from errno import EINVAL
from typing import Annotated

from offload.core.contract import ELSEWHERE
from offload.core.errors import fail
from offload.core.transfer import HOST, Side, Span, Transfer, find_span
from offload.native import Int32, Struct, Text, address_of, compiled, libc, local, size_of, static

from . import driver
from .driver import CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST, ok

# The values of `Side.memory`.
PAGEABLE = 0
CPU_ONLY = 1  # partly pinned, or pinned but not mapped here: the driver or a kernel would trip over it
PINNED = 2
RING_SLOT = 3  # pinned, and ours
DEVICE = 4  # or managed
DEVICE_UNMAPPED = 5  # another context's, which only the driver's own copies reach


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
    if not (read_attributes(attributes, address) and attributes.memory_type):
        return ELSEWHERE
    return attributes.ordinal if attributes.memory_type == CU_MEMORYTYPE_DEVICE else HOST


@compiled
def classify(transfer: Transfer, side: Side, name: Text) -> bool:
    """Set `side.memory`, or fail if the side is not where its ordinal says."""
    span, first, last = local(Span), local(Attributes), local(Attributes)
    find_span(span, transfer, side)
    # The range that the driver reports is the reserved one, of which the end may not be mapped.
    if not (read_attributes(first, span.first) and read_attributes(last, span.last)):
        return False
    is_whole = last.memory_type == first.memory_type and last.range_start == first.range_start
    is_mapped = first.device_pointer == span.first

    if first.memory_type == CU_MEMORYTYPE_DEVICE:
        if not is_whole:
            template = "%s, of %ld bytes at %#lx, ends past its allocation of %ld bytes"
            return fail(EINVAL, template, name, span.last + 1 - span.first, span.first, first.range_size)
        if first.ordinal != side.ordinal and not first.is_managed:
            template = "%s at %#lx belongs to GPU %ld, not to device %ld"
            return fail(EINVAL, template, name, span.first, first.ordinal, side.device)
        side.memory = DEVICE if is_mapped else DEVICE_UNMAPPED
    elif first.memory_type == CU_MEMORYTYPE_HOST and is_whole and is_mapped:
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
