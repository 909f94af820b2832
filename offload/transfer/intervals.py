"""An interval tree: among n ranges of addresses, it finds those that meet a given one in about log n steps.

It is a treap. The nodes are in the order of their first addresses, and each has a pseudo-random priority that
is no higher than its parent's, which keeps the tree shallow. Each node also knows the highest address beneath
it, so that a search can skip the subtrees that end too early. The caller supplies the nodes' memory.
"""

from typing import Annotated

from ..native import Struct, address_of, at, compiled, helper

_LEFT, _RIGHT = 0, 1
_SCRAMBLER = 0x2545F4914F6CDD1D


class Interval(Struct):
    first: int
    last: int
    owner: int  # for the caller's use

    highest: int  # the greatest `last` in this subtree
    priority: int
    parent: int  # the address of an Interval, or 0
    children: Annotated[list[int], 2]


class IntervalTree(Struct):
    """All zeros is an empty one."""

    root: int
    seed: int


@helper
def _highest_in(subtree: int) -> int:
    return at(Interval, subtree).highest if subtree else -1


@helper
def _update_highest(node: Interval) -> None:
    node.highest = max(node.last, _highest_in(node.children[_LEFT]), _highest_in(node.children[_RIGHT]))


@helper
def _side_of(node: Interval) -> int:
    return _RIGHT if at(Interval, node.parent).children[_RIGHT] == address_of(node) else _LEFT


@helper
def _attach(tree: IntervalTree, parent: int, side: int, child: int) -> None:
    if parent:
        at(Interval, parent).children[side] = child
    else:
        tree.root = child
    if child:
        at(Interval, child).parent = parent


@helper
def _replace(tree: IntervalTree, node: Interval, successor: int) -> None:
    _attach(tree, node.parent, _side_of(node) if node.parent else _LEFT, successor)


@helper
def _rotate_up(tree: IntervalTree, node: Interval) -> None:
    """Make the node its parent's parent, and keep the order."""
    parent, side = at(Interval, node.parent), _side_of(node)
    _replace(tree, parent, address_of(node))
    _attach(tree, address_of(parent), side, node.children[1 - side])
    _attach(tree, address_of(node), 1 - side, address_of(parent))
    _update_highest(parent)
    _update_highest(node)


@compiled
def insert(tree: IntervalTree, node: Interval, first: int, last: int, owner: int) -> None:
    tree.seed = tree.seed * _SCRAMBLER + 1
    node.first, node.last, node.owner, node.highest, node.priority = first, last, owner, last, tree.seed
    node.children[_LEFT] = node.children[_RIGHT] = 0
    parent, side, below = 0, _LEFT, tree.root
    while below:
        parent, visited = below, at(Interval, below)
        visited.highest = max(visited.highest, last)
        side = _LEFT if first < visited.first else _RIGHT
        below = visited.children[side]
    _attach(tree, parent, side, address_of(node))
    while node.parent and at(Interval, node.parent).priority < node.priority:
        _rotate_up(tree, node)


@compiled
def remove(tree: IntervalTree, node: Interval) -> None:
    while node.children[_LEFT] and node.children[_RIGHT]:
        left, right = at(Interval, node.children[_LEFT]), at(Interval, node.children[_RIGHT])
        _rotate_up(tree, left if left.priority > right.priority else right)
    _replace(tree, node, node.children[_LEFT] or node.children[_RIGHT])
    above = node.parent
    while above:
        _update_highest(at(Interval, above))
        above = at(Interval, above).parent


@helper
def _next_to_visit(node: Interval, first: int, last: int) -> int:
    """The next node in preorder whose subtree may hold a match, or 0."""
    if _highest_in(node.children[_LEFT]) >= first:
        return node.children[_LEFT]
    finished, current = 0, address_of(node)
    while current:
        visited = at(Interval, current)
        right = visited.children[_RIGHT]
        if right != finished and visited.first <= last and _highest_in(right) >= first:
            return right
        finished, current = current, visited.parent
    return 0


@compiled
def find_meeting(tree: IntervalTree, first: int, last: int, previous: int = 0) -> int:
    """The address of an Interval that shares an address with this range, or 0.

    To go on to the next one, pass that answer as `previous`. The tree must not have changed meanwhile.
    """
    current = _next_to_visit(at(Interval, previous), first, last) if previous else tree.root
    while current and (at(Interval, current).last < first or last < at(Interval, current).first):
        current = _next_to_visit(at(Interval, current), first, last)
    return current
