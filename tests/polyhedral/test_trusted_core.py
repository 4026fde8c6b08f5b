"""Every schedule runs each statement instance exactly once, and internal errors in the scheduler are reported."""

import islpy as isl
import numpy as np
import pytest
from cases.dependences import update_covariance
from support.scheduled import (
    assert_matches_with_small_tiles,
    extract_single_scop,
    run_scheduler,
    run_scop_pass,
    wrap_scop,
)

from polyopt.analysis.isl_conversion import IslQuotaExceededError, limit_isl_operations
from polyopt.driver.pass_manager import ScopPass
from polyopt.errors import IllegalTransformError
from polyopt.ir import For
from polyopt.ir.traversal import walk_statements
from polyopt.polyhedral.astgen.generate_loops import generate_function_loops
from polyopt.polyhedral.legality import find_violation
from polyopt.polyhedral.primitives.inline_contract import split_statement
from polyopt.polyhedral.schedule_tree import ScheduleLoop


def test_a_private_scalar_that_a_later_nest_reads_keeps_all_loops():
    rng = np.random.default_rng(0)
    args = rng.random((9, 9)), rng.random(9)
    assert run_scheduler(update_covariance, *args).parallel_loop_names.count("i") >= 2
    assert_matches_with_small_tiles(update_covariance, args, exact=False)


def compute_variances(X):
    row_count, n = X.shape
    sums, variances = np.empty(n), np.empty(n)
    for j in range(n - 1, -1, -1):
        total = 0.0
        total += np.sum(X[:, j])
        sums[j] = total
    for j in range(n):
        mean = sums[j] / row_count
        variances[j] = np.sum((X[:, j] - mean) ** 2)
    return variances


def test_nests_that_share_a_private_scalar_may_run_in_opposite_directions():
    assert_matches_with_small_tiles(compute_variances, (np.random.default_rng(0).random((11, 9)),), exact=False)


def double_matrix(a):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            a[i, j] *= 2


def prefix_sum(a):
    for i in range(1, len(a)):
        a[i] += a[i - 1]


def build_nest(scop, get_values):
    ((name, statement),) = scop.statements.items()
    tree = (name,)
    for value in reversed(get_values(*statement.iterators)):
        tree = (ScheduleLoop("x", {name: value}, tree),)
    return scop.replace_tree(tree)


@pytest.mark.parametrize(
    "get_values",
    [lambda i, j: [], lambda i, j: [j], lambda i, j: [i, i], lambda i, j: [i + j], lambda i, j: [i, j // 2]],
)
def test_a_tree_that_loses_instances_is_rejected(get_values):
    scop = build_nest(extract_single_scop(double_matrix, np.ones((4, 5))), get_values)
    with pytest.raises(IllegalTransformError, match="a distinct iteration"):
        find_violation(scop)
    with pytest.raises(IllegalTransformError, match="a distinct iteration"):
        generate_function_loops(wrap_scop(scop))


@pytest.mark.parametrize("get_values", [lambda i, j: [i + j, i - j], lambda i, j: [j // 2, i, j % 2]])
def test_an_injective_tree_is_accepted(get_values):
    assert find_violation(build_nest(extract_single_scop(double_matrix, np.ones((4, 5))), get_values)) is None


@pytest.mark.parametrize("copy_count", [0, 2])
def test_a_tree_that_omits_or_repeats_a_statement_is_rejected(copy_count):
    scop = extract_single_scop(double_matrix, np.ones((4, 5)))
    with pytest.raises(IllegalTransformError, match="name each of S0 once"):
        find_violation(scop.replace_tree(scop.tree * copy_count))


def drop_loops(scop):
    return build_nest(scop, lambda i: [])


def reverse_loop(scop):
    return build_nest(scop, lambda i: [-i])


def reverse_loop_then_change_reference(scop):
    return split_statement(reverse_loop(scop), "S0", [])[0]


@pytest.mark.parametrize("faulty_pass", [drop_loops, reverse_loop, reverse_loop_then_change_reference])
def test_an_illegal_pass_raises_in_debug_mode_and_is_rolled_back_otherwise(faulty_pass, monkeypatch):
    scop = extract_single_scop(prefix_sum, np.ones(9))
    with pytest.raises(IllegalTransformError):
        run_scop_pass(ScopPass("faulty", lambda s, _: faulty_pass(s)), scop)
    monkeypatch.delenv("POLYOPT_DEBUG")
    result = run_scop_pass(ScopPass("faulty", lambda s, _: faulty_pass(s)), scop)
    assert result.tree is scop.tree and [remark.topic for remark in result.remarks] == ["illegal"]


def parse_sets(count):
    for _ in range(count):
        isl.Set("{ [i, j] : 0 <= i < j < 10 }")


def test_only_an_exhausted_quota_is_a_timeout():
    with pytest.raises(isl.Error, match="spaces don't match"), limit_isl_operations(10**6):
        isl.Set("{ [i] }").intersect(isl.Set("{ [i, j] }"))
    with pytest.raises(IslQuotaExceededError), limit_isl_operations(10):
        parse_sets(1)
    parse_sets(10)


def test_a_nested_quota_does_not_reset_the_outer_count():
    with pytest.raises(IslQuotaExceededError), limit_isl_operations(5000):
        for _ in range(1000):
            with limit_isl_operations(5000):
                parse_sets(1)


def multiply_with_i(a, x, y):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            y[i] += a[i, j] * x[j]


def multiply_with_i_tile(a, x, y):
    for i_tile in range(a.shape[0]):
        for j in range(a.shape[1]):
            y[i_tile] += a[i_tile, j] * x[j]


@pytest.mark.parametrize("func", [multiply_with_i, multiply_with_i_tile])
def test_a_variable_name_does_not_change_the_schedule(func):
    body = run_scheduler(func, np.ones((9, 8)), np.ones(8), np.ones(9)).function.body
    assert next(stmt for stmt in walk_statements(body) if isinstance(stmt, For)).step == 4
