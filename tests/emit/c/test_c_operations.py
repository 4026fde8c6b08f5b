"""For every operation and type, the generated C computes the value that `ir.ops` defines."""

import itertools
import platform

import numpy as np
import pytest
from support.standalone import COMPILERS, StandaloneLibrary

from polyopt.analysis.cost_model import is_math_call
from polyopt.backend.cpu.vectorize import vector_ops
from polyopt.ir import (
    BOOL,
    F32,
    F64,
    I8,
    I32,
    I64,
    INT,
    U16,
    U64,
    Assign,
    For,
    Function,
    Var,
    cast,
    const,
    make_buffer,
    op,
)
from polyopt.ir.evaluate import evaluate_operation
from polyopt.ir.ops import OPERATIONS, REDUCTION_OPERATORS
from polyopt.ir.types import ELEMENT_TYPES

COMMON_OPERATIONS = ["min", "max", "lt", "le", "eq", "ne", "add", "mul"]
NUMERIC_OPERATIONS = [*COMMON_OPERATIONS, "sub", "neg", "abs", "floordiv", "mod", "pow"]
BITWISE_OPERATIONS = ["and", "or", "xor", "not"]
INTEGER_OPERATIONS = [*NUMERIC_OPERATIONS, *BITWISE_OPERATIONS, "truncdiv", "truncmod", "shl", "shr"]
OVERFLOW_PREDICATES = ["add_overflows", "sub_overflows", "mul_overflows"]
FLOAT_PREDICATES = ["isnan", "isinf", "isfinite", "signbit"]
LIBM_OPERATIONS = [name for name, entry in OPERATIONS.items() if entry.is_libm and entry.evaluator]
FLOAT_OPERATIONS = [*NUMERIC_OPERATIONS, *FLOAT_PREDICATES, *LIBM_OPERATIONS, "div", "minimum", "maximum"]
UNSPECIFIED_ZERO_SIGN = ("minimum", "maximum", "fmin", "fmax")
n, i = Var("n", INT), Var("i", INT)


def get_operation_names(type_):
    if type_ == BOOL:
        return [*COMMON_OPERATIONS, *BITWISE_OPERATIONS]
    if type_.is_float:
        return FLOAT_OPERATIONS
    return INTEGER_OPERATIONS + OVERFLOW_PREDICATES if type_ == I64 else INTEGER_OPERATIONS


def get_samples(type_):
    if type_.is_float:
        below_half = np.nextafter(type_.dtype.type(0.5), type_.dtype.type(0))
        values = [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 0.1, 7, below_half, 2**23 + 1, -1e30, np.inf, -np.inf, np.nan, 300]
    else:
        low, high = type_.limits
        values = [0, 1, -1, 2, 3, -7, 8, 31, 32, 63, 64, 100, low, low + 1, high, high - 1]
    return [const(value, type_) for value in values]


def evaluate_reference(name, args, type_):
    try:
        return evaluate_operation(name, args, type_)
    except ValueError, OverflowError:
        return None


def assert_matches_reference(name, actual, args, type_):
    expected = evaluate_reference(name, args, type_)
    if expected is None:
        return
    if not type_.is_float:
        assert actual == expected.value, (name, args)
    elif is_math_call(name) and name not in ("fmod", "nextafter"):
        info = np.finfo(type_.dtype)
        assert actual == pytest.approx(expected.value, rel=8 * float(info.eps), abs=float(info.tiny), nan_ok=True), (
            name,
            args,
        )
    else:
        assert actual == expected.value or (np.isnan(actual) and np.isnan(expected.value)), (name, args)
        assert np.isnan(actual) or name in UNSPECIFIED_ZERO_SIGN or np.signbit(actual) == np.signbit(expected.value), (
            name,
            args,
        )


def check_operations(type_, build_operations, compiler, flags=(), vector=False):
    """Check the operations that `build_operations(a, b)` returns on each pair of samples of `type_`."""
    pairs = list(dict.fromkeys(itertools.product(get_samples(type_), repeat=2)))
    a, b = make_buffer("a", type_, (n,)), make_buffer("b", type_, (n,))
    get_element = (
        (lambda x: vector_ops.load_vector(x[i * vector_ops.get_lane_count(type_)])) if vector else (lambda x: x[i])
    )
    values = build_operations(get_element(a), get_element(b))
    stored = [op("select", v, const(1, get_element(a).type), 0) if vector and v.type.kind == "b" else v for v in values]
    outputs = [make_buffer(f"out.{k}", value.type.to_vector(False), (n,)) for k, value in enumerate(stored)]
    body = tuple(Assign(get_element(out), value) for out, value in zip(outputs, stored, strict=True))
    loop = For(i, const(0), n // vector_ops.get_lane_count(type_) if vector else n, body)
    size = 256 if vector else len(pairs)
    inputs = [np.resize(np.array([pair[side].value for pair in pairs], type_.dtype), size) for side in (0, 1)]
    results = [np.zeros(size, out.type.dtype) for out in outputs]
    StandaloneLibrary(Function("f", (n, a, b, *outputs), (loop,)), compiler, flags)(size, *inputs, *results)
    for value, result in zip(values, results, strict=True):
        seen = set()
        for (x, y), actual in zip(pairs, result.tolist(), strict=False):
            args = tuple({get_element(a): x, get_element(b): y}.get(arg, arg) for arg in value.args)
            if args not in seen:
                seen.add(args)
                assert_matches_reference(value.name, actual, args, value.type.to_vector(False))


def make_operation_builder(names):
    return lambda a, b: [op(name, *(a, b)[: OPERATIONS[name].arity]) for name in names]


UBSAN_FLAGS = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]


