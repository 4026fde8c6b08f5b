"""Error paths and slow paths carry a likelihood from the pass that creates them to the generated C."""

import numpy as np
import pytest
from support.scheduled import lower_to_ir

from polyopt.backend.cpu.vectorize.prepare import merge_unlikely_branches
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.emit.c.jit_entry import emit_jit_module
from polyopt.ir import INT, ONE, Assign, If, Likelihood, Var, op
from polyopt.ir.traversal import walk_statements
from polyopt.target.cpu import Machine

a, b, c, flag = (Var(name, INT) for name in ("a", "b", "c", "flag"))


def gather(x, index):
    out = np.empty(len(index))
    for i in range(len(index)):
        out[i] = x[index[i]]
    return out


def sum_segment(x, index):
    total = 0.0
    for i in range(index[0], index[1]):
        total += x[i]
    return total


def gather_in_place(x, index):
    x[index] += 1


def find_first_positive(x, index):
    first = len(x)
    for i in range(len(x)):
        if x[i] > 0:
            first = min(first, i)
    return first


def optimize_kernel(func):
    function = lower_to_ir(func, np.ones(99), np.arange(99))
    return pipelines.optimize_function(function, Target(Machine(), standalone=True))


def collect_likelihoods(function):
    return {stmt.likelihood for stmt in walk_statements(function.body) if isinstance(stmt, If)}


@pytest.mark.parametrize("func", [gather, sum_segment])
def test_fast_path_is_likely_in_generated_code(func):
    function = optimize_kernel(func)
    assert Likelihood.LIKELY in collect_likelihoods(function)
    assert ", 1)) {" in emit_jit_module(function, Machine()).source


def test_loop_that_only_checks_keeps_its_unlikely_branch():
    function = pipelines.optimize_function(
        lower_to_ir(gather_in_place, np.ones(99), np.arange(99)), Target(Machine()), stop="lower_parallel_loops"
    )
    branches = [stmt for stmt in walk_statements(function.body) if isinstance(stmt, If)]
    assert branches and all(stmt.likelihood is not Likelihood.UNKNOWN for stmt in branches)


def test_integer_minimum_is_not_an_error_path():
    assert collect_likelihoods(optimize_kernel(find_first_positive)) <= {Likelihood.UNKNOWN}


def test_swapping_arms_negates_the_likelihood():
    branch = If(op("lt", a, b), (Assign(c, a),), (Assign(c, b),), likelihood=Likelihood.LIKELY)
    assert branch.swap_arms().likelihood is Likelihood.UNLIKELY
    assert branch.swap_arms().swap_arms() == branch


def test_independent_unlikely_branches_share_one_test():
    first, second = (If(op("lt", var, 0), (Assign(flag, ONE),), likelihood=Likelihood.UNLIKELY) for var in (a, b))
    independent, merged = merge_unlikely_branches((first, Assign(c, a), second))
    assert independent == Assign(c, a) and merged.then == (first, second)
    dependent = (first, Assign(a, c), second)
    assert merge_unlikely_branches(dependent) == dependent
