"""One pass per label becomes a single pass, unless the loop modifies the data that the passes read."""

import numpy as np
import pytest
from support import assert_matches_interpreter
from support.passes import find_statements, run_through_pass
from support.scheduled import assert_matches_with_small_tiles, run_scheduler

from polyopt.ir import Alloc
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import walk_statements


def means(x, labels, out):
    for c in range(len(out)):
        members = labels == c
        if members.any():
            out[c] = x[members].mean(axis=0)


def extremes(x, labels, out):
    for c in range(len(out)):
        if np.sum(labels == c) > 0:
            out[c, 0] = x[labels == c, 1].max() + x[(labels == c) & (x[:, 0] > 0.5), 2].sum()


def counted_from_one(x, labels, out):
    for c in range(2, len(out)):
        total, count = 0.0, 0
        for i in range(len(x)):
            if labels[i] == c - 1:
                total += x[i, 0]
                count += 1
        out[c, 0] = total / max(count, 1)


def divided_by_count(x, labels, out):
    for c in range(len(out)):
        total, count = 0.0, 0
        for i in range(len(x)):
            if labels[i] == c:
                total += x[i, 0]
                count += 1
        out[c, 0] = total / count


def relabelled(x, labels, out):
    for c in range(len(out)):
        out[c, 0] = x[labels == c, 0].sum()
        labels[c] = c + 1


def the_others(x, labels, out):
    for c in range(len(out)):
        out[c, 0] = np.where(labels == c, 1.0, x[:, 0]).sum()


@pytest.mark.parametrize("func", [means, extremes, counted_from_one, divided_by_count, relabelled, the_others])
def test_per_label_reductions_become_one_pass_when_legal(func):
    rng = np.random.default_rng(0)
    calls = [(rng.random((n, 7)), rng.integers(-2, k + 1, n), np.zeros((k, 7))) for n, k in [(90, 9), (12, 11), (9, 0)]]
    arrays = {
        get_base_name(s.buffer.name)
        for s in walk_statements(run_scheduler(func, *calls[0]).function.body)
        if isinstance(s, Alloc)
    }
    assert ("table" in arrays) == (func not in (relabelled, the_others))
    assert_matches_with_small_tiles(func, *calls, exact=False)


def sum_products_with_mask(x, labels, out):
    for c in range(len(out)):
        total = x.dtype.type(0)
        for i in range(len(x)):
            total += x[i] * (labels[i] == c)
        out[c] = total


@pytest.mark.covers_pass("recognize_histograms")
@pytest.mark.parametrize(("dtype", "table_count"), [(np.int64, 1), (np.int8, 1), (np.float64, 0)])
def test_product_with_a_mask_is_a_histogram_only_for_integers(dtype, table_count):
    args = np.ones(50, dtype), np.arange(50), np.zeros(9, dtype)
    result = run_through_pass("recognize_histograms", sum_products_with_mask, *args)
    assert not find_statements(result.before, Alloc) and len(find_statements(result.after, Alloc)) == table_count


@pytest.mark.parametrize("x", [np.arange(-100, 100, dtype=np.int8), np.append(np.ones(199), np.inf)], ids=["i8", "f64"])
def test_product_with_a_mask_matches_interpreter(x):
    labels = np.random.default_rng(0).integers(-2, 11, len(x))
    assert_matches_interpreter(sum_products_with_mask, x, labels, np.zeros(9, x.dtype))
