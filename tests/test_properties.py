"""Hypothesis looks for views, constructs and dependency graphs on which we differ from a simple model."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from blocks import Mirrored
from gates import new_stream
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from machine import DEVICES, GPU, GPUS, HOST_DEVICES, OPAQUE_DEVICES, PLACES, overridden

import offload
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING

_GUARD = 32
places = st.sampled_from(["gpu", "host", "pinned", *PLACES])
shapes = arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4) | arrays.array_shapes(
    max_dims=2, max_side=70
)
dtypes = (
    arrays.scalar_dtypes()
    | arrays.byte_string_dtypes(min_len=1)
    | arrays.array_dtypes(max_size=3)
    | st.just(np.dtype(ml_dtypes.bfloat16))
)
preferences = st.sampled_from(list(routes.BY_NAME.values())).map(
    lambda each: overridden(TUNING, preferred_route=each)
)


@st.composite
def sliced_layouts(draw, shape, itemsize, may_repeat=False):
    """Bytes needed, offset and strides, with guard bytes at both ends."""
    strides, size = [0] * len(shape), itemsize + draw(st.sampled_from([0, 0, 1]))
    for axis in draw(st.permutations(range(len(shape))[::-1])):
        step = draw(st.sampled_from([1, 1, 2, -1, -3, *[0] * may_repeat]))
        strides[axis] = step * size
        size *= max(1, shape[axis] * abs(step) + draw(st.integers(0, 2)))
    return _around(shape, strides, itemsize, draw(st.integers(0, 17)))


@st.composite
def wild_layouts(draw, shape, itemsize):
    """Any strides, so the view may overlap itself."""
    strides = [draw(st.integers(-9 * itemsize, 9 * itemsize)) for _ in shape]
    return _around(shape, strides, itemsize, draw(st.integers(0, 17)))


def _around(shape, strides, itemsize, shift):
    reaches = [stride * max(length - 1, 0) for length, stride in zip(shape, strides, strict=True)]
    offset = _GUARD + shift - sum(min(reach, 0) for reach in reaches)
    return offset + sum(max(reach, 0) for reach in reaches) + itemsize + _GUARD, offset, tuple(strides)


def byte_numbers(shape, itemsize, layout):
    """Where each byte of a view lies in its memory."""
    starts = layout[1] + np.tensordot(np.array(layout[2], int), np.indices(shape), 1)
    return starts[..., None] + np.arange(itemsize)


@pytest.mark.parametrize("dst_layouts", [sliced_layouts, wild_layouts])
@settings(max_examples=3 * settings().max_examples)
@given(st.data(), shapes, dtypes, places, st.none() | places, preferences)
def test_a_copy_reads_its_source_first_and_writes_only_its_destination(
    dst_layouts, data, shape, dtype, dst_place, src_place, preference
):
    """With no place of its own, the source shares the destination's memory."""
    size, src_shape = dtype.itemsize, shape[data.draw(st.integers(0, len(shape))) :]
    dst_layout = data.draw(dst_layouts(shape, size))
    src_layout = data.draw(sliced_layouts(src_shape, size, True) | wild_layouts(src_shape, size))
    dst = Mirrored(dst_place, max(dst_layout[0], src_layout[0]))
    src = Mirrored(src_place, src_layout[0], np.random.default_rng(0)) if src_place else dst
    views = dst.views(shape, dtype, *dst_layout[1:])[0], src.views(src_shape, dtype, *src_layout[1:])[0]
    written = byte_numbers(shape, size, dst_layout)
    with preference:
        if len(np.unique(written)) < written.size:
            with pytest.raises(ValueError, match="overlaps itself"):
                offload.copy(*views)
        else:
            offload.copy(*views)
            dst.expected[written] = src.expected[byte_numbers(src_shape, size, src_layout)]
    dst.check()
    src.check()


@given(st.data(), arrays.array_shapes(max_dims=4), places, preferences)
def test_a_device_array_slices_and_fills_as_numpys_does(data, shape, place, preference):
    memory = Mirrored(place, 3 * math.prod(shape) + _GUARD)
    actual, expected = memory.views(shape, "S3", 5)
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True, min_dims=1))
    with preference:
        offload.fill(actual[key], b"abc")
    expected[key] = b"abc"
    memory.check()


_CELLS = 12
# Few, and mostly nested, so that constructs often meet the same mapping.
sections = st.sampled_from([range(0, 4), range(1, 3), range(3, 4), range(4, 8), range(4, 12), range(3, 5)])


