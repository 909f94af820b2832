"""`Queue`, and finding the stream that it runs on."""

import ctypes
import operator
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy.typing as npt

from ..arrays.copying import add_copy, add_fill
from ..arrays.indexed import copy_pages
from ..arrays.plans import Plan, run_plan
from ..core import registry
from ..core.registry import Target
from ..core.slots import open_slot
from .failures import Fate
from .lanes import Dependencies, Event, Lane
from .rectangles import add_copy2d, add_fill2d, add_memcpy2d, add_memset2d

_CAPABILITIES = {"memcpy2d": "strided", "copy2d": "strided", "memset2d": "fill", "fill2d": "fill"}
_HANDLE_ATTRIBUTES = ("cuda_stream", "ptr", "handle")  # PyTorch's, CuPy's and numba's


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = next((getattr(stream, name) for name in _HANDLE_ATTRIBUTES if hasattr(stream, name)), stream)
    if isinstance(handle, ctypes.c_void_p):
        return handle.value or 0
    if type(handle).__name__ in ("CUstream", "cudaStream_t"):
        return int(handle)
    if (
        isinstance(handle, bool)
        or not hasattr(handle, "__index__")
        or (hasattr(stream, "shape") and stream.shape)
    ):
        raise TypeError(f"Queue: {stream!r} is not a numba, CuPy or PyTorch stream, nor a stream's handle")
    return operator.index(handle)


def _place_of_stream(stream: Any, device: int | None) -> tuple[Target, int]:
    handle = _stream_handle(stream)
    target = registry.target(device)
    if device is None and not target.has_streams:
        target = next((each for each in registry.targets() if each.has_streams), target)
    if not target.has_streams:
        raise ValueError(f"Queue: device {target.number} is not a GPU, so it has no streams")
    open_slot(target.number)
    ordinal = target.plugin.stream_owner(handle)
    if ordinal is None:  # every GPU has these handles, but PyTorch's object knows its own
        ordinal = getattr(stream, "device_index", target.ordinal)
    if device is not None and ordinal != target.ordinal:
        raise ValueError(
            f"Queue: the stream belongs to device {registry.gpu_number(ordinal)}, not to {device}"
        )
    return registry.target(registry.gpu_number(ordinal)), handle


