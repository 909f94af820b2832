"""Short cuts for small blocking copies within the host, whose bytes cost less than the general way's steps.

They take a copy only if each of those steps would find nothing to do, and they refuse none. The plainest
views are not even made into a Block.
"""

from ..device.contract import ExecutionPolicy
from ..device.device_table import entry_of, is_open
from ..hostcopy.mover import move_chunk
from ..hostcopy.rows import Plane, copy_plane
from ..hostcopy.tuning import HOST_TUNING
from ..native import helper, inline, local
from ..transfer.blocks import HOST, Region, Span, find_span
from ..transfer.builder import BlockBuilder, write_axis
from ..transfer.layouts import DST, SRC, byte_count
from ..transfer.overlap import are_apart, may_overlap_itself
from ..transfer.views import View, find_view_span
from .current_streams import are_no_libraries_known
from .pending import is_anything_pending


@inline
def _has_nothing_to_follow(policy: ExecutionPolicy) -> bool:
    """And the host's plugin is a compiled one: one in plain Python must get to see every copy."""
    is_blocking = not (policy.divert or policy.is_deferred)
    return (
        is_blocking
        and not is_anything_pending()
        and are_no_libraries_known()
        and is_open(HOST)
        and entry_of(HOST).operations.copy != 0
    )


@inline
def _is_compact(source: Span) -> bool:
    """One that is spread wider may repay advice against page faults."""
    return source.last - source.first < HOST_TUNING.advised_bytes


@inline
def _find_plane(plane: Plane, dst: View, src: View) -> bool:
    """Whether it is at most two axes of rows, which run forward in dst, from the last axis to the first."""
    plane.width, plane.streaming, plane.write_ahead = dst.itemsize, False, 0
    write_axis(plane.inner, 1, 0, 0)
    write_axis(plane.outer, 1, 0, 0)
    nbytes = reach = dst.itemsize
    for axis in range(dst.rank - 1, -1, -1):
        length, dst_stride, src_axis = dst.shape[axis], dst.strides[axis], axis + src.rank - dst.rank
        src_length = src.shape[src_axis] if src_axis >= 0 else 1
        src_stride = src.strides[src_axis] if src_length > 1 else 0
        if src_length not in (1, length) or not 0 < length <= HOST_TUNING.small_bytes:
            return False
        if length == 1:
            continue
        nbytes *= length
        if nbytes > HOST_TUNING.small_bytes or dst_stride < reach or plane.outer.extent > 1:
            return False
        reach += (length - 1) * dst_stride
        if plane.inner.extent > 1:
            write_axis(plane.outer, length, dst_stride, src_stride)
        elif dst_stride == src_stride == plane.width:
            plane.width = nbytes
        else:
            write_axis(plane.inner, length, dst_stride, src_stride)
    return 0 < nbytes <= HOST_TUNING.small_bytes and src.rank <= dst.rank


@inline
def _is_host_array(view: View) -> bool:
    return view.device == HOST and view.stream == 0 and view.address != 0


@helper
def copy_small_views(dst: View, src: View, policy: ExecutionPolicy) -> bool:
    """For items of one type. False means that it has done nothing."""
    plane, dst_span, src_span = local(Plane), local(Span), local(Span)
    if not (
        _is_host_array(dst) and _is_host_array(src) and dst.is_writable and _has_nothing_to_follow(policy)
    ):
        return False
    if not _find_plane(plane, dst, src):
        return False
    find_view_span(dst_span, dst)
    find_view_span(src_span, src)
    if not (are_apart(dst_span, src_span) and _is_compact(src_span)):
        return False
    copy_plane(dst.address, src.address, plane)
    return True


@inline
def _needs_no_validation(region: Region) -> bool:
    return region.device == HOST and not region.is_bare


@helper
def copy_small_block(builder: BlockBuilder, policy: ExecutionPolicy) -> bool:
    """For a normalised Block that lies in the builder's own Regions, and whose arrays name no stream."""
    block, dst, src = builder.block, builder.regions[DST], builder.regions[SRC]
    if not (_needs_no_validation(dst) and _needs_no_validation(src) and _has_nothing_to_follow(policy)):
        return False
    if byte_count(block.layout) > HOST_TUNING.small_bytes:
        return False
    find_span(dst.span, block, DST)
    find_span(src.span, block, SRC)
    dst.space = src.space = HOST
    if not _is_compact(src.span) or may_overlap_itself(block):
        return False
    move_chunk(builder, False, False)
    return True