class DataEnvironment(RuleBasedStateMachine):
    """Sections of one array. Each step writes new numbers, so that any stray copy shows."""

    def __init__(self, device):
        super().__init__()
        self.device, self.numbers = device, itertools.count(1)
        self.host, self.expected, self.there = np.zeros((3, _CELLS), int)
        self.counts = {}  # by section

    def _call(self, construct, clause, section, repeats=1, **options):
        """The mapping that holds the section, None if none has any of it, and False if that was an error."""
        self.host[:] = self.expected[:] = next(self.numbers)
        met = [each for each in self.counts if each.start < section.stop and section.start < each.stop]
        arguments = {clause: [self.host[section.start : section.stop]] * repeats, "device": self.device}
        is_partial = met and not met[0].start <= section.start < section.stop <= met[0].stop
        if is_partial or (options["present"] and not met):
            with pytest.raises(ValueError, match="partly mapped" if is_partial else "not mapped"):
                construct(**arguments, **options)
            return False
        construct(**arguments, **options)
        return met[0] if met else None

    @rule(
        clause=st.sampled_from(["to", "alloc"]),
        section=sections,
        repeats=st.integers(1, 2),
        always=st.booleans(),
        present=st.sampled_from([False, False, True]),
    )
    def enter(self, clause, section, repeats, always, present):
        held = self._call(offload.target_enter_data, clause, section, repeats, always=always, present=present)
        if held is False:
            return
        self.counts[held or section] = self.counts.get(held, 0) + 1
        if clause == "to" and (always or not held):
            self.there[section] = self.expected[section]
        elif not held:
            self.write_on_the_device(section)

    @rule(
        clause=st.sampled_from(["from_", "release", "delete"]),
        section=sections,
        repeats=st.integers(1, 2),
        always=st.booleans(),
        present=st.booleans(),
    )
    def leave(self, clause, section, repeats, always, present):
        if held := self._call(
            offload.target_exit_data, clause, section, repeats, always=always, present=present
        ):
            self.counts[held] = 0 if clause == "delete" else self.counts[held] - 1
            if clause == "from_" and (always or not self.counts[held]):
                self.expected[section] = self.there[section]
            self.counts = {each: count for each, count in self.counts.items() if count}

    @rule(clause=st.sampled_from(["to", "from_"]), section=sections, present=st.booleans())
    def update(self, clause, section, present):
        if self._call(offload.target_update, clause, section, present=present):
            dst, src = (self.there, self.expected) if clause == "to" else (self.expected, self.there)
            dst[section] = src[section]

    def _mapped(self, section):
        return offload.mapped(self.host[section.start : section.stop], self.device)

    def write_on_the_device(self, section):
        self.there[section] = value = next(self.numbers)
        offload.fill(self._mapped(section), value)

    @invariant()
    def both_sides_match_the_model(self):
        assert self.host.tolist() == self.expected.tolist()
        for cell in range(_CELLS):
            is_mapped = any(cell in section for section in self.counts)
            assert offload.omp_target_is_present(self.host[cell:], self.device) == is_mapped
        for section in self.counts:
            assert offload.to_host(self._mapped(section)).tolist() == self.there[section].tolist()

    def teardown(self):
        offload.target_exit_data(delete=list(self.host[:, None]), device=self.device)


@pytest.mark.parametrize("place", ["gpu", "opaque"])
def test_the_table_of_mappings_follows_openmps_rules(place):
    run_state_machine_as_test(lambda: DataEnvironment(DEVICES[place]))


_BUFFERS = [*PLACES, "gpu", "gpu", "pinned"]
_QUEUE_DEVICES = [GPU, GPU, -1, GPUS[-1], HOST_DEVICES[0], OPAQUE_DEVICES[0]]
buffer_numbers = st.integers(0, len(_BUFFERS) - 1)
steps = st.tuples(st.integers(0, len(_QUEUE_DEVICES)), buffer_numbers, buffer_numbers, st.booleans())


@pytest.fixture(scope="module")
def stream():
    return new_stream()


@given(st.lists(steps, min_size=10, max_size=40), preferences)
def test_queues_keep_the_order_of_any_dependency_graph(stream, program, preference):
    """Each step names only the events that it must follow, at times through another queue's barrier."""
    memories = [Mirrored(place, 40 * 64, np.random.default_rng(seed)) for seed, place in enumerate(_BUFFERS)]
    views = [memory.views((40, 50), "u1", 3, (64, 1)) for memory in memories]
    queues = [*map(offload.Queue, _QUEUE_DEVICES), offload.Queue(stream=stream)]
    writes, reads = [[] for _ in views], [[] for _ in views]
    with preference:
        for number, (queue, dst, src, is_indirect) in enumerate(program):
            earlier = writes[dst] + reads[dst] + writes[src]
            earlier = [queues[queue - 1].barrier(depends_on=earlier)] if is_indirect else earlier
            if dst == src:
                event = queues[queue].fill(views[dst][0][::2], number, depends_on=earlier)
                views[dst][1][::2] = number
            else:
                event = queues[queue].copy(views[dst][0], views[src][0][::-1], depends_on=earlier)
                views[dst][1][...] = views[src][1][::-1]
            reads[src].append(event)
            writes[dst], reads[dst] = [event], []
        for queue in queues:
            queue.close()
    for memory in memories:
        memory.check()
