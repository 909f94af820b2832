"""What kind of memory a Region is, and whether all of it is there.

The driver checks the bounds of its own copies, but nothing checks a kernel's, and one wild access ruins
the context for the whole process.
"""

from errno import EINVAL
from typing import Annotated

from offload.core.errors import fail
from offload.device.contract import DONE, ELSEWHERE, FAILED, UNANSWERED, MemoryOperations
from offload.device.unpinning import is_being_unpinned
from offload.native import (
    HalfWord,
    Int32,
    Struct,
    Word,
    address_of,
    compiled,
    copy_struct,
    helper,
    libc,
    local,
    size_of,
    static,
)
from offload.transfer.blocks import HOST, Region, Span
from offload.transfer.layouts import SIZE_LIMIT

from . import driver
from .contexts import enter, leave
from .driver import CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST, ok
from .freeing import check_device, free, prepare_to_wait, wait_for_all_work
from .gpus import GPUS
from .kinds import CPU_ONLY, DEVICE, DEVICE_UNMAPPED, PAGEABLE, PINNED, PINNED_IN_PIECES

_SMALLEST_MAPPING = 64 << 10
_PROBED_ONCE = 64 << 10  # for a shorter span of host memory, the first byte speaks for the last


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
    return ok(
        driver.cuPointerGetAttributes(_COUNT, address_of(_ASKED), address_of(places), address),
        "cuPointerGetAttributes",
    )


@helper
def bytes_to_border(region: Region, address: int) -> int:
    """How many bytes from this address on one of the driver's copies may cover."""
    piece = local(Attributes)
    if region.kind == PINNED_IN_PIECES and read_attributes(piece, address) and piece.memory_type:
        return piece.range_start + piece.range_size - address
    return SIZE_LIMIT


@compiled
def _find_owner(address: int) -> int:
    attributes = local(Attributes)
    if not read_attributes(attributes, address):
        return UNANSWERED
    if not attributes.memory_type:
        return ELSEWHERE
    return attributes.ordinal if attributes.memory_type == CU_MEMORYTYPE_DEVICE else HOST


@compiled
def find_user(span: Span) -> int:
    """See `MemoryManager.host_memory_probe`. It is on the path of small host copies, so it asks little."""
    memory_type, place, device = local(Word), local(Word), local(HalfWord)
    memory_type.value, place.value = 0, address_of(memory_type)
    for address in (span.first, span.last):
        # This fails if nobody has started CUDA, and then nothing is pinned.
        driver.cuPointerGetAttributes(1, address_of(_ASKED), address_of(place), address)
        if memory_type.value:
            if driver.cuCtxGetDevice(device) == driver.CUDA_SUCCESS:
                return device.value
            attributes = local(Attributes)
            return attributes.ordinal if read_attributes(attributes, address) else ELSEWHERE
        if span.last - span.first < _PROBED_ONCE:
            break
    return ELSEWHERE


@helper
def _is_read_only(address: int) -> bool:
    """A driver that is too old to answer has no such memory."""
    flags = local(HalfWord)
    flags.value = 0
    driver.cuPointerGetAttribute(address_of(flags), driver.CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address)
    return flags.value == driver.CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ


@helper
def _is_usable_throughout(region: Region) -> bool:
    """A reserved range may be mapped piece by piece, with holes, as PyTorch's expandable segments are."""
    start, size, address, name = local(Word), local(Word), region.span.first, region.name
    while address <= region.span.last:
        result = driver.cuMemGetAddressRange(start, size, address)
        if result == driver.CUDA_ERROR_NOT_FOUND:
            template = "%s at %#lx has a hole at %#lx, where nothing is mapped"
            return fail(EINVAL, template, name, region.span.first, address)
        if not ok(result, "cuMemGetAddressRange"):
            return False
        if region.is_written and _is_read_only(address):
            return fail(EINVAL, "%s is read-only at %#lx", name, address)
        address = start.value + size.value
    return True


@helper
def _is_pinned_throughout(region: Region) -> bool:
    piece, address = local(Attributes), region.span.first
    while address <= region.span.last:
        if not read_attributes(piece, address) or piece.memory_type != CU_MEMORYTYPE_HOST:
            return False
        end = piece.range_start + piece.range_size
        if (
            piece.device_pointer != address
            or end <= address
            or (region.is_written and _is_read_only(address))
        ):
            return False
        address = end
    return True


