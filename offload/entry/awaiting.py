"""Ordering for an array that is not copied, but exported or read by our own Python code."""

from ..device.events import StreamEvent
from ..dispatch.current_streams import find_libraries, library_count
from ..dispatch.ordering import follow_current_streams
from ..dispatch.pending import follow_queued_work, is_anything_pending
from ..dispatch.submission import BLOCKING
from ..dispatch.validation import resolve, validate
from ..native import compiled, local
from ..transfer.batches import Batch, borrow
from ..transfer.builder import BlockBuilder
from ..transfer.layouts import DST
from ..transfer.views import View, build_from_view


@compiled
def await_queued_users(view: View) -> bool:
    """Wait for our queued work that reads or writes the view, since whoever gets it next may write it."""
    builder, batch = local(BlockBuilder), local(Batch)
    if not (is_anything_pending() and build_from_view(builder, view)):
        return True
    borrow(batch, builder, False)
    return resolve(builder) and follow_queued_work(batch)


@compiled
def await_writers(view: View) -> bool:
    """Wait for all that a blocking copy from this view of host memory would."""
    builder, batch = local(BlockBuilder), local(Batch)
    if not find_libraries():
        return False
    if not ((is_anything_pending() or library_count()) and build_from_view(builder, view)):
        return True
    if not resolve(builder):
        return False
    borrow(batch, builder, False)
    builder.regions[DST].is_written, batch.region_count = False, 1  # both sides are the same bytes
    return (
        validate(batch.regions, 1)
        and follow_current_streams(batch, BLOCKING, local(StreamEvent))
        and follow_queued_work(batch)
    )
