"""Equivalent spellings of a kernel get the same optimization. Each `Optimization` lists the spellings of one kernel."""

import textwrap
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from support.passes import find_loops, find_statements, lower_c_function, parse_kernel, record_passes
from support.scheduled import lower_to_ir

from polyopt.ir import Alloc, LoopKind
from polyopt.ir.stmt import THREADED_KINDS


class Optimization(NamedTuple):
    is_applied: Callable
    """Takes the `PassResult` of each pass, by name."""
    arguments: dict
    python_spellings: dict
    """Function bodies, whose parameters are the keys of `arguments`."""
    c_source: str | None = None


def has_changed(results, pass_name):
    return results[pass_name].after != results[pass_name].before


def has_remark(results, pass_name, topic):
    return any(remark.topic == topic for remark in results[pass_name].remarks)


def find_vectorized_loops(results):
    """Return the vector loops that `vectorize_inner_loops` replaces with vector operations."""
    _, before, after, _ = results["vectorize_inner_loops"]
    return [loop for loop in find_loops(before, LoopKind.VECTOR) if loop not in find_loops(after)]


def is_threaded_and_vectorized(results):
    return bool(find_loops(results["lower_parallel_loops"].after, *THREADED_KINDS) and find_vectorized_loops(results))


def is_one_loop_without_temporaries(results):
    function = results["generate_loops"].after
    return (
        len(find_loops(function)) == 1 and not find_statements(function, Alloc) and is_threaded_and_vectorized(results)
    )


def is_parallel_compaction(results):
    function = results["lower_parallel_loops"].after
    return any(alloc.buffer.name.startswith("prefix_sums") for alloc in find_statements(function, Alloc))


rng = np.random.default_rng(0)
OPTIMIZATIONS = {}

OPTIMIZATIONS["elementwise_fusion"] = Optimization(
    is_one_loop_without_temporaries,
    {"x": rng.random(99), "y": rng.random(99), "out": np.zeros(99)},
    {
        "expression": "out[:] = (2 * x + y) * x",
        "swapped_operands": "out[...] = x * (y + x * 2)",
        "temporaries": """
            scaled = 2 * x
            total = scaled + y
            out[:] = total * x
            """,
        "in_place_updates": """
            total = 2 * x
            total += y
            np.multiply(total, x, out=out)
            """,
        "helper_function": """
            def axpy(a, u, v):
                return a * u + v
            out[:] = axpy(2, x, y) * x
            """,
        "two_loops": """
            total = np.empty(len(x))
            for i in range(len(x)):
                total[i] = 2 * x[i] + y[i]
            for i in range(len(x)):
                out[i] = total[i] * x[i]
            """,
    },
    """
    void kernel(int n, double *x, double *y, double *out) {
        for (int i = 0; i < n; i++) out[i] = 2 * x[i] + y[i];
        for (int i = 0; i < n; i++) out[i] *= x[i];
    }
    """,
)

OPTIMIZATIONS["parallel_vectorized_reduction"] = Optimization(
    is_threaded_and_vectorized,
    {"x": rng.random(99)},
    {
        "where": "return np.where(x > 0.5, x * x, 0.0).sum()",
        "boolean_index": "return np.sum(x[x > 0.5] ** 2)",
        "generator": "return sum(value * value for value in x if value > 0.5)",
        "loop": """
            total = 0.0
            for i in range(len(x)):
                if x[i] > 0.5:
                    total += x[i] * x[i]
            return total
            """,
        "swapped_operands": """
            total = 0.0
            for value in x:
                if 0.5 < value:
                    total = value * value + total
            return total
            """,
        "continue": """
            total = 0.0
            for value in x:
                if not value > 0.5:
                    continue
                total += value * value
            return total
            """,
        "helper_function": """
            def accumulate(total, value):
                return total + value * value if value > 0.5 else total
            total = 0.0
            for value in x:
                total = accumulate(total, value)
            return total
            """,
    },
    """
    double kernel(int n, double *x) {
        double total = 0;
        for (int i = 0; i < n; i++) if (x[i] > 0.5) total += x[i] * x[i];
        return total;
    }
    """,
)

