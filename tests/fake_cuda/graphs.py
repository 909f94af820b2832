"""The fake's entry points for capturing and replaying graphs."""

import ctypes

from .results import (
    CAPTURE_IMPLICIT,
    CAPTURE_INVALIDATED,
    CAPTURE_ISOLATION,
    CAPTURE_UNJOINED,
    CAPTURED_EVENT,
    INVALID_VALUE,
    put,
    require,
)
from .streams import Capture


class GraphCalls:
    def _cuStreamBeginCapture(self, handle, mode):
        stream = self._find_stream(handle, self._context())
        stream.capture = Capture(stream)

    def _cuStreamEndCapture(self, handle, graph):
        origin = self._find_stream(handle, self._context())
        capture = origin.capture
        capture.is_over = True
        for stream in self._context().captures():
            stream.capture = None if stream.capture is capture else stream.capture
        require(not capture.is_spoilt, CAPTURE_INVALIDATED)
        require(capture.unjoined <= {origin}, CAPTURE_UNJOINED)
        put(graph, self._handle(capture))

    def _stream_in_own_context(self, handle):
        return self._handles.get(handle) or self._find_stream(handle, self._context())

    def _cuStreamIsCapturing(self, handle, out):
        require(not (handle in (0, 1) and self._blocking_captures()), CAPTURE_IMPLICIT)
        put(out, self._stream_in_own_context(handle).is_capturing, ctypes.c_int32)

    def _cuStreamGetCaptureInfo(self, handle, status, number, graph, nodes, node_count):
        self._cuStreamIsCapturing(handle, status)
        if capture := self._stream_in_own_context(handle).capture:
            put(number, capture.number)

    def _cuGraphInstantiateWithFlags(self, out, graph, flags):
        put(out, graph)

    def _cuGraphLaunch(self, graph, handle):
        self._stream(handle).work.extend(self._handles[graph].steps)

    def _wait_in_capture(self, stream, other, mark):
        own = [stream] if stream.capture else []
        if not isinstance(mark, Capture) or mark.is_over or stream.capture not in (None, mark):
            is_stale = getattr(mark, "is_over", False)
            self._spoil(own, INVALID_VALUE if is_stale else CAPTURE_ISOLATION)
            require(False)
        stream.capture = mark
        mark.followed[stream] |= {other, *mark.followed[other]}
        if stream is mark.origin:
            mark.unjoined -= mark.followed[stream]

    def _uncaptured(self, event):
        stream, mark = self._handles[event]
        if isinstance(mark, Capture):
            mark.is_spoilt = True
            require(False, INVALID_VALUE if mark.is_over else CAPTURED_EVENT)
        return stream, mark
