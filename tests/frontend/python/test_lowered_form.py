"""The structure of the lowered IR, which limits scheduling, and its guards, which limit the reuse of a variant."""

import numpy as np
import pytest
from support.lowering import count_statements_of_type, create_kernel_from_source, lower_and_verify, wrap_in_function

from polyopt import ir
from polyopt.frontend import python
from polyopt.frontend.python import signature
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.reductions import match_reduction_update
from polyopt.ir.traversal import collect_nodes, get_operands, walk_statements


def create_square_matrix(n):
    return np.ones((n, n))


def get_operation_names(function):
    return {
        node.name
        for stmt in walk_statements(function.body)
        for node in collect_nodes(*get_operands(stmt))
        if isinstance(node, ir.Op)
    }


def accepts_size(function, size):
    """Return whether the guards of `function` hold with every extent and integer argument set to `size`."""
    return all(evaluate_expr(guard, dict.fromkeys(function.hints, size)) for guard in function.guards)


AFFINE = [
    "for p in range(len(A)):\n for r in range(p + 1, len(A)):\n  A[r, p] -= A[p, :p] @ A[:p, r] + A[p + 1, r - 1]",
    "for t in range(n):\n B[1:-1, 1:-1] = A[2:, 1:-1] + A[:-2, 1:-1] + A[1:-1, 2:]\n A, B = B, A",
    "for p in range(n):\n for r in range(n):\n  if p - r >= 0:\n   A[p, r] = B[p - r, (r + 1) % n]",
    "for t in range(n):\n A = np.roll(A, 1, 0) + np.pad(A, 1)[2:, :-2] + B\nA",
    "total = 0\nfor p in range(n):\n for r in range(n):\n  total += p * r\n  if A[p, r] > 0:\n   total += 1\ntotal",
    "A[A > 0] += B[A > 0]\nA[B < 1].mean()",
]


@pytest.mark.parametrize("text", AFFINE)
def test_small_call_lowers_to_affine_code_valid_for_large_sizes(text):
    source = wrap_in_function(text)
    args = [
        5 if name == "n" else create_square_matrix(5) for name in ("A", "B", "n") if name in source.splitlines()[0][10:]
    ]
    function = lower_and_verify(source, *args).function
    assert (
        count_statements_of_type(function, ir.Check)
        == count_statements_of_type(function, ir.Bind)
        == count_statements_of_type(function, ir.While)
        == 0
    )
    assert accepts_size(function, 5) and accepts_size(function, 4000)
    divisors = [
        n.args[1]
        for s in walk_statements(function.body)
        for n in collect_nodes(*get_operands(s))
        if getattr(n, "name", "") == "mod"
    ]
    assert all(isinstance(divisor, ir.Const) for divisor in divisors)


def test_sizes_are_merged_only_where_they_must_be_equal():
    a, b = lower_and_verify(
        "def f(a, b): return a @ b", create_square_matrix(4), create_square_matrix(4)
    ).function.params
    assert a.shape[1] is b.shape[0]
    assert len({*a.shape, *b.shape}) == 3


def test_parameter_strides_follow_the_argument_layout():
    def lower_parameter(array):
        return lower_and_verify("def f(a): return a.sum()", array).function.params[0]

    fortran, sliced = lower_parameter(np.ones((5, 6), order="F")), lower_parameter(np.ones((5, 9))[:, :6])
    assert fortran.strides == (ir.ONE, fortran.shape[0])
    assert isinstance(sliced.strides[0], ir.Var) and sliced.strides[1] is ir.ONE
    assert lower_parameter(np.ones((100, 3))).shape[1] is ir.const(3)


def test_temporary_is_allocated_only_for_an_actual_overlap():
    def count_temporaries(text):
        return count_statements_of_type(
            lower_and_verify(f"def f(a): {text}", create_square_matrix(6)).function, ir.Alloc
        )

    assert count_temporaries("a[1:] = a[:-1] * 2") == count_temporaries("a += a.T") == 1
    assert (
        count_temporaries("a[0] = a[-1] + a[1]")
        == count_temporaries("a *= a + 1")
        == count_temporaries("a[:, ::2] = a[:, 1::2]")
        == 0
    )


def test_a_loop_accumulates_in_one_variable():
    text = "def f(a):\n s = 0\n for row in a:\n  for e in row:\n   if e < 0:\n    continue\n   s += e\n return s"
    function = lower_and_verify(text, create_square_matrix(4)).function
    assigns = [
        stmt for stmt in walk_statements(function.body) if isinstance(stmt, ir.Assign) and stmt.target.name[0] == "s"
    ]
    assert len(assigns) == 2 and match_reduction_update(assigns[1]).operator == "add"