OPTIMIZATIONS["argmax"] = Optimization(
    is_threaded_and_vectorized,
    {"x": rng.random(99)},
    {
        "library": "return np.argmax(x)",
        "branch": """
            best, index = x[0], 0
            for i in range(len(x)):
                if x[i] > best:
                    best, index = x[i], i
            return index
            """,
        "swapped_operands": """
            best, index = -np.inf, 0
            for i, value in enumerate(x):
                if best < value:
                    index = i
                    best = value
            return index
            """,
        "conditional_expression": """
            best, index = x[0], 0
            for i in range(len(x)):
                index = i if x[i] > best else index
                best = max(best, x[i])
            return index
            """,
        "continue": """
            best, index = x[0], 0
            for i in range(len(x)):
                if not x[i] > best:
                    continue
                best, index = x[i], i
            return index
            """,
        "helper_function": """
            def is_greater(a, b):
                return a > b
            best, index = x[0], 0
            for i in range(len(x)):
                if is_greater(x[i], best):
                    best, index = x[i], i
            return index
            """,
    },
    """
    int kernel(int n, double *x) {
        double best = x[0];
        int index = 0;
        for (int i = 1; i < n; i++) if (x[i] > best) { best = x[i]; index = i; }
        return index;
    }
    """,
)

OPTIMIZATIONS["time_tiling"] = Optimization(
    lambda results: has_remark(results, "time_tiling", "time tiles"),
    {"a": rng.random(99), "b": rng.random(99), "steps": 20},
    {
        "loops": """
            for _ in range(steps):
                for i in range(1, len(a) - 1):
                    b[i] = (a[i - 1] + a[i + 1]) / 2
                for i in range(1, len(a) - 1):
                    a[i] = (b[i - 1] + b[i + 1]) / 2
            """,
        "in_place_slices": """
            for _ in range(2 * steps):
                a[1:-1] = (a[:-2] + a[2:]) / 2
            """,
        "swapped_arrays": """
            for _ in range(2 * steps):
                b[1:-1] = (a[2:] + a[:-2]) / 2
                a, b = b, a
            """,
        "helper_function": """
            def sweep(source, target):
                target[1:-1] = (source[:-2] + source[2:]) / 2
            for _ in range(steps):
                sweep(a, b)
                sweep(b, a)
            """,
    },
    """
    void kernel(int n, int steps, double a[2][n]) {
        for (int t = 0; t < steps; t++)
            for (int i = 1; i < n - 1; i++) a[(t + 1) % 2][i] = (a[t % 2][i - 1] + a[t % 2][i + 1]) / 2;
    }
    """,
)

OPTIMIZATIONS["stencil_fusion"] = Optimization(
    lambda results: has_remark(results, "stencil_fusion", "pipeline"),
    {"image": rng.random((40, 50))},
    {
        "slices": """
            rows = np.sqrt(image[:, :-2] + image[:, 1:-1] + image[:, 2:])
            return rows[:-2] + rows[1:-1] + rows[2:]
            """,
        "loops": """
            height, width = image.shape
            rows, out = np.empty((height, width - 2)), np.empty((height - 2, width - 2))
            for i in range(height):
                for j in range(width - 2):
                    rows[i, j] = np.sqrt(image[i, j] + image[i, j + 1] + image[i, j + 2])
            for i in range(height - 2):
                for j in range(width - 2):
                    out[i, j] = rows[i, j] + rows[i + 1, j] + rows[i + 2, j]
            return out
            """,
        "helper_function": """
            def blur(a):
                return a[:-2] + a[1:-1] + a[2:]
            return blur(np.sqrt(blur(image.T).T))
            """,
        "in_place_updates": """
            rows = np.sqrt(image[:, :-2] + image[:, 1:-1] + image[:, 2:])
            out = rows[:-2].copy()
            out += rows[1:-1]
            out += rows[2:]
            return out
            """,
        "loop_over_rows": """
            rows = np.sqrt(image[:, :-2] + image[:, 1:-1] + image[:, 2:])
            out = np.empty((len(rows) - 2, rows.shape[1]))
            for i in range(1, len(rows) - 1):
                out[i - 1] = rows[i - 1] + rows[i] + rows[i + 1]
            return out
            """,
    },
)

OPTIMIZATIONS["wavefront"] = Optimization(
    lambda results: has_remark(results, "wavefront_tiling", "wavefront"),
    {"cost": rng.random((40, 50))},
    {
        "loops": """
            for i in range(1, cost.shape[0]):
                for j in range(1, cost.shape[1]):
                    cost[i, j] += min(cost[i - 1, j], cost[i, j - 1])
            """,
        "interchanged_loops": """
            for j in range(cost.shape[1] - 1):
                for i in range(cost.shape[0] - 1):
                    cost[i + 1, j + 1] = min(cost[i, j + 1], cost[i + 1, j]) + cost[i + 1, j + 1]
            """,
        "row_views": """
            for i in range(1, len(cost)):
                previous, row = cost[i - 1], cost[i]
                for j in range(1, len(row)):
                    row[j] += min(previous[j], row[j - 1])
            """,
        "branch_and_temporaries": """
            for i in range(1, cost.shape[0]):
                for j in range(1, cost.shape[1]):
                    above, left = cost[i - 1, j], cost[i, j - 1]
                    if left < above:
                        cost[i, j] += left
                    else:
                        cost[i, j] += above
            """,
        "continue": """
            for i in range(cost.shape[0]):
                for j in range(cost.shape[1]):
                    if i == 0 or j == 0:
                        continue
                    cost[i, j] += min(cost[i - 1, j], cost[i, j - 1])
            """,
    },
    """
    void kernel(int n, int m, double *cost) {
        for (int i = 1; i < n; i++)
            for (int j = 1; j < m; j++) {
                double above = cost[(i - 1) * m + j], left = cost[i * m + j - 1];
                cost[i * m + j] += left < above ? left : above;
            }
    }
    """,
)

