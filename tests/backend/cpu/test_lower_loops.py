"""Threaded and vectorized loops produce the same results as the serial loops."""

from dataclasses import replace

import numpy as np
import pytest
from support.standalone import COMPILERS, CheckFailedError, StandaloneLibrary

from polyopt.driver.pipelines import optimize_function
from polyopt.driver.target import Target
from polyopt.ir import (
    BOOL,
    F32,
    F64,
    I8,
    I64,
    INT,
    ZERO,
    Alloc,
    Assign,
    Break,
    Check,
    For,
    Function,
    If,
    LoopKind,
    Op,
    Var,
    While,
    all_of,
    cast,
    const,
    make_buffer,
    op,
)
from polyopt.ir.traversal import collect_nodes, get_operands, map_statements, walk_statements
from polyopt.target.cpu import Machine
from polyopt.target.tuning import CpuTuning
from polyopt.transforms.form_arg_reductions import form_arg_reductions

ALWAYS_PARALLEL_MACHINE = Machine(tuning=CpuTuning(thread_work=1))
PARALLEL, VECTOR, DYNAMIC = LoopKind.PARALLEL, LoopKind.VECTOR, LoopKind.DYNAMIC
SIZES = [(0, 3), (3, 0), (1, 1), (2, 7), (5, 16), (33, 65), (70, 203), (301, 5)]
n, m, i, j, k, best_index = (Var(name, INT) for name in ("n", "m", "i", "j", "k", "where"))
s, t = Var("s", F64), Var("t", F64)
A, B = make_buffer("A", F64, (n, m)), make_buffer("B", F64, (n, m))
x, y, out = make_buffer("x", F64, (n,)), make_buffer("y", F64, (m,)), make_buffer("out", F64, (4,))
PARAMS = (n, m, A, B, x, y, out)
zero = const(0, F64)


def lower_annotated_loops(function, machine, *, parallel=True):
    """Run the passes that lower loop annotations, without the simplifier."""
    target = Target(machine, parallel=parallel)
    return optimize_function(function, target, start="widen_sums", stop="simplify_late")


def build_loop(var, stop, *body, kind=PARALLEL, reduces=(), start=ZERO, step=1):
    return For(var, start, stop, body, step, kind, frozenset(reduces))


def build_update(target, value, library=False):
    return Assign(target, target + value, library)


def to_serial(function):
    def remove_annotations(stmt):
        return (replace(stmt, kind=LoopKind.SERIAL, reduces=frozenset()) if isinstance(stmt, For) else stmt,)

    return replace(function, body=map_statements(function.body, remove_annotations))


def get_loop_kinds(function):
    return {stmt.kind for stmt in walk_statements(function.body) if isinstance(stmt, For)}


def get_operation_names(function):
    all_nodes = collect_nodes(*(value for stmt in walk_statements(function.body) for value in get_operands(stmt)))
    return {node.name for node in all_nodes if isinstance(node, Op)}


def assert_matches_serial(function, values=(-2.0, -1.0, 1.0, 2.0, 3.0), compiler="gcc", special_values=()):
    """Compare the lowered `function` with its serial form bit for bit. Small integer `values` make all sums exact."""
    lowered = lower_annotated_loops(function, ALWAYS_PARALLEL_MACHINE)
    optimized = StandaloneLibrary(lowered, compiler, ["-O2"])
    serial = StandaloneLibrary(to_serial(function), flags=["-O0"])
    rng = np.random.default_rng(0)
    for rows, columns in SIZES * (4 if special_values else 1):
        arrays = []
        for param in function.params[2:]:
            shape = [{n: rows, m: columns}.get(extent, getattr(extent, "value", 0)) for extent in param.shape]
            array = rng.choice(values, shape).astype(param.type.dtype)
            if special_values and array.size:
                array.flat[rng.integers(array.size, size=3)] = rng.choice(special_values, 3)
            arrays.append(array)
        copies = [array.copy() for array in arrays]
        optimized(rows, columns, *arrays)
        serial(rows, columns, *copies)
        for param, actual, expected in zip(function.params[2:], arrays, copies, strict=True):
            assert actual.tobytes() == expected.tobytes(), (param, rows, columns, actual, expected)
    return lowered


