"""Seeded random nests in the form of contractions, factorizations and interval recurrences.

Most of them cannot be blocked legally. They use wrapping integer arithmetic, so results must match exactly.
"""

import os
import random

import numpy as np
import pytest
from support import assert_matches_interpreter

import polyopt

RANGES = {
    "i": ["n", "1, n", "n - 1, -1, -1"],
    "j": ["n", "n", "i", "i + 1", "i, n", "i + 1, n", "n - 1, i, -1"],
    "k": ["n", "i", "j", "min(i, j)", "i + 1, n", "j + 1, n", "i + 1, j", "j, i"],
}
PROLOGUES = ["", "", "C[i, j] *= 3", "C[i, j] = 1", "C[i, j] += A[j, i]"]
EPILOGUES = [
    "",
    "C[i, j] += C[j, j]",
    "C[i, j] ^= C[i, i]",
    "C[j, i] = C[i, j]",
    "A[i, j] = C[i, j] + 1",
    "v[i] += C[i, j]",
]


def generate_nest_source(seed):
    choose = random.Random(seed).choice
    left = choose("AC") + choose(["[i, k]", "[i, k]", "[k, i]"])
    right = choose("AC") + choose(["[k, j]", "[k, j]", "[j, k]"])
    total = choose(["C[i, j]", "s"])
    update = choose([f"{total} -= {left} * {right}", f"{total} = max({total}, {left} + {right})"])
    start, end = (f"s = {choose(['C[i, j]', 'v[0] * 0'])}", "C[i, j] += s") if total == "s" else ("", "")
    reduction_loop = f"for k in range({choose(RANGES['k'])}): {update}"
    body = "".join(
        f"            {line}\n" for line in (choose(PROLOGUES), start, reduction_loop, end, choose(EPILOGUES)) if line
    )
    loops = f"    for i in range({choose(RANGES['i'])}):\n        for j in range({choose(RANGES['j'])}):\n"
    return f"def nest(A, C, v):\n    n = len(C)\n{loops}{body}"


@pytest.mark.parametrize("seed", [*range(int(os.environ.get("POLYOPT_TEST_DRAWS", 12))), 98])
def test_random_nest_matches_interpreter(seed):
    kernel, rng = polyopt.from_source(generate_nest_source(seed), allow_python=False), np.random.default_rng(seed)
    for n in (55, 7):
        assert_matches_interpreter(kernel, *rng.integers(-9, 9, (2, n, n)), rng.integers(-9, 9, n))
