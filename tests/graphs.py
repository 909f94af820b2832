"""Capturing and replaying a graph through the driver, real or fake."""

import contextlib

from gates import new_stream
from machine import cuda

from offload.native import Word

_GLOBAL_MODE = 0


class Graph:
    def __init__(self, stream):
        self.stream, self.captured, self._instance = stream, Word(), Word()

    def replay(self):
        if not self._instance.value:
            assert cuda("cuGraphInstantiateWithFlags", self._instance, self.captured.value, 0) == 0
        assert cuda("cuGraphLaunch", self._instance.value, self.stream) == 0
        assert cuda("cuStreamSynchronize", self.stream) == 0


@contextlib.contextmanager
def capturing(stream=None):
    """Yields the Graph, which can be replayed after the block."""
    graph = Graph(stream or new_stream())
    assert cuda("cuStreamBeginCapture_v2", graph.stream, _GLOBAL_MODE) == 0
    try:
        yield graph
    finally:
        result = cuda("cuStreamEndCapture", graph.stream, graph.captured)
    assert result == 0, "the capture was spoilt"


class ForeignEvent:
    """Recorded as it is made. It has the attribute that CuPy's has."""

    def __init__(self, stream):
        made = Word()
        assert cuda("cuEventCreate", made, 2) == cuda("cuEventRecord", made.value, stream) == 0
        self.ptr = made.value
