"""Operations on a variable with a path-dependent number type follow the semantics of its run-time type."""

import textwrap
import warnings

import numpy as np
import pytest
from mixed_programs import generate_calls, generate_program
from support import assert_matches_interpreter
from support.lowering import (
    assert_lowering_matches,
    count_statements_of_type,
    create_kernel_from_source,
    disable_optimizer,
    lower_and_verify,
)

import polyopt
from polyopt import ir
from polyopt.driver import pipelines
from polyopt.driver.target import Target
from polyopt.ir.traversal import walk_statements
from polyopt.toolchain import compile_c


def make_function(body, parameters="a"):
    return f"def kernel({parameters}):\n{textwrap.indent(textwrap.dedent(body), '    ')}"


def get_outcome(func, args):
    try:
        with warnings.catch_warnings(action="ignore"):
            return [np.asarray(value).item() for value in func(*args)]
    except (ArithmeticError, TypeError, ValueError) as error:
        return error


def compare_random_program(seed):
    source = generate_program(seed)
    kernel = polyopt.from_source(source, allow_python=False, math="strict")
    for args in generate_calls(seed):
        expected, actual = get_outcome(kernel.py_func, args), get_outcome(kernel, args)
        if isinstance(actual, OverflowError) and "overflowed 64 bits" in str(actual):
            continue
        context = f"{source}\n{args}\nexpected {expected!r}, got {actual!r}"
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            assert isinstance(actual, type(expected)), context
        else:
            assert all(x == y or (x != x and y != y) for x, y in zip(actual, expected, strict=True)), context


@pytest.mark.parametrize("seed", range(24))
def test_random_program_matches_the_interpreter(seed):
    with disable_optimizer():
        compare_random_program(seed)


@pytest.mark.parametrize("seed", range(24, 30))
def test_optimized_random_program_matches_the_interpreter(seed):
    compare_random_program(seed)


