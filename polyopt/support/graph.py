"""Algorithms on small directed graphs."""

from collections.abc import Callable, Iterable, Sequence


def find_reachable[Node](roots: Iterable[Node], get_successors: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return `roots` and every node that is reachable from them along `get_successors`."""
    reachable = set(roots)
    pending = list(reachable)
    while pending:
        for successor in get_successors(pending.pop()):
            if successor not in reachable:
                reachable.add(successor)
                pending.append(successor)
    return reachable


def find_sccs[Node](nodes: Sequence[Node], edges: Iterable[tuple[Node, Node]]) -> list[list[Node]]:
    """Return the strongly connected components of `edges` in topological order, with ties in the order of `nodes`.

    Warshall's algorithm computes the ancestors of each node as a bit mask, which identifies and orders the components.
    """
    bit = {node: 1 << index for index, node in enumerate(nodes)}
    ancestors = dict(bit)
    for source, sink in edges:
        ancestors[sink] |= bit[source]
    for intermediate in nodes:
        ancestors = {
            node: mask | ancestors[intermediate] if mask & bit[intermediate] else mask
            for node, mask in ancestors.items()
        }
    components: dict[int, list[Node]] = {}
    for node in nodes:
        components.setdefault(ancestors[node], []).append(node)
    return [components[mask] for mask in sorted(components)]
