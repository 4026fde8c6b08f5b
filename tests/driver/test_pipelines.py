"""Every pass has a test, and the passes that only `pipelines` defines or conditions do their job."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.passes import lower_c_function, record_passes
from support.scheduled import lower_to_ir

from polyopt.driver import pipelines
from polyopt.driver.pass_manager import observe_passes
from polyopt.ir import F64, Assign, Function, Var
from polyopt.ir.printer import format_function
from polyopt.ir.traversal import collect_stores


def test_every_pass_has_a_test_with_its_covers_pass_marker():
    sources = "".join(path.read_text("utf-8") for path in Path(__file__).parents[1].rglob("test_*.py"))
    covered_names = set(re.findall(r'^@pytest\.mark\.covers_pass\("(\w+)"\)', sources, re.MULTILINE))
    assert covered_names == {pass_.name for pass_ in (*pipelines.CPU, *pipelines.GPU, *pipelines.C_REGION)}


@pytest.mark.covers_pass("frontend")
def test_invalid_input_is_attributed_to_the_front_end():
    with pytest.raises(AssertionError, match="after the pass frontend: y is undefined"):
        record_passes(Function("f", (), (Assign(Var("x", F64), Var("y", F64)),)))


@pytest.mark.covers_pass("simplify_histograms")
def test_simplifier_runs_again_only_after_a_histogram_is_recognized():
    def count_labels(labels, counts):
        for label in range(len(counts)):
            counts[label] = (labels == label).sum()

    results = record_passes(lower_to_ir(count_labels, np.arange(50), np.arange(9)), stop="extract_scops")
    assert results["simplify_histograms"].after != results["simplify_histograms"].before
    assert "simplify_histograms" not in record_passes(
        lower_to_ir(lambda x: x.sum(), np.arange(50)), stop="extract_scops"
    )


def run_c_region_pass(pass_name, statement):
    results = {}
    with observe_passes(lambda result: results.setdefault(result.name, result)):
        lower_c_function(
            "void kernel(int n, double *a, double *b, double c[2][n]) {\n"
            f"for (int t = 0; t < n; t++) for (int i = 0; i < n; i++) {statement}\n}}"
        )
    return results[pass_name].before, results[pass_name].after


@pytest.mark.covers_pass("c_simplify")
def test_periodic_subscript_of_a_c_region_becomes_piecewise_affine():
    before, after = map(format_function, run_c_region_pass("c_simplify", "b[i] += a[(i + 1) % n];"))
    assert re.search("mod|%", before) and not re.search("mod|%", after)


@pytest.mark.covers_pass("c_unroll_modulo")
def test_time_loop_of_a_c_region_is_unrolled_by_its_period():
    before, after = run_c_region_pass("c_unroll_modulo", "c[(t + 1) % 2][i] = c[t % 2][i] * a[i];")
    assert len(collect_stores(before.body)) == 1 and len(collect_stores(after.body)) > 1


@pytest.mark.covers_pass("c_delinearize")
def test_flat_subscript_of_a_c_region_gets_two_axes():
    functions = run_c_region_pass("c_delinearize", "b[t * n + i] = a[i];")
    assert [len(store.index) for function in functions for store in collect_stores(function.body)] == [1, 2]


@pytest.mark.parametrize("pass_name", [pass_.name for pass_ in pipelines.C_REGION])
def test_c_region_with_affine_subscripts_is_unchanged(pass_name):
    before, after = run_c_region_pass(pass_name, "b[i] += a[i];")
    assert after == before
