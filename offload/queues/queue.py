"""`Queue`: the asynchronous forms of the copying calls, in order, on a stream or a worker thread."""

from collections.abc import Iterable
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy.typing as npt

from ..arrays.copying import copy_arrays, fill_array
from ..arrays.datasets import copy_with_dataset
from ..arrays.indexed import copy_by_index, copy_by_offsets
from ..arrays.many import copy_together
from ..arrays.plans import Plan, run_plan
from ..device import registry
from ..device.registry import DeviceLike
from ..inflight.callers_streams import place_of_stream
from ..inflight.failures import FailureGroup
from ..interop.casting import EXACT
from ..interop.destinations import holds_temporary, is_temporary, temporary_error
from ..interop.readers import DatasetError
from . import rectangles
from .task_queue import Dependencies, Event, TaskQueue

_CAPABILITIES = {"memcpy2d": "strided", "copy2d": "strided", "memset2d": "fill", "fill2d": "fill"}


class Queue:
    """Runs copies in order, while the caller goes on. Leaving a `with` block, or `close`, waits for them.

    Each operation follows its `depends_on` events and, unless `sync_operands` is False, the work already on
    its operands' streams. It keeps its arrays alive, and returns an Event. A bad argument raises at once. A
    later failure raises from `wait`, and cancels what follows it.

    On a GPU it runs on a stream of its own, or on the given numba, CuPy or PyTorch stream or handle. There,
    an operation that needs host threads, as pageable memory does, is complete when the call returns. While
    that stream is being captured, operations are recorded in the graph.
    """

    def __init__(self, device: DeviceLike = None, stream: Any = None, sync_operands: bool = True) -> None:
        target, handle = (
            (registry.target(device), None) if stream is None else place_of_stream("Queue", stream, device)
        )
        self._target, self._failures = target, FailureGroup()
        self._tasks = TaskQueue(target, handle, bool(sync_operands), stream)

    @property
    def device(self) -> int:
        """The OpenMP device number; -1 for the host."""
        return self._target.number

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Queue cannot be pickled or copied")

    def _new_event(self, operation: bytes) -> Event:
        if self._failures.is_told:
            self._failures = FailureGroup()
        return Event(operation, self._failures)

    def _submit(
        self, event: Event, is_lost: bool, operands: tuple[object, ...], depends_on: Dependencies
    ) -> Event:
        if is_lost:
            raise temporary_error(event._operation.decode())
        return self._tasks.submit(event, operands, depends_on)

    def copy(self, dst: Any, src: Any, *, casting: str = EXACT, depends_on: Dependencies = None) -> Event:
        """As `offload.copy`. With a dataset, it waits for its turn, and is complete when the call returns."""
        event, is_lost = self._new_event(b"copy"), is_temporary(dst)
        try:
            operands = copy_arrays(dst, src, event._task, casting)
        except DatasetError:
            if is_lost:
                raise temporary_error("copy") from None
        else:
            return self._submit(event, is_lost, operands, depends_on)
        event = self.barrier(depends_on=depends_on)
        event.wait()
        copy_with_dataset("copy", dst, src, casting)
        return event

    def fill(self, dst: Any, value: Any, *, depends_on: Dependencies = None) -> Event:
        """As `offload.fill`. A value in a NumPy array is read at once."""
        event = self._new_event(b"fill")
        return self._submit(event, is_temporary(dst), fill_array(dst, value, event._task), depends_on)

    def copy_many(
        self,
        dsts: Iterable[Any],
        srcs: Iterable[Any],
        *,
        casting: str = EXACT,
        depends_on: Dependencies = None,
    ) -> Event:
        """As `offload.copy_many`."""
        event = self._new_event(b"copy_many")
        return self._submit(
            event,
            holds_temporary(dsts),
            copy_together(b"copy_many", dsts, srcs, event._task, casting),
            depends_on,
        )

    def copy_indexed(
        self,
        dst: Any,
        src: Any,
        *,
        dst_index: Any = None,
        src_index: Any = None,
        axis: int = 0,
        padding: int | None = None,
        casting: str = EXACT,
        depends_on: Dependencies = None,
    ) -> Event:
        """As `offload.copy_indexed`. An index on the host is read at once, and a device's in its turn."""
        event, is_lost = self._new_event(b"copy_indexed"), is_temporary(dst) or holds_temporary(dst)
        operands = copy_by_index(dst, src, dst_index, src_index, axis, padding, event._task, casting)
        return self._submit(event, is_lost, operands, depends_on)

    def copy_rects(
        self,
        dst: Any,
        src: Any,
        *,
        volume: Iterable[int],
        dst_offsets: Any,
        src_offsets: Any,
        casting: str = EXACT,
        depends_on: Dependencies = None,
    ) -> Event:
        """As `offload.copy_rects`. The offsets are read as `copy_indexed` reads an index."""
        event, is_lost = self._new_event(b"copy_rects"), is_temporary(dst)
        operands = copy_by_offsets(dst, src, volume, dst_offsets, src_offsets, event._task, casting)
        return self._submit(event, is_lost, operands, depends_on)

    def run(self, plan: Plan, *, depends_on: Dependencies = None) -> Event:
        """As calling the plan."""
        if not isinstance(plan, Plan):
            raise TypeError(f"run: {type(plan).__name__!r} is not a Plan; make one with `offload.plan`")
        event = self._new_event(b"plan")
        return self._tasks.submit(event, run_plan(plan, event._task), depends_on)

    def barrier(self, *, depends_on: Dependencies = None) -> Event:
        """Copy nothing. On a caller's stream, its Event follows earlier kernels, and later ones follow it."""
        return self._tasks.submit(self._new_event(b"barrier"), (), depends_on)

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
        return self._submit(
            event,
            is_temporary(dst),
            rectangles.memcpy2d(event._task, self._target.number, dst, src, *sizes),
            depends_on,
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
        return self._submit(
            event,
            is_temporary(dst),
            rectangles.copy2d(event._task, self._target.number, dst, src, dtype, *sizes),
            depends_on,
        )

    def memset2d(
        self, dst: Any, pitch: int, value: int, width: int, height: int, *, depends_on: Dependencies = None
    ) -> Event:
        """Set `height` rows of `width` bytes to the low byte of `value`. The pitch is in bytes."""
        event, is_lost = self._new_event(b"memset2d"), is_temporary(dst)
        operands = rectangles.memset2d(event._task, self._target.number, dst, value, width, height, pitch)
        return self._submit(event, is_lost, operands, depends_on)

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
        event, is_lost = self._new_event(b"fill2d"), is_temporary(dst)
        operands = rectangles.fill2d(
            event._task, self._target.number, dst, pattern, dtype, width, height, pitch
        )
        return self._submit(event, is_lost, operands, depends_on)

    def supports(self, operation: str) -> bool:
        """Whether the device's plugin has this 2-D operation natively. It works either way."""
        if operation not in _CAPABILITIES:
            raise ValueError(f"supports: {operation!r} is not one of {', '.join(_CAPABILITIES)}")
        return _CAPABILITIES[operation] in self._target.plugin.capabilities

    def wait(self, *, timeout: float | None = None) -> None:
        """Return when all that was queued is complete. Raises OffloadError for the first failure.

        After `timeout` seconds it raises TimeoutError, and the work goes on.
        """
        self._tasks.catch_up()
        failures = self._failures
        self._tasks.finish(timeout)
        if failures.has_failed:
            self._failures = FailureGroup() if self._failures is failures else self._failures
            raise failures.tell()

    def close(self) -> None:
        """Wait, and refuse further work. Raises a failure that has not been raised yet."""
        self._tasks.close()
        if not self._failures.is_told:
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
            self._tasks.close()
            self._failures.warn_now()