@pytest.mark.parametrize(
    "expression",
    [
        "x * 2", "-x", "x << 1", "x ** 2", "7 // (x - x)", "7 % (x - x)", "~x", "x + 200", "min(x, 300) * 2",
        "max(x, a[1]) + x", "(x or 1) * 2", "(x and 200) + x", "(1, x)[a[1] % 2] * 2", "sum((x, x))",
        "isinstance(x, int)", "x.real + x", "np.add(x, x)", "(a + x)[2]", "a[:x][0]", "(0 < x < 300) + (x > 0)",
        "np.array([x, x]).itemsize", "np.zeros(x).size", "x in (128, 3)", "math.sqrt(x)", "round(x / 3)",
    ],
)  # fmt: skip
def test_union_of_python_int_and_uint8_matches_the_interpreter(expression):
    body = f"first = a[0]\nx = first if first > 0 else 128\nreturn float({expression})"
    assert_lowering_matches(
        make_function(body), *((np.array([first, 5, 130], np.uint8),) for first in (0, 200)), exact=True
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_an_accumulator_that_is_still_a_python_float_raises(dtype):
    body = """
        total, count = 0.0, 0
        for value in a:
            if value > threshold:
                total += value
                count += 1
        return total / count
    """
    kernel = create_kernel_from_source(make_function(body, "a, threshold"))
    assert assert_matches_interpreter(kernel, np.arange(9, dtype=dtype), 2) == 5.5
    assert isinstance(assert_matches_interpreter(kernel, np.arange(9, dtype=dtype), 9), ZeroDivisionError)


@pytest.mark.parametrize("total", ["sum(a)", "sum(x for x in a)"])
def test_empty_sum_is_a_python_int(total):
    results = assert_lowering_matches(make_function(f"return {total} / len(a)"), (np.ones(3),), (np.ones(0),))
    assert isinstance(results[1], ZeroDivisionError)


def test_the_type_decides_the_dtype_of_an_array():
    body = "first = a[0]\nscale = first if first > 0 else 2.0\nreturn a.astype(np.float32) * scale"
    results = assert_lowering_matches(make_function(body), (np.array([0.1, 1]),), (np.array([-0.1, 1]),))
    assert [result.dtype for result in results] == [np.float64, np.float32]


def test_a_store_checks_only_the_python_int():
    body = "out = np.zeros(1, np.uint8)\nout[0] = a[0] if a[0] > 0 else 300\nreturn out"
    results = assert_lowering_matches(make_function(body), (np.array([300]),), (np.array([0]),))
    assert results[0][0] == 44
    assert isinstance(results[1], OverflowError)


@pytest.mark.parametrize("update", ["best = min(best, x)", "if x < best: best = x"])
def test_an_integer_is_not_rounded_to_fit_a_float_variable(update):
    kernel = create_kernel_from_source(make_function(f"best = np.inf\nfor x in a:\n  {update}\nreturn best"))
    assert int(kernel(np.array([2**53 + 3, 2**53 + 1, 2**60]))) == 2**53 + 1
    assert kernel(np.zeros(0, np.int64)) == np.inf


def test_outlined_function_returns_the_exact_type_to_the_interpreter():
    def get_type_name(a):
        total = 0.0
        for value in a:
            if value > 0:
                total += value
        return f"{type(total).__name__}"

    kernel = polyopt.jit(get_type_name)
    assert [kernel(sign * np.ones(3)) for sign in (1, -1)] == ["float64", "float"]


@pytest.mark.parametrize("allow_python", [True, False])
@pytest.mark.parametrize("effect", ["pass", "a[2] += 1"])
@pytest.mark.parametrize("power", ["float(a[0]) ** 0.5", "2 ** int(a[0])"])
def test_the_type_of_a_power_follows_the_data(power, effect, allow_python):
    kernel = polyopt.from_source(make_function(f"{effect}\nreturn {power}"), allow_python=allow_python)
    for first in (4.0, -4.0):
        assert_matches_interpreter(kernel, np.array([first, 0, 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize(
    "body",
    [
        "total = 0.0\nfor x in a: total += x\nreturn total / len(a)",
        "total = 0\nfor x in a:\n  if x > 0: total += x * x\nreturn total",
        "best = 0\nfor x in a: best = max(best, x)\nreturn best",
        "best = 0\nfor i in range(1, len(a)):\n  a[i] = h = max(0, a[i - 1] - 1)\n  if h > best: best = h\nreturn best",
        "a[0] = 1\nfor i in range(1, len(a)): a[i] *= max(a[0], 1)",
    ],
)
def test_types_that_behave_alike_need_no_tag(body, dtype):
    function = lower_and_verify(make_function(body), np.ones(8, dtype)).function
    assigned = [stmt.target for stmt in walk_statements(function.body) if isinstance(stmt, ir.Assign)]
    assert not [target for target in assigned if target.type == ir.BOOL]
    assert (count_statements_of_type(function, ir.For), count_statements_of_type(function, ir.Check)) == (1, 0)


@pytest.mark.parametrize(
    "update", ["if x > 0: best += x", "best = max(best, abs(x))", "if abs(x) > best: best = abs(x)"]
)
def test_a_tag_that_is_read_after_the_loop_is_a_parallel_reduction(update):
    source = make_function(f"best = 0.0\nfor x in a:\n  {update}\nreturn 1.0 / best")
    function = pipelines.optimize_function(
        lower_and_verify(source, np.ones(8)).function,
        Target(compile_c.get_host_machine()),
        stop="vectorize_inner_loops",
    )
    kinds = {stmt.kind for stmt in walk_statements(function.body) if isinstance(stmt, ir.For)}
    assert {ir.LoopKind.PARALLEL, ir.LoopKind.VECTOR} <= kinds
    kernel, values = create_kernel_from_source(source), np.zeros(300_001)
    with pytest.raises(ZeroDivisionError):
        kernel(values)
    values[200_000] = 4
    assert kernel(values) == 0.25


_CARRIED_BODIES = {
    "while": "x, i = 0.1, 0\nwhile x < 300 and i < len(a):\n  x = x * 3 + a[i]\n  i += 1\nreturn x * 2",
    "tuple": "p = (0, 0.1)\nfor x in a:\n  if x > 1: p = (p[0] + x, p[0] * 100)\nreturn p[0] * 100, float(p[1] * 3)",
    "unbound": "for x in a:\n  if x > 0: y = x if x > 1 else 200\nreturn float(y * 2)",
    "swapped": "x, y = 200, a[0]\nfor _ in a: x, y = y + 100, x * 2\nreturn x, y",
    "rotation": "u, v, x = a.copy(), a.copy(), 90\nfor e in a:\n  v[:] = u[::-1]\n  u, v = v, u\n"
    "  x = x * 2 if e < 2 else e\nreturn x * 2, u",
    "early return": "def find():\n  for x in a:\n    if x > 1: return x\n  return 200\nreturn float(find() * 2)",
    "else": "x = 200\nfor e in a:\n  if e > 1:\n    x = e\n    break\nelse:\n  x += 1\nreturn x * 2",
    "complex": "x = 0\nfor e in a:\n  if e > 1: x += e * 1j\nreturn 1 / (x + 0.5), x.imag",
    "message": "x = a[1] if a[1] > 1 else 0.5\nassert x > 1, f'{x!r}'",
    "power": "return sum(2 ** (i - 2) * a[i] for i in range(len(a)))",
    "library": "m = max(a[1], 1)\nreturn np.clip(a, 0, m), np.where(a > m, m, a), np.maximum(a, m), np.full(2, m)",
}


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("name", _CARRIED_BODIES)
def test_control_flow_preserves_the_type(name, dtype):
    calls = [(np.array(values, dtype),) for values in ([1, 130, 1, 0, 1], [1, 0, 1, 1, 1], [0] * 4, [3, 2, 200])]
    assert_lowering_matches(make_function(_CARRIED_BODIES[name]), *calls)


@pytest.mark.parametrize(
    "statement",
    [
        "return np.array([max(a[0], 0), a[1]])", "return np.append(a, max(a.min(), 0))", "a.fill(max(a[0], 0))",
        "return np.arange(max(int(a[1]), 1, np.int32(a[0])))", "return math.gcd(max(np.int32(a[0]), 4), 6)",
        "return round(max(a[0], 0.125), 2)",
    ],
)  # fmt: skip
def test_a_library_call_is_split_by_the_type_of_an_argument(statement):
    assert_lowering_matches(make_function(statement), *((np.array([first, 2.0]),) for first in (-3.0, 3.0)))
