"""The ways in which a copying call can be made, each as a function that returns when the copy is over."""

import numpy as np
import pytest
from gates import new_stream
from graphs import capturing
from machine import GPU, PLACES, cuda

import offload

IN_GPU_REACH = {"gpu", "pinned", "managed"}


def blocking(name, *arguments, **options):
    assert getattr(offload, name)(*arguments, **options) is None


def queued(name, *arguments, **options):
    with offload.Queue(GPU) as queue:
        getattr(queue, name)(*arguments, **options).wait()


def queued_on_the_host(name, *arguments, **options):
    with offload.Queue(-1) as queue:
        getattr(queue, name)(*arguments, **options)


def on_a_stream(name, *arguments, **options):
    stream = new_stream()
    blocking(name, *arguments, **options, stream=stream)
    assert cuda("cuStreamSynchronize", stream) == 0


def in_a_graph(name, *arguments, **options):
    with capturing() as graph:
        blocking(name, *arguments, **options, stream=graph.stream)
    graph.replay()


UNCAPTURED = [blocking, queued, queued_on_the_host, on_a_stream]


def in_every_mode(*places):
    """Each mode for each tuple of places whose memory allows it."""
    cases = [
        pytest.param(mode, each, id="-".join([mode.__name__, *each]))
        for each in places
        for mode in UNCAPTURED
        + [in_a_graph] * (set(each[:2]) <= IN_GPU_REACH and set(each) <= {*IN_GPU_REACH, "host"})
    ]
    return pytest.mark.parametrize(("mode", "places"), cases)


def index_in(place, values, dtype="i8"):

    given = np.asarray(values, dtype)
    index = offload.empty(given.shape, given.dtype, **PLACES[place])
    offload.copy(index, given)
    return index
