"""`copy` and `fill`, which is a copy from a view that broadcasts."""

from ..device.contract import ExecutionPolicy
from ..dispatch.small_copies import copy_small_views
from ..dispatch.submission import execute_block
from ..native import compiled, helper, local
from ..transfer.blocks import HOST
from ..transfer.builder import BlockBuilder
from ..transfer.views import View, is_empty, pair_views

BRIEF_BYTES = 128 << 10


@helper
def may_take_long(dst: View, src: View, nbytes: int, policy: ExecutionPolicy) -> bool:
    """Whether a caller that holds the GIL should release it for a copy of this many bytes.

    For a brief call it should not: taking the GIL back from a busy thread costs far more than the call.
    """
    return not policy.is_deferred and (dst.device != HOST or src.device != HOST or nbytes > BRIEF_BYTES)


@compiled
def copy_views(dst: View, src: View, policy: ExecutionPolicy, is_fill: bool, conversion: int = 0) -> bool:
    """`dst[...] = src`. The conversion is as in `pair_views`."""
    if not conversion and copy_small_views(dst, src, policy):
        return True
    builder = local(BlockBuilder)
    if not pair_views(builder, dst, src, conversion):
        return False
    builder.block.src.region.is_value = is_fill
    return is_empty(builder) or execute_block(builder, dst.stream, src.stream, policy)
