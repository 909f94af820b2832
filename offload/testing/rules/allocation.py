"""`omp_target_alloc` and `omp_target_free`, and the round trip on which all other rules' checks rest."""

from ..program import Program
from ..steps import Value
from .rule import each_but_the_host, each_device, left_open, required, two_devices

_ALLOC, _FREE, _MEMCPY = "5.1, 3.8.1", "5.1, 3.8.2", "5.1, 3.8.5"
_SIZES = (1, 2, 3, 7, 64, 255, 4096, 65_537, 2**20 + 1)


@required("alloc.distinct", _ALLOC, "allocate gives ranges that are not NULL and not the same", each_device)
def _distinct(program: Program, device: int) -> None:
    earlier: list[Value] = []
    for nbytes in _SIZES:
        pointer = program.call("omp_target_alloc", nbytes, device)
        for other in (None, *earlier):
            program.expect(pointer, "!=", other)
        program.call_at_end("omp_target_free", pointer, device)
        earlier.append(pointer)


@required(
    "memcpy.round_trip",
    _MEMCPY,
    "a copy to the device and back gives exactly the same bytes",
    each_but_the_host,
    examples=_SIZES,
)
def _round_trip(program: Program, device: int, nbytes: int) -> None:
    program.buffer("there", device, nbytes, guard=0)
    program.verify()


@required("alloc.disjoint", _ALLOC, "allocations do not overlap, so each keeps its own bytes", each_device)
def _disjoint(program: Program, device: int) -> None:
    for number, nbytes in enumerate(_SIZES[:-1] * 2):
        program.buffer(f"buffer{number}", device, nbytes, guard=0, is_from_runtime=True)
    program.verify()


@required("alloc.per_device", _ALLOC, "allocations on two devices keep their own bytes", two_devices)
def _per_device(program: Program, one: int, other: int) -> None:
    for number, device in enumerate([one, other] * 3):
        program.buffer(f"buffer{number}", device, 300, guard=0)
    program.verify()


@required("alloc.too_large", _ALLOC, "a size that no device has gives NULL", each_device, is_large=True)
def _too_large(program: Program, device: int) -> None:
    program.expect(program.call("omp_target_alloc", 2**60, device), "==", None)
    program.buffer("later", device, 100, is_from_runtime=True)
    program.verify()


@required("free.null", _FREE, "freeing NULL does nothing", each_device)
def _free_null(program: Program, device: int) -> None:
    program.buffer("kept", device, 100, is_from_runtime=True)
    program.call("omp_target_free", None, device)
    program.verify()


@required("free.others", _FREE, "allocations keep their bytes while others are freed and made", each_device)
def _free_others(program: Program, device: int) -> None:
    doomed = []
    for number in range(3):
        program.buffer(f"kept{number}", device, 300, guard=0, is_from_runtime=True)
        doomed.append(program.call("omp_target_alloc", 300, device))
    for number, pointer in enumerate(doomed):
        program.call("omp_target_free", pointer, device)
        program.buffer(f"later{number}", device, 300, guard=0, is_from_runtime=True)
    program.verify()


@left_open("alloc.zero", _ALLOC, "an allocation of 0 bytes", each_device, promise="returns NULL")
def _zero(program: Program, device: int) -> None:
    pointer = program.call("omp_target_alloc", 0, device)
    program.observe(pointer)
    program.call("omp_target_free", pointer, device)
