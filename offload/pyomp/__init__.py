"""Strided copies of the data that PyOMP has mapped, from Python and from PyOMP's `@njit` functions.

`device` is PyOMP's number, which need not be ours. None is its default device.
"""

from typing import Any

from ..mapping import views
from ..mapping.items import Arrays
from .table import table_for

__all__ = ["mapped", "target_update"]


def mapped(view: Any, device: int | None = None) -> Any:
    """PyOMP's device copy of any view of data that it has mapped, as a DeviceArray.

    It is valid only while that data stays mapped. On PyOMP's initial device it is `view` itself.
    """
    return views.mapped_view(view, table_for(device))


def target_update(
    *,
    to: Arrays = views.NO_VIEWS,
    from_: Arrays = views.NO_VIEWS,
    device: int | None = None,
    present: bool = False,
) -> None:
    """Copy any views of mapped data now. One that is not mapped is ignored, or with `present` an error."""
    views.update_views(to, from_, table_for(device), present)
