"""A deferred check is a branch with a likelihood that records the failure in a flag."""

from polyopt.ir import F64, INT, ZERO, Assign, Check, CheckKind, For, If, Likelihood, Var, While, make_buffer, op
from polyopt.ir.names import NameGenerator
from polyopt.ir.printer import format_block
from polyopt.ir.traversal import contains_statement, walk_statements
from polyopt.transforms.checks.defer import defer_checks

n, i, k = (Var(name, INT) for name in "nik")
x, y = make_buffer("x", F64, (n,)), make_buffer("y", F64, (n,))
index = make_buffer("index", INT, (n,))
IN_BOUNDS = Check(op("lt", index[i], n), "IndexError", "out of bounds", kind=CheckKind.BOUNDS)
NONZERO = Check(op("ne", x[i], 0.0), "ZeroDivisionError", "division by zero", kind=CheckKind.ARITHMETIC)
FITS = Check(op("not", op("add_overflows", k, k)), "OverflowError", "overflow", kind=CheckKind.INT_OVERFLOW)


def defer_in_loop(*body, **options):
    return defer_checks(For(i, ZERO, n, body), NameGenerator(), **options)


def test_bounds_check_guards_its_access():
    store = Assign(y[i], x[index[i]])
    (branch,) = defer_in_loop(IN_BOUNDS, store).nest.body
    assert (branch.condition, branch.then, branch.likelihood) == (IN_BOUNDS.condition, (store,), Likelihood.LIKELY)
    assert list(format_block(branch.otherwise)) == ["failed = min(failed, 254)"]


def test_arithmetic_check_guards_only_protected_stores():
    store = Assign(y[i], x[i])
    branch, successor = defer_in_loop(NONZERO, store).nest.body
    assert branch.likelihood is Likelihood.UNLIKELY and successor == store
    (branch,) = defer_in_loop(NONZERO, store, protected={y}).nest.body
    assert branch.then == (store,)


def test_exception_name_does_not_affect_the_rewrite():
    user_raise = Check(IN_BOUNDS.condition, "ZeroDivisionError", "", arguments=((), ()))
    (branch,) = defer_in_loop(user_raise, Assign(y[i], x[i])).nest.body
    assert branch.likelihood is Likelihood.LIKELY


def test_ordered_failure_codes_increase_in_source_order():
    deferred = defer_in_loop(NONZERO, IN_BOUNDS, ordered=True)
    codes = [stmt.value.args[1] for stmt in walk_statements(deferred.nest.body) if isinstance(stmt, Assign)]
    assert codes == [i * 512 + 253, i * 512 + 256 + 254]
    assert [check.error for check in deferred.final_checks] == ["IndexError", "ZeroDivisionError"]


def test_while_loop_with_one_exception_has_no_branch():
    deferred = defer_in_loop(Assign(k, index[i]), While(op("lt", 0, k), (FITS, Assign(k, k * 2))))
    (loop,) = (stmt for stmt in deferred.nest.body if isinstance(stmt, While))
    assert not contains_statement(loop.body, If, Check)
    assert next(format_block((loop,))) == "while 0 < k and valid:"


def test_failure_in_an_inner_while_loop_exits_the_outer_one():
    inner = While(op("lt", 0, k), (FITS, NONZERO, Assign(k, k * 2)))
    (outer,) = defer_in_loop(While(op("ne", k, 1), (inner,))).nest.body
    assert [line.strip() for line in format_block(outer.body[-1:])] == ["if not check_passed:  # unlikely", "break"]


def test_too_many_checks_are_not_deferred():
    assert defer_in_loop(*[NONZERO] * 255) is None
