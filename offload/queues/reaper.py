"""The thread that lets go of finished operations' operands, and holds up the program's exit until then.

A later submission cannot do that instead. There may be none; and letting go can free an array, which waits
for its GPU, whereas a submission must not wait.
"""

import atexit
import contextlib
import os
import threading
import time
from typing import Protocol

from ..device import allocation
from .failures import warn_of_all_untold

_ROUND_SECONDS = 0.01
_IDLE_SECONDS = 0.5  # starting a worker takes as long as ten submissions, so an idle one stays for a while


class Watched(Protocol):
    """What the reaper needs of a queue."""

    @property
    def submitted(self) -> int:
        """How many operations it has been given."""

    def retire_finished(self) -> None:
        """Let go of the operands of those that are over, without waiting."""

    def finish(self) -> None:
        """Wait for all of them."""

    def rest(self) -> None:
        """If it has no work, end its worker thread and call `forget`."""

    def is_on_worker(self) -> bool:
        """Whether the calling thread is its worker."""


class _Reaper:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_running = False
        # For each queue that may have work or a worker: how much it had been given, and since when.
        self.watched: dict[Watched, tuple[int, float]] = {}


_state = _Reaper()
os.register_at_fork(after_in_child=lambda: _Reaper.__init__(_state))


def watch(queue: Watched) -> None:
    with _state.lock:
        _state.watched[queue] = -1, 0.0
        if not _state.is_running:
            # No thread can start while the program exits, but then `_at_exit` is still to come.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=_make_rounds, name="offload reaper", daemon=False).start()
                _state.is_running = True


def forget(queue: Watched) -> None:
    with _state.lock:
        _state.watched.pop(queue, None)


def _visit_queues() -> None:
    now, is_exiting = time.monotonic(), not threading.main_thread().is_alive()
    for queue, (submitted, since) in _state.watched.copy().items():
        queue.retire_finished()
        if submitted != queue.submitted:
            with _state.lock:
                if queue in _state.watched:
                    _state.watched[queue] = queue.submitted, now
        elif is_exiting or now - since > _IDLE_SECONDS:
            queue.rest()


def _make_rounds() -> None:
    while True:
        time.sleep(_ROUND_SECONDS)
        _visit_queues()
        with _state.lock:
            if not _state.watched:
                _state.is_running = False
                return


def finish_everything() -> None:
    """Wait for all queued work.

    A worker can get here through a callback that allocates. It must not wait, since it would wait for itself.
    """
    queues = _state.watched.copy()
    if not any(queue.is_on_worker() for queue in queues):
        for queue in queues:
            queue.finish()


allocation.reclaimers.append(finish_everything)


@atexit.register
def _at_exit() -> None:
    for queue in _state.watched.copy():
        queue.finish()
        queue.rest()
    warn_of_all_untold()