@pytest.mark.parametrize("type_", ELEMENT_TYPES, ids=repr)
def test_scalar_operations_match_reference(type_):
    def build_operations(a, b):
        by_constants = ("floordiv", "mod", "truncdiv", "truncmod", "shr", "shl", "mul") if type_.is_integer else ()
        if type_ == I64:
            by_constants += ("mul_overflows",)
        return [
            *make_operation_builder(get_operation_names(type_))(a, b),
            *(cast(a, other) for other in ELEMENT_TYPES if other != type_),
            *(op(name, a, constant) for name in by_constants for constant in (0, 1, 3, 4, -1, -4)),
        ]

    check_operations(type_, build_operations, "gcc", UBSAN_FLAGS)


@pytest.mark.parametrize("compiler", COMPILERS[1:])
@pytest.mark.parametrize("type_", [BOOL, I8, U16, I64, F32], ids=repr)
def test_scalar_operations_match_reference_under_clang(type_, compiler):
    check_operations(type_, make_operation_builder(get_operation_names(type_)), compiler)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("type_", "target"), [(F64, "native"), (F32, "native"), (I32, "native"), (F32, "baseline")])
def test_vector_operations_match_reference(type_, target, compiler):
    names = [
        *NUMERIC_OPERATIONS,
        *(["div", "minimum", "maximum", "sqrt", "isnan"] if type_.is_float else BITWISE_OPERATIONS),
    ]
    flags = ["-march=x86-64"] if target == "baseline" and platform.machine() == "x86_64" else []
    check_operations(type_, make_operation_builder(names), compiler, flags, vector=True)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_vector_reductions_and_fma_match_numpy(compiler):
    a, out = make_buffer("a", F64, (n,)), make_buffer("out", F64, (n,))
    names = [name for name in REDUCTION_OPERATORS if name not in BITWISE_OPERATIONS]
    first = vector_ops.attach_prefetch(vector_ops.load_vector(a[1]), a[10**9])
    body = (
        *(Assign(out[k], vector_ops.reduce_lanes(name, first)) for k, name in enumerate(names)),
        Assign(
            vector_ops.load_vector(out[8]),
            op("muladd", first, vector_ops.broadcast_scalar(a[0]), const(1, F64.to_vector())),
        ),
        Assign(out[7], cast(vector_ops.get_lane_count(F64), F64)),
    )
    x, result = np.array([2.0, 5, -3, 4, 9, 1, 7, 2, 6, 0]), np.zeros(16)
    StandaloneLibrary(Function("f", (n, a, out), body), compiler)(16, x, result)
    lanes = x[1 : 1 + int(result[7])]
    assert result[:6].tolist() == [lanes.sum(), lanes.prod(), lanes.min(), lanes.max(), lanes.min(), lanes.max()]
    assert result[8 : 8 + len(lanes)].tolist() == (lanes * 2 + 1).tolist()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_constants_keep_their_value_and_width(compiler):
    flag = Var("flag", BOOL)
    values = [*get_samples(I64), *get_samples(U64), *get_samples(F32), *get_samples(F64), const(5e-324, F64)]
    wide = op("select", flag, const(100_000), const(0)) * 100_000
    outputs = {type_: make_buffer(f"out{type_}", type_, (len(values) + 1,)) for type_ in (I64, U64, F32, F64)}
    body = [Assign(outputs[value.type][k], value) for k, value in enumerate(values)]
    body.append(Assign(outputs[I64][len(values)], cast(wide, I64)))
    arrays = {type_: np.zeros(len(values) + 1, type_.dtype) for type_ in outputs}
    StandaloneLibrary(Function("f", (flag, *outputs.values()), tuple(body)), compiler)(True, *arrays.values())
    assert [const(arrays[value.type][k], value.type) for k, value in enumerate(values)] == values
    assert arrays[I64][-1] == 10**10
