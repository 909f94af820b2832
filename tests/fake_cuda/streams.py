"""The fake's streams and contexts."""

import collections

NOT_YET = object()


class Stream:
    """Its work is a queue of functions. One that returns NOT_YET is tried again later."""

    def __init__(self, context):
        self.context, self.work, self.finished = context, collections.deque(), 0
        self.is_capturing = False

    def advance(self, count):
        while self.finished < count:
            step = self.work.popleft()
            self.finished += 1
            if step() is NOT_YET:
                self.work.appendleft(step)
                self.finished -= 1
                return False
        return True

    def mark(self):
        return self.finished + len(self.work)


class Context:
    def __init__(self, gpu):
        self.gpu, self.is_ruined = gpu, False
        self.streams = [Stream(self)]  # the first is the legacy default stream
