"""Liveness of scalars across branches, loops and `Break`."""

import pytest
from support.small_ir import A, B, C, N, i, make_loop, x, y, z

from polyopt.analysis.liveness import (
    collect_killed_at_exits,
    compute_live_after,
    compute_live_after_body,
    compute_live_at_back_edge,
    compute_live_before,
    find_private_scalars,
    find_required_symbols,
)
from polyopt.ir import Assign, Break, If, op

IS_NEGATIVE = op("lt", A[i], 0)


def test_assignment_kills_its_target_and_reads_its_operands():
    block = (Assign(x, A[0]), Assign(y, x + z))
    assert compute_live_after(block, frozenset([y])) == [{x, z}, {y}]
    assert compute_live_before(block, frozenset([y])) == {N, z}


@pytest.mark.parametrize("statement", [If(IS_NEGATIVE, (Assign(x, y),)), make_loop(Assign(x, y))])
def test_conditional_assignment_does_not_kill(statement):
    assert x in compute_live_before((statement,), frozenset([x]))


def test_scalar_is_live_at_a_break_that_precedes_its_next_assignment():
    block = (Assign(y, A[i]), If(IS_NEGATIVE, (Assign(x, y), Break())), Assign(x, z), Assign(y, z))
    before_branch, at_branch_exits, *_ = compute_live_after(block, frozenset([x]))
    assert x in before_branch and x in at_branch_exits


def test_assignment_before_a_break_still_kills():
    block = (Assign(y, A[i]), Assign(x, y), If(IS_NEGATIVE, (Break(),)))
    assert x not in compute_live_after(block, frozenset([x]))[0]


def test_carried_scalar_is_live_after_the_body_but_not_after_the_loop():
    loop = make_loop(Assign(y, A[i]), Assign(B[i], x), Assign(x, y))
    assert compute_live_after((loop,), frozenset()) == [frozenset()]
    assert compute_live_after_body(loop, frozenset()) & {x, y} == {x}
    assert find_private_scalars(loop.body) == {y}


def test_back_edge_excludes_a_scalar_that_only_updates_itself():
    loop = make_loop(Assign(x, x + 1), Assign(y, y + 1), Assign(B[i], y))
    assert compute_live_at_back_edge(loop, set()) & {x, y} == {y}
    assert compute_live_at_back_edge(loop, {x}) & {x, y} == {x, y}


def test_required_symbols_follow_data_and_control_dependences():
    block = (Assign(x, A[0]), Assign(z, C[0]), If(op("lt", x, 0), (Assign(B[0], y),)))
    assert find_required_symbols(block, [B]) == {A, B, N, x, y}


def test_killed_scalars_are_collected_for_each_exit():
    block = (Assign(x, A[i]), If(IS_NEGATIVE, (Assign(y, x), Break())), Assign(z, x))
    assert collect_killed_at_exits(block) == [{x, y}, {x, z}]
