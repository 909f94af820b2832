"""The routines that associate host memory with a device's, and those that ask about memory."""

from ..program import Program
from ..steps import Operand, Pointer
from .rule import each_but_the_host, each_device, left_open, once, required, two_devices

_PRESENT, _ACCESSIBLE = "5.1, 3.8.3", "5.1, 3.8.4"
_ASSOCIATE, _DISASSOCIATE, _MAPPED = "5.1, 3.8.9", "5.1, 3.8.10", "5.1, 3.8.11"
_SIZE, _OFFSET = 100, 24


def _buffers(program: Program, device: int, suffix: str = "") -> tuple[Pointer, Pointer]:
    here = program.buffer(f"here{suffix}", program.host, _SIZE)
    return here, program.buffer(f"there{suffix}", device, _OFFSET + _SIZE)


def _associate(program: Program, here: Pointer, there: Pointer, relation: str = "==") -> None:
    result = program.call("omp_target_associate_ptr", here, there, _SIZE, _OFFSET, there.device)
    program.expect(result, relation, 0)


def _disassociate(program: Program, here: Pointer, device: int) -> None:
    program.expect(program.call("omp_target_disassociate_ptr", here, device), "==", 0)


def _associated(program: Program, device: int, suffix: str = "") -> tuple[Pointer, Pointer]:
    """Two buffers that stay associated until the program ends."""
    here, there = _buffers(program, device, suffix)
    _associate(program, here, there)
    program.call_at_end("omp_target_disassociate_ptr", here, device)
    return here, there


def _expect_present(program: Program, pointer: Pointer, device: int, is_present: bool) -> None:
    program.expect(program.call("omp_target_is_present", pointer, device), "!=" if is_present else "==", 0)


def _expect_mapped(program: Program, pointer: Pointer, device: int, expected: Operand) -> None:
    program.expect(program.call("omp_get_mapped_ptr", pointer, device), "==", expected)


@required("present.host", _PRESENT, "host memory is present on the host", once)
def _present_on_host(program: Program) -> None:
    _expect_present(program, program.buffer("here", program.host, _SIZE), program.host, True)


@required("present.unmapped", _PRESENT, "memory that was never mapped is not present", each_but_the_host)
def _not_present(program: Program, device: int) -> None:
    _expect_present(program, program.buffer("here", program.host, _SIZE), device, False)


@required("associate.present", _ASSOCIATE, "each byte of the range becomes present", each_but_the_host)
def _present(program: Program, device: int) -> None:
    here, _ = _associated(program, device)
    for offset in (0, 1, _SIZE - 1):
        _expect_present(program, here + offset, device, True)


@required("associate.bounds", _ASSOCIATE, "the bytes next to the range stay absent", each_but_the_host)
def _bounds(program: Program, device: int) -> None:
    here, _ = _associated(program, device)
    for offset in (-1, _SIZE):
        _expect_present(program, here + offset, device, False)


@required("associate.one_device", _ASSOCIATE, "an association holds for its own device only", two_devices)
def _one_device(program: Program, device: int, other: int) -> None:
    _expect_present(program, _associated(program, device)[0], other, False)


@required("associate.again", _ASSOCIATE, "the same association again returns 0", each_but_the_host)
def _again(program: Program, device: int) -> None:
    here, there = _buffers(program, device)
    for _ in range(2):
        _associate(program, here, there)
    _disassociate(program, here, device)
    _expect_present(program, here, device, False)


@required("associate.second_buffer", _ASSOCIATE, "a second device buffer is refused", each_but_the_host)
def _second_buffer(program: Program, device: int) -> None:
    here, _ = _associated(program, device)
    _associate(program, here, program.buffer("second", device, _OFFSET + _SIZE), "!=")


@required("disassociate.absent", _DISASSOCIATE, "afterwards the range is not present", each_but_the_host)
def _absent(program: Program, device: int) -> None:
    here, there = _buffers(program, device)
    _associate(program, here, there)
    _disassociate(program, here, device)
    for offset in (0, _SIZE - 1):
        _expect_present(program, here + offset, device, False)


