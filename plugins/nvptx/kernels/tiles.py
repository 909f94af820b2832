"""Kernels that transpose through shared memory, so that both their reads and their writes are coalesced."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass

from offload.native import Struct, helper

from .axes import THREADS, GridAxes, GridAxis, divide, unravel
from .emitter import Emitter, Kernel, Value
from .moves import Move, kernel_name


class TileShape(Struct):
    """Thread blocks count through `axes`, of which the first two are the tiles along `across` and `along`."""

    dst: int
    src: int
    along: GridAxis  # the destination's fastest
    across: GridAxis  # the source's
    rank: int
    axes: GridAxes


@dataclass(frozen=True)
class _Tile:
    item: Move
    along: int
    across: int

    @property
    def unit(self) -> int:
        """Shared memory holds the source's items."""
        return self.item.src_bytes

    @property
    def pitch(self) -> int:
        """Of shared memory's lines, which run across. An odd number of banks avoids conflicts."""
        bank = max(self.unit, 4)
        return (self.across * self.unit // bank | 1) * bank

    def _items(self, k: Emitter, is_reading: bool) -> Iterator[tuple[Value, Value, Value]]:
        """This thread's items: the global address, the shared one, and whether it is inside the block."""
        shape = k.parameter(TileShape)
        _, dst, src = unravel(k, shape, k.thread_block_x, shape.dst, shape.src)
        rest, tile_across = divide(k.thread_block_x, shape.axes[0])
        _, tile_along = divide(rest, shape.axes[1])

        # Neighbouring threads take neighbouring items of the side that this phase touches.
        neighbours = min(self.across if is_reading else self.along, THREADS)
        fast, slow = (k.thread % neighbours, neighbours), (k.thread // neighbours, THREADS // neighbours)
        (along, along_step), (across, across_step) = (slow, fast) if is_reading else (fast, slow)
        along_stride = shape.along.src_stride if is_reading else shape.along.dst_stride
        across_stride = shape.across.src_stride if is_reading else shape.across.dst_stride
        first = (src if is_reading else dst) + along * along_stride + across * across_stride
        first_shared = along * self.pitch + across * self.unit
        along_left = shape.along.extent - tile_along * self.along - along
        across_left = shape.across.extent - tile_across * self.across - across
        for down in range(0, self.along, along_step):
            address = first
            for right in range(0, self.across, across_step):
                shared = first_shared + (down * self.pitch + right * self.unit)
                yield address, shared, (along_left > down) & (across_left > right)
                address += across_step * across_stride
            first += along_step * along_stride

    def read(self, k: Emitter) -> None:
        items = list(self._items(k, True))
        values = [self.item.load(k, address, inside) for address, _, inside in items]
        for (_, shared, inside), value in zip(items, values, strict=True):
            k.store(shared, self.unit, value, only_if=inside, is_shared=True)

    def write(self, k: Emitter) -> None:
        items = list(self._items(k, False))
        values = [k.load(shared, self.unit, only_if=inside, is_shared=True) for _, shared, inside in items]
        for (address, _, inside), value in zip(items, values, strict=True):
            self.item.store(k, address, value, inside)

    def kernel(self) -> Kernel:
        return Kernel(
            kernel_name(f"tiles_{self.unit}_{self.along}x{self.across}", self.item.formats),
            self.read,
            self.write,
            parameter_bytes=ctypes.sizeof(TileShape),
            shared_bytes=self.along * self.pitch,
        )


TILE_FORMS = 5  # for each unit: square, and two thinner ones each way, for blocks such as RGB planes


@helper
def tile_items(unit: int) -> int:
    return 4096 if unit <= 4 else 1024


@helper
def tile_along(unit: int, form: int) -> int:
    """A tile's length along the destination's fastest axis; it grows with `form`."""
    if form == 2:
        return 64 if unit <= 4 else 32
    return 4 << 2 * form if form < 2 else tile_items(unit) // (4 << 2 * (4 - form))


def tile_kernels(item: Move) -> list[Kernel]:
    lengths = [tile_along(item.wider_bytes, form) for form in range(TILE_FORMS)]
    return [_Tile(item, along, tile_items(item.wider_bytes) // along).kernel() for along in lengths]
