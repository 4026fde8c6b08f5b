"""The benchmark command selects cases, checks them, and detects a wrong result."""

import subprocess
import sys
from pathlib import Path


def run_python(*args):
    return subprocess.run([sys.executable, *args], cwd=Path(__file__).parents[1], capture_output=True, text=True)


def test_a_case_is_checked_against_the_interpreter():
    process = run_python("-m", "benchmarks", "--check-only", "smooth*")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "smoothing" in process.stdout and "median first call" in process.stdout


def test_an_unknown_name_is_rejected():
    process = run_python("-m", "benchmarks", "nothing")
    assert process.returncode == 2 and "no case or group matches nothing" in process.stderr


def test_a_wrong_result_is_detected():
    code = "from benchmarks.measure import *; assert_results_match([np.ones(3)], [np.ones(3) + 1e-6], 'the peer')"
    assert "differs from the peer" in run_python("-c", code).stderr
