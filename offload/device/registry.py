"""Finding the plugins, and numbering their devices."""

import functools
import importlib.metadata
import operator
import os
import threading
from dataclasses import dataclass
from typing import Any

from ..core import settings
from ..core.errors import FatalDeviceError, OffloadError
from ..native import Word, libc, static
from ..transfer.blocks import HOST
from .contract import API_VERSION, DLPACK_CUDA, MemoryManager, Plugin, StreamManager
from .spellings import read_spelling

DeviceLike = Any  # a number, None for the default, a name such as "cuda:0", or PyTorch's or CuPy's object
INVALID_DEVICE, DEFAULT_DEVICE = -4, -5  # libgomp's `omp_invalid_device` and `omp_default_device`
MAX_DEVICES = 1024
_HOST_PLUGIN, _CUDA_PLUGIN = "host", "nvptx"


@dataclass(frozen=True)
class Device:
    """A device, as `devices()` lists it."""

    number: int
    plugin: str
    ordinal: int
    name: str
    capabilities: frozenset[str]


@dataclass(frozen=True, eq=False)
class Target:
    """A device or the host, as the dispatcher knows it."""

    number: int
    plugin: Plugin
    ordinal: int

    @property
    def space(self) -> int:
        """Equal for targets whose addresses mean the same bytes."""
        return HOST if self.plugin.dlpack_device_type else self.number

    @functools.cached_property
    def memory(self) -> MemoryManager | None:
        return self.plugin if isinstance(self.plugin, MemoryManager) else None

    @functools.cached_property
    def streams(self) -> StreamManager | None:
        return self.plugin if isinstance(self.plugin, StreamManager) else None


class _Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.plugins: dict[str, Plugin] = {}
        self.absences: dict[str, str] = {}
        self.host: Target | None = None
        self.targets: list[Target] | None = None


_state = _Registry()
os.register_at_fork(after_in_child=lambda: setattr(_state, "lock", threading.RLock()))


def set_up_lock() -> threading.RLock:
    """Held while plugins are found and devices opened. No copy on an open device takes it."""
    return _state.lock


def _require_usable(plugin: Plugin) -> None:
    if not isinstance(plugin, Plugin):
        raise TypeError(f"{plugin!r} is not an instance of a subclass of offload.plugin.Plugin")
    if plugin.api_version != API_VERSION:
        raise OffloadError(
            f"{type(plugin).__name__} is for version {plugin.api_version} of the plugin interface, "
            f"but this release has version {API_VERSION}"
        )


def register(plugin: Plugin) -> None:
    """Add a plugin, or replace the installed one of the same name. Do so before any device is used."""
    _require_usable(plugin)
    name = plugin.name = plugin.name or type(plugin).__name__
    with _state.lock:
        if _state.targets is not None or name in _state.plugins:
            raise OffloadError(f"register: too late for plugin {name!r}; register it once, before first use")
        _state.plugins[name] = plugin


@functools.cache
def entry_points() -> importlib.metadata.EntryPoints:
    found = importlib.metadata.entry_points(group="offload.plugins")
    if _HOST_PLUGIN not in found.names:
        raise OffloadError("offload's plugins are not installed: run `pip install -e .` in its checkout")
    return found


def _plugin(name: str) -> Plugin:
    if name not in _state.plugins:
        loaded = entry_points()[name].load()
        plugin = loaded if isinstance(loaded, Plugin) else loaded()
        _require_usable(plugin)
        plugin.name, _state.plugins[name] = name, plugin
    return _state.plugins[name]


def host() -> Target:
    """Loads no other plugin, so a program that stays on the host never starts CUDA."""
    if _state.host is None:
        with _state.lock:
            _state.host = _state.host or Target(HOST, _plugin(_HOST_PLUGIN), HOST)
    return _state.host


def cuda_memory_manager() -> MemoryManager | None:
    """It numbers no device, so it neither starts CUDA nor makes it too late to register other plugins."""
    if settings.target_offload() == "disabled":
        return None
    with _state.lock:
        plugin = _plugin(_CUDA_PLUGIN)
    return plugin if isinstance(plugin, MemoryManager) else None


def _discover() -> list[Target]:
    found = []
    for name in sorted(entry_points().names | _state.plugins.keys()):
        try:
            found.append((_plugin(name), operator.index(_plugin(name).device_count())))
        except settings.SettingError:
            raise  # a mistyped setting must not pass for missing hardware
        except Exception as error:
            _state.absences[name] = str(error) or repr(error)
    found.sort(key=lambda entry: entry[0].dlpack_device_type != DLPACK_CUDA)
    devices = [(plugin, ordinal) for plugin, count in found for ordinal in range(min(count, MAX_DEVICES))]
    return [Target(number, *device) for number, device in enumerate(devices[:MAX_DEVICES])]


