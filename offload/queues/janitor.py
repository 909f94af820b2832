"""The thread that lets go of finished operations' operands, and holds up the program's exit until then.

A later submission cannot do that instead: there may be none, and freeing an array waits for its GPU.
"""

import atexit
import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING

from ..core import allocation
from .failures import warn_of_all_untold

if TYPE_CHECKING:
    from .lanes import Lane

_ROUND_SECONDS = 0.01
_IDLE_SECONDS = 0.5  # starting a thread takes as long as ten submissions, so they stay for a while


class _Janitor:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_running = False
        # For each Lane that may have work or a worker: how much it had been given, and since when.
        self.watched: dict[Lane, tuple[int, float]] = {}


_state = _Janitor()
os.register_at_fork(after_in_child=lambda: _Janitor.__init__(_state))


def watch(lane: "Lane") -> None:
    with _state.lock:
        _state.watched[lane] = -1, 0.0
        if not _state.is_running:
            with contextlib.suppress(RuntimeError):  # the program is exiting, and `_at_exit` is yet to come
                threading.Thread(target=_make_rounds, name="offload janitor", daemon=False).start()
                _state.is_running = True


def forget(lane: "Lane") -> None:
    with _state.lock:
        _state.watched.pop(lane, None)


def _visit_lanes() -> None:
    now, is_exiting = time.monotonic(), not threading.main_thread().is_alive()
    for lane, (submitted, since) in _state.watched.copy().items():
        lane.retire_finished()
        if submitted != lane.scheduler.submitted:
            with _state.lock:
                if lane in _state.watched:
                    _state.watched[lane] = lane.scheduler.submitted, now
        elif is_exiting or now - since > _IDLE_SECONDS:
            lane.rest()


def _make_rounds() -> None:
    while True:
        time.sleep(_ROUND_SECONDS)
        _visit_lanes()
        with _state.lock:
            if not _state.watched:
                _state.is_running = False
                return


def finish_everything() -> None:
    """Wait for all queued work; but not on a worker, which a callback can bring here."""
    lanes = _state.watched.copy()
    if not any(lane.scheduler.worker.value == threading.get_ident() for lane in lanes):
        for lane in lanes:
            lane.finish()


allocation.reclaimers.append(finish_everything)


@atexit.register
def _at_exit() -> None:
    for lane in _state.watched.copy():
        lane.finish()
        lane.rest()
    warn_of_all_untold()
