"""Reachability and strongly connected components."""

from polyopt.support.graph import find_reachable, find_sccs


def test_reachable_nodes_include_the_roots_and_follow_cycles():
    successors = {"a": "b", "b": "c", "c": "b", "d": "a"}
    assert find_reachable("a", successors.__getitem__) == {"a", "b", "c"}


def test_components_are_in_topological_order():
    edges = [("d", "b"), ("b", "c"), ("c", "b"), ("c", "a")]
    assert find_sccs(list("abcd"), edges) == [["d"], ["b", "c"], ["a"]]


def test_unconnected_nodes_keep_their_order():
    assert find_sccs([3, 1, 2], []) == [[3], [1], [2]]