def targets() -> list[Target]:
    if _state.targets is None:
        with _state.lock:
            if _state.targets is None:
                _state.targets = [] if settings.target_offload() == "disabled" else _discover()
    return _state.targets


def known_memory_managers() -> set[MemoryManager]:
    """It looks for no devices, since none can hold memory before somebody else has."""
    return {each.memory for each in _state.targets or () if each.memory}


def first_with_memory(preferred: Target) -> Target | None:
    """The device through which host memory is pinned."""
    return next((each for each in (preferred, *targets()) if each.memory), None)


def absences() -> dict[str, str]:
    """Why each plugin without devices has none."""
    targets()
    return dict(_state.absences)


def devices() -> list[Device]:
    """The devices numbered 0 to N-1: GPUs first, then other plugins' by plugin name. The host is not one."""
    return [
        Device(
            each.number,
            each.plugin.name,
            each.ordinal,
            each.plugin.device_name(each.ordinal),
            each.plugin.capabilities,
        )
        for each in targets()
    ]


def device_number(device: DeviceLike) -> int:
    """None and DEFAULT_DEVICE are this thread's default device. It need not exist."""
    if device is None:
        return default_device()
    if hasattr(device, "__index__"):
        number = operator.index(device)
        return default_device() if number == DEFAULT_DEVICE else number
    is_gpu, ordinal = read_spelling(device)
    if not is_gpu:
        return HOST
    gpus = [each.number for each in targets() if each.plugin.dlpack_device_type == DLPACK_CUDA]
    if ordinal is None:
        ordinal = default_device() if default_device() in gpus else 0
    if ordinal >= len(gpus):
        raise ValueError(f"there is no device {str(device)!r}: the number of GPUs is {len(gpus)}")
    return gpus[ordinal]


def target(device: DeviceLike) -> Target:
    """The device with this number or name."""
    return numbered(device if type(device) is int and device != DEFAULT_DEVICE else device_number(device))


def numbered(number: int) -> Target:
    """The device with this number, which means the same on every thread. Both -1 and N are the host."""
    if number == INVALID_DEVICE:
        raise FatalDeviceError(
            "the device is omp_invalid_device (the default if offloading is mandatory and impossible)"
        )
    if number >= 0 and number < len(known := targets()):
        return known[number]
    if number == HOST or number == len(targets()):
        return host()
    kind = FatalDeviceError if settings.target_offload() == "mandatory" else ValueError
    raise kind(
        f"there is no device {number}: use a number from -1 to {len(targets())}, both of which are the host"
    )


def _gpus() -> list[Target]:
    gpus = [each for each in targets() if each.plugin.dlpack_device_type == DLPACK_CUDA]
    if not gpus:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in absences().items())
        raise OffloadError(
            f"the array is on a GPU, but offload has none ({reasons or 'OMP_TARGET_OFFLOAD=disabled'})"
        )
    return gpus


@functools.cache
def gpu_number(ordinal: int) -> int:
    """The device number of the GPU that CUDA knows by this ordinal."""
    for gpu in _gpus():
        if gpu.ordinal == ordinal:
            return gpu.number
    raise ValueError(f"the array is on CUDA device {ordinal}, which does not exist")


def gpu_holding(address: int) -> int:
    memory = _gpus()[0].memory
    ordinal = memory.owner(address) if memory else None
    if ordinal is None:
        raise ValueError(f"the array's address {address:#x} is not live GPU memory")
    return gpu_number(ordinal)


class _DefaultKey(Word):
    """The pthread key that holds each thread's default device, doubled plus one so that 0 means unset.

    A `threading.local` would not do, since the threads of a `prange` loop have no lasting Python state.
    """


DEFAULT_KEY = static(_DefaultKey)
libc.pthread_key_create(DEFAULT_KEY, 0)
_main_default = Word()
_default_cache = threading.local()  # asking for the key takes as long as a small host copy


def set_default_device(device: int) -> None:
    number = device_number(operator.index(device))
    if not -(2**31) <= number < 2**31:
        raise ValueError(f"{number} is no device number")
    libc.pthread_setspecific(DEFAULT_KEY.value, 2 * number + 1)
    _default_cache.number = number
    if threading.get_ident() == threading.main_thread().ident:
        _main_default.value = 2 * number + 1


@functools.cache
def _initial_default_device() -> int:
    has_nowhere_to_go = settings.target_offload() == "mandatory" and not targets()
    return settings.integer("OMP_DEFAULT_DEVICE", INVALID_DEVICE if has_nowhere_to_go else 0, 0, 2**31 - 1)


def default_device() -> int:
    number: int | None = getattr(_default_cache, "number", None)
    if number is None:
        stored = libc.pthread_getspecific(DEFAULT_KEY.value)
        if not stored:
            stored = _main_default.value or 2 * _initial_default_device() + 1
            libc.pthread_setspecific(DEFAULT_KEY.value, stored)
        number = _default_cache.number = stored >> 1
    return number
