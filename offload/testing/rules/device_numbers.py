"""The device information routines, and the numbers that name no ordinary device."""

from ..program import Program
from ..prototypes import MEMORY_ROUTINES, is_device_number
from ..rectangles import flat, rectangle
from ..steps import Operand, Value
from .calls import Copy, Dependences, buffers_for, check_copy, memcpy, memcpy_rect, memset, observe_copy
from .rule import REFUSES, each_device, left_open, once, required

_SET_DEFAULT, _NAMED = "5.1, 3.7.2", "5.2, 18.8"
_UNKNOWN = 9999


@required("devices.count", "5.1, 3.7.4", "the number of devices is never negative, and stays the same", once)
def _count(program: Program) -> None:
    count = program.call("omp_get_num_devices")
    program.expect(count, ">=", 0)
    program.expect(program.call("omp_get_num_devices"), "==", count)


@required("devices.initial", "5.1, 3.7.7", "the host's number is the number of devices", once)
def _initial(program: Program) -> None:
    program.expect(program.call("omp_get_initial_device"), "==", program.call("omp_get_num_devices"))


@required("devices.is_initial", "5.1, 3.7.6", "on the host, omp_is_initial_device is true", once)
def _is_initial(program: Program) -> None:
    program.expect(program.call("omp_is_initial_device"), "!=", 0)


@required("devices.current", "5.1, 3.7.5", "on the host, omp_get_device_num is the host's number", once)
def _current(program: Program) -> None:
    program.expect(program.call("omp_get_device_num"), "==", program.call("omp_get_initial_device"))


def _set_default(program: Program, device: Operand) -> None:
    program.call_at_end("omp_set_default_device", program.call("omp_get_default_device"))
    program.call("omp_set_default_device", device)


@required("default.set", _SET_DEFAULT, "omp_get_default_device gives the device that was set", each_device)
def _default(program: Program, device: int) -> None:
    _set_default(program, device)
    program.expect(program.call("omp_get_default_device"), "==", device)


@required("default.per_task", _SET_DEFAULT, "other threads do not change this one's default device", once)
def _per_task(program: Program) -> None:
    _set_default(program, 0)
    other = program.host or program.constant("omp_initial_device")
    program.concurrently(2, lambda thread: program.call("omp_set_default_device", other))
    program.expect(program.call("omp_get_default_device"), "==", 0)


@required("initial_device.alloc", _NAMED, "omp_target_alloc and _free take omp_initial_device", once)
def _alloc_on_initial(program: Program) -> None:
    host = program.constant("omp_initial_device")
    pointer = program.call("omp_target_alloc", 8, host)
    program.expect(pointer, "!=", None)
    program.call("omp_target_free", pointer, host)


def _copy_with_initial(program: Program, device: int, way: tuple[Copy, Dependences, bool]) -> None:
    (copy, dependences, is_upload), host = way, program.constant("omp_initial_device")
    block = flat(1) if copy is memcpy else rectangle([1, 1])
    if is_upload:
        dst, src = buffers_for(program, device, program.host, block)
        check_copy(program, copy, dst, src.on(host), block, dependences)
    else:
        dst, src = buffers_for(program, program.host, device, block)
        check_copy(program, copy, dst.on(host), src, block, dependences)


_dependences: Dependences
for _name, _routine, _copy, _dependences in (
    ("memcpy", "omp_target_memcpy", memcpy, None),
    ("rect", "omp_target_memcpy_rect", memcpy_rect, None),
    ("memcpy_async", "omp_target_memcpy_async", memcpy, []),
    ("rect_async", "omp_target_memcpy_rect_async", memcpy_rect, []),
):
    required(
        f"initial_device.{_name}",
        _NAMED,
        f"{_routine} takes omp_initial_device on either side",
        each_device,
        examples=[(_copy, _dependences, is_upload) for is_upload in (True, False)],
    )(_copy_with_initial)