def test_rebinding_reuses_buffers():
    pointwise = lower_and_verify("def f(n):\n u = np.ones(n)\n for _ in range(n): u = u * 0.5\n return u", 9).function
    assert count_statements_of_type(pointwise, ir.Alloc) == 1
    stencil = lower_and_verify(
        "def f(n):\n u = np.ones(n)\n for _ in range(n): u = u + u[::-1]\n return u + 1", 9
    ).function
    assert count_statements_of_type(stencil, ir.Bind) == 0
    assert all(stmt in stencil.body for stmt in walk_statements(stencil.body) if isinstance(stmt, ir.Alloc))


def test_a_branch_reuses_the_buffer_that_it_rebinds():
    text = "def f(a):\n best = a[0].copy()\n for row in a:\n  if row[0] < best[0]: best = row * 2\n return best"
    assert count_statements_of_type(lower_and_verify(text, create_square_matrix(5)).function, ir.Bind) == 0


def test_rows_of_a_sparse_matrix_are_checked_once():
    text = "def f(ptr, a):\n for i in range(len(ptr) - 1):\n  for k in range(ptr[i], ptr[i + 1]): a[k] += i"
    (branch,) = (
        s
        for s in walk_statements(lower_and_verify(text, np.arange(4), np.ones(5)).function.body)
        if isinstance(s, ir.If)
    )
    assert [sum(isinstance(s, ir.Check) for s in walk_statements(arm)) for arm in (branch.then, branch.otherwise)] == [
        0,
        1,
    ]


def test_failing_call_gets_a_separate_variant():
    function = lower_and_verify("def f(a, n):\n for i in range(n): a[i] = 0", np.ones(4), 9).function
    assert count_statements_of_type(function, ir.Check) == 1 and not accepts_size(function, 9)


def test_einsum_multiplies_the_cheap_pair_first():
    function = lower_and_verify(
        "def f(a, b, v): return np.einsum('ij,jk,k', a, b, v)",
        create_square_matrix(9),
        create_square_matrix(9),
        np.ones(9),
    ).function
    assert all(len(stmt.buffer.shape) == 1 for stmt in function.body if isinstance(stmt, ir.Alloc))


def test_general_variant_guards_only_integer_magnitude_and_memory_order():
    text = "def f(a, b, k):\n a[k:] += b[:-k] * a[0, k]\n return a.max(0)"
    function = lower_and_verify(text, create_square_matrix(6), create_square_matrix(6), 2, general=True).function
    assert function.overlapping
    assert all(str(2**48) in repr(guard) or "abs(" in repr(guard) for guard in function.guards)


def test_globals_and_arguments_are_recorded_as_inputs():
    func = create_kernel_from_source(
        "GAIN = 2\nTABLE = np.ones(3)\ndef f(a, mode): return a * GAIN + TABLE.sum()"
    ).py_func
    inputs = {path[-1].key: expected for path, expected in lower_and_verify(func, np.ones(4), "fast").inputs.items()}
    assert inputs["GAIN"].value == 2 and inputs["mode"].value == "fast"
    assert inputs["TABLE"] == inputs["a"] == signature.ExpectedArray(np.dtype(float), None)


def test_type_strings_define_parameter_types_and_shapes():
    func = create_kernel_from_source(
        "def f(steps, a, b, scale=2.0):\n for _ in range(steps): a[1:-1] = b[2:, 0] * scale"
    ).py_func
    function = python.lower_for_types(func, ["i64", "f32[N]", " float32[ N, 3 ]"]).function
    steps, a, b, scale = function.params
    assert (steps.type, a.type, scale.type) == (ir.INT, ir.F32, ir.F64)
    assert a.shape[0] is b.shape[0] and a.shape[0].name == "N" and b.shape[1] is ir.const(3)
    assert count_statements_of_type(function, ir.Check) == 0 and not get_operation_names(function) & {
        "min",
        "max",
        "select",
    }


@pytest.mark.parametrize(
    ("types", "error", "pattern"),
    [
        (["f64[N"], ValueError, "write an array as"),
        (["double[N]"], ValueError, "unknown element type 'double'"),
        (["f64[N,]"], ValueError, "invalid axis ''"),
        (["f64[N+1]"], ValueError, "invalid axis 'N\\+1'"),
        (["f64", "f64"], TypeError, "one type for each parameter"),
    ],
)
def test_invalid_type_strings_are_rejected(types, error, pattern):
    with pytest.raises(error, match=pattern):
        python.lower_for_types(create_kernel_from_source("def f(a): return a").py_func, types)
