"""Whether an address that a caller gave as a number can be read at all."""

from typing import Annotated

from ..native import Struct, helper, static
from ..native.libc import PAGE_BYTES, is_unreadable

_KNOWN_PAGES = 4096


class _Readable(Struct):
    """Pages that the system has said can be read. Asking it takes longer than a small copy."""

    pages: Annotated[list[int], _KNOWN_PAGES]


_READABLE = static(_Readable)


@helper
def has_been_readable(address: int) -> bool:
    page = address // PAGE_BYTES
    if page <= 0 or (_READABLE.pages[page % _KNOWN_PAGES] != page and is_unreadable(address)):
        return False
    _READABLE.pages[page % _KNOWN_PAGES] = page
    return True
