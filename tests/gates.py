"""Ways to hold work back until a test lets it go, so that no test depends on timing."""

import contextlib
import threading

from machine import GPU, OPAQUE_PLUGIN, cuda

import offload
from offload.native import Word

_PATIENCE = 8  # seconds; a test that waits for its own gate then fails rather than hangs
_FLAGS = []  # never freed, since that would wait for other gates


def new_stream():
    stream = Word()
    assert cuda("cuStreamCreate", stream, 1) == 0
    return stream.value


@contextlib.contextmanager
def _closed(let_go):
    timer = threading.Timer(_PATIENCE, let_go)
    timer.start()
    try:
        yield
        assert timer.is_alive(), "something waited for the gate"
    finally:
        timer.cancel()
        let_go()


@contextlib.contextmanager
def stalled(stream):
    """The stream's later work waits, as behind a slow kernel, until the block ends."""
    flag = offload.empty(1, "i4", device=GPU, kind="pinned")
    _FLAGS.append(flag)
    flag[0] = 0
    assert cuda("cuStreamWaitValue32_v2", stream, flag.ctypes.data, 1, 0) == 0
    with _closed(lambda: flag.fill(1)):
        yield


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
def stalled_plugin(on_arrival=lambda: None):
    """The opaque plugin's copies wait until the block ends."""
    gate = threading.Event()
    with opaque_copies(lambda: (on_arrival(), gate.wait())), _closed(gate.set):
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