scratch = make_buffer("scratch", F64, (m,))
bin_ = cast(op("abs", A[i, j]), INT)
NESTS = {
    "collapsed": [build_loop(i, n, build_loop(j, m, Assign(B[i, j], A[i, j] + B[i, j])))],
    "backwards": [
        build_loop(
            i, const(-1), build_loop(j, m, build_update(B[i, j], x[i]), start=const(1), step=3), start=n - 1, step=-2
        )
    ],
    "three deep": [
        build_loop(k, n // 2, build_loop(i, op("min", n, 2), build_loop(j, m, build_update(B[2 * k + i, j], A[k, j]))))
    ],
    "total": [
        Assign(s, out[0]),
        build_loop(i, n, build_loop(j, m, build_update(s, A[i, j] * B[i, j]), reduces=[s]), reduces=[s]),
        Assign(out[0], s),
    ],
    "total in memory": [
        build_loop(
            i,
            n,
            build_loop(j, m, build_update(out[1], A[i, j]), build_update(out[2], -B[i, j]), kind=VECTOR, reduces=[out]),
            reduces=[out],
        )
    ],
    "slow terms": [
        build_loop(
            i, n, build_loop(j, m, build_update(x[i], op("rint", op("exp", op("log", A[i, j] + 3)))), reduces=[x])
        )
    ],
    "rows": [build_loop(i, n, build_loop(j, m, build_update(x[i], A[i, j] * y[j]), reduces=[x]))],
    "columns": [build_loop(i, n, build_loop(j, m, build_update(y[j], A[i, j] * x[i]), kind=VECTOR), reduces=[y])],
    "triangular columns": [
        build_loop(i, n, build_loop(j, op("min", i, m), build_update(y[j], A[i, j]), start=const(1)), reduces=[y])
    ],
    "triangular rows": [
        build_loop(i, n, build_loop(j, op("min", i, m), build_update(x[i], A[i, j]), kind=VECTOR, reduces=[x]))
    ],
    "histogram": [build_loop(i, n, build_loop(j, m, build_update(out[bin_], B[i, j]), reduces=[out]), reduces=[out])],
    "weighted histogram": [
        build_loop(
            i,
            n,
            build_loop(
                j,
                m,
                If(op("lt", 0.0, B[i, j]), (build_update(out[cast(op("sqrt", A[i, j] * A[i, j]), INT)], B[i, j]),)),
                reduces=[out],
            ),
            reduces=[out],
        )
    ],
    "guarded scatter": [
        build_loop(
            i,
            n,
            build_loop(j, m, If(op("lt", bin_, 2), (build_update(out[bin_ * 3], x[i]),)), reduces=[out]),
            reduces=[out],
        )
    ],
    "pairs": [
        build_loop(
            i,
            n,
            build_loop(
                j, n, build_update(x[i], cast(j, F64)), build_update(x[j], -cast(i, F64)), start=i + 1, reduces=[x]
            ),
            reduces=[x],
        )
    ],
    "in place, every other": [
        build_loop(
            i,
            n,
            build_loop(
                j,
                m - 1,
                build_update(A[i, j], A[i, j - 1] + A[i, j + 1]),
                build_update(x[i], A[i, j]),
                start=const(1),
                step=2,
                reduces=[x],
            ),
        )
    ],
    "solve": [
        build_loop(i, op("min", n, 12), build_loop(j, i, build_update(x[i], -x[j]), reduces=[x]), kind=LoopKind.SERIAL)
    ],
    "private array": [
        build_loop(
            i,
            n,
            Alloc(scratch),
            build_loop(j, m, Assign(scratch[j], A[i, j] + x[i])),
            build_loop(j, m, Assign(B[i, j], scratch[m - 1 - j])),
            kind=DYNAMIC,
        )
    ],
    "last value": [Assign(t, out[0]), build_loop(i, n, Assign(t, x[i] + 1), Assign(x[i], t * t)), Assign(out[0], t)],
}


@pytest.mark.parametrize("name", NESTS)
def test_lowered_nest_matches_serial_nest(name):
    lowered = assert_matches_serial(Function("f", PARAMS, tuple(NESTS[name])))
    assert get_loop_kinds(lowered) & {PARALLEL, DYNAMIC}
    assert VECTOR in get_loop_kinds(lowered)


@pytest.mark.parametrize("compiler", COMPILERS[1:])
@pytest.mark.parametrize("name", ["total", "columns", "private array"])
def test_lowered_nest_matches_serial_nest_under_clang(name, compiler):
    assert VECTOR in get_loop_kinds(assert_matches_serial(Function("f", PARAMS, tuple(NESTS[name])), compiler=compiler))


def build_reduction_nest(*body, carried):
    return build_loop(i, n, build_loop(j, m, *body, reduces=carried), reduces=carried)


@pytest.mark.parametrize(("operator", "filler"), [("max", -1.0), ("min", 1.0)])
def test_min_and_max_keep_the_first_zero_and_skip_nan(operator, filler):
    nest = build_reduction_nest(Assign(s, op(operator, s, A[i, j])), carried=[s])
    function = Function("f", PARAMS, (Assign(s, out[0]), nest, Assign(out[0], s)))
    assert VECTOR in get_loop_kinds(assert_matches_serial(function, [filler], special_values=[0.0, -0.0, np.nan]))
    assert_matches_serial(function, [filler] * 20 + [0.0, -0.0])


def test_maximum_propagates_nan():
    nest = build_reduction_nest(Assign(s, op("maximum", s, A[i, j])), carried=[s])
    assert_matches_serial(
        Function("f", PARAMS, (Assign(s, zero), nest, Assign(out[0], s))), special_values=[9.0, 7.0, 8.0, np.nan]
    )


@pytest.mark.parametrize(
    "test",
    [op("lt", s, A[i, j]), op("lt", A[i, j], s), all_of(op("not", op("le", A[i, j], s)), op("eq", s, s))],
    ids=["greater", "less", "numpy"],
)
def test_arg_reduction_returns_the_first_tied_index(test):
    update = If(test, (Assign(s, A[i, j]), Assign(best_index, i * m + j)))
    nest = build_loop(i, n, build_loop(j, m, update, kind=LoopKind.SERIAL), kind=LoopKind.SERIAL)
    body = (
        Assign(s, out[0]),
        Assign(best_index, const(-1)),
        nest,
        Assign(out[0], s),
        Assign(out[1], cast(best_index, F64)),
    )
    assert get_loop_kinds(assert_matches_serial(Function("f", PARAMS, body), special_values=[9.0, -9.0, np.nan])) >= {
        PARALLEL,
        VECTOR,
    }


def test_arg_reduction_with_last_tied_index_stays_serial():
    update = If(op("le", s, x[i]), (Assign(s, x[i]), Assign(best_index, i)))
    function = Function("f", PARAMS, (Assign(s, zero), build_loop(i, n, update, kind=LoopKind.SERIAL)))
    assert get_loop_kinds(lower_annotated_loops(function, ALWAYS_PARALLEL_MACHINE)) == {LoopKind.SERIAL}


def test_integer_and_boolean_reductions_are_vectorized():
    small, results = make_buffer("small", I8, (n, m)), make_buffer("results", I64, (4,))
    total = Var("total", I64)
    minimum = Var("least", I8)
    seen = Var("seen", BOOL)
    count = Var("count", INT)
    initial_values = (const(5, I64), const(100, I8), const(False, BOOL), ZERO)
    updates = (
        build_update(total, cast(small[i, j], I64)),
        Assign(minimum, op("min", minimum, small[i, j])),
        Assign(seen, op("or", seen, op("eq", small[i, j], -100))),
        If(op("lt", small[i, j], 0), (Assign(count, count + 1),)),
    )
    scalars = (total, minimum, seen, count)
    body = (
        *map(Assign, scalars, initial_values, strict=True),
        build_reduction_nest(*updates, carried=scalars),
        *(Assign(results[position], cast(var, I64)) for position, var in enumerate(scalars)),
    )
    assert VECTOR in get_loop_kinds(
        assert_matches_serial(Function("f", (n, m, small, results), body), special_values=[-100, 127, 50, 60])
    )


def test_a_sum_of_negative_zeros_is_negative():
    assert_matches_serial(
        Function("f", PARAMS, tuple(NESTS["total in memory"] + NESTS["triangular columns"])), [-0.0] * 500 + [0.0]
    )


@pytest.mark.parametrize("kind", [LoopKind.SERIAL, PARALLEL])
def test_long_float32_library_sums_are_accurate(kind):
    data, result = make_buffer("data", F32, (n,)), make_buffer("result", F32, (1,))
    nest = build_loop(i, n, build_update(result[0], data[i], library=True), kind=kind, reduces=[result])
    values, total = np.full(3_000_000, 0.1, np.float32), np.zeros(1, np.float32)
    StandaloneLibrary(lower_annotated_loops(Function("f", (n, data, result), (nest,), math="strict"), Machine()))(
        len(values), values, total
    )
    assert total[0] == pytest.approx(values.sum(dtype=np.float64), rel=2e-7)


def test_parallel_reductions_are_deterministic():
    compiled = StandaloneLibrary(
        lower_annotated_loops(
            Function("f", PARAMS, tuple(NESTS["total"] + NESTS["triangular columns"])), ALWAYS_PARALLEL_MACHINE
        )
    )
    data = np.random.default_rng(0).normal(size=(300, 200))
    results = set()
    for _ in range(10):
        columns, total = np.zeros(200), np.zeros(4)
        compiled(300, 200, data, data.copy(), np.zeros(300), columns, total)
        results.add((columns.tobytes(), total.tobytes()))
    assert len(results) == 1


def test_strict_mode_keeps_the_order_of_a_sum():
    lowered = lower_annotated_loops(
        Function("f", PARAMS, tuple(NESTS["total"] + NESTS["columns"]), math="strict"), ALWAYS_PARALLEL_MACHINE
    )
    assert not get_loop_kinds(lowered) & {PARALLEL, DYNAMIC}
    assert not get_operation_names(lowered) & {"muladd", "reduce_add"}


@pytest.mark.parametrize(("mode", "fused"), [("strict", False), ("default", False), ("fast", True)])
def test_only_reductions_fuse_by_default(mode, fused):
    tiles = build_loop(
        k, n, build_loop(i, k * 4 + 4, build_update(x[i], A[i, 0] * B[i, 0]), start=k * 4), kind=LoopKind.SERIAL
    )
    assert (
        "muladd"
        in get_operation_names(
            lower_annotated_loops(Function("f", PARAMS, (tiles,), math=mode), ALWAYS_PARALLEL_MACHINE)
        )
    ) == fused
    for name in ("rows", "columns"):
        lowered = lower_annotated_loops(Function("f", PARAMS, tuple(NESTS[name]), math=mode), ALWAYS_PARALLEL_MACHINE)
        assert ("muladd" in get_operation_names(lowered)) == (mode != "strict")


def test_conditional_live_out_scalar_prevents_threading():
    body = (Assign(t, zero), build_loop(i, n, If(op("lt", x[i], 0.0), (Assign(t, x[i]),))), Assign(out[0], t))
    assert PARALLEL not in get_loop_kinds(assert_matches_serial(Function("f", PARAMS, body)))


def test_scratch_arrays_are_allocated_once_per_chunk():
    (task,) = (
        s
        for s in lower_annotated_loops(
            Function("f", PARAMS, tuple(NESTS["private array"])), ALWAYS_PARALLEL_MACHINE
        ).body
        if isinstance(s, For)
    )
    assert Alloc(scratch) in task.body


def test_conditional_copies_of_a_hoisted_allocation_are_removed():
    (nest,) = NESTS["private array"]
    inner = build_loop(k, const(2), *nest.body, kind=LoopKind.SERIAL)
    body = (replace(nest, body=(inner, If(op("lt", i, 9), (inner,)))),)
    lowered = assert_matches_serial(Function("f", PARAMS, body))
    (task,) = (stmt for stmt in lowered.body if isinstance(stmt, For))
    assert list(walk_statements(task.body)).count(Alloc(scratch)) == 1


def test_small_constant_work_is_not_threaded():
    assert get_loop_kinds(
        lower_annotated_loops(Function("f", PARAMS, (build_loop(i, const(100), build_update(x[i], zero)),)), Machine())
    ) == {VECTOR}


def test_the_first_failing_iteration_decides_the_error():
    checks = (Check(op("ne", x[i], 1.0), "ValueError", "one"), Check(op("ne", x[i], 2.0), "ZeroDivisionError", "two"))
    compiled = StandaloneLibrary(
        lower_annotated_loops(
            Function("f", (n, x), (build_loop(i, n, *checks, build_update(x[i], const(5, F64))),)),
            ALWAYS_PARALLEL_MACHINE,
        )
    )
    for first, second, message in [(1, 2, "one"), (2, 1, "two")]:
        data = np.zeros(1000)
        data[[402, 403, 900]] = first, second, second
        with pytest.raises(CheckFailedError, match=message):
            compiled(1000, data)


count = Var("count", INT)
RECURRENCES = {
    "while": [
        Assign(t, A[i, j]),
        Assign(count, ZERO),
        While(all_of(op("lt", t * t, 900.0), op("lt", count, 9)), (Assign(t, t * t - 1), Assign(count, count + 1))),
        Assign(B[i, j], t + cast(count, F64)),
    ],
    "break": [
        Assign(t, A[i, j]),
        build_loop(
            k,
            n,
            If(op("lt", 50.0, t), (build_update(t, t), Break()), (build_update(t, t * t),)),
            build_update(t, t),
            kind=LoopKind.SERIAL,
        ),
        Assign(B[i, j], t),
    ],
    "counting": [
        Assign(t, A[i, j]),
        While(op("lt", t * t, 90.0), (Assign(t, t + t), build_update(s, x[i] + A[i, m - 1 - j]))),
    ],
    "in a branch": [
        Assign(t, A[i, j]),
        If(
            op("lt", 0.0, t),
            (While(op("lt", t, 40.0), (build_update(t, t), build_update(B[i, j], t))),),
            (Assign(t, -t),),
        ),
        build_update(B[i, j], t),
    ],
    "recurrence": [
        Assign(t, zero),
        build_loop(k, op("min", n, 9), Assign(t, t * A[k, j] + x[k]), kind=LoopKind.SERIAL),
        Assign(B[i, j], t),
    ],
}


@pytest.mark.parametrize("name", RECURRENCES)
def test_recurrences_are_vectorized_across_the_outer_loop(name):
    nest = build_reduction_nest(*RECURRENCES[name], build_update(s, t), carried=[s])
    assert VECTOR in get_loop_kinds(
        assert_matches_serial(Function("f", PARAMS, (Assign(s, zero), nest, Assign(out[0], s))))
    )


def test_failed_check_ends_a_vectorized_while_loop():
    while_loop = While(op("lt", t, 10.0), (Check(op("ne", t, 0.0), "ZeroDivisionError", "zero"), build_update(t, t)))
    lowered = lower_annotated_loops(
        Function("f", (n, x), (build_loop(i, n, Assign(t, x[i]), while_loop, Assign(x[i], t)),)),
        ALWAYS_PARALLEL_MACHINE,
    )
    assert VECTOR in get_loop_kinds(lowered)
    with pytest.raises(CheckFailedError, match="zero"):
        StandaloneLibrary(lowered)(50, np.arange(50.0))


@pytest.mark.parametrize(("error", "deferred"), [("ValueError", True), ("IndexError", False)])
def test_only_checks_that_protect_no_access_are_deferred(error, deferred):
    index = cast(x[i], INT)
    nest = build_loop(i, n, Check(op("lt", index, m), error, "bad"), Assign(x[i], x[i] if deferred else y[index]))
    assert (
        VECTOR in get_loop_kinds(lower_annotated_loops(Function("f", PARAMS, (nest,)), ALWAYS_PARALLEL_MACHINE))
    ) == deferred


BOUNDARY_EXPRESSIONS = {
    "wrap": A[i, (j + m - 1) % m] + A[i, (j + 2) % m],
    "clamp": A[i, op("max", j - 2, 0)] + A[i, op("min", j + 1, m - 1)],
    "pad": op("select", all_of(op("le", 1, j), op("lt", j + 1, m)), A[i, j - 1] + A[i, j + 1], zero),
    "ends": A[i, op("select", op("eq", j, 0), m - 1, j - 1)] + A[i, op("select", op("ne", m - 1, j), j + 1, 0)],
    "mirror": A[i, op("select", op("lt", m - 1 - j, 3), m - 1 - j, j + 3)],
}


@pytest.mark.parametrize("name", BOUNDARY_EXPRESSIONS)
def test_steady_state_has_no_conditions(name):
    lowered = assert_matches_serial(
        Function(
            "f", PARAMS, (build_loop(i, n, build_loop(j, m, Assign(B[i, j], BOUNDARY_EXPRESSIONS[name]), kind=VECTOR)),)
        )
    )
    bodies = [stmt.body for stmt in walk_statements(lowered.body) if isinstance(stmt, For) and stmt.kind is VECTOR]
    assert any(get_operation_names(replace(lowered, body=body)) <= {"add", "sub"} for body in bodies)


def test_partitioning_preserves_the_condition_of_a_single_iteration():
    nest = build_loop(j, const(1), If(op("eq", j, 0), (Assign(out[j], zero),)), kind=VECTOR, start=m - 3)
    assert_matches_serial(Function("f", PARAMS, (If(op("le", 3, m), (nest,)),)))


def test_argmax_written_with_selects_is_recognized():
    steps = (Assign(best_index, op("select", op("lt", s, x[i]), i, best_index)), Assign(s, op("max", s, x[i])))
    search = build_loop(i, n, *steps, kind=LoopKind.SERIAL)
    body = (
        Assign(s, zero),
        Assign(best_index, const(-1)),
        search,
        Assign(out[0], s),
        Assign(out[1], cast(best_index, F64)),
    )
    function = form_arg_reductions(Function("f", PARAMS, body))
    assert get_loop_kinds(assert_matches_serial(function, special_values=[9.0, np.nan])) >= {PARALLEL, VECTOR}


@pytest.mark.parametrize(("source", "independent"), [(i, True), (i - 1, False), (ZERO, False)])
def test_unannotated_while_loops_are_threaded_only_if_independent(source, independent):
    steps = (Assign(t, op("abs", x[source])), While(op("lt", t, 40.0), (build_update(t, t),)), Assign(x[i], t + 1))
    function = Function("f", PARAMS, (build_loop(i, n, *steps, kind=LoopKind.SERIAL, start=const(1)),))
    assert (DYNAMIC in get_loop_kinds(assert_matches_serial(function))) == independent


@pytest.mark.parametrize(("stop", "independent"), [(const(9), True), (m, False)])
def test_a_counter_that_is_read_after_a_break_is_private_if_the_loop_runs(stop, independent):
    steps = (build_update(t, t), If(op("lt", 9.0, t), (Assign(count, k), Break())), Assign(count, k))
    row = (Assign(t, x[i]), build_loop(k, stop, *steps, kind=LoopKind.SERIAL), Assign(x[i], cast(count, F64)))
    function = Function("f", PARAMS, (Assign(count, ZERO), build_loop(i, n, *row, kind=LoopKind.SERIAL)))
    assert (VECTOR in get_loop_kinds(assert_matches_serial(function))) == independent
