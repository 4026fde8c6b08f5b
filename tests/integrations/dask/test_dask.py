import contextlib
import random

import dask.array as da
import numpy as np
import pytest
from support import assert_same_value, run_script

import polyopt
from polyopt.frontend import python
from polyopt.integrations.dask.halo import compute_halo
from polyopt.integrations.dask.task_graph import apply_blockwise


def laplace(a):
    out = a.copy()
    out[1:-1, 1:-1] = a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] - 4 * a[1:-1, 1:-1]
    return out


def shrinking(a):
    return (a[2:, 1:] - a[:-2, :-1]).T.copy()


def time_steps(a):
    u, v = a.copy(), a.copy()
    for _ in range(3):
        v[1:-1] = (u[:-2] + u[2:]) / 2
        v[0] = u[1]
        u, v = v, u
    return u


def clamped(a):
    n, m = a.shape
    out = np.zeros((n, m))
    for i in range(n):
        for j in range(m):
            above = max(i - 2, 0)
            for k in range(max(j - 1, 0), min(j + 2, m)):
                out[i, j] += a[above, k]
            if i == n - 1 or j == 0:
                out[i, j] = -a[i, j]
    return out


def padded(a):
    wide = np.pad(a, 1, mode="edge")
    return wide[1:] * wide[:-1]


HALOS = {laplace: (1, 1), shrinking: (2, 1), time_steps: (3, 0), clamped: (2, 1), padded: (1, 1)}


@pytest.mark.parametrize("func", HALOS)
def test_derived_halo_matches_unchunked_result(func):
    rng = np.random.default_rng(0)
    a = rng.random((41, 37))
    function = python.lower_python_function(func, {"a": a}).function
    assert tuple(compute_halo(function, {length}).depth for length in function.params[0].shape) == HALOS[func]
    kernel = polyopt.jit(func)
    for _ in range(4):
        result = kernel(da.from_array(a, chunks=rng.integers(1, 25, 2).tolist()))
        assert isinstance(result, da.Array) and result.npartitions > 1
        assert_same_value(result.compute(scheduler="sync"), func(a))
        assert_same_value(result.blocks[-1, -1].compute(scheduler="sync").shape, result.blocks[-1, -1].shape)


def test_unchunked_axes_may_be_reduced_and_numpy_arguments_are_chunked():
    def score(x, weights, bias, scale=2.0):
        return (x * weights).sum(axis=1) * scale + bias

    x, weights, bias = np.arange(300.0).reshape(30, 10), np.arange(10.0), np.arange(30.0)
    result = polyopt.jit(score)(da.from_array(x, chunks=(7, -1)), weights, bias=bias)
    assert result.numblocks[0] > 1
    assert_same_value(result.compute(), score(x, weights, bias))


def recurrence(a):
    out = a.copy()
    for i in range(1, len(a)):
        out[i] += out[i - 1]
    return out


def previous(a):
    out, last = np.empty_like(a), 0.0
    for i in range(len(a)):
        out[i], last = last, a[i]
    return out


def alternating(a):
    out = a.copy()
    out[::2] = 0
    return out


def until_settled(a):
    a = a.copy()
    while a[0] < 5:
        a[:-1] = a[1:]
    return a


def in_place(a):
    a += 1
    return a * 2


@pytest.mark.parametrize(
    "func",
    [
        recurrence,
        previous,
        alternating,
        until_settled,
        in_place,
        lambda a: a - a.mean(),
        lambda a: a - a[0],
        lambda a: a / len(a),
        lambda a: a + np.arange(len(a)),
        lambda a: a + a[::-1],
        lambda a: np.roll(a, 1),
        lambda a: np.cumsum(a),
        lambda a: a[a.astype(np.int64)],
        lambda a: a[:, None] - a,
        lambda a: a.sum(),
        lambda a: a * 2 if len(a) > 30 else a * 3,
    ],
)
def test_dependent_blocks_are_rejected(func):
    with pytest.raises(polyopt.UnsupportedError, match="block|Dask"):
        polyopt.jit(func)(da.arange(40.0, chunks=10))


def test_rejection_suggests_working_rechunk():
    kernel, a = polyopt.jit(recurrence), da.arange(40.0, chunks=10)
    with pytest.raises(
        polyopt.UnsupportedError, match=r"(?s)axis 0 of a: out has a loop-carried.*a.rechunk\(\{0: -1\}\)"
    ):
        kernel(a)
    assert_same_value(kernel(a.rechunk({0: -1})).compute(), np.arange(40.0).cumsum())


def test_kernel_runs_in_distributed_worker_processes(tmp_path):
    run_script(
        tmp_path,
        """
        import dask.array as da, numpy as np, polyopt
        from distributed import Client, LocalCluster

        if __name__ == "__main__":
            blur = polyopt.from_source("def blur(a):\\n    return a[:-2] + a[1:-1] + a[2:]", allow_python=False)
            a = np.random.default_rng(0).random((100, 30))
            with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
                with Client(cluster):
                    assert np.array_equal(blur(da.from_array(a, chunks=(20, 10))).compute(), blur.py_func(a))
        """,
    )


def generate_random_stencil(rng):
    """Return the source of a stencil with random offsets, ranges and boundary conditions."""
    lines = ["def f(a):", "    n = len(a)", "    b, c = a.copy(), a * 2"]
    for _ in range(rng.randint(1, 3)):
        target, source = rng.choice(["bc", "cb", "ba", "ca", "bb"])
        low, high, edge = rng.randint(0, 3), rng.randint(0, 3), rng.randint(0, 3)
        shift, other = rng.randint(-low, high), rng.randint(-low, high)
        loop = f"for i in range({low}, n - {high}): {target}[i + {other}]"
        condition = f"{rng.choice(['i', 'n - i', '2 * i'])} {rng.choice(['<', '<=', '==', '!=', '>', '>='])} {edge}"
        stage = rng.choice(
            [
                f"{loop} += {source}[i + {shift}]",
                f"{loop} = {source}[i + {shift}] if {condition} else -a[i]",
                f"{loop} = {source}[{rng.choice([edge, f'n - 1 - {edge}'])}] if {condition} else a[i]",
                f"{loop} += {source}[min(i + {edge}, n - 1)] - {source}[abs(i - {edge})]",
                f"{target}[{low} : n - {high}] += {source}[{low + shift} : n - {high - shift}]",
                f"{target}[{rng.randint(-3, 3)}] = {source}[{rng.randint(-3, 3)}]",
                f"{target}[:{low}] = {source}[{edge}]",
            ]
        )
        lines += [f"    for t in range({rng.randint(1, 3)}):", f"        {stage}"]
    return "\n".join(
        [*lines, f"    return b[{rng.randint(0, 2)} : n - 2].copy()" if rng.random() < 0.3 else "    return b + c"]
    )


def test_derived_halo_suffices_for_random_stencils(monkeypatch, count=60):
    monkeypatch.setenv("POLYOPT_DISABLE", "1")  # the blocks are interpreted, which saves compiling them
    rng, a, accepted = random.Random(0), np.random.default_rng(0).random(120), 0
    for _ in range(count):
        text = generate_random_stencil(rng)
        kernel = polyopt.from_source(text)
        with contextlib.suppress(polyopt.UnsupportedError):
            lazy = apply_blockwise(kernel, {"a": da.from_array(a, rng.randint(4, 30))})
            assert np.array_equal(lazy.compute(scheduler="sync"), kernel.py_func(a)), text
            accepted += 1
    assert accepted > count // 3
