"""`mapped` and `target_update`, for any table of mappings: ours, or another OpenMP runtime's."""

from typing import Any, Protocol

import numpy as np

from ..arrays.device_array import DeviceArray
from ..arrays.explanation import check_copy
from ..device.registry import Target
from ..dispatch.submission import BLOCKING
from ..interop.operand import Described
from ..interop.views import addresses_of
from ..transfer.blocks import HOST
from .device_copies import device_copy_of, update
from .items import Arrays, absence, listed, read_host_array
from .table import Mapping

NO_VIEWS: Arrays = ()


class Mappings(Protocol):
    number: int  # the device's, as the caller knows it; HOST for the initial device
    target: Target  # where the device's copies are

    def look_up(self, operation: str, start: int, stop: int) -> Mapping | None:
        """The mapping that has all of a range, or None if none has any."""


def _look_up(operation: str, table: Mappings, array: Described, must_exist: bool) -> Mapping | None:
    _, start, stop = addresses_of(array)
    mapping = table.look_up(operation, start, stop)
    if mapping is None and must_exist and start < stop and table.number != HOST:
        raise absence(operation, table.number, start, stop)
    return mapping


def mapped_view(view: Any, table: Mappings) -> Any:
    array, device = read_host_array("mapped", view), table.target.number
    if table.number == HOST:
        return view
    if mapping := _look_up("mapped", table, array, True):
        return DeviceArray(device_copy_of(array, mapping.shift, device, mapping.storage))
    return DeviceArray(device_copy_of(array, 0, device)._replace(address=0))  # it is empty


def update_views(to: Arrays, from_: Arrays, table: Mappings, present: bool) -> None:
    operation, device = "target_update", table.target.number
    views = from_ if to is NO_VIEWS else to if from_ is NO_VIEWS else NO_VIEWS
    # One NumPy view is the usual case, and needs no checks ahead of the copy's own.
    view: Any = views[0] if type(views) is list and len(views) == 1 else views
    if type(view) is np.ndarray and (mapping := _look_up(operation, table, view, present)):
        update(operation, view, mapping.shift, device, views is to, BLOCKING)
        return
    updates = []
    for views, is_upload in ((to, True), (from_, False)):
        for view in listed(views):
            array = read_host_array(operation, view, not is_upload)
            if mapping := _look_up(operation, table, array, present):
                updates.append((array, mapping, is_upload))
    for array, mapping, _ in updates[1:]:  # so that one that overlaps itself is refused before any is written
        check_copy(operation, device_copy_of(array, mapping.shift, device), array)
    for array, mapping, is_upload in updates:
        update(operation, array, mapping.shift, device, is_upload, BLOCKING)