@required("disassociate.others", _DISASSOCIATE, "other associations stay", each_but_the_host)
def _others(program: Program, device: int) -> None:
    kept, _ = _associated(program, device, "_kept")
    _absent(program, device)
    _expect_present(program, kept, device, True)


@required("disassociate.reuse", _DISASSOCIATE, "both buffers can be used again", each_but_the_host)
def _reuse(program: Program, device: int) -> None:
    here, there = _buffers(program, device)
    for each in (there, program.buffer("second", device, _OFFSET + _SIZE)):
        _associate(program, here, each)
        _disassociate(program, here, device)
        program.fill(each, 7)  # its contents are invalid after an association
    program.verify()


@required("mapped_ptr.host", _MAPPED, "on the host it returns its pointer", once)
def _mapped_on_host(program: Program) -> None:
    here = program.buffer("here", program.host, _SIZE)
    _expect_mapped(program, here, program.host, here)


@required("mapped_ptr.unmapped", _MAPPED, "it returns NULL for memory that is not mapped", each_but_the_host)
def _not_mapped(program: Program, device: int) -> None:
    _expect_mapped(program, program.buffer("here", program.host, _SIZE), device, None)


@required(
    "mapped_ptr.associated", _MAPPED, "it returns the device pointer plus the offset", each_but_the_host
)
def _mapped(program: Program, device: int) -> None:
    here, there = _associated(program, device)
    for offset in (0, 1, _SIZE - 1):
        _expect_mapped(program, here + offset, device, there + _OFFSET + offset)


@required("accessible.host", _ACCESSIBLE, "host memory is accessible from the host", once)
def _accessible_on_host(program: Program) -> None:
    here = program.buffer("here", program.host, _SIZE)
    program.expect(program.call("omp_target_is_accessible", here, _SIZE, program.host), "!=", 0)


@left_open("accessible.from_device", _ACCESSIBLE, "a device is asked about host memory", each_but_the_host)
def _accessible_from_device(program: Program, device: int) -> None:
    here = program.buffer("here", program.host, _SIZE)
    program.observe(program.call("omp_target_is_accessible", here, _SIZE, device))


@left_open(
    "accessible.device_memory", _ACCESSIBLE, "the host is asked about device memory", each_but_the_host
)
def _accessible_device_memory(program: Program, device: int) -> None:
    there = program.buffer("there", device, _SIZE)
    program.observe(program.call("omp_target_is_accessible", there, _SIZE, program.host))


@left_open("accessible.zero_size", _ACCESSIBLE, "the size is 0, on the host", once, promise="returns 0")
def _accessible_zero_size(program: Program) -> None:
    here = program.buffer("here", program.host, _SIZE)
    program.observe(program.call("omp_target_is_accessible", here, 0, program.host))


@left_open("present.null", _PRESENT, "the pointer is NULL", each_device, promise="returns 0")
def _present_null(program: Program, device: int) -> None:
    program.observe(program.call("omp_target_is_present", None, device))


@left_open("associate.host", _ASSOCIATE, "the device is the host", once, promise="returns 22")
def _associate_on_host(program: Program) -> None:
    here, there = _buffers(program, program.host)
    program.observe(program.call("omp_target_associate_ptr", here, there, _SIZE, 0, program.host))


@left_open(
    "associate.overlap", _ASSOCIATE, "two host ranges overlap", each_but_the_host, promise="returns 22"
)
def _overlap(program: Program, device: int) -> None:
    here, _ = _associated(program, device)
    second = program.buffer("second", device, _SIZE)
    program.observe(program.call("omp_target_associate_ptr", here + 50, second, _SIZE, 0, device))
    program.call("omp_target_disassociate_ptr", here + 50, device)


@left_open(
    "disassociate.unknown",
    _DISASSOCIATE,
    "the pointer was never associated",
    each_but_the_host,
    promise="returns 22",
)
def _unknown(program: Program, device: int) -> None:
    here = program.buffer("here", program.host, _SIZE)
    program.observe(program.call("omp_target_disassociate_ptr", here, device))
