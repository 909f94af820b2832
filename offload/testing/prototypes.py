"""The C prototypes of the OpenMP routines that offload has too, with offload's names for the parameters."""

from typing import NamedTuple

VOID, INT, SIZE = "void ", "int ", "size_t "
POINTER, CONST_POINTER, SIZES, DEPEND_OBJECTS = "void *", "const void *", "const size_t *", "omp_depend_t *"


class Prototype(NamedTuple):
    result: str
    parameters: dict[str, str]
    is_in_every_header: bool = True  # OpenMP 4.5 has it, so the `omp.h` of any compiler declares it

    @property
    def makes_task(self) -> bool:
        return "depobj_list" in self.parameters

    def as_task(self) -> "Prototype":
        parameters = self.parameters | {"depobj_count": INT, "depobj_list": DEPEND_OBJECTS}
        return Prototype(self.result, parameters, False)

    def declaration(self, name: str) -> str:
        return f"{self.result}{name}({', '.join(map(str.strip, self.parameters.values())) or 'void'});"


def is_device_number(parameter: str) -> bool:
    return parameter.endswith("device_num")


_DEVICE = {"device_num": INT}
_SIDES, _DEVICES = {"dst": POINTER, "src": CONST_POINTER}, {"dst_device_num": INT, "src_device_num": INT}
_LISTS = dict.fromkeys(("volume", "dst_offsets", "src_offsets", "dst_dimensions", "src_dimensions"), SIZES)
_MEMCPY = Prototype(INT, _SIDES | {"length": SIZE, "dst_offset": SIZE, "src_offset": SIZE} | _DEVICES)
_MEMCPY_RECT = Prototype(INT, _SIDES | {"element_size": SIZE, "num_dims": INT} | _LISTS | _DEVICES)
_MEMSET = Prototype(POINTER, {"ptr": POINTER, "val": INT, "count": SIZE} | _DEVICE, False)
_ASSOCIATION = {"host_ptr": CONST_POINTER, "device_ptr": CONST_POINTER, "size": SIZE, "device_offset": SIZE}

MEMORY_ROUTINES = {
    "omp_target_alloc": Prototype(POINTER, {"size": SIZE} | _DEVICE),
    "omp_target_free": Prototype(VOID, {"device_ptr": POINTER} | _DEVICE),
    "omp_target_is_present": Prototype(INT, {"ptr": CONST_POINTER} | _DEVICE),
    "omp_target_is_accessible": Prototype(INT, {"ptr": CONST_POINTER, "size": SIZE} | _DEVICE, False),
    "omp_target_memcpy": _MEMCPY,
    "omp_target_memcpy_rect": _MEMCPY_RECT,
    "omp_target_memset": _MEMSET,
    "omp_target_memcpy_async": _MEMCPY.as_task(),
    "omp_target_memcpy_rect_async": _MEMCPY_RECT.as_task(),
    "omp_target_memset_async": _MEMSET.as_task(),
    "omp_target_associate_ptr": Prototype(INT, _ASSOCIATION | _DEVICE),
    "omp_target_disassociate_ptr": Prototype(INT, {"ptr": CONST_POINTER} | _DEVICE),
    "omp_get_mapped_ptr": Prototype(POINTER, {"ptr": CONST_POINTER} | _DEVICE, False),
}
PROTOTYPES = {
    "omp_get_num_devices": Prototype(INT, {}),
    "omp_get_initial_device": Prototype(INT, {}),
    "omp_is_initial_device": Prototype(INT, {}),
    "omp_get_device_num": Prototype(INT, {}, False),
    "omp_get_default_device": Prototype(INT, {}),
    "omp_set_default_device": Prototype(VOID, _DEVICE),
    **MEMORY_ROUTINES,
}
