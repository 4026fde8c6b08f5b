"""Differential tests of statements, scopes and calls against the interpreter."""

import collections
import dataclasses
import itertools

import numpy as np
import programs
import pytest
from support import assert_matches_interpreter
from support.lowering import (
    SAMPLES,
    assert_lowering_matches,
    create_kernel_from_source,
    disable_optimizer,
    wrap_in_function,
)

import polyopt

PROGRAMS = {
    "a comprehension unpacks its items": """
        pairs = (n, x), (k,), ()
        [*pair for pair in pairs], sum(*pair for pair in pairs), max(*(e, -e) for e in (k, 1))
    """,
    "a chain of comparisons of NumPy numbers is a NumPy bool": """
        inside = -9 < v[0] < 9
        inside + inside, ~inside, (0 < n < 99) + (0 < n < 99)
    """,
    "a number becomes an array": """
        total = 0
        for row in A:
            total += row
        total
    """,
    "None until the first iteration": """
        previous = None
        for row in A:
            if previous is not None:
                row -= previous
            previous = row
        previous
    """,
    "an array widens in the first iteration": """
        state = f
        for _ in range(n):
            state = state + v
        state
    """,
    "a tuple is carried": """
        state = (0, 1.0, v)
        for e in w:
            state = (state[0] + 1, state[1] * e, state[2][::-1])
        state
    """,
    "an array grows": """
        found = np.zeros(0)
        for e in v:
            if e > -1:
                found = np.append(found, e)
        found
    """,
    "iterate until converged": """
        guess = w
        while True:
            better = (guess + w / guess) / 2
            if np.abs(better - guess).max() < 1e-9:
                break
            guess = better
        guess, better
    """,
    "converged at once": """
        guess = w
        while guess.sum() < 0:
            guess = np.roll(guess, 1) + 1
        guess
    """,
    "leapfrog": """
        old, now = v, w
        for _ in range(n + 2):
            old, now = now, np.roll(now, 1) - old
        old, now
    """,
    "the first iteration writes to the argument": """
        for _ in range(n):
            v[0] += 1
            v = v[::-1] * 2
        v
    """,
    "swaps inside a time loop": """
        now, spare = v.copy(), np.zeros(7)
        for t in range(n):
            for _ in range(t):
                spare[1:] = now[:-1] + t
                now, spare = spare, now
            now[0] = spare.sum()
        now, spare
    """,
    "which buffer is which": """
        now, spare = v, w
        for _ in range(n):
            spare[:] = now + 1
            now, spare = spare, now
        if now is not v:
            v[:] = now
        now
    """,
    "set only sometimes": """
        for e in v:
            if e < 0:
                last = e
        last
    """,
    "never set": """
        for e in w:
            if e < 0:
                last = e
        last
    """,
    "deleted": """
        t = v + 1
        del t
        t
    """,
    "a float that float32 cannot hold is kept": """
        best = 0.1
        for e in f:
            if e > 99:
                best = e
        float(best), best + v[0]
    """,
    "a sentinel that uint8 cannot hold is kept": """
        best = -1
        for e in b[:zero]:
            best = max(best, e)
        best
    """,
    "enumerate, zip and reversed": """
        for p, (e, row) in enumerate(zip(reversed(v), A), 10):
            row[p % 7] = e
        for p in reversed(range(1, 12, n)):
            u[p] = u[p - 1]
        for weight, row in zip((0.5, 2), B):
            row *= weight
        p
    """,
    "loops over tuples unroll": """
        total = 0
        for dx, array in ((1, v), (k, A), (0, i)):
            if dx == 0:
                break
            total = total + np.roll(array, dx).sum()
        else:
            total = -1
        total
    """,
    "a loop variable picks an array": """
        fields = (v, w, u)
        for p in range(n):
            fields[p][p] = p
        first, *rest = fields
        first, rest
    """,
    "steps from data": """
        for start in j:
            for p in range(start, 12, start + 1):
                u[p] += 1
            u[start :: start + 1] *= 2
            w[start :: i[start]] = 0
    """,
    "bounds from data": """
        total = 0.0
        for p in range(len(i) - 1):
            for r in range(i[p], i[p + 1]):
                total += v[r] * u[r + 1]
        total
    """,
    "periodic neighbors": """
        for p in range(len(v)):
            w[p] = v[(p + 1) % len(v)] + v[(p - 1) % len(v)] + v[p - 1] + v[(3 * p) % len(v)]
    """,
    "nested functions see the latest values": """
        scale = 1
        def scaled(e, by=x):
            return e * scale * by
        double = lambda e: 2 * scaled(e)
        for p in range(n):
            scale += p
            v[p] = double(v[p])
        scaled(w, by=k)
    """,
    "operands are read before a later call writes": """
        def clear(array):
            array[:] = 0
            return 1
        (v + 1) * clear(v), w[0] + clear(w), (u[1:], u * 2, clear(u))
    """,
    "helpers return early from nested loops": """
        def find(grid, level):
            for r in range(grid.shape[0]):
                for col in range(grid.shape[1]):
                    if grid[r, col] > level:
                        return r, grid[r, :col]
            return -1, grid[0]
        find(A, x - 1), find(A, 99)
    """,
    "the walrus": """
        total = 0
        while (total := total + 2) < 9:
            v[total % 7] = total + (total := total + 1)
        total
    """,
    "a named selection is a snapshot": """
        picked = v[m]
        v[:] = 0
        m[:] = False
        picked.sum(), len(picked)
    """,
    "a named selection is an array": """
        picked = v[m]
        alias = picked
        alias[0] = 5
        picked
    """,
    "a mask changes between two uses": """
        picked = v[m]
        m[:] = m[::-1]
        w[m] = picked
    """,
    "silenced warnings": """
        import math as maths
        with np.errstate(divide="ignore"):
            t = 1 / odd
        t, maths.tau
    """,
    "messages": """
        assert v.shape == w.shape, "shapes {differ}"
        if n > 2:
            raise KeyError(f"{n} is above {x:.1f} for {A.shape}")
    """,
    "an argument decides the rank": """
        if n > 2:
            t = A
        else:
            t = v
        t.sum(0)
    """,
    "an argument skips what cannot be compiled": """
        if n < 0:
            print(v)
        v + 1
    """,
    "data picks an array": """
        t = v if w[0] > 1 else u[::2]
        t[0] = 9
        t
    """,
    "reshapes that depend on the iteration": """
        for p in range(1, 8):
            flat = A[:, :p].reshape(-1)
            flat[0] += p
            u[p] = flat.sum()
        for p in np.array([1, 2, 3, 6, 9, 18]):
            S[::2].reshape(p, -1)[-1, ::2] += p
    """,
    "a list is built in a short loop": """
        powers = [w]
        for _ in range(5):
            powers.append(powers[-1] * w)
        np.stack(powers)
    """,
    "loops over products": """
        total = 0
        for p, r in np.ndindex(A.shape):
            if r > p:
                continue
            total += A[p, r]
        for pair in itertools.product(range(n), (-1, 1)):
            v[pair[0]] += pair[1] * total
        pair, p
    """,
    "the best so far is copied": """
        best, lowest, state = v.copy(), np.inf, w + 1
        for e in u:
            state = state[::-1] * e + 1
            if state.sum() < lowest:
                best, lowest = state.copy(), state.sum()
            state = -state if e > 0 else state / 2
        best, state
    """,
    "an array outlives two kinds of jump": """
        for p in (0, 1, 2):
            if w[p] > 9:
                break
            t = v * w[p]
            if w[p] > 1:
                continue
            t[0] = p
        t
    """,
    "slices from data are broadcast": """
        for p in j:
            u[p : p + 4] += v[p:][:4] if p < 4 else v[p + 2 :]
    """,
    "a break in an else belongs to the outer loop": """
        found = 0
        for row in A:
            for e in row:
                if e < -1:
                    break
            else:
                found = row.sum()
                break
        found
    """,
    "closures keep what they captured": """
        def scaling(by):
            return lambda e: e * by
        state = v + 1
        first, total = lambda start=state: start, (w * 2).sum
        w[:] = 0
        for _ in range(n):
            state = scaling(x)(state)
        state, first(), total()
    """,
    "counters": """
        count, total, bits = 0, 0, 1
        for p in range(len(i)):
            count += i[p] > 0
            total += p * p * int(i[p])
            bits = (bits << 5 ^ p) % 1_000_003
        count, total, bits
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_the_interpreter(name):
    assert_lowering_matches(wrap_in_function(PROGRAMS[name]), namespace={"itertools": itertools})


@pytest.mark.parametrize("seed", range(16))
def test_random_program_matches_the_interpreter(seed):
    assert_lowering_matches(programs.generate_program(seed), *programs.generate_arguments(seed)[::2])


def test_exceptions_keep_their_messages():
    (error,) = assert_lowering_matches(wrap_in_function(PROGRAMS["messages"]))
    assert error.args == ("3 is above 1.8 for (5, 7)",)
    (error,) = assert_lowering_matches(wrap_in_function("assert n < 0, 'a {brace}'"))
    assert error.args == ("a {brace}",)


@pytest.mark.parametrize(
    "text", ["big + big", "big * n", "n**50", "n << 62", "-big * 2 // -1", "int(x * 1e19)", "int(q[3])"]
)
def test_python_integers_raise_rather_than_wrap(text):
    kernel = create_kernel_from_source(wrap_in_function(text))
    with disable_optimizer(), pytest.raises(OverflowError):
        kernel(*(SAMPLES[name] for name in kernel.py_func.__code__.co_varnames))


Grid = collections.namedtuple("Grid", "cells spacing")


@dataclasses.dataclass
class Model:
    weights: np.ndarray
    layers: int

    def apply(self, x):
        for _ in range(self.layers):
            x = np.tanh(self.weights @ x)
        return x


def test_objects_are_read_through_their_fields():
    def run(model, grid, options, window):
        return model.apply(grid.cells[window]) * grid.spacing + options["shift"]

    kernel = polyopt.jit(run, allow_python=False)
    with disable_optimizer():
        for layers, spacing in ((2, 0.5), (3, 2.0), (0, 1.0)):
            model, grid = Model(SAMPLES["S"], layers), Grid(SAMPLES["u"], spacing)
            args = model, grid, {"shift": layers + 0.5}, slice(layers, layers + 6)
            np.testing.assert_allclose(kernel(*args), run(*args))


def test_functions_and_kernels_are_inlined():
    @polyopt.jit
    def halve(a, *rest, by=2):
        return a / by + sum(rest)

    def run(a, function, kind):
        return function(halve(a, *(1, 2))).astype(kind)

    kernel = polyopt.jit(run, allow_python=False)
    with disable_optimizer():
        for function, kind in ((np.sin, "f4"), (np.cos, np.float64), (lambda a: -a, int)):
            np.testing.assert_allclose(kernel(SAMPLES["v"], function, kind), run(SAMPLES["v"], function, kind), 1e-6)


def to_unaligned(array):
    shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


def to_read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize("convert", [to_unaligned, to_read_only])
@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(3):\n  b[1:] = a[:-1]\n  a, b = b, a\n return a",
        "for _ in range(3):\n  a = a[::-1] + b\n return a",
        "return a.ravel()[3:] + a.reshape(7, 5).sum() + np.cumsum(a)[3:]",
    ],
    ids=["swap", "rebind", "reshape"],
)
def test_unaligned_and_read_only_arrays_match_the_interpreter(convert, body):
    assert_lowering_matches(f"def f(a, b):\n {body}", (convert(SAMPLES["A"]), SAMPLES["F"]))


def test_data_chooses_between_a_read_only_and_a_new_array():
    text = "def f(a):\n b = a if a[0] > 0 else -a\n return b.cumsum()"
    assert_lowering_matches(text, (to_read_only(SAMPLES["w"]),), (to_read_only(-SAMPLES["w"]),))


def test_prange_is_range():
    numba = pytest.importorskip("numba")
    assert_lowering_matches(wrap_in_function("for p in numba.prange(n): v[p] = p"), namespace={"numba": numba})


def test_long_function_compiles():
    body = "".join(f"\n    assert a[0] < {k + 9}\n    a[0] = same(a[0])" for k in range(400))
    with disable_optimizer():
        assert_matches_interpreter(create_kernel_from_source(f"def same(e): return e\ndef long(a):{body}"), np.ones(1))


def test_sentinel_identity_and_frozendict_lookup_compile():
    missing, same_name_sentinel = sentinel("MISSING"), sentinel("MISSING")
    text = "def f(a, scale=MISSING): return a * SETTINGS['scale'] if scale is MISSING else a"
    calls = [(np.ones(1), *scale) for scale in ((), (same_name_sentinel,), (2.0,), (None,), (missing,))]
    results = assert_lowering_matches(text, *calls, namespace={"MISSING": missing, "SETTINGS": frozendict(scale=3)})
    assert [result[0] for result in results] == [3, 1, 1, 1, 3]
