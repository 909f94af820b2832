"""Pinned memory in which the positions of many pages travel to a kernel.

A list is free again once that kernel has run. Nobody waits for one that is on somebody else's stream.
"""

from typing import Annotated

from offload.native import (
    Atomic,
    Struct,
    Word,
    address_of,
    atomic_exchange,
    atomic_store,
    compiled,
    helper,
    local,
)

from . import driver
from .driver import CU_EVENT_DISABLE_TIMING, CUDA_SUCCESS, PINNED_FOR_EVERY_GPU, made, ok

PAGE_LIST_BYTES = 1 << 20  # for both sides of `TUNING.pages_per_launch` pages
_MOST_LISTS = 16


class PageList(Struct):
    """It is allocated at first need."""

    is_taken: Atomic
    pinned: int
    event: int


class PageLists(Struct):
    lists: Annotated[list[PageList], _MOST_LISTS]


@helper
def _is_free(page_list: PageList) -> bool:
    new = local(Word)
    page_list.event = page_list.event or made(driver.cuEventCreate(new, CU_EVENT_DISABLE_TIMING), new)
    page_list.pinned = page_list.pinned or made(
        driver.cuMemHostAlloc(new, PAGE_LIST_BYTES, PINNED_FOR_EVERY_GPU), new
    )
    return (
        0 not in (page_list.event, page_list.pinned) and driver.cuEventQuery(page_list.event) == CUDA_SUCCESS
    )


@compiled
def take_page_list(page_lists: PageLists, stream: int, may_wait: bool) -> int:
    """The address of a PageList, or 0 if none is free."""
    for is_second_look in range(1 + may_wait):
        if is_second_look:
            driver.cuStreamSynchronize(stream)
        for number in range(_MOST_LISTS):
            page_list = page_lists.lists[number]
            if not atomic_exchange(page_list.is_taken, 1):
                if _is_free(page_list):
                    return address_of(page_list)
                atomic_store(page_list.is_taken, 0)
    return 0


@helper
def give_page_list_back(page_list: PageList, stream: int, is_launched: bool) -> bool:
    """Whether the launch and this both succeeded."""
    is_guarded = is_launched and ok(driver.cuEventRecord(page_list.event, stream), "cuEventRecord")
    if not is_guarded:
        driver.cuStreamSynchronize(stream)
    atomic_store(page_list.is_taken, 0)
    return is_guarded
