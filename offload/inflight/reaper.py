"""The thread that lets go of finished operations' operands, and holds up the program's exit until then.

A later submission cannot do that instead, since there may be none.
"""

import atexit
import contextlib
import os
import threading
import time
from typing import Protocol

from ..device import allocation
from ..dispatch.tasks import is_inside_task
from .failures import warn_of_all_untold

_ROUND_SECONDS = 0.01
_REST_FACTOR = 20  # with very many queues a round is long, and it holds the GIL, so it comes less often
_IDLE_SECONDS = 0.5  # starting the thread takes as long as ten submissions, so it stays for a while


class Watched(Protocol):
    """What the reaper needs of a queue."""

    def retire_finished(self) -> None:
        """Let go of the operands of those that are over, without waiting."""

    def finish(self) -> None:
        """Wait for all of them."""

    def rest(self) -> None:
        """If it has no work, call `forget`."""


class _Reaper:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_running = False
        self.watched: dict[Watched, None] = {}  # the queues that may have work


_state = _Reaper()
os.register_at_fork(after_in_child=lambda: _Reaper.__init__(_state))


def watch(queue: Watched) -> None:
    with _state.lock:
        _state.watched[queue] = None
        if not _state.is_running:
            # No thread can start while the program exits, but then `_at_exit` is still to come.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=_make_rounds, name="offload reaper", daemon=False).start()
                _state.is_running = True


def forget(queue: Watched) -> None:
    with _state.lock:
        _state.watched.pop(queue, None)


def _visit_queues() -> bool:
    """Whether there were any."""
    queues = _state.watched.copy()
    for queue in queues:
        queue.retire_finished()
        queue.rest()
    return bool(queues)


def _make_rounds() -> None:
    last_busy, round_seconds = time.monotonic(), 0.0
    while True:
        time.sleep(min(max(_ROUND_SECONDS, _REST_FACTOR * round_seconds), _IDLE_SECONDS))
        began = time.thread_time()
        last_busy = time.monotonic() if _visit_queues() else last_busy
        round_seconds = time.thread_time() - began
        may_stop = time.monotonic() - last_busy > _IDLE_SECONDS or not threading.main_thread().is_alive()
        with _state.lock:
            if may_stop and not _state.watched:
                _state.is_running = False
                return


def finish_everything() -> None:
    """Wait for all queued work.

    A Task can get here through a callback that allocates. It must not wait, since it would wait for itself.
    """
    if not is_inside_task():
        for queue in _state.watched.copy():
            queue.finish()


allocation.before_second_try.append(finish_everything)


@atexit.register
def _at_exit() -> None:
    for queue in _state.watched.copy():
        queue.finish()
    warn_of_all_untold()