@helper
def _classify(region: Region, first: Attributes) -> bool:
    """Set the Region's kind, as the current context sees it, or fail if it is not where its ordinal says."""
    span, name, last = region.span, region.name, local(Attributes)
    # A last byte that is far away needs a question of its own. The range that the driver reports for the
    # first is the reserved one, of which the end may not be mapped.
    if not read_attributes(first, span.first):
        return False
    is_in_one_mapping = (
        span.first // _SMALLEST_MAPPING == span.last // _SMALLEST_MAPPING
        and span.last < first.range_start + first.range_size
    )
    if is_in_one_mapping:
        copy_struct(last, first)
        last.device_pointer += span.last - span.first
    elif not read_attributes(last, span.last):
        return False
    is_whole = last.memory_type == first.memory_type and last.range_start == first.range_start
    is_mapped = first.device_pointer == span.first and last.device_pointer == span.last
    is_forbidden = (
        region.is_written != 0
        and is_mapped
        and (_is_read_only(span.first) or (not is_in_one_mapping and _is_read_only(span.last)))
    )
    if is_forbidden and region.ordinal != HOST:
        return fail(EINVAL, "%s is read-only at %#lx", name, span.first)

    if first.memory_type == CU_MEMORYTYPE_DEVICE:
        if not is_whole:
            template = "%s, of %ld bytes at %#lx, ends past its allocation of %ld bytes"
            return fail(EINVAL, template, name, span.last + 1 - span.first, span.first, first.range_size)
        if first.ordinal != region.ordinal and not first.is_managed:
            template = "%s at %#lx belongs to GPU %ld, not to device %ld"
            return fail(EINVAL, template, name, span.first, first.ordinal, region.device)
        region.kind = DEVICE if is_mapped else DEVICE_UNMAPPED
        region.allocation.first = first.range_start
        region.allocation.last = first.range_start + first.range_size - 1
        may_have_holes = region.is_bare and is_mapped and span.last - span.first >= _SMALLEST_MAPPING
        return not may_have_holes or _is_usable_throughout(region)
    if first.memory_type == CU_MEMORYTYPE_HOST and is_whole and is_mapped and not is_forbidden:
        region.kind = PINNED
    elif region.ordinal != HOST:
        template = "%s at %#lx is not in a live allocation on device %ld"
        return fail(EINVAL, template, name, span.first, region.device)
    elif last.memory_type == CU_MEMORYTYPE_DEVICE:
        return fail(EINVAL, "%s at %#lx runs from host memory into a GPU's", name, span.first)
    elif is_mapped and _is_pinned_throughout(region):
        region.kind = PINNED_IN_PIECES
    else:
        region.kind = CPU_ONLY if first.memory_type or last.memory_type else PAGEABLE
    if region.kind != PAGEABLE and is_being_unpinned(span):
        region.kind = CPU_ONLY
    return True


class _Neighbourhood(Struct):
    """What the questions about one Region have shown of the memory after it."""

    attributes: Attributes
    mapped_end: int  # 0 until it is needed


@helper
def _continues(region: Region, asked: Region, known: _Neighbourhood) -> bool:
    """Whether it lies in the same mapped piece as the Region that was asked about, and has the same use.

    A reserved range is not enough, since its next piece may be missing or read-only.
    """
    if not (
        asked.span.first <= region.span.first
        and region.span.last < known.attributes.range_start + known.attributes.range_size
        and region.is_written == asked.is_written
        and region.ordinal == asked.ordinal
        and asked.kind >= PINNED
    ):
        return False
    if not known.mapped_end:
        start, size = local(Word), local(Word)
        is_known = driver.cuMemGetAddressRange(start, size, asked.span.first) == driver.CUDA_SUCCESS
        known.mapped_end = start.value + size.value if is_known and start.value <= asked.span.first else -1
    return region.span.last < known.mapped_end


@helper
def _classify_all(regions: Region, count: int) -> bool:
    known, asked = local(_Neighbourhood), regions[0]
    for number in range(count):
        region = regions[number]
        region.continues = number > 0 and _continues(region, asked, known)
        if region.continues:
            region.kind = asked.kind
        elif _classify(region, known.attributes):
            asked, known.mapped_end = region, 0
        else:
            return False
    return True


@compiled
def _validate(regions: Region, count: int, ordinal: int) -> int:
    # Any GPU's context will do to ask whether an address is the host's.
    entered = enter(GPUS.by_ordinal[GPUS.last_opened if ordinal == HOST else ordinal].context)
    return DONE if entered and leave(entered, _classify_all(regions, count)) else FAILED


def memory_operations() -> MemoryOperations:
    return MemoryOperations(
        validate=address_of(_validate),
        find_owner=address_of(_find_owner),
        check_device=address_of(check_device),
        wait_for_all_work=address_of(wait_for_all_work),
        prepare_to_wait=address_of(prepare_to_wait),
        free=address_of(free),
    )
