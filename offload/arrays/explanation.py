"""`explain`, and checking a copy without making it."""

from dataclasses import dataclass
from typing import Any

from ..core.errors import last_exception
from ..device import registry
from ..dispatch.fallbacks import prefers_relay
from ..dispatch.validation import crosses_plugins, validate_block
from ..interop.casting import EXACT, runs_between
from ..interop.destinations import describe_pair
from ..interop.operand import Described, part_of_items
from ..interop.views import read_view
from ..native import Object, builtin, local
from ..transfer.blocks import Block, fills_device_with_narrow_rows
from ..transfer.builder import BlockBuilder
from ..transfer.overlap import may_overlap_itself
from ..transfer.views import View, is_empty, pair_views


@dataclass(frozen=True)
class Explanation:
    """A copy in normal form: an array of `shape`, whose items are rows of `row_bytes` in dst.

    The strides are in bytes.
    """

    route: str
    reason: str
    row_bytes: int
    shape: tuple[int, ...]
    dst_strides: tuple[int, ...]
    src_strides: tuple[int, ...]

    def __str__(self) -> str:
        block = " x ".join(map(str, (*self.shape, self.row_bytes))) + " bytes"
        strides = f", dst strides {self.dst_strides}, src strides {self.src_strides}" if self.shape else ""
        return f"{block}{strides}\nroute {self.route}: {self.reason}"


@builtin
def _build_and_validate(builder: BlockBuilder, dst: Object, src: Object, conversion: int) -> bool:
    dst_view, src_view = local(View), local(View)
    read_view(dst_view, dst)
    read_view(src_view, src)
    return pair_views(builder, dst_view, src_view, conversion) and (
        is_empty(builder) or validate_block(builder)
    )


def check_copy(operation: str, dst: Described, src: Described, conversion: int = 0) -> BlockBuilder:
    """Raise what copying these bytes would raise for its arguments."""
    builder = BlockBuilder()
    if not _build_and_validate(builder, dst, src, conversion):
        raise last_exception(operation)
    return builder


def _route_of(block: Block) -> tuple[str, str]:
    if crosses_plugins(block):
        return "relay", "the devices belong to different plugins, so it goes through the host"
    route, reason = registry.target(block.dst.region.accessor).plugin.explain_route(block)
    if route is None and fills_device_with_narrow_rows(block):
        return "pattern", f"{reason}; the pattern is repeated into wide rows first"
    return route or ("relay" if prefers_relay(block) else "rows"), reason


def explain(dst: Any, src: Any, *, casting: str = EXACT) -> Explanation:
    """How `copy(dst, src)` would go. It raises the same errors, but copies nothing. Wording may change."""
    dst, src = describe_pair("explain", dst, src, casting)
    offset, dst_size, src_size, conversion = runs_between("explain", dst.dtype, src.dtype, casting)[0]
    builder = check_copy(
        "explain", part_of_items(dst, offset, dst_size), part_of_items(src, offset, src_size), conversion
    )
    if is_empty(builder):
        return Explanation("none", "the block is empty", 0, (), (), ())
    route, reason = _route_of(builder.block)
    if conversion:
        reason += f"; {src.dtype} is converted to {dst.dtype}"
    if may_overlap_itself(builder.block):
        reason += "; the source overlaps the destination, so it is read into a temporary first"
    row, *outer = builder.layout.axes[: builder.layout.rank]
    outer.reverse()
    return Explanation(
        route,
        reason,
        row.extent * row.dst_stride,
        tuple(axis.extent for axis in outer),
        tuple(axis.dst_stride for axis in outer),
        tuple(axis.src_stride for axis in outer),
    )
