"""Exported files build standalone and compute the same results as Python."""

import ctypes
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import export_kernels as kernels
from support.c_programs import SANITIZERS, run_checked_command

from polyopt.cli.main import main

KERNELS_PATH = Path(kernels.__file__)
STRICT_FLAGS = ["-std=c11", "-Wall", "-Wextra", "-Werror"]
TYPES = {
    "matmul": ["f64[N,K]", "f64[K,M]", "f64[N,M]"],
    "softmax": ["f32[N,M]"],
    "several": ["f64[N]", "i32[N]", "f64"],
    "normal": ["f64[N,N]", "f64[N]"],
    "rotate": ["c128[N]", "c128"],
}


def export_kernel(output_directory, name, *options):
    assert (
        main(["export", f"{KERNELS_PATH}:{name}", *TYPES[name], "-o", str(output_directory / f"{name}.c"), *options])
        == 0
    )
    return output_directory / f"{name}.c"


def compile_and_load(path):
    run_checked_command("gcc", *STRICT_FLAGS, "-O1", "-shared", "-fPIC", path, "-o", path.with_suffix(".so"), "-lm")
    function = getattr(ctypes.CDLL(path.with_suffix(".so")), path.stem)
    convert = {int: ctypes.c_int64, float: ctypes.c_double, np.ndarray: lambda a: ctypes.c_void_p(a.ctypes.data)}
    codes = dict(re.findall(r"#define (\w+) (\d+)", path.with_suffix(".h").read_text()))
    names = {int(number): name for name, number in codes.items()}
    return lambda *args: names.get(function(*(arg if arg is None else convert[type(arg)](arg) for arg in args)), 0)


def test_exported_function_has_expected_signature_and_status_codes(tmp_path):
    path = export_kernel(tmp_path, "matmul")
    declaration = "int matmul(int64_t N, int64_t K, int64_t M, const double *A, const double *B, double *C);"
    assert declaration in path.with_suffix(".h").read_text()
    assert "kernels.py:13: C[i, j] += A[i, k] * B[k, j]" in path.read_text()
    matmul, rng = compile_and_load(path), np.random.default_rng(0)
    for n, k, m in [(0, 3, 2), (1, 1, 1), (67, 45, 53)]:
        A, B, C = rng.random((n, k)), rng.random((k, m)), np.ones((n, m))
        assert matmul(n, k, m, A, B, C) == 0
        np.testing.assert_allclose(C, 1 + A @ B, rtol=1e-13)
    assert matmul(9, 9, 9, A, B, A[1:]) == "MATMUL_OVERLAP"
    assert matmul(-1, 9, 9, A, B, C) == "MATMUL_BAD_SIZE"


def test_return_values_become_output_parameters(tmp_path):
    several = compile_and_load(export_kernel(tmp_path, "several"))
    x, picks = np.arange(9.0) ** 2, np.arange(9, dtype=np.int32) - 4
    expected = kernels.several(x, picks, 0.5)
    results = [np.empty(np.shape(value)) for value in expected]
    assert several(9, x, picks, 0.5, *results) == 0
    for actual_array, expected_array in zip(results, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)
    assert several(9, x, picks, 0.5, *results[:3], None) == 0
    assert several(9, x, picks + 9, 0.5, *results) == "SEVERAL_INDEX_ERROR"


def test_complex_arguments_and_results_match_numpy(tmp_path):
    z, product, square = np.arange(5) + 2j, np.empty(5, complex), np.empty((), complex)
    assert compile_and_load(export_kernel(tmp_path, "rotate"))(5, z, 3.0, -1.0, product, square) == 0
    assert (product == z * (3 - 1j)).all() and square == (3 - 1j) ** 2


@pytest.mark.parametrize("name", ["matmul", "softmax", "several", "normal"])
def test_main_passes_under_sanitizers(name, tmp_path):
    path = export_kernel(tmp_path, name, "--with-main")
    run_checked_command(
        "gcc", *STRICT_FLAGS, *SANITIZERS, "-O1", "-march=native", "-fopenmp", path, "-o", tmp_path / name, "-lm"
    )
    assert (
        run_checked_command(tmp_path / name, 750 if name == "normal" else 61, 70, 43)
        .splitlines()[-1]
        .startswith("ok: ")
    )
    if shutil.which("clang"):
        run_checked_command("clang", *STRICT_FLAGS, "-fsyntax-only", path)
        run_checked_command("clang", "-x", "c++", "-Wall", "-Werror", "-fsyntax-only", path.with_suffix(".h"))


def test_main_detects_wrong_result(tmp_path):
    path = export_kernel(tmp_path, "rotate", "--with-main")
    path.write_text(path.read_text().replace("return po_loops(N, z, w,", "return po_loops(N, z, -w,"))
    run_checked_command("gcc", path, "-o", tmp_path / "rotate", "-lm")
    with pytest.raises(AssertionError, match="FAILED"):
        run_checked_command(tmp_path / "rotate", 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["positive", "f64[N]"], "cannot compile"),
        (["remember", "f64[N]"], "the mutable global `STATE`"),
        (["printing", "f64[N]"], r"kernels.py:\d+:\d+: cannot compile .*print"),
        (["matmul", "f64[N]"], "needs one type for each parameter"),
        (["softmax", "double[N,M]"], "unknown element type 'double'"),
        (["absent"], "no function `absent`; it defines matmul, "),
        (["softmax", "f64[N,M]", "--name=exp"], "cannot be named `exp`"),
    ],
)
def test_unsupported_export_fails_without_writing_files(arguments, message, tmp_path, capsys):
    assert main(["export", f"{KERNELS_PATH}:{arguments[0]}", *arguments[1:], "-o", str(tmp_path / "out.c")]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not [*tmp_path.iterdir()]
