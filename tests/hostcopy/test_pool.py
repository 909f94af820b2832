"""The pool of threads."""

import concurrent.futures

import numpy as np
import pytest
from machine import overridden

from offload.hostcopy.pool import POOL, share_out
from offload.native import Atomic, Struct, address_of, atomic_add, compiled


class Visits(Struct):
    count: Atomic


@compiled
def visit(visits: Visits, piece: int) -> None:
    atomic_add(visits[piece].count, 1)


def count_visits(pieces, threads):
    visits = np.zeros(pieces + 1, np.int64)
    for _ in range(50):
        share_out(address_of(visit), visits.ctypes.data, pieces, threads)
    return visits.tolist()


@pytest.mark.parametrize(("pieces", "threads"), [(1, 4), (3, 4), (1000, 1), (1000, 4)])
def test_each_piece_is_taken_once_though_callers_compete(pieces, threads):
    with overridden(POOL, size=4), concurrent.futures.ThreadPoolExecutor(3) as callers:
        counts = list(callers.map(count_visits, [pieces] * 3, [threads] * 3))
    assert counts == [[50] * pieces + [0]] * 3