@required("initial_device.memset", "6.0, 25.8.1", "omp_target_memset takes omp_initial_device", once)
def _memset_on_initial(program: Program) -> None:
    memset(program, program.buffer("dst", program.host, 8).on(program.constant("omp_initial_device")), 1, 8)
    program.verify()


def _operands_for(program: Program, routine: str, device: Value) -> list[Operand]:
    """Good arguments for any device memory routine, if the device were the host."""
    here = program.buffer("here", program.host, 2)
    by_name: dict[str, Operand] = {"src": here + 1, "depobj_list": None}
    by_name |= dict.fromkeys(("dst", "ptr", "host_ptr", "device_ptr"), here)
    by_name |= dict.fromkeys(("dst_offset", "src_offset", "device_offset", "depobj_count"), 0)
    by_name |= dict.fromkeys(("dst_offsets", "src_offsets"), (0,))
    by_name |= dict.fromkeys(("volume", "dst_dimensions", "src_dimensions"), (1,))
    parameters = MEMORY_ROUTINES[routine].parameters
    return [device if is_device_number(name) else by_name.get(name, 1) for name in parameters]


def _question_on_initial(program: Program, routine: str) -> None:
    operands = _operands_for(program, routine, program.constant("omp_initial_device"))
    answer = program.call(routine, *operands)
    program.expect(answer, "==", program.call(routine, *operands[:-1], program.host))


for _name, _routine in (
    ("present", "omp_target_is_present"),
    ("accessible", "omp_target_is_accessible"),
    ("mapped_ptr", "omp_get_mapped_ptr"),
):
    _statement = f"{_routine} answers for omp_initial_device as for the host's other number"
    required(f"initial_device.{_name}", _NAMED, _statement, once, examples=[_routine])(_question_on_initial)


@required(
    "invalid_device.fatal",
    _NAMED,
    "omp_invalid_device ends the program, in every device memory routine",
    once,
    examples=list(MEMORY_ROUTINES),
)
def _invalid(program: Program, routine: str) -> None:
    program.call(routine, *_operands_for(program, routine, program.constant("omp_invalid_device")))
    if MEMORY_ROUTINES[routine].makes_task:
        program.taskwait()
    program.expect_no_return(routine)


@left_open("unknown_device.alloc", "5.1, 3.8.1", "the device does not exist", once, promise="returns NULL")
def _alloc_on_unknown(program: Program) -> None:
    program.observe(program.call("omp_target_alloc", 8, _UNKNOWN))


@left_open("unknown_device.memcpy", "5.1, 3.8.5", "the device does not exist", once, promise=REFUSES)
def _copy_to_unknown(program: Program) -> None:
    dst, src = buffers_for(program, program.host, program.host, flat(8))
    observe_copy(program, memcpy, dst.on(_UNKNOWN), src, flat(8))


@left_open(
    "unknown_device.memset",
    "6.0, 25.8.1",
    "the device does not exist, and the pointer is the host's",
    once,
    promise="returns NULL, writes nothing",
)
def _memset_on_unknown(program: Program) -> None:
    dst = program.buffer("dst", program.host, 8)
    program.observe(memset(program, dst.on(_UNKNOWN), 1, 8))
    program.observe_contents(dst, "writes to the host")


@left_open("default.unknown", _SET_DEFAULT, "the default is set to device 9999", once, promise="returns 9999")
def _unknown_default(program: Program) -> None:
    _set_default(program, _UNKNOWN)
    program.observe(program.call("omp_get_default_device"))


# A draft of OpenMP 6.1 has this number, and no published specification does.
@left_open(
    "default.named",
    "6.1 draft",
    "a copy names its destination's device as omp_default_device",
    each_device,
    promise="returns 0, copies",
)
def _named_default(program: Program, device: int) -> None:
    _set_default(program, device)
    dst, src = buffers_for(program, device, program.host, flat(8))
    observe_copy(program, memcpy, dst.on(program.constant("omp_default_device")), src, flat(8))
