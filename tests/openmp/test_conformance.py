"""The rules of `offload.testing`, on every kind of device and memory, every route and every kind of caller.

Where OpenMP leaves a rule open, offload is held to what its manual promises. `test_mapping` has the rules of
the data environment.
"""

import itertools
import types

import numpy as np
import pytest
from blocks import Mirrored
from callers import CALLERS
from machine import DEVICES, GPU, GPUS, HOST_DEVICES, OPAQUE_DEVICES, PLACES, overridden

import offload
from offload.testing.conformance import breach
from offload.testing.prototypes import CONST_POINTER, POINTER, PROTOTYPES, SIZES, is_device_number
from offload.testing.rectangles import Rectangle, rectangle
from offload.testing.rules import RULES
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING

HOST = offload.omp_get_initial_device()
# Pinned and managed memory get device numbers of their own, which `with_kinds` takes back.
KINDS = {1000: ("pinned", -1), 1001: ("managed", GPU)}
NUMBERS = DEVICES | {"host": HOST} | {kind: number for number, (kind, _) in KINDS.items()}


def with_kinds(caller):
    """A caller's routines, for which `omp_target_alloc` can also give pinned and managed memory."""
    routines, arrays = vars(offload) | vars(CALLERS[caller]), {}

    def spelt(parameter, c_type, argument):
        """As the compiled caller takes it."""
        if c_type in (POINTER, CONST_POINTER):
            return np.uintp(argument or 0)
        if c_type == SIZES:
            return argument or ()
        return KINDS[argument][1] if is_device_number(parameter) and argument in KINDS else argument

    def renumbering(name):
        kinds = PROTOTYPES[name].parameters
        return lambda *arguments: routines[name](*map(spelt, kinds, kinds.values(), arguments))

    def allocate(nbytes, device):
        if device not in KINDS:
            return offload.omp_target_alloc(nbytes, device)
        array = offload.empty(nbytes, "u1", **PLACES[KINDS[device][0]])
        arrays[address := array.ctypes.data if isinstance(array, np.ndarray) else array.ptr] = array
        return address

    def free(address, device):
        return arrays.pop(address) if device in KINDS else offload.omp_target_free(address, device)

    own = {"omp_target_alloc": allocate, "omp_target_free": free}
    return types.SimpleNamespace(**routines | {name: renumbering(name) for name in PROTOTYPES} | own)


@pytest.mark.parametrize("name", RULES)
def test_each_rule(name):
    """The other tests have every pair of devices. The large rules are too slow for a plugin in Python."""
    rule = RULES[name]
    numbers = [GPU, HOST] if rule.is_large else [*GPUS[:2], HOST_DEVICES[0], OPAQUE_DEVICES[0], HOST]
    all_devices = [each for each in rule.scope(numbers) if len(each) < 2 or GPU in each or HOST in each]
    cases = list(rule.cases(all_devices))
    assert all(hasattr(offload, need) for need in rule.program(cases[0], HOST).needs)
    assert breach(rule, all_devices, offload) is None


def _ways(pairs):
    """Only a GPU has routes to choose from."""
    return [
        pytest.param((*pair, route), id="-".join((*pair, route)))
        for pair in pairs
        for route in (routes.BY_NAME if set(pair) & {"gpu", "other-gpu", "managed"} else ["auto"])
    ]


def _preferring(way):
    *places, route = way
    with overridden(TUNING, preferred_route=routes.BY_NAME[route]):
        yield tuple(NUMBERS[place] for place in places)


@pytest.fixture(params=_ways(itertools.product(PLACES, repeat=2)))
def pair(request):
    yield from _preferring(request.param)


@pytest.fixture(params=_ways((place, place) for place in PLACES))
def one_place(request):
    yield from _preferring(request.param)


def check_in_turns(rules, pair):
    """The callers take turns, and the pair decides who starts."""
    callers = itertools.islice(itertools.cycle(CALLERS), sum(pair) % len(CALLERS), None)
    for rule, caller in zip(rules, callers, strict=False):
        all_devices = [devices for devices in (pair, pair[:1]) if len(devices) == arity(rule)]
        assert breach(rule, all_devices, with_kinds(caller)) is None, (rule.name, caller)


def arity(rule):
    return len(next(iter(rule.scope([0, 1, 2]))))


def few(rule, count):
    """Each pair of devices has its own seed, so together they still try many."""
    return rule._replace(examples=lambda rng: rule.examples(rng)[:count])


def test_copies_between_every_two_kinds_of_memory(pair):
    names = ["memcpy.random", "rect.virtual_origin", "rect.wrapped_origin", "rect.libgomp_tests"]
    randoms = [few(RULES[f"rect.random_rank_{rank}"], 1) for rank in range(1, 7)]
    check_in_turns([*(RULES[name] for name in names), *randoms], pair)


def test_libgomps_own_cases_that_exceed_their_dimensions(pair):
    """They are from `target-12.c`: one reads past dimension 0, and in the other, rows spill over."""
    cases = [
        Rectangle(4, (128,), (0,), (1,), (128,), (128,)),
        Rectangle(4, (6, 3, 2), (0, 0, 1), (3, 0, 1), (6, 3, 2), (6, 4, 3)),
    ]
    check_in_turns([RULES["rect.libgomp_tests"]._replace(examples=[case]) for case in cases], pair)


def test_the_rest_within_every_kind_of_memory(one_place):
    volume, offsets = [2, 1, 1, 1, 1, 1, 1, 1] * 8, [1, 0, 0, 0, 0, 0, 0, 0] * 8
    highest_rank = RULES["rect.rank_15"]._replace(examples=[rectangle(volume, [0] * 64, offsets, size=2)])
    names = [
        *("rect.empty_rows", "rect.no_rows", "rect.overlap"),
        *("memcpy.null_zero_length", "memcpy.null", "memset.unaligned", "memset.value", "memset.result"),
    ]
    check_in_turns([highest_rank, *(RULES[name] for name in names)], one_place)


@pytest.mark.parametrize("caller", CALLERS)
def test_each_caller_knows_both_numbers_of_the_host(caller):
    for name in ("initial_device.memcpy", "initial_device.rect"):
        assert breach(RULES[name], zip(NUMBERS.values()), with_kinds(caller)) is None


@pytest.mark.parametrize("caller", CALLERS)
def test_the_rank_query_looks_at_nothing_else(caller):
    rect = CALLERS[caller].omp_target_memcpy_rect
    for numbers in itertools.product([GPU, -1, 99, offload.omp_invalid_device], repeat=2):
        assert rect(0, 0, 0, 0, [], [], [], [], [], *numbers) == 64
        assert rect(0, 0, 0, 1, [0], [0], [0], [0], [0], *numbers) == 64


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("caller", CALLERS)
def test_a_bad_memset_writes_nothing(caller, place):
    memory = Mirrored(place, 64)
    assert CALLERS[caller].omp_target_memset(memory.address, 1, -1, DEVICES[place]) == 0
    assert CALLERS[caller].omp_target_memset(memory.address, 1, 1, 99) == 0
    memory.check()
