"""Doubly linked lists for compiled code. A member carries its own Link, so adding one allocates nothing."""

from ..native import Struct, address_of, at, helper


class Link(Struct):
    """All zeros means that it is in no list."""

    list: int  # the address of the LinkedList
    previous: int
    next: int
    owner: int  # the address of the struct that the Link is part of


class LinkedList(Struct):
    """All zeros is an empty one."""

    first: int  # the address of a Link
    last: int
    length: int


@helper
def append(members: LinkedList, link: Link, owner: int) -> None:
    link.list, link.previous, link.next, link.owner = address_of(members), members.last, 0, owner
    if members.last:
        at(Link, members.last).next = address_of(link)
    else:
        members.first = address_of(link)
    members.last = address_of(link)
    members.length += 1


@helper
def unlink(link: Link) -> None:
    members = at(LinkedList, link.list)
    if link.previous:
        at(Link, link.previous).next = link.next
    else:
        members.first = link.next
    if link.next:
        at(Link, link.next).previous = link.previous
    else:
        members.last = link.previous
    members.length -= 1
    link.list = 0


@helper
def first_owner(members: LinkedList) -> int:
    """The list must not be empty."""
    return at(Link, members.first).owner
