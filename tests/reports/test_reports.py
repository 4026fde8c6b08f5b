"""explain, check, profile, tune, plots, HTML, and the commands that show programs."""

import math
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import sympy
from support import assert_matches_interpreter, run_script
from support.loop_kernels import (
    blur,
    create_kernel_arguments,
    create_kernel_program,
    jacobi,
    lu,
    matmul,
    relax,
    strided,
)

import polyopt
from polyopt.autotune import search
from polyopt.cli.main import main
from polyopt.driver.pipelines import schedule_scops
from polyopt.driver.target import Target
from polyopt.reports.compare_with_interpreter import compare_outcomes
from polyopt.target.cpu import Machine

LOG = np.zeros(3)


def logging_sum(a):
    for i in range(len(a)):
        LOG[0] += a[i]
        a[i] = 0


def test_explain_says_why_a_loop_is_serial():
    def running(a):
        for i in range(1, len(a)):
            a[i] += a[i - 1]

    text, line = polyopt.jit(running).explain(np.ones(5)), running.__code__.co_firstlineno + 2
    assert f"line {line}: a[i] += a[i - 1]" in text and repr(text) == text
    assert f"i: line {line} writes a[1] at i=1, and line {line} reads it later at i=2" in text
    assert "threads     none" in text and "vectors     none" in text


def test_explain_gives_threads_vectors_guards_and_temporaries():
    def scaled(a, b):
        twice = a * 2
        b[: len(a)] = twice + 1

    text = polyopt.jit(scaled).explain("f32[N]", "f32[M]")
    lanes = polyopt.toolchain.compile_c.get_host_machine().vector_bytes // 4
    assert "N <= M" in text and f"{lanes} lanes" in text and "threads     over" in text
    assert "threading is disabled" in polyopt.jit(scaled, threads=1).explain("f32[N]", "f32[M]")
    assert "tiles of 16" in create_kernel_program(matmul).tile({"i": 16}).explain()
    assert "rows" in polyopt.jit(blur).explain("f64[N,N]", "f64[N,N]").partition("line")[2]


def test_explain_names_interpreted_lines_and_changes_nothing():
    a = np.eye(3)
    text = polyopt.jit(partly_compiled).explain(a)
    assert "interpreted" in text and "np.linalg.solve" in text and "a[i, i] += b[i, i]" in text
    assert (a == np.eye(3)).all()


@pytest.mark.parametrize(
    ("func", "operations", "footprint"),
    [
        (matmul, "2*N**3", "24*N**2"),
        (lu, "N*(N - 1) + (N - 1)*N*(2*N - 1)/3", "8*N**2"),
        (jacobi, "7*N*(N - 2)", "16*N"),
    ],
)
def test_counts_are_formulas(func, operations, footprint):
    (s,), names = create_kernel_program(func).scops, {"N": sympy.Symbol("N")}
    assert sympy.expand(s.operations - sympy.sympify(operations, names)) == 0
    assert sympy.expand(s.footprint - sympy.sympify(footprint, names)) == 0


def test_counts_of_strided_loops_are_right_in_their_leading_term():
    assert sympy.LT(sympy.expand(create_kernel_program(strided).scops[0].operations)) == 3 * sympy.Symbol("N") ** 2 / 4


def test_check_and_profile_work_on_copies():
    kernel, a = polyopt.jit(logging_sum), np.arange(1000.0)
    comparison = kernel.check(a)
    assert (
        comparison
        and float(comparison) == 0
        and {"a", "LOG"} <= {difference.name for difference in comparison.differences}
    )
    assert kernel.profile(a).nests
    assert not LOG.any() and (a == np.arange(1000)).all()


def test_check_compares_exceptions():
    assert polyopt.jit(matmul).check(np.ones((3, 3)), np.ones((3, 3)), np.ones((2, 3)))


@pytest.mark.parametrize(
    ("actual", "expected", "max_difference", "is_close"),
    [
        (np.array([1.0, math.nan, math.inf]), np.array([1.0, math.nan, math.inf]), 0, True),
        (np.array([1.0, 2.0 + 2**-40]), np.array([1.0, 2.0]), 2**-40, True),
        (np.array([1.0, 2.5]), np.array([1.0, 2.0]), 0.5, False),
        (np.array([math.nan]), np.array([1.0]), math.inf, False),
        (np.array([2**62 + 1]), np.array([2**62]), 1, False),
        (np.array([0], np.uint8), np.array([3], np.uint8), 3, False),
        (np.ones(2, np.float32), np.ones(2), math.inf, False),
        ((1, [2.0, 3j]), (1, [2.0, 4j]), 1, False),
        (IndexError(), 1.0, math.inf, False),
        (None, IndexError(), math.inf, False),
    ],
)
def test_comparison_reports_largest_difference_and_verdict(actual, expected, max_difference, is_close):
    comparison = compare_outcomes({"x": actual}, {"x": expected})
    assert (float(comparison), bool(comparison), "DIFFERS" not in str(comparison)) == (
        max_difference,
        is_close,
        is_close,
    )


