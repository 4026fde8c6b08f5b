"""Def-use sets and liveness on Python syntax, for the front end and the interpreter fallback."""

import ast

import numpy as np
import pytest

import polyopt
from polyopt.frontend.python.interpreter.liveness import (
    SyntaxLiveness,
    compute_live_before,
    find_assigned_names,
    find_killed_names,
)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = a", {"a"}),
        ("x += a", {"a", "x"}),
        ("if a: x = b", {"a", "b", "x"}),
        ("for i in a: x = i", {"a", "x"}),
        ("while True:\n x = a\n break", {"a"}),
        ("if a: break\nx = b", {"a", "b", "x"}),
        ("x = [i for i in a]", {"a"}),
        ("x = [i for i in i]", {"i"}),
        ("with a: x = b", {"a", "b", "x"}),
        ("while True:\n try: break\n finally: pass", {"x"}),
        ("return a", {"a"}),
    ],
)
def test_variables_live_before_a_block_whose_exits_need_x(source, expected):
    assert compute_live_before(ast.parse(source).body, frozenset("x")) == expected


def test_front_end_records_the_boundaries_of_a_loop():
    (function,) = ast.parse("def f():\n for i in a:\n  t = i + s\n  s = t\n else:\n  t = u\n return t").body
    liveness, loop = SyntaxLiveness.from_function(function), function.body[0]
    assert (liveness.head[loop], liveness.exit[loop], liveness.after[loop]) == ({"s", "u"}, {"t", "u"}, {"t"})


def test_variable_that_a_closure_reads_is_live_everywhere():
    (function,) = ast.parse("def f():\n g = lambda: x\n x = 1\n x = 2").body
    assert all("x" in live for live in SyntaxLiveness.from_function(function).after.values())


def test_assignments_after_a_jump_do_not_kill():
    assert find_killed_names(ast.parse("x = 1\nif a: continue\ny = 2").body) == {"x"}


def test_comprehension_binds_its_assignment_expressions_but_not_its_targets():
    assert find_assigned_names(ast.parse("x = [(last := i) for i in a]")) == {"x", "last"}


def test_assignment_expression_in_a_comprehension_is_carried_by_the_enclosing_loop():
    def sum_last_items(a):
        total = last = 0.0
        for i in range(len(a)):
            total += last + sum([(last := a[i] * k) for k in (1, 2)])
        return total, last

    a = np.arange(4.0)
    assert polyopt.jit(sum_last_items)(a) == sum_last_items(a)
