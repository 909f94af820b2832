"""Ways to hold work back until a test lets it go, so that no test depends on timing."""

import contextlib
import threading
import time

from machine import GPU, OPAQUE_PLUGIN, cuda

import offload
from offload.device import reclaimer
from offload.native import Word, libc

_PATIENCE = 8  # seconds; a test that waits for its own gate then fails rather than hangs
_MOMENT = 0.06
_FLAGS = []  # never dropped, so that the reclaimer has no reason to wait for a gate


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def new_stream(is_blocking=False):
    stream = Word()
    assert cuda("cuStreamCreate", stream, int(not is_blocking)) == 0
    return stream.value


@contextlib.contextmanager
def _closed(let_go, briefly=False):
    """With `briefly` it soon opens by itself, for a block that must wait; if not, that gets there first."""
    timer = threading.Timer(_MOMENT if briefly else _PATIENCE, let_go)
    timer.start()
    try:
        yield
        assert briefly or timer.is_alive(), "something waited for the gate"
    finally:
        timer.cancel()
        let_go()


@contextlib.contextmanager
def stalled(stream, briefly=False):
    """The stream's later work waits, as behind a slow kernel, until the block ends."""
    flag = offload.empty(1, "i4", device=GPU, kind="pinned")
    _FLAGS.append(flag)
    flag[0] = 0
    assert cuda("cuStreamWaitValue32_v2", stream, flag.ctypes.data, 1, 0) == 0
    with _closed(lambda: flag.fill(1), briefly):
        yield


@contextlib.contextmanager
def unrelated_kernel():
    """It runs until the block ends, on a stream that nothing should wait for."""
    with stalled(stream := new_stream()):
        yield
    assert cuda("cuStreamSynchronize", stream) == 0


@contextlib.contextmanager
def paused_reclaimer():
    libc.pthread_mutex_lock(reclaimer.RECLAIMER.mutex)
    try:
        yield
    finally:
        libc.pthread_mutex_unlock(reclaimer.RECLAIMER.mutex)


@contextlib.contextmanager
def opaque_copies(before):
    """Call `before` ahead of each of the opaque plugin's copies."""
    copy = OPAQUE_PLUGIN.copy
    OPAQUE_PLUGIN.copy = lambda *arguments: (before(), copy(*arguments))[1]
    try:
        yield
    finally:
        del OPAQUE_PLUGIN.copy


@contextlib.contextmanager
def stalled_plugin(on_arrival=lambda: None, briefly=False):
    """The opaque plugin's copies wait until the block ends."""
    gate = threading.Event()
    with opaque_copies(lambda: (on_arrival(), gate.wait())), _closed(gate.set, briefly):
        yield


@contextlib.contextmanager
def failing_copy(queue, memory):
    """Queue a copy to `memory`, on an opaque device, that fails when the block ends. Yields its Event."""
    gate = threading.Event()

    def fail():
        if threading.get_ident() != caller:
            gate.wait()
            raise OSError("the cable fell out")

    caller = threading.get_ident()
    with opaque_copies(fail):
        event = queue.fill(memory, 0)
        try:
            with _closed(gate.set):
                yield event
        finally:
            while not event.done():
                pass
