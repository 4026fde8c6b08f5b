"""Delinearization recovers multidimensional subscripts that address the same elements."""

import random

import numpy as np
import pytest

from polyopt.ir import F64, INT, ZERO, Assign, Bind, For, Function, Var, cast, make_buffer, op
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.traversal import walk_statements
from polyopt.ir.verifier import verify_function
from polyopt.transforms.delinearize import delinearize_accesses

i, j, k, m, n, ld, size, start = (Var(name, INT) for name in ("i", "j", "k", "m", "n", "ld", "size", "start"))
a = make_buffer("a", F64, (size,))
HINTS = {m: 5, n: 7, ld: 9, size: 2000, start: 3}


def build_nest(*subscripts, loops=((i, m), (j, n))):
    body = tuple(Assign(a[subscript], cast(ZERO + number, F64)) for number, subscript in enumerate(subscripts))
    for var, stop in reversed(loops):
        body = (For(var, ZERO, ZERO + stop, body),)
    return body


def delinearize_and_verify(body, hints=HINTS):
    function = delinearize_accesses(Function("f", (m, n, ld, start, a), body, hints=hints))
    verify_function(function)
    return function


def trace_stores(block, values, offsets):
    """Yield the buffer, subscripts and flat offset of each store in `block`, in execution order."""
    for stmt in block:
        match stmt:
            case Bind(view, _, offset):
                offsets[view] = evaluate_expr(offset, values)
            case For(var, first, stop, body):
                for value in range(evaluate_expr(first, values), evaluate_expr(stop, values)):
                    yield from trace_stores(body, values | {var: value}, offsets)
            case Assign(target):
                index, strides = (
                    [evaluate_expr(e, values) for e in axes] for axes in (target.index, target.buffer.strides)
                )
                yield target.buffer, index, offsets.get(target.buffer, 0) + int(np.dot(index, strides))


@pytest.mark.parametrize(
    ("flat", "expected", "shape"),
    [
        (i * ld + j, "i, j", "ld"),
        (j * ld + i, "j, i", "ld"),
        ((i + 1) * (n + 2) + j + 1, "i + 1, j + 1", "n + 2"),
        (i * n + n - 1 - j, "i, n - j - 1", "n"),
        (start + i * ld + j, "i, j", "ld"),
        ((i * n + j) * 2 + 1, "i, j, 1", "n, 2"),
        (i * 100 + j, "i, j", "100"),
    ],
)
@pytest.mark.covers_pass("delinearize")
def test_flat_subscript_is_split_into_axes(flat, expected, shape):
    (store,) = (
        stmt for stmt in walk_statements(delinearize_and_verify(build_nest(flat)).body) if isinstance(stmt, Assign)
    )
    assert ", ".join(map(repr, store.target.index)) == expected
    assert ", ".join(map(repr, store.target.buffer.shape[1:])) == shape


def test_rows_that_overlap_stay_flat():
    body = build_nest(i * ld + j)
    assert delinearize_and_verify(body, HINTS | {ld: 6}).body == body
    assert op("le", n, ld) in delinearize_and_verify(body).guards


@pytest.mark.parametrize("row", [ld, n + 2])
def test_diagonals_share_the_view(row):
    body = delinearize_and_verify(build_nest(i * row + j, j * row + j, (n - j) * row + j)).body
    targets = [stmt.target for stmt in walk_statements(body) if isinstance(stmt, Assign)]
    assert len({target.buffer for target in targets}) == 1
    assert [target.index for target in targets] == [(i, j), (j, j), (n - j, j)]


def test_constant_strides_are_recovered_everywhere_or_nowhere():
    body = (*build_nest(i * 100 + j), *build_nest(k, loops=[(k, 300)]))
    assert delinearize_and_verify(body) == Function("f", (m, n, ld, start, a), body, hints=HINTS)


def test_a_flat_loop_becomes_a_nest():
    function = delinearize_and_verify((*build_nest(i * n + j), *build_nest(k, loops=[(k, m * n)])))
    targets = [stmt.target for stmt in walk_statements(function.body) if isinstance(stmt, Assign)]
    assert targets[0].buffer is targets[1].buffer and all(isinstance(index, Var) for index in targets[1].index)


@pytest.mark.parametrize("seed", range(30))
def test_random_subscripts_address_the_same_elements(seed):
    """If the guards are true, the stores are unchanged and the inner subscripts are within their extents."""
    choose = random.Random(seed).choice
    row = choose([n, ld, n + 2, ld * 2, ZERO + 12])

    def generate_subscript():
        outer = choose([i, i + 1, m - i, i * 2, i * m + k, ZERO + 1])
        return outer * row + choose([j, j + 1, j - 1, n - 1 - j, j + k, ZERO]) + choose([0, 0, start])

    body = build_nest(generate_subscript(), generate_subscript(), loops=((i, m), (k, choose([2, m])), (j, n)))
    function = delinearize_and_verify(body)
    assert all(evaluate_expr(guard, HINTS) for guard in function.guards)
    for _ in range(6):
        values = {var: choose(range(-1, 5)) for var in (m, n, start)} | {ld: choose(range(-1, 9)), size: 2000}
        if all(evaluate_expr(guard, values) for guard in function.guards):
            actual_stores = list(trace_stores(function.body, values, {}))
            assert [flat for _, _, flat in actual_stores] == [flat for _, _, flat in trace_stores(body, values, {})]
            for view, index, _ in actual_stores:
                assert all(
                    0 <= x < evaluate_expr(size, values) for x, size in zip(index[1:], view.shape[1:], strict=True)
                )
