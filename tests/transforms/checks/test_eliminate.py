"""Each check of a nest is hoisted, deferred, validated or speculated, depending on what the caller can observe."""

from polyopt.ir import F64, INT, TRUE, ZERO, Assign, Check, CheckKind, For, If, Likelihood, Var, make_buffer, op
from polyopt.ir.effects import get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.names import NameGenerator
from polyopt.ir.traversal import contains_statement
from polyopt.transforms.checks.eliminate import eliminate_checks
from polyopt.transforms.checks.preserve_exceptions import Speculation

n, m, i, last = (Var(name, INT) for name in ("n", "m", "i", "last"))
x, y = make_buffer("x", F64, (n,)), make_buffer("y", F64, (n,))
index = make_buffer("index", INT, (n,))
COPY = Assign(y[i], x[i])


def eliminate_in_loop(*body):
    versioned = eliminate_checks(For(i, ZERO, n, body), NameGenerator(), {y})
    assert not contains_statement([versioned.nest], Check)
    return versioned


def make_assertion(condition):
    return Check(condition, "AssertionError", "", arguments=((), ()))


def test_affine_check_becomes_a_guard():
    versioned = eliminate_in_loop(Check(op("lt", i, m), "IndexError", "", kind=CheckKind.BOUNDS), COPY)
    assert versioned.nest.body == (COPY,) and not versioned.after
    assert [evaluate_expr(versioned.guard, {n: 5, m: extent}) for extent in (4, 5)] == [False, True]


def test_bounds_check_on_data_is_deferred():
    check = Check(op("lt", index[i], n), "IndexError", "", kind=CheckKind.BOUNDS)
    versioned = eliminate_in_loop(check, Assign(y[i], x[index[i]]))
    assert versioned.guard is TRUE and [stmt.error for stmt in versioned.after] == ["IndexError"]


def test_assertion_on_an_input_is_validated_first():
    versioned = eliminate_in_loop(make_assertion(op("lt", 0.0, x[i])), COPY)
    assert versioned.nest.body == (COPY,) and len(versioned.inspectors) == 1 and versioned.speculation is None


def test_assertion_on_a_stored_value_is_speculated():
    assert eliminate_in_loop(COPY, make_assertion(op("lt", 0.0, y[i]))).speculation.saved == {y}


def get_restored_symbols(*body):
    nest = For(i, ZERO, n, body)
    speculation = Speculation(nest, op("ne", m, 0), frozenset())
    _, (*_, rollback) = speculation.add_rollback((), (nest,), set(), {last}, NameGenerator())
    assert rollback.likelihood is Likelihood.UNLIKELY and rollback.then[-1] is nest
    return get_effects(*rollback.then[:-1]).writes & {y, last}


def test_rollback_restores_only_what_the_original_nest_may_not_overwrite():
    is_large = op("lt", 2.0, op("exp", x[i]))
    assert get_restored_symbols(COPY) == set()
    assert get_restored_symbols(If(op("lt", 0.0, x[i]), (COPY,))) == set()
    assert get_restored_symbols(If(is_large, (COPY, Assign(last, i)))) == {y, last}
