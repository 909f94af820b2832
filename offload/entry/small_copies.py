"""A short cut for the plainest small copies within the host.

Their bytes cost less than the steps of the general way. It takes a copy only if each of those steps would
find nothing to do, and it refuses none.
"""

from ..device.device_table import entry_of, is_open
from ..dispatch.current_streams import are_no_libraries_known
from ..dispatch.pending import is_anything_pending
from ..hostcopy.rows import Plane, copy_plane
from ..hostcopy.tuning import HOST_TUNING
from ..native import helper, inline, local
from ..transfer.blocks import HOST, Span
from ..transfer.layouts import Axis
from ..transfer.overlap import are_apart
from ..transfer.views import View, find_view_span


@inline
def _set_axis(axis: Axis, extent: int, dst_stride: int, src_stride: int) -> None:
    axis.extent, axis.dst_stride, axis.src_stride = extent, dst_stride, src_stride


@inline
def _find_plane(plane: Plane, dst: View, src: View) -> bool:
    """Whether it is at most two axes of rows, which run forward in dst, from the last axis to the first."""
    plane.width, plane.streaming, plane.write_ahead = dst.itemsize, False, 0
    _set_axis(plane.inner, 1, 0, 0)
    _set_axis(plane.outer, 1, 0, 0)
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
            _set_axis(plane.outer, length, dst_stride, src_stride)
        elif dst_stride == src_stride == plane.width:
            plane.width = nbytes
        else:
            _set_axis(plane.inner, length, dst_stride, src_stride)
    return 0 < nbytes <= HOST_TUNING.small_bytes and src.rank <= dst.rank


@inline
def _is_ordinary_host(view: View) -> bool:
    return view.device == HOST and view.stream == 0 and view.address != 0


@helper
def copy_if_small(dst: View, src: View) -> bool:
    """A blocking copy of items of one type. False means that it has done nothing."""
    plane, dst_span, src_span = local(Plane), local(Span), local(Span)
    if not (
        _is_ordinary_host(dst) and _is_ordinary_host(src) and dst.is_writable and _find_plane(plane, dst, src)
    ):
        return False
    # A host plugin in plain Python has no compiled copy, and must get to see this one.
    if is_anything_pending() or not (
        are_no_libraries_known() and is_open(HOST) and entry_of(HOST).operations.copy
    ):
        return False
    find_view_span(dst_span, dst)
    find_view_span(src_span, src)
    if not are_apart(dst_span, src_span) or src_span.last - src_span.first >= HOST_TUNING.advised_bytes:
        return False
    copy_plane(dst.address, src.address, plane)
    return True
