"""A vectorized loop produces bit-identical results to the same loop executed serially."""

import ctypes
import mmap
import platform
import random
from dataclasses import replace

import numpy as np
import pytest
from support.standalone import COMPILERS, StandaloneLibrary

from polyopt.backend.cpu.vectorize.inner_loops import vectorize_inner_loops
from polyopt.ir import (
    BOOL,
    F32,
    F64,
    I8,
    I32,
    I64,
    INT,
    U16,
    U32,
    ZERO,
    Assign,
    For,
    Function,
    If,
    LoopKind,
    Var,
    cast,
    const,
    make_buffer,
    op,
)
from polyopt.target.cpu import Machine

TYPES = (F32, F64, I32, I64, U32, I8, U16)
TARGETS = ["native", "haswell", "x86-64"] if platform.machine() == "x86_64" else ["native"]
n, i = Var("n", INT), Var("i", INT)
INPUTS = {type_: make_buffer(f"in_{type_}", type_, (n,)) for type_ in TYPES}
FLOAT_OPERATIONS = [
    "add",
    "sub",
    "mul",
    "min",
    "max",
    "maximum",
    "fmin",
    "neg",
    "abs",
    "floor",
    "rint",
    "round",
    "copysign",
]
FLOAT_OPERATIONS += ["exp", "tanh", "mod", "floordiv"]
INTEGER_OPERATIONS = ["add", "sub", "mul", "min", "max", "and", "xor", "not", "neg", "abs"]
UNARY_OPERATIONS = ("neg", "abs", "floor", "rint", "round", "not")


class LoopBodyGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.scalars = {}

    def generate_value(self, type_, depth):
        choice = self.random.choice
        match choice(["leaf"] if depth == 0 else ["op", "op", "op", "cast", "select", "neighbor", "gather", "scalar"]):
            case "op":
                name = choice(FLOAT_OPERATIONS if type_.is_float else INTEGER_OPERATIONS)
                if name in ("exp", "tanh"):
                    return op(name, INPUTS[type_][i])
                if name in ("mod", "floordiv"):
                    return op(name, INPUTS[type_][i], choice([1.5, -2.0, 2.0**-70]))
                return op(
                    name, *(self.generate_value(type_, depth - 1) for _ in range(1 if name in UNARY_OPERATIONS else 2))
                )
            case "cast":
                source = choice([self.generate_condition(depth - 1), i, *(INPUTS[other][i] for other in TYPES)])
                return cast(op("abs", source) if source.type.is_float else source, type_)
            case "select":
                return op(
                    "select",
                    self.generate_condition(depth - 1),
                    self.generate_value(type_, depth - 1),
                    self.generate_value(type_, depth - 1),
                )
            case "neighbor":
                in_bounds, index = choice(
                    [
                        (op("lt", i + 2, n), i + 2),
                        (op("le", 3, i), i - 3),
                        (op("eq", i, 70), const(70)),
                        *((op("lt", k * i, n), k * i) for k in (2, 3, 4, 5)),
                        (op("le", 0, i), n - 1 - i),
                    ]
                )
                return op("select", in_bounds, INPUTS[type_][index], const(1, type_))
            case "gather":
                index = cast(INPUTS[I32][i], INT)
                return op(
                    "select", op("and", op("le", 0, index), op("lt", index, n)), INPUTS[type_][index], const(3, type_)
                )
            case "scalar" if type_ in self.scalars:
                return self.scalars[type_]
        return choice([INPUTS[type_][i], INPUTS[type_][i], INPUTS[type_][0], const(2, type_)])

    def generate_condition(self, depth):
        if depth and self.random.random() < 0.4:
            return op(
                self.random.choice(["and", "or", "xor"]),
                self.generate_condition(depth - 1),
                op("not", self.generate_condition(0)),
            )
        type_ = self.random.choice(TYPES)
        if BOOL in self.scalars and self.random.random() < 0.3:
            return self.scalars[BOOL]
        return op(self.random.choice(["lt", "le", "eq", "ne"]), INPUTS[type_][i], self.generate_value(type_, depth) + 1)

    def generate_body(self, outputs):
        body = []
        for type_ in (BOOL, *self.random.sample(TYPES, 2)):
            var = Var(f"v_{type_}", type_)
            first, second = (
                self.generate_condition(1) if type_ == BOOL else self.generate_value(type_, 2) for _ in range(2)
            )
            body += [Assign(var, first), If(self.generate_condition(1), (Assign(var, second),))]
            self.scalars[type_] = var
        for out in outputs:
            position = self.random.choice([i, i, n - 1 - i])
            store = [Assign(out[position], self.generate_value(out.type, 3)) for _ in range(2)]
            body.append(If(self.generate_condition(1), (store[0],), (If(self.generate_condition(0), (store[1],)),)))
        return tuple(body)


