"""The unsigned comparison that replaces the bounds check and the wraparound of a scalar gather."""

import numpy as np
import pytest
from support.passes import find_statements, run_through_pass

from polyopt.ir import U64, If, Op
from polyopt.ir.traversal import collect_nodes, collect_operands


def has_select(block):
    return any(isinstance(node, Op) and node.name == "select" for node in collect_nodes(*collect_operands(block)))


def find_unsigned_branches(function):
    return [stmt for stmt in find_statements(function, If) if U64 in (arg.type for arg in stmt.condition.children)]


def sum_gathered(x, indices):
    total = 0.0
    for index in indices:
        total += x[index]
    return total


@pytest.mark.covers_pass("add_bounds_check_fast_paths")
def test_fast_path_has_no_wraparound_and_falls_back_to_the_original_check():
    result = run_through_pass("add_bounds_check_fast_paths", sum_gathered, np.ones(9), np.arange(9))
    (branch,) = find_unsigned_branches(result.after)
    assert not find_unsigned_branches(result.before) and branch.otherwise[0] in find_statements(result.before, If)
    assert has_select(branch.otherwise) and not has_select(branch.then)


def test_gather_with_unsigned_indices_is_unchanged():
    result = run_through_pass("add_bounds_check_fast_paths", sum_gathered, np.ones(9), np.arange(9, dtype=np.uint8))
    assert result.after == result.before
