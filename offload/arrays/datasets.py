"""Copying to and from h5py's and zarr's datasets, slab by slab.

The caller's thread does all the reading and writing, since it may hold h5py's lock, as it does inside
`visititems`. Meanwhile a second thread copies the slab before or after.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..dispatch.submission import UNCAPTURED
from ..interop.casting import runs_between
from ..interop.destinations import describe_destination
from ..interop.dtypes import item_type
from ..interop.indexing import select
from ..interop.operand import Described, Operand, as_operand
from ..interop.readers import is_dataset
from ..interop.sources import describe_source
from .explanation import check_copy
from .items import copy_items

SLAB_BYTES = 8 << 20  # or one chunk, if that is larger

Key = tuple[slice, ...]
Slab = np.ndarray[Any, Any]


def dataset_type(operation: str, dataset: Any) -> Any:
    if dataset.shape is None:
        raise TypeError(f"{operation}: the dataset has no shape, and so no items")
    return item_type(operation, dataset.dtype)


def _slab_shape(dataset: Any, is_written: bool) -> tuple[int, ...]:
    """Whole chunks, so that none is decoded twice. zarr rewrites a whole shard to change a part of it."""
    chunk = (is_written and getattr(dataset, "shards", None)) or dataset.chunks or [1] * len(dataset.shape)
    shape = [max(min(each), 1) for each in zip(chunk, dataset.shape, strict=True)]
    for axis in reversed(range(len(shape))):
        chunks = max(SLAB_BYTES // (math.prod(shape) * max(dataset.dtype.itemsize, 1)), 1)
        shape[axis] = max(min(shape[axis] * chunks, dataset.shape[axis]), 1)
    return tuple(shape)


def _slabs(dataset: Any, is_written: bool) -> Iterator[tuple[Key, Slab]]:
    """Each slab's place, and room for it that stays its own until the one after the next."""
    slab_shape = _slab_shape(dataset, is_written)
    buffers = itertools.cycle(np.zeros(math.prod(slab_shape), dataset.dtype) for _ in range(2))
    cuts = (
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for step, length in zip(slab_shape, dataset.shape, strict=True)
    )
    for key in itertools.product(*cuts):
        shape = [part.stop - part.start for part in key]
        yield key, next(buffers)[: math.prod(shape)].reshape(shape)


def _read(dataset: Any, key: Key, room: Slab) -> Slab:
    if not hasattr(dataset, "read_direct"):
        return np.asarray(dataset[key], dataset.dtype)
    dataset.read_direct(room, key)
    return room


def _check_shapes(operation: str, src: tuple[int, ...], dst: tuple[int, ...]) -> None:
    lengths = itertools.zip_longest(reversed(src), reversed(dst), fillvalue=1)
    if any(given not in (1, length) for given, length in lengths):
        raise ValueError(f"{operation}: cannot broadcast src, of shape {src}, to the shape {dst} of dst")


def _carried_over(key: Key, src_shape: tuple[int, ...], rank: int) -> Key:
    """A slab's place on the other side, which has this rank. An axis that broadcasts is taken whole."""
    lengths = zip(reversed(key), reversed(src_shape), strict=False)
    parts = [part if length != 1 else slice(None) for part, length in lengths]
    return tuple(reversed([*parts, *[slice(None)] * rank][:rank]))


def _no_wait() -> None:
    pass


class _Copier(ThreadPoolExecutor):
    """The first copy is the caller's own, so that it follows that thread's current streams."""

    def __init__(self, operation: str, casting: str) -> None:
        super().__init__(1, "offload slabs")
        self._operation, self._casting, self._has_begun = operation, casting, False

    def start(self, dst: Described, src: Described) -> Callable[[], None]:
        """Returns the function that waits for it."""
        arguments = self._operation, dst, src, UNCAPTURED, False, self._casting
        if self._has_begun:
            return self.submit(copy_items, *arguments).result
        copy_items(*arguments)
        self._has_begun = True
        return _no_wait


def _load(copier: _Copier, dst: Operand, dataset: Any) -> None:
    wait: Callable[[], None] = _no_wait
    for key, room in _slabs(dataset, False):
        slab = _read(dataset, key, room)
        wait()
        wait = copier.start(select(dst, _carried_over(key, dataset.shape, len(dst.shape))), slab)
    wait()


def _store(copier: _Copier, dataset: Any, part_of_source: Callable[[Key], Described]) -> None:
    started: collections.deque[tuple[Key, Slab, Callable[[], None]]] = collections.deque()

    def write_oldest() -> None:
        key, slab, wait = started.popleft()
        wait()
        dataset[key] = slab

    for key, room in _slabs(dataset, True):
        started.append((key, room, copier.start(room, part_of_source(key))))
        if len(started) == 2:
            write_oldest()
    if started:
        write_oldest()


def copy_with_dataset(operation: str, dst: Any, src: Any, casting: str) -> None:
    """At least one of them is a dataset."""
    target = dst if is_dataset(dst) else as_operand(describe_destination(dst))
    dst_type = dataset_type(operation, dst) if is_dataset(dst) else target.dtype
    source = src if is_dataset(src) else as_operand(describe_source(operation, src, dst_type, casting))
    runs_between(
        operation, dst_type, dataset_type(operation, src) if is_dataset(src) else source.dtype, casting
    )
    _check_shapes(operation, tuple(source.shape), tuple(target.shape))

    def part_of_source(key: Key) -> Described:
        part = _carried_over(key, source.shape, len(source.shape))
        return np.asarray(src[part], src.dtype) if is_dataset(src) else select(source, part)

    with _Copier(operation, casting) as copier:
        if is_dataset(dst):
            _store(copier, dst, part_of_source)
        else:
            check_copy(operation, target, target)  # a slab would not show that two others overlap
            _load(copier, target, src)
