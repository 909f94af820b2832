"""The fake's streams and contexts."""

import collections
import itertools

NOT_YET = object()
_LIVES = itertools.count(1)


class Capture:
    """The steps of all its streams, in the order of recording, which is one that a replay may take."""

    def __init__(self, origin):
        self.origin = origin
        self.number, self.steps, self.is_spoilt, self.is_over = next(_LIVES), [], False, False
        self.followed = collections.defaultdict(set)
        self.unjoined = set()  # the streams with steps that the first stream does not wait for


class Stream:
    """Its work is a queue of functions. One that returns NOT_YET is tried again later."""

    def __init__(self, context, is_blocking=False):
        self.context, self.work, self.finished = context, collections.deque(), 0
        self.is_blocking = is_blocking  # it is ordered with the legacy stream
        self.capture = None

    is_capturing = property(lambda self: self.capture is not None)

    def add(self, step):
        (self.capture.steps if self.capture else self.work).append(step)
        if self.capture:
            self.capture.unjoined.add(self)

    def advance(self, count):
        while self.finished < count:
            step = self.work.popleft()
            self.finished += 1
            if step() is NOT_YET:
                self.work.appendleft(step)
                self.finished -= 1
                return False
        return True

    def follow(self, other, mark):
        self.add(lambda: other.advance(mark) or NOT_YET)

    def mark(self):
        return self.finished + len(self.work)


class Context:
    def __init__(self, gpu):
        self.gpu, self.is_ruined, self.life = gpu, False, next(_LIVES)
        self.per_thread_streams = {}
        self.streams = [Stream(self)]  # the first is the legacy default stream

    def reset(self):
        self.life = next(_LIVES)

    def captures(self):
        return [stream for stream in self.streams if stream.is_capturing]
