"""A deferred check does not keep a long or infinite loop running after its failure."""

import numpy as np
from support.scheduled import assert_matches_with_small_tiles, run_scheduler

from polyopt.ir import LoopKind

random = np.random.default_rng(0).random


def until_it_diverges(x, steps):
    for _ in range(steps):
        x *= 1.5
        if x[0] > 1e9:
            raise FloatingPointError("diverged")


def rounds_to_fill(rates):
    rounds = np.zeros(len(rates), np.int64)
    for i in range(len(rates)):
        for rate in rates[i]:
            assert rate > 0
        level = 0
        while level < 100:
            level += rates[i].min()
            rounds[i] += 1
    return rounds


def test_exception_exits_time_loop_immediately():
    assert_matches_with_small_tiles(until_it_diverges, (random(30), 9), (random(30), 10**13))


def test_while_loop_does_not_run_after_failed_check():
    assert_matches_with_small_tiles(rounds_to_fill, (np.full((4, 3), 7),), (np.zeros((4, 3), np.int64),))
    assert run_scheduler(rounds_to_fill, np.full((4, 3), 7)).nests[-1].kind is LoopKind.PARALLEL