OPTIMIZATIONS["per_label_reduction"] = Optimization(
    lambda results: has_changed(results, "recognize_histograms"),
    {"x": rng.integers(-9, 9, 99), "label": rng.integers(-1, 11, 99), "out": np.zeros(10, np.int64)},
    {
        "boolean_index": """
            for c in range(len(out)):
                out[c] = x[label == c].sum()
            """,
        "where": """
            for c in range(len(out)):
                out[c] = np.sum(np.where(c == label, x, 0))
            """,
        "branch": """
            for c in range(len(out)):
                total = 0
                for i in range(len(x)):
                    if label[i] == c:
                        total += x[i]
                out[c] = total
            """,
        "continue": """
            for c in range(len(out)):
                total = 0
                for i in range(len(x)):
                    if c != label[i]:
                        continue
                    total = x[i] + total
                out[c] = total
            """,
        "product_with_mask": """
            for c in range(len(out)):
                total = 0
                for i in range(len(x)):
                    total += x[i] * (label[i] == c)
                out[c] = total
            """,
        "array_product_with_mask": """
            for c in range(len(out)):
                out[c] = ((label == c) * x).sum()
            """,
        "dot_with_mask": """
            for c in range(len(out)):
                out[c] = x @ (label == c)
            """,
    },
)

OPTIMIZATIONS["stream_compaction"] = Optimization(
    is_parallel_compaction,
    {"x": rng.random(99)},
    {
        "boolean_index": "return x[x > 0.5]",
        "swapped_operands": "return x[0.5 < x]",
        "temporary": """
            mask = x > 0.5
            return x[mask]
            """,
        "helper_function": """
            def select(values, mask):
                return values[mask]
            return select(x, x > 0.5)
            """,
        "flatnonzero": "return x[np.flatnonzero(x > 0.5)]",
        "where": "return x[np.where(x > 0.5)]",
    },
)

OPTIMIZATIONS["first_match_search"] = Optimization(
    is_threaded_and_vectorized,
    {"x": rng.random(99), "limit": 0.9},
    {
        "argmax": "return np.argmax(x > limit)",
        "swapped_operands": "return (limit < x).argmax()",
        "argmin": "return np.argmin(x <= limit)",
        "where": "return np.where(x > limit, np.arange(len(x)), len(x)).min()",
        "loop": """
            first = len(x)
            for i in range(len(x)):
                if x[i] > limit:
                    first = min(first, i)
            return first
            """,
    },
)

OPTIMIZATIONS["gather_fast_path"] = Optimization(
    lambda results: has_changed(results, "add_bounds_check_fast_paths"),
    {"x": rng.random(99), "indices": rng.integers(-99, 99, 50)},
    {
        "loop": """
            total = 0.0
            for i in range(len(indices)):
                total += x[indices[i]]
            return total
            """,
        "swapped_operands": """
            total = 0.0
            for index in indices:
                total = x[index] + total
            return total
            """,
        "temporaries": """
            total = 0.0
            for i in range(len(indices)):
                index = indices[i]
                value = x[index]
                total += value
            return total
            """,
        "helper_function": """
            def get_element(index):
                return x[index]
            return sum(get_element(index) for index in indices)
            """,
    },
)


def create_kernel(optimization, spelling):
    body = textwrap.indent(textwrap.dedent(optimization.python_spellings[spelling]), "    ")
    return parse_kernel(f"def kernel({', '.join(optimization.arguments)}):\n{body}")


@pytest.mark.parametrize(
    ("name", "spelling"),
    [(name, spelling) for name, optimization in OPTIMIZATIONS.items() for spelling in optimization.python_spellings],
)
def test_python_spelling_is_optimized(name, spelling):
    optimization = OPTIMIZATIONS[name]
    function = lower_to_ir(create_kernel(optimization, spelling), *optimization.arguments.values())
    assert optimization.is_applied(record_passes(function))


@pytest.mark.parametrize("name", [name for name, optimization in OPTIMIZATIONS.items() if optimization.c_source])
def test_c_spelling_is_optimized(name):
    optimization = OPTIMIZATIONS[name]
    assert optimization.is_applied(record_passes(lower_c_function(optimization.c_source), standalone=True))
