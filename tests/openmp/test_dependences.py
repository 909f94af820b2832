"""Which tasks the five kinds of depend object order."""

import itertools
import time

import numpy as np
import pytest
from gates import eventually, stalled_plugin
from machine import OPAQUE_DEVICES

import offload
from offload import depobj, omp_target_memset_async
from offload.openmp.dependences import KINDS, DependenceTable


def is_ordered(first, second):
    return not (first == second and first in ("in", "inoutset"))


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, repeat=2)))
def test_only_the_members_of_a_set_run_side_by_side(first, second):
    slow, result = offload.empty(1, "u1", device=OPAQUE_DEVICES[0]), np.zeros(1, "u1")
    with stalled_plugin():
        omp_target_memset_async(slow, 1, 1, slow.device, 1, [depobj(first, result)])
        omp_target_memset_async(result, 1, 1, -1, 1, [depobj(second, result)])
        if is_ordered(first, second):
            time.sleep(0.03)
            assert not result.any()
        else:
            assert eventually(result.any)
    offload.taskwait()
    assert result.all()


class Task:
    """One that never ends, and knows all that it follows."""

    _may_matter = True

    def __init__(self, earlier):
        self.listed = len(earlier)
        self.follows = set(earlier).union(*(task.follows for task in earlier))


def spawn(table, dependences):
    task = Task(table.predecessors(dependences, Task))
    table.enter(dependences, task)
    return task


@pytest.mark.parametrize("seed", range(40))
def test_random_tasks_follow_what_the_specification_says(seed):
    """Short histories are exact. In long ones, tasks are joined, and so may follow more than they must."""
    rng, table, storage, history = np.random.default_rng(seed), DependenceTable(), np.zeros(6), []
    is_long = seed % 4 == 0
    for _ in range(4 if is_long else 12):
        kind = rng.choice([*KINDS, "in", "inoutset", "inoutset"])
        for _ in range(rng.integers(1, 50 if is_long else 3)):
            kinds = [kind, *rng.choice(KINDS, int(rng.random() < 0.05))]
            own = [depobj(each, storage[rng.integers(3) : rng.integers(2, 7)]) for each in kinds]
            required = [
                task
                for task, theirs in history
                for one, other in itertools.product(own, theirs)
                if is_ordered(one.kind, other.kind) and set(one.addresses) & set(other.addresses)
            ]
            task = spawn(table, own)
            assert task.follows >= set(required)
            assert is_long or task.follows == Task(required).follows
            history.append((task, own))


def test_one_large_set_after_another_lists_few_tasks():
    table = DependenceTable()
    tasks = [spawn(table, [depobj(kind, "x")]) for kind in ("inoutset", "in", "inoutset") for _ in range(200)]
    assert max(task.listed for task in tasks) <= 32
    assert tasks[-1].follows >= set(tasks[:400])
    assert not tasks[-1].follows & set(tasks[400:])
