"""The range of counters, which lets a loop increment a Python int without an overflow check."""

COUNTER_BOUND = 3 * 2**58
"""The bound of a loop-carried int that starts below `COUNTER_BOUND // 3` and changes only by increments.

Increments of at most `MAX_COUNTER_STEP` would take months to reach it. For larger ones, a guard bounds their sum.
"""
MAX_COUNTER_STEP = 256


def is_counter_bound(bound: int) -> bool:
    """Return whether the interval endpoint `bound` is valid for a counter, to within one increment."""
    return abs(bound) <= COUNTER_BOUND // 3 or abs(abs(bound) - COUNTER_BOUND) <= MAX_COUNTER_STEP