class Queue:
    """Runs copies in order, while the caller goes on. Leaving a `with` block, or `close`, waits for them.

    Each operation follows its `depends_on` events and, unless `sync_operands` is False, the work already on
    its operands' streams. It keeps its arrays alive, and returns an Event. A bad argument raises at once. A
    later failure raises from `wait`, and cancels what follows it.

    On a GPU it runs on a stream of its own, or on the given numba, CuPy or PyTorch stream or handle. There,
    an operation that needs host threads, as pageable memory does, is complete when the call returns.
    """

    def __init__(self, device: int | None = None, stream: Any = None, sync_operands: bool = True) -> None:
        target, handle = (
            (registry.target(device), None) if stream is None else _place_of_stream(stream, device)
        )
        self._target, self._fate = target, Fate()
        self._lane = Lane(target, handle, bool(sync_operands), stream)

    @property
    def device(self) -> int:
        """The OpenMP device number; -1 for the host."""
        return self._target.number

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Queue cannot be pickled or copied")

    def _new_event(self, operation: bytes) -> Event:
        if self._fate.is_told:
            self._fate = Fate()
        return Event(operation, self._fate)

    def copy(self, dst: Any, src: Any, *, depends_on: Dependencies = None) -> Event:
        """As `offload.copy`."""
        event = self._new_event(b"copy")
        return self._lane.submit(event, add_copy(event._address, dst, src), depends_on)

    def fill(self, dst: Any, value: Any, *, depends_on: Dependencies = None) -> Event:
        """As `offload.fill`. A value in a NumPy array is read at once."""
        event = self._new_event(b"fill")
        return self._lane.submit(event, add_fill(event._address, dst, value), depends_on)

    def copy_indexed(
        self,
        dst: Any,
        src: Any,
        *,
        dst_index: Any = None,
        src_index: Any = None,
        axis: int = 0,
        depends_on: Dependencies = None,
    ) -> Event:
        """As `offload.copy_indexed`. The indices are read at once."""
        event = self._new_event(b"copy_indexed")
        return self._lane.submit(
            event, copy_pages(event._address, dst, src, dst_index, src_index, axis), depends_on
        )

    def run(self, plan: Plan, *, depends_on: Dependencies = None) -> Event:
        """As calling the plan."""
        if not isinstance(plan, Plan):
            raise TypeError(f"run: {type(plan).__name__!r} is not a Plan; make one with `offload.plan`")
        event = self._new_event(b"plan")
        return self._lane.submit(event, run_plan(plan, event._address), depends_on)

    def barrier(self, *, depends_on: Dependencies = None) -> Event:
        """Copy nothing. On a caller's stream, its Event follows earlier kernels, and later ones follow it."""
        return self._lane.submit(self._new_event(b"barrier"), None, depends_on)

    def memcpy2d(
        self,
        dst: Any,
        dst_pitch: int,
        src: Any,
        src_pitch: int,
        width: int,
        height: int,
        *,
        depends_on: Dependencies = None,
    ) -> Event:
        """Copy `height` rows of `width` bytes between arrays or addresses. The pitches are in bytes."""
        event, sizes = self._new_event(b"memcpy2d"), (width, height, dst_pitch, src_pitch)
        return self._lane.submit(
            event, add_memcpy2d(event._address, self._target.number, dst, src, *sizes), depends_on
        )

    def copy2d(
        self,
        *,
        src: Any,
        src_pitch: int,
        dst: Any,
        dst_pitch: int,
        width: int,
        height: int,
        dtype: npt.DTypeLike | None = None,
        depends_on: Dependencies = None,
    ) -> Event:
        """`memcpy2d` in elements: of `dtype`, which two addresses need, or else of the arrays."""
        event, sizes = self._new_event(b"copy2d"), (width, height, dst_pitch, src_pitch)
        return self._lane.submit(
            event, add_copy2d(event._address, self._target.number, dst, src, dtype, *sizes), depends_on
        )

    def memset2d(
        self, dst: Any, pitch: int, value: int, width: int, height: int, *, depends_on: Dependencies = None
    ) -> Event:
        """Set `height` rows of `width` bytes to the low byte of `value`. The pitch is in bytes."""
        event = self._new_event(b"memset2d")
        operands = add_memset2d(event._address, self._target.number, dst, value, width, height, pitch)
        return self._lane.submit(event, operands, depends_on)

    def fill2d(
        self,
        dst: Any,
        pitch: int,
        pattern: Any,
        width: int,
        height: int,
        *,
        dtype: npt.DTypeLike | None = None,
        depends_on: Dependencies = None,
    ) -> Event:
        """Repeat `pattern` over `height` rows. The width and the pitch count patterns.

        Bytes stand for themselves. Other values are converted, as by `fill`, to `dtype` or to that of `dst`.
        """
        event = self._new_event(b"fill2d")
        operands = add_fill2d(event._address, self._target.number, dst, pattern, dtype, width, height, pitch)
        return self._lane.submit(event, operands, depends_on)

    def supports(self, operation: str) -> bool:
        """Whether the device's plugin has this 2-D operation natively. It works either way."""
        if operation not in _CAPABILITIES:
            raise ValueError(f"supports: {operation!r} is not one of {', '.join(_CAPABILITIES)}")
        return _CAPABILITIES[operation] in self._target.plugin.capabilities

    def wait(self) -> None:
        """Return when all that was queued is complete. Raises OffloadError for the first failure."""
        fate = self._fate
        self._lane.finish()
        if fate.has_failed:
            self._fate = Fate() if self._fate is fate else self._fate
            raise fate.tell()

    def close(self) -> None:
        """Wait, and refuse further work. Raises a failure that has not been raised yet."""
        self._lane.close()
        if not self._fate.is_told:
            self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """The block's own exception goes first, and a failure of ours then becomes a warning."""
        if error is None:
            self.close()
        else:
            self._lane.close()
            self._fate.warn_now()
