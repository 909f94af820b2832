"""The interval tree, against a plain search."""

import numpy as np
import pytest

from offload.transfer.intervals import Interval, IntervalTree, find_meeting, insert, remove


def meeting(tree, first, last):
    found = 0
    while found := find_meeting(tree, first, last, found):
        yield Interval.from_address(found).owner


def depth(node):
    return 1 + depth(Interval.from_address(node.parent)) if node.parent else 0


@pytest.mark.parametrize("longest", [1, 30, 1000])
def test_it_finds_just_the_intervals_that_meet_a_range(longest):
    rng, tree, nodes = np.random.default_rng(longest), IntervalTree(), {}
    for number in range(1500):
        first, last = (start := int(rng.integers(1000))), start + int(rng.integers(longest))
        expected = [owner for owner, node in nodes.items() if node.first <= last and first <= node.last]
        assert sorted(meeting(tree, first, last)) == expected
        if nodes and rng.random() < 0.45:
            remove(tree, nodes.pop(rng.choice(list(nodes))))
        else:
            insert(tree, nodes.setdefault(number, Interval()), first, last, number)


@pytest.mark.parametrize("step", [8, 0, -8])
def test_it_stays_shallow_when_the_intervals_come_in_order(step):
    tree, nodes = IntervalTree(), [Interval() for _ in range(4096)]
    for number, node in enumerate(nodes):
        insert(tree, node, 10**6 + number * step, 10**6 + number * step + 7, number)
    assert max(map(depth, nodes)) < 45
