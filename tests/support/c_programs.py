"""Rewrite, build and run C programs."""

import re
import subprocess
from pathlib import Path

import pytest

from polyopt.cli.main import main

PROGRAMS = Path(__file__).parents[1] / "frontend" / "c" / "programs"
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def run_checked_command(*command, cwd=None):
    """Run `command`, assert that it succeeds, and return its standard output."""
    process = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", cwd=cwd)
    assert process.returncode == 0, (process.stdout + process.stderr)[-4000:]
    return process.stdout


def build_and_run(source, directory, *flags, compiler="gcc"):
    run_checked_command(
        compiler, "-ffp-contract=off", f"-I{PROGRAMS}", *flags, source, "-o", directory / "program", "-lm"
    )
    return run_checked_command(directory / "program")


def rewrite_with_fallback_markers(source, directory, *options):
    """Optimize the C file `source` and return the output path. Each fallback to a region's source prints `original`."""
    output = directory / "rewritten.c"
    assert main(["opt", str(source), "-o", str(output), *options]) == 0
    guard_pattern = rb"(if \(!po_unchanged \|\|[^{]*\{)"
    output.write_bytes(re.sub(guard_pattern, rb'\1 __builtin_printf("original\\n");', output.read_bytes()))
    return output


def find_fallback_labels(output):
    """Return the first word of the line after each fallback marker in `output`, skipping the runs with tiny sizes."""
    return re.findall(r"^(?:original\n)+(\S+)", output.rpartition("tiny\n")[2], re.MULTILINE)


def assert_same_output(actual, expected):
    """Assert that two program outputs have the same words. Words with a decimal point may differ by rounding."""

    def parse_lines(text):
        lines = (line.split() for line in text.splitlines() if line != "original")
        return [[float(word) if re.fullmatch(r"-?\d+\.\d+(e.\d+)?", word) else word for word in line] for line in lines]

    def to_approximate(word):
        return pytest.approx(word, rel=1e-10, abs=1e-9) if isinstance(word, float) else word

    assert parse_lines(actual) == [[*map(to_approximate, line)] for line in parse_lines(expected)]
