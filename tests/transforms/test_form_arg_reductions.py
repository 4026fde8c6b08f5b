"""Equivalent spellings of an argmax reach scop extraction as the same reduction."""

import numpy as np
import pytest
from support import assert_matches_interpreter
from support.scheduled import lower_to_ir, run_scheduler

import polyopt
from polyopt.analysis.reductions import find_arg_reductions
from polyopt.ir import For, If
from polyopt.ir.traversal import collect_loads, collect_stores, walk_statements
from polyopt.transforms.form_arg_reductions import form_arg_reductions
from polyopt.transforms.simplify.simplifier import simplify_function


def argmax_with_branch(x):
    best, best_index = x[0], 0
    for i in range(len(x)):
        if x[i] > best:
            best, best_index = x[i], i
    return best_index


def argmax_with_conditional_expression(x):
    best, best_index = x[0], 0
    for i in range(len(x)):
        best_index = i if x[i] > best else best_index
        best = max(best, x[i])
    return best_index


def find_last_above_limit(x):
    limit, last = x[0], 0
    for i in range(len(x)):
        if x[i] > limit:
            limit, last = x[i] / 2, i
    return last


def simplify_kernel(func):
    return simplify_function(lower_to_ir(func, np.ones(99)))


def get_operators(function):
    loops = (stmt for stmt in function.body if hasattr(stmt, "body"))
    return [reduction.operator for loop in loops for reduction in find_arg_reductions(loop.body)]


@pytest.mark.parametrize(("func", "operator"), [(argmax_with_branch, "max"), (lambda x: np.argmin(x), "minimum")])
def test_simplifier_keeps_the_branch(func, operator):
    assert get_operators(simplify_kernel(func)) == [operator]


@pytest.mark.covers_pass("form_arg_reductions")
def test_conditional_expressions_become_the_branch():
    assert get_operators(form_arg_reductions(simplify_kernel(argmax_with_conditional_expression))) == ["max"]


def test_other_conditional_updates_are_unchanged():
    function = simplify_kernel(find_last_above_limit)
    assert form_arg_reductions(function) is function and not get_operators(function)


def argmax_of_columns(x):
    out = np.empty(x.shape[1], np.int64)
    for j in range(x.shape[1]):
        best, best_index = x[0, j], 0
        for k in range(len(x)):
            if x[k, j] > best:
                best, best_index = x[k, j], k
        out[j] = best_index
    return out


def test_interchanged_argmax_is_jammed_and_has_no_conditional_store():
    x = np.random.default_rng(0).integers(0, 9, (40, 99)).astype(float)
    result = run_scheduler(argmax_of_columns, x)
    stores = {store.buffer.name.partition(".")[0] for store in collect_stores(result.function.body)}
    assert {"best", "best_index"} <= stores
    conditions = (stmt.condition for stmt in walk_statements(result.function.body) if isinstance(stmt, If))
    assert not collect_loads(*conditions)
    assert any(isinstance(stmt, For) and stmt.step == 4 for stmt in walk_statements(result.function.body))
    assert_matches_interpreter(polyopt.jit(argmax_of_columns, allow_python=False), x)
