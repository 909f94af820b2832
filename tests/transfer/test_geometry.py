"""The normal form, chunks and batches keep each byte's destination. No memory is touched."""

import ctypes
import itertools

import numpy as np
import pytest

from offload.native import address_of
from offload.transfer.batches import Batch, add_block, add_region, clear, extend
from offload.transfer.blocks import HOST, Block, Region
from offload.transfer.builder import BlockBuilder, add_axis, begin, normalise, place
from offload.transfer.chunks import Split, plan_split, take_chunk, via_buffer
from offload.transfer.layouts import DST, SRC, packed_size, stride


def axes_of(block):
    return block.layout.axes[: block.layout.rank]


def moves(block):
    """(dst, src) for every byte."""
    pairs = np.array([[block.dst.address, block.src.address]])
    for axis in axes_of(block):
        steps = np.outer(range(axis.extent), [axis.dst_stride, axis.src_stride])
        pairs = (pairs[:, None] + steps).reshape(-1, 2)
    return sorted(map(tuple, pairs.tolist()))


def random_block(rng):
    builder, shape, itemsize = BlockBuilder(), rng.integers(1, 6, rng.integers(0, 5)), int(rng.integers(1, 5))
    begin(builder, itemsize)
    place(builder.block.dst, HOST, int(rng.integers(2**20, 2**30)))
    place(builder.block.src, HOST, int(rng.integers(2**40, 2**50)))
    strides = np.zeros((2, len(shape)), int)
    for side in (DST, SRC):
        step = itemsize
        for axis in rng.permutation(len(shape)) if rng.random() < 0.5 else range(len(shape)):
            strides[side, axis] = step * rng.choice([1, 1, 1, -1, 0] if side == SRC else [1, 1, -1])
            step *= shape[axis] + rng.choice([0, 0, 1])
    for axis in zip(shape.tolist(), *strides.tolist(), strict=True):
        add_axis(builder, *axis)
    return builder


def random_blocks(count=200):
    rng = np.random.default_rng(0)
    return [random_block(rng) for _ in range(count)]


@pytest.mark.parametrize("lead", [DST, SRC])
def test_the_normal_form_is_sorted_and_has_nothing_left_to_merge(lead):
    for builder in random_blocks():
        before = moves(builder.block)
        normalise(builder, lead)
        axes = axes_of(builder.block)
        leading = [stride(axis, lead) for axis in axes[1:]]
        assert moves(builder.block) == before
        assert leading == sorted(map(abs, leading))
        assert all(axis.extent > 1 for axis in axes[1:])
        for inner, outer in itertools.pairwise(axes):
            assert any(stride(outer, side) != inner.extent * stride(inner, side) for side in (DST, SRC))


@pytest.mark.parametrize("limit", [3, 40, 10_000])
def test_chunks_tile_their_block_and_leave_it_as_it_was(limit):
    for builder in random_blocks():
        normalise(builder, DST)
        before, split, chunk, covered = bytes(builder), Split(), BlockBuilder(), []
        plan_split(split, builder.block, DST, limit)
        for number in range(split.count):
            take_chunk(chunk, builder.block, split, number)
            assert len(moves(chunk.block)) <= limit
            covered += moves(chunk.block)
        assert sorted(covered) == moves(builder.block)
        assert bytes(builder) == before


def test_two_legs_through_a_buffer_make_the_whole_copy():
    buffer, region, pack, unpack = 2**60, Region(), BlockBuilder(), BlockBuilder()
    for builder in random_blocks():
        via_buffer(pack, unpack, builder.block, region, buffer, DST)
        packed = dict(moves(pack.block))
        assert list(packed) == list(range(buffer, buffer + packed_size(builder.layout)))
        assert [(dst, packed[src]) for dst, src in moves(unpack.block)] == moves(builder.block)


def test_a_batch_keeps_its_blocks_as_it_grows_and_shares_repeated_layouts():
    batch, duplicate, expected = Batch(), Batch(), []
    for number, builder in enumerate(random_blocks(40)):
        for _ in range(5):
            builder.block.dst.address += 1
            builder.regions[SRC].device = number
            assert all(add_region(batch, region) for region in builder.regions)
            assert add_block(batch, builder.block, batch.region_count - 2, batch.region_count - 1)
            expected.append((moves(builder.block), number))
    batch.direct_count = 30 * 5
    assert extend(duplicate, batch)
    ctypes.memset(address_of(batch.blocks), 0xFF, batch.end - address_of(batch.blocks))
    clear(batch)

    blocks = [duplicate.blocks[number] for number in range(duplicate.count)]
    assert [(moves(block), block.src.region.device) for block in blocks] == expected
    assert len({address_of(block.layout) for block in blocks}) <= 40
    assert duplicate.direct_count == 30 * 5
    assert ctypes.sizeof(Block) == 8 * 8
    clear(duplicate)
