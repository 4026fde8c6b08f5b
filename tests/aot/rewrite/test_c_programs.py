"""Rewritten programs run the optimized code, match the original output, and pass ASan and UBSan."""

import shutil
import sys

import pytest
from support.c_programs import (
    PROGRAMS,
    SANITIZERS,
    WARNINGS,
    assert_same_output,
    build_and_run,
    find_fallback_labels,
    rewrite_with_fallback_markers,
    run_checked_command,
)

CHECKED_BUILD_FLAGS = ["-O1", "-march=native", "-fopenmp", *WARNINGS, *SANITIZERS]
SMALL_SIZE_FLAGS = {
    "heat_adi": ["-DNX=101", "-DNY=67", "-DSTEPS=3"],
    "rbf_predict": ["-DNTRAIN=131", "-DNTEST=77"],
}


@pytest.mark.parametrize("name", ["loops", "arithmetic", "arrays", "structures"])
def test_rewritten_idioms_match_original_output(name, tmp_path):
    source = PROGRAMS / f"{name}.c"
    expected = build_and_run(source, tmp_path)
    actual = build_and_run(rewrite_with_fallback_markers(source, tmp_path), tmp_path, *CHECKED_BUILD_FLAGS)
    assert_same_output(actual, expected)
    assert find_fallback_labels(actual) == [word for word in expected.split() if word.endswith("_declined")]


@pytest.mark.parametrize("name", SMALL_SIZE_FLAGS)
def test_optimized_code_runs_with_other_size_macros(name, tmp_path):
    source = PROGRAMS / f"{name}.c"
    actual = build_and_run(
        rewrite_with_fallback_markers(source, tmp_path), tmp_path, *CHECKED_BUILD_FLAGS, *SMALL_SIZE_FLAGS[name]
    )
    assert "original" not in actual
    assert_same_output(actual, build_and_run(source, tmp_path, *SMALL_SIZE_FLAGS[name]))


def test_strict_math_is_bit_identical_under_fp_contract_fast(tmp_path):
    source = PROGRAMS / "heat_adi.c"
    exact = tmp_path / "exact.c"
    exact.write_text(
        source.read_text().replace("%.10e", "%a").replace("sum += u", "sum = u").replace("sq += u", "sq = u")
    )
    flags = ["-O2", "-march=native", *SMALL_SIZE_FLAGS["heat_adi"]]
    actual = build_and_run(
        rewrite_with_fallback_markers(exact, tmp_path, "--math=strict"), tmp_path, *flags, "-ffp-contract=fast"
    )
    assert actual.split()[-1] == build_and_run(exact, tmp_path, *flags).split()[-1]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_output_builds_as_c99_without_openmp(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    output = rewrite_with_fallback_markers(PROGRAMS / "arrays.c", tmp_path)
    run_checked_command(compiler, "-std=c99", *WARNINGS, f"-I{PROGRAMS}", "-fsyntax-only", output)


def test_example_project_passes_make_check(tmp_path):
    project = shutil.copytree(PROGRAMS.parents[3] / "examples" / "c_project", tmp_path / "project")
    output = run_checked_command(
        "make", "-s", "check", "CFLAGS=-O1 -fopenmp", f"POLYOPT={sys.executable} -m polyopt", cwd=project
    )
    assert output.endswith("the optimized program agrees with the original\n")