def test_profile_counts_each_nest():
    def two(a, b, c, x):
        for i in range(len(x)):
            x[i] = x[i] * 2 + 1
        c += a @ b

    a, first_line = np.ones((40, 40)), two.__code__.co_firstlineno
    profile = polyopt.jit(two).profile(a, a, a.copy(), np.ones(1000))
    small, product = sorted(profile.nests)
    assert (small.lines, small.operations, small.bytes) == ((first_line + 2,), 2000, 8000)
    assert product.operations >= 2 * 40**3 and 0 < product.seconds <= profile.seconds
    assert "GFLOP/s" in repr(profile)


def test_a_compiled_program_explains_and_profiles_the_manual_schedule():
    kernel, args = (
        create_kernel_program(matmul).tile({"i": 5}).split("i_tile", 1).compile(),
        create_kernel_arguments(matmul, 12),
    )
    assert "tiles of 5" in kernel.explain(*args)
    assert [nest.operations for nest in kernel.profile(*args).nests] == [2 * 5 * 144, 2 * 7 * 144]
    assert "tiles of 5" not in kernel.explain(*(a.astype(np.float32) for a in args))


def partly_compiled(a):
    b = np.linalg.solve(a, a)
    for i in range(len(a)):
        a[i, i] += b[i, i]


def test_outlined_functions_are_profiled_and_tuned():
    kernel, a = polyopt.jit(partly_compiled), np.eye(30)
    (nest,) = kernel.profile(a).nests
    assert nest.text == "a[i, i] += b[i, i]" and nest.operations == 30
    assert kernel.tune(a, seconds=0.1).trial_count >= 1 and (a == np.eye(30)).all()
    assert_matches_interpreter(kernel, a)
    with pytest.raises(polyopt.UnsupportedError):
        polyopt.jit(partly_compiled, allow_python=False).profile(a)


@pytest.mark.parametrize("method", ["check", "profile", "tune"])
def test_methods_that_call_the_function_reject_type_strings(method):
    with pytest.raises(TypeError, match="needs an array"):
        getattr(polyopt.jit(relax), method)("f64[N,N]")


def test_listing_distinguishes_real_and_imaginary_parts():
    def squares(c):
        for i in range(len(c)):
            z = c[i]
            while abs(z) > 1:
                z = z * z / 100
            c[i] = z

    assert "hypot(z, z)" not in (text := str(polyopt.jit(squares).program("c128[N]"))) and "z2" in text


def test_search_finds_minimum_of_cost_function():
    def compute_cost(config):
        return (2 if config.tile else 1) + abs(math.log2(config.machine.tuning.square_tile / 128))

    *_, best = search.search_configs(Machine(), compute_cost)
    assert best.describe_changes(Machine()) == "untiled, square_tile=128"
    assert list(search.search_configs(Machine(), lambda _: 1))[-1].describe_changes(Machine()) == "the default"


def test_isl_tiling_config_produces_tile_loops():
    target = search.TuningConfig(Machine(), isl_tile=4).configure_target(Target())
    assert "_tile" in schedule_scops(create_kernel_program(jacobi).scop_function, target).scops[0].tree[0].name


def test_tuned_variant_persists_across_processes(tmp_path):
    kernel = """
        import numpy as np, polyopt
        @polyopt.jit
        def transposed(a, b):
            b += a.T
        a, b = np.arange(2500.).reshape(50, 50), np.zeros((50, 50))
    """
    tuning = """
        found = transposed.tune(a, b, seconds=1)
        assert found.seconds <= found.default_seconds and not b.any()
    """
    later = """
        transposed(a, b)
        assert (b == a.T).all() and transposed._variants[0].priority == 0 and "islpy" not in __import__("sys").modules
    """
    run_script(tmp_path, kernel + tuning)
    run_script(tmp_path, kernel + later)


def test_tuning_a_call_that_fails_raises_its_error():
    with pytest.raises(IndexError):
        polyopt.jit(matmul).tune(np.ones((3, 3)), np.ones((3, 3)), np.ones((2, 3)), seconds=1)


