"""Operation costs, block costs, trip counts and run-time work estimates."""

from polyopt.analysis.cost_model import (
    OPERATION_COSTS,
    WorkEstimate,
    add_midpoint_estimates,
    estimate_block_cost,
    estimate_statement_cost,
    estimate_trip_count,
    get_node_cost,
    is_math_call,
)
from polyopt.analysis.expr_properties import get_properties
from polyopt.ir import F64, INT, ZERO, Assign, For, Var, const, make_buffer, op
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.ops import OPERATIONS
from polyopt.target import tuning

i, j, n = (Var(name, INT) for name in "ijn")
x = Var("x", F64)
data, offsets = make_buffer("data", F64, (n,)), make_buffer("offsets", INT, (n,))
UPDATE = Assign(x, x + data[j])


def test_cost_table_names_only_existing_operations():
    assert OPERATION_COSTS.keys() <= OPERATIONS.keys()
    assert all(OPERATIONS[name].is_libm for name in filter(is_math_call, OPERATIONS))
    assert is_math_call("exp") and not is_math_call("sqrt")


def test_linear_index_arithmetic_is_free():
    assert get_properties(data[2 * i + n - 1]).cost == 1
    assert get_node_cost(i * n) == 1
    assert estimate_statement_cost(Assign(x, data[i * n])) == estimate_statement_cost(Assign(x, data[i]))


def test_common_subexpression_counts_once_in_a_statement():
    call = op("exp", x)
    assert estimate_statement_cost(Assign(x, call * call)) == OPERATION_COSTS["exp"] + 2


def test_block_cost_multiplies_loop_bodies_by_their_repetitions():
    loop = For(j, ZERO, n, (UPDATE,))
    assert estimate_block_cost((loop,)) == 1 + 3
    assert estimate_block_cost((loop,), lambda _: 10) == 1 + 10 * 3


def test_triangular_trip_count_is_taken_at_the_outer_midpoint():
    inner = For(j, ZERO, i, (UPDATE,))
    estimates = add_midpoint_estimates([For(i, const(10), n, (inner,))], {})
    assert evaluate_expr(estimate_trip_count(inner, estimates, {i, j}), {n: 30}) == 20


def test_data_dependent_trip_count_falls_back_to_an_invariant_bound():
    assert estimate_trip_count(For(j, ZERO, offsets[i], (UPDATE,)), {}, set()) is None
    assert estimate_trip_count(For(j, ZERO, op("min", offsets[i], 8), (UPDATE,)), {}, set()) is const(8)


def estimate_nest(inner_stop):
    return WorkEstimate(For(i, ZERO, n, (For(j, ZERO, inner_stop, (UPDATE,)),)))


def test_only_varying_inner_extents_are_imbalanced():
    assert not estimate_nest(n).is_imbalanced
    assert estimate_nest(i).is_imbalanced and estimate_nest(offsets[i]).is_imbalanced


def test_work_of_an_unknown_trip_count_uses_the_assumed_one():
    unknown, assumed = (estimate_nest(stop).total for stop in (offsets[i], const(tuning.ASSUMED_TRIP_COUNT)))
    assert evaluate_expr(unknown, {n: 10}) == evaluate_expr(assumed, {n: 10}) + 10  # one load of `offsets` per row