def copy_before_guard_page(values):
    """Return a copy of `values` that ends immediately before an inaccessible page."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 2 * page), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), page, 0) == 0
    array = memory[page - values.nbytes : page].view(values.dtype)
    array[:] = values
    return array


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("target", TARGETS)
def test_random_vector_loops_match_serial_loops(target, compiler, seed=0):
    outputs = [make_buffer(f"out_{type_}", type_, (n,)) for type_ in TYPES]
    loop = For(
        i, ZERO, n, LoopBodyGenerator(f"{target} {compiler} {seed}").generate_body(outputs), kind=LoopKind.VECTOR
    )
    function = Function("f", (n, *INPUTS.values(), *outputs), (loop,))
    assert vectorize_inner_loops(function, Machine()) != function
    vectorized = StandaloneLibrary(function, compiler, [f"-march={target}"])
    serial = StandaloneLibrary(
        replace(function, body=(replace(loop, kind=LoopKind.SERIAL),)), flags=["-O0", "-w", f"-march={target}"]
    )
    rng = np.random.default_rng(seed)
    for size in (0, 1, 7, 16, 37, 100):
        inputs = [rng.integers(-6, 7, size) / (2 if type_.is_float else 1) for type_ in TYPES]
        arrays = [
            (x if t.is_float else x.astype(int)).astype(t.dtype) for x, t in zip(inputs * 2, TYPES * 2, strict=True)
        ]
        guarded = list(map(copy_before_guard_page, arrays))
        vectorized(size, *guarded)
        serial(size, *arrays)
        for actual, expected in zip(guarded, arrays, strict=True):
            assert actual.tobytes() == expected.tobytes(), (size, actual, expected)


def test_strided_copies_and_scatters_are_not_vectorized():
    a, index = INPUTS[F64], INPUTS[I64]
    for target in (a[2 * i], a[cast(index[i], INT)]):
        loop = For(i, ZERO, n, (Assign(target, a[i]),), kind=LoopKind.VECTOR)
        assert vectorize_inner_loops(Function("f", (n, a, index), (loop,)), Machine()).body == (loop,)


@pytest.mark.parametrize("kind", [LoopKind.SERIAL, LoopKind.VECTOR])
def test_conditional_interleaved_loads_are_correct(kind):
    pairs, padded = make_buffer("pairs", F64, (n, 2)), make_buffer("padded", F64, (n + 2, 2))
    in_bounds = op("and", op("le", 1, i), op("le", i, n))
    body = tuple(Assign(padded[i, k], op("select", in_bounds, pairs[i - 1, k], const(k, F64))) for k in (0, 1))
    function = Function("f", (n, pairs, padded), (For(i, ZERO, n + 2, body, kind=kind),))
    compiled = StandaloneLibrary(function, flags=["-O3", "-fno-trapping-math"])
    for size in (7, 40):
        data, result = np.arange(2.0 * size).reshape(size, 2), np.zeros((size + 2, 2))
        compiled(size, data, result)
        assert result.tolist() == [[0, 1], *data.tolist(), [0, 1]]


@pytest.mark.parametrize("carried", [False, True])
def test_conditional_interleaved_loads_indexed_by_scalar_are_correct(carried):
    pairs = make_buffer("pairs", F64, (2 * n,))
    padded = make_buffer("padded", F64, (n + 2, 2))
    position = Var("at", INT)
    in_bounds = op("and", op("le", 1, i), op("le", i, n))
    body = tuple(Assign(padded[i, k], op("select", in_bounds, pairs[position + k], const(k, F64))) for k in (0, 1))
    loop = For(i, ZERO, n + 2, (Assign(position, position + 2 if carried else 2 * i - 2), *body))
    compiled = StandaloneLibrary(
        Function("f", (n, pairs, padded), (Assign(position, const(-4)), loop)), flags=["-O3", "-fno-trapping-math"]
    )
    for size in (7, 40):
        data, result = np.arange(2.0 * size), np.zeros((size + 2, 2))
        compiled(size, data, result)
        assert result.ravel().tolist() == [0, 1, *data, 0, 1]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_strided_stores_do_not_modify_skipped_elements(compiler):
    outputs = [make_buffer(f"out{k}{type_}", type_, (n, k)) for k in (2, 3, 4, 5) for type_ in (F32, I64)]
    stores = tuple(Assign(out[i, 1], cast(i, out.type)) for out in outputs)
    function = Function("f", (n, *outputs), (For(i, ZERO, n, (If(op("ne", i % 4, 1), stores),), kind=LoopKind.VECTOR),))
    arrays = [np.full((37, out.shape[1].value), -1, out.type.dtype) for out in outputs]
    compiled = StandaloneLibrary(function, compiler)
    compiled(37, *arrays)
    assert "store_strided" in compiled.source
    for array in arrays:
        assert array[:, 1].tolist() == [-1 if row % 4 == 1 else row for row in range(37)]
        assert (np.delete(array, 1, axis=1) == -1).all()


def test_libm_is_called_on_vectors_under_a_condition():
    a = INPUTS[F64]
    branch = If(op("lt", a[i], 0.0), (Assign(a[i], op("sin", a[i])),))
    function = Function("f", (n, a), (For(i, ZERO, n, (branch,), kind=LoopKind.VECTOR),))
    compiled = StandaloneLibrary(function, machine=Machine(vector_math=frozenset(["sin"])))
    data = np.arange(-20.0, 17)
    expected = np.where(data < 0, np.sin(data), data)
    compiled(37, data)
    assert "po_sin_f64v" in compiled.source
    assert data.tolist() == pytest.approx(expected.tolist(), rel=1e-15)


def test_accesses_aliasing_within_an_iteration_keep_their_order():
    k, rows = Var("k", INT), make_buffer("rows", F64, (n, 6))
    body = tuple(Assign(rows[i, k + step], rows[i, k + step] - rows[i, 4 - k - step] - 1) for step in (0, 1))
    compiled = StandaloneLibrary(
        Function("f", (n, k, rows), (For(i, ZERO, n, body, kind=LoopKind.VECTOR),)), flags=["-O2"]
    )
    assert "PO_SIMD" not in compiled.source
    actual = np.arange(240.0).reshape(40, 6) ** 2
    expected = actual.copy()
    for column in (1, 2):
        expected[:, column] -= expected[:, 4 - column] + 1
    compiled(40, 1, actual)
    assert (actual == expected).all()


@pytest.mark.parametrize("type_", [F32, F64], ids=repr)
def test_interleaved_load_groups_stay_in_bounds(type_):
    cases = [(2, [0]), (2, [0, 1, 2]), (3, [0, 1, 2]), (4, [0, 3]), (3, [0, 4, 8])]
    inputs = [make_buffer(f"in{k}", type_, (n * step + 9,)) for k, (step, _) in enumerate(cases)]
    outputs = [make_buffer(f"out{k}", type_, (n,)) for k in range(len(cases))]
    loops = []
    for source, out, (step, offsets) in zip(inputs, outputs, cases, strict=True):
        total = sum((op("sqrt", source[i * step + k]) * (k + 1) for k in offsets), const(0, type_))
        loops.append(For(i, ZERO, n, (Assign(out[i], total),), kind=LoopKind.VECTOR))
    compiled = StandaloneLibrary(Function("f", (n, *inputs, *outputs), tuple(loops)), flags=["-O2"])
    assert "load_strided" in compiled.source
    for size in (32, 37):
        data = [np.arange((size - 1) * step + offsets[-1] + 1, dtype=type_.dtype) for step, offsets in cases]
        results = np.zeros((len(cases), size), type_.dtype)
        compiled(size, *(copy_before_guard_page(x * x) for x in data), *results)
        for x, result, (step, offsets) in zip(data, results, cases, strict=True):
            assert (result == sum(x[k::step][:size] * (k + 1) for k in offsets)).all()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_boolean_arrays_use_masked_stores_in_float_loops(compiler):
    a = INPUTS[F64]
    selected = make_buffer("selected", BOOL, (n,))
    flags = make_buffer("flags", BOOL, (n,))
    body = (If(selected[i], (Assign(flags[i], op("lt", a[i], 20.0)),)),)
    compiled = StandaloneLibrary(
        Function("f", (n, a, selected, flags), (For(i, ZERO, n, body, kind=LoopKind.VECTOR),)), compiler
    )
    bytes_, result = (np.arange(37, dtype=np.uint8) % 3), copy_before_guard_page(np.ones(37, bool))
    compiled(37, np.arange(37.0), copy_before_guard_page(bytes_).view(bool), result)
    assert "store_masked_u8v" in compiled.source
    assert result.view(np.uint8).tolist() == [k < 20 or k % 3 == 0 for k in range(37)]


@pytest.mark.parametrize("target", TARGETS)
def test_float64_int64_conversions_match_numpy(target):
    integer_buffer, float_buffer = INPUTS[I64], INPUTS[F64]
    body = (
        Assign(float_buffer[i], cast(integer_buffer[i], F64)),
        Assign(integer_buffer[i], cast(float_buffer[i] * const(0.75, F64), I64)),
    )
    loop = For(i, ZERO, n, body, kind=LoopKind.VECTOR)
    compiled = StandaloneLibrary(
        Function("f", (n, integer_buffer, float_buffer), (loop,)), flags=["-O2", f"-march={target}"]
    )
    sizes = [2**power + step for power in (1, 31, 32, 50, 51, 52, 53, 54, 62) for step in range(-2, 6)]
    inputs = np.array([*sizes, *(-size for size in sizes), -(2**63), 2**63 - 1, 0, 0])
    integers, doubles = inputs.copy(), np.empty(len(inputs))
    compiled(len(inputs), integers, doubles)
    assert doubles.tolist() == inputs.astype(float).tolist()
    assert integers.tolist() == (doubles * 0.75).astype(np.int64).tolist()
