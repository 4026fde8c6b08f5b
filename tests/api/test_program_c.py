"""`Program` objects created by `from_c`."""

import numpy as np
import pytest

import polyopt
from polyopt.cli.main import main

GEMM = """
#include "sizes.h"
void missing(void);
void unrelated(void) { missing(); }

static real gemm(int n, real alpha, real C[n][K], const real A[n][K], const real *B) {
    real last = 0;
#pragma scop
    for (int i = 0; i < n; i++)
        for (int j = 0; j < K; j++)
            for (int k = 0; k < K; k++)
                C[i][j] += alpha * A[i][k] * B[k * K + j];
#pragma endscop
    last = C[n - 1][K - 1];
    return last + BIAS;
}

void running(int n, double *a) {
#pragma scop
    for (int i = 1; i < n; i++)
        a[i] += a[i - 1];
#pragma endscop
}
"""


@pytest.fixture
def gemm_file(tmp_path):
    (tmp_path / "sizes.h").write_text("typedef double real;\n#define BIAS 1\n")
    (tmp_path / "gemm.c").write_text(GEMM)
    return tmp_path / "gemm.c"


def test_compiled_c_function_validates_and_takes_c_parameters(gemm_file):
    q = polyopt.from_c(gemm_file, function="gemm", cflags=["-DK=20"]).interchange("j", "k").tile({"i": 4, "j": 8})
    gemm, random = q.compile(), np.random.default_rng(0).random
    A, B, C = random((9, 20)), random((20, 20)), np.zeros((9, 20))
    assert gemm(9, 2, C, A, B=B) == C[-1, -1] + 1
    np.testing.assert_allclose(C, 2 * A @ B)
    with pytest.raises(ValueError, match="has 180 elements, but gemm needs 200"):
        gemm(10, 2, C, A, B)
    with pytest.raises(ValueError, match="rows of shape"):
        gemm(4, 2, C.reshape(18, 10), A, B)
    with pytest.raises(TypeError, match="C-contiguous array of float64"):
        gemm(9, 2, C, A.astype(np.float32), B)
    with pytest.raises(TypeError, match="n must be a number that fits int"):
        gemm(9.5, 2, C, A, B)
    (gemm_file.parent / "sizes.h").write_text("typedef double real;\n#define BIAS 5\n")
    assert q.compile()(9, 0, C, A, B) == C[-1, -1] + 5


def test_source_is_the_rewritten_file(gemm_file):
    q = polyopt.from_c(gemm_file, "gemm", ["-DK=20"]).tile({"i": 4})
    q.export(gemm_file.with_name("tiled.c"))
    assert "i_tile" in q.source() and gemm_file.with_name("tiled.c").read_text() == q.source()
    with pytest.raises(polyopt.Error, match="is an input"):
        q.export(gemm_file)
    assert gemm_file.read_text() == GEMM


def test_ambiguous_region_and_illegal_transform_raise(gemm_file):
    with pytest.raises(polyopt.Error, match="region=1 is in running"):
        polyopt.from_c(gemm_file, cflags=["-DK=20"])
    with pytest.raises(polyopt.IllegalTransformError, match=r"line 21 writes a\[1\] at i=1"):
        polyopt.from_c(gemm_file, cflags=["-DK=20"], region=1).parallelize("i")


def test_show_prints_every_region(gemm_file, capsys):
    assert main(["show", str(gemm_file), "-DK=20"]) == 0
    output = capsys.readouterr().out
    assert "def gemm(" in output and "def running(" in output and "a[i] += a[i - 1];" in output