def test_a_plot_shows_a_skew_and_its_tiles(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    canvas = create_kernel_program(relax).skew("j", by="i").tile({"i": 2, "j": 2}).plot(sizes={"N": 6}).axes[0]
    dots, *_, arrows = canvas.collections
    color_by_point = dict(zip(map(tuple, dots.get_offsets().tolist()), dots.get_array().tolist(), strict=True))
    assert set(color_by_point) == {(i + j, i) for i in range(1, 6) for j in range(1, 5)}
    assert color_by_point[4, 2] == color_by_point[5, 3] != color_by_point[6, 3]
    assert {(u > 0, v > 0) for u, v in zip(arrows.U, arrows.V, strict=True)} == {(True, False), (False, True)}
    with pytest.raises(polyopt.Error, match="the loops are i, j"):
        create_kernel_program(relax).plot("k")


def test_html_escapes_code():
    def clipped(a, script):
        for i in range(1, len(a)):
            a[i] = a[i - 1] if a[i] < script else 0

    tags, text = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    p = polyopt.jit(clipped).program("f64[N]", "f64")
    parser.feed(p._repr_html_())
    assert tags == {"style", "div", "section", "h6", "pre", "span", "table", "tr", "th", "td"}
    assert str(p) in "".join(text) and "&lt;" in p._repr_html_() and "flow" in text


def test_export_and_source_contain_manual_schedule(tmp_path):
    q = create_kernel_program(matmul).tile({"i": 4})
    q.export(tmp_path / "out" / "product.c")
    assert "i_tile" in q.source() and "i_tile" in (tmp_path / "out" / "product.c").read_text()
    assert "int matmul(" in (tmp_path / "out" / "product.h").read_text()


def test_strings_that_are_not_types_are_values():
    def pick(a, how):
        for i in range(len(a)):
            a[i] += 1 if how == "one" else 2

    assert "+= 2.0" in str(polyopt.jit(pick).program("f64[N]", how="two"))
    with pytest.raises(ValueError, match="unknown element type"):
        polyopt.jit(pick).program("f65[N]", "one")


def test_a_program_does_not_change_its_kernel():
    kernel = polyopt.jit(relax)
    kernel.program(*create_kernel_arguments(relax, 5)).skew("j", by="i").compile()
    assert not kernel._variants
    assert_matches_interpreter(kernel, *create_kernel_arguments(relax, 5))


def test_show_prints_loops_dependences_and_decisions(capsys):
    assert main(["show", f"{relax.__code__.co_filename}:relax", "f64[N,M]"]) == 0
    output = capsys.readouterr().out
    assert "A[i, j] = (A[i - 1, j + 1] + A[i, j - 1])" in output and "flow" in output and "Decisions" in output


def test_functions_typed_at_the_prompt_compile():
    repl_input = """
        @jit(allow_python=False)
        def running(a):
            for i in range(1, len(a)):
                a[i] += a[i - 1]

        a = np.ones(4)
        running(a)
        a
        running.program(a)
        _.reverse("i")
    """.replace("\n        ", "\n")
    process = subprocess.run(
        [sys.executable, "-m", "polyopt", "repl"], input=repl_input, capture_output=True, text=True
    )
    assert "array([1., 2., 3., 4.])" in process.stdout and "a[i] += a[i - 1]  # S0" in process.stdout
    assert "IllegalTransformError: cannot reverse i" in process.stderr and "Traceback" not in process.stderr


def test_explain_counts_the_rules_that_fired():
    def halved(a):
        return a / 2.0

    assert re.search(r"rules +.*div\S* x1", polyopt.jit(halved).explain("f64[N]"))


def test_source_of_a_function_that_cannot_be_exported():
    program = polyopt.jit(lambda a: a[a > 0]).program("f64[N]").optimize()
    assert "int polyopt_run(" in program.source()


def test_explain_says_why_a_loop_is_not_vectorized():
    kernel = polyopt.from_source("def divide(a):\n    for i in range(len(a)):\n        a[i] //= 3")
    assert " lanes" in kernel.explain("f64[N]")
    assert " lanes" not in (text := kernel.explain("i32[N]"))
    assert "left to the C compiler: unsupported operation floordiv on i32" in text


def test_explain_reports_no_register_tiles_for_a_contraction_that_is_not_generated(monkeypatch):
    assert "blocks of the contraction" in create_kernel_program(matmul).optimize().explain()
    monkeypatch.setenv("POLYOPT_DEBUG", "0")
    monkeypatch.setattr("polyopt.polyhedral.astgen.build_contraction.split_operands", lambda *args: None)
    assert "blocks of the contraction" not in create_kernel_program(matmul).optimize().explain()
