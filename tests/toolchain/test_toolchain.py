"""Smoke tests of `jit`, `opt` and `export` with the compiler that `CC` names, and of their C on aarch64."""

import shutil

import numpy as np
import pytest
from support import export_kernels as kernels
from support.c_programs import (
    PROGRAMS,
    WARNINGS,
    assert_same_output,
    find_fallback_labels,
    rewrite_with_fallback_markers,
    run_checked_command,
)

import polyopt
from polyopt.cli.main import main
from polyopt.toolchain.compile_c import get_toolchain

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
CAN_EMULATE = shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)
TARGETS = ["native", pytest.param("aarch64", marks=pytest.mark.skipif(not CAN_EMULATE, reason="no emulator"))]


def run_on_target(target, source, directory, *arguments, flags=()):
    executable = directory / "program"
    if target == "aarch64":
        compiler, launcher = [CROSS_COMPILER, "-static", "-fopenmp", "-ffp-contract=off"], [EMULATOR]
    else:
        compiler, launcher = [*get_toolchain().compiler, *get_toolchain().flags], []
    libraries = get_toolchain().libraries if target == "native" else ["-lm"]
    run_checked_command(*compiler, "-O2", *flags, f"-I{PROGRAMS}", source, "-o", executable, *libraries)
    return run_checked_command(*launcher, executable, *arguments)


def compute_distances(x, y):
    return np.where(x > 0.5, np.sqrt(x @ y), np.exp(-x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_jit_matches_numpy(dtype):
    x, y = np.random.default_rng(0).random((2, 150, 150), dtype)
    np.testing.assert_allclose(polyopt.jit(compute_distances)(x, y), compute_distances(x, y), rtol=1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_rewritten_file_matches_the_original(target, tmp_path):
    source = PROGRAMS / "portability.c"
    output = rewrite_with_fallback_markers(source, tmp_path, "--cflags=-fsigned-char")
    actual = run_on_target(target, output, tmp_path, flags=WARNINGS)
    assert_same_output(actual, run_on_target(target, source, tmp_path))
    has_unsigned_char = target == "aarch64" or "__CHAR_UNSIGNED__" in run_checked_command(
        "gcc", "-dM", "-E", "-xc", "/dev/null"
    )
    assert find_fallback_labels(actual) == (["plain_char"] if has_unsigned_char else [])


@pytest.mark.parametrize("target", TARGETS)
def test_exported_file_passes_its_self_test(target, tmp_path):
    path = tmp_path / "normal.c"
    assert main(["export", f"{kernels.__file__}:normal", "f64[N,N]", "f64[N]", "--with-main", "-o", str(path)]) == 0
    assert run_on_target(target, path, tmp_path, 131, flags=WARNINGS).splitlines()[-1].startswith("ok: ")
