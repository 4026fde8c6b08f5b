"""Every set of blocked statements must give a correct partition. These tests also interpret the outlined functions."""

import ast
import contextlib
import random

import pytest

from polyopt.fallback import driver, partition
from polyopt.frontend.python import source

TOTAL = 0


def unbound_on_some_paths(n, log):
    for i in range(n):
        last = i * i + 2 * i + 1
    log.append(n * n + n + 1)
    if n > 1:
        log.append(last * 2 + i * 3 + 1)
    if n != 2:
        sometimes = n * 3 + n * n + 1
    return sometimes * 2 + n * 2 + 1


def jumps(n, log):
    x = y = 0
    while True:
        x = x * 2 + y + 1
        if x % 3 == 1 and n > 1 and x < 100:
            y = x * x + x - 1
            continue
        for j in range(n):
            y = y + j * 2 + 1
            if y % 5 == 0:
                break
            x = y % 7 + x + 1
        else:
            y = -y * 2 + 1
        if x > 20 or x < 0:
            break
        if y > 10_000:
            return "early", x * 2 + y * 3
        y = 3 * n + 1 + n
    return x, y


def closures(n, log):
    scale = n * 2 + n * n

    def scaled(v):
        return v * scale

    later = (scale * k for k in range(2))
    for i in range(n):
        scale = scale + i * 2 + 1
        log.append(scaled(i) + i * 2 + 1)
    count = 0

    def bump():
        nonlocal count
        count += 1
        return count

    for i in range(n):
        log.append(bump() + count * 2 + i)
    return list(later), sum(k * scale for k in range(n)), [k + 1 for k in range(n)]


def swallowed_errors(n, log):
    done = 0
    with contextlib.suppress(ZeroDivisionError):
        for i in range(4):
            done = done + 12 // (n - i) + 1
    try:
        for i in range(4):
            done = done * 2 + 12 // (n - i)
    except ZeroDivisionError as error:
        log.append(str(error))
    return done * 2 + n * 3 + 1


def other_scopes(n, log):
    global TOTAL
    import math as maths

    TOTAL = 0
    for i in range(n):
        TOTAL += i * 2 + maths.floor(i / 2)
    for i in range(n):
        log.append(TOTAL * 2 + i)
    gone = n * n + n + 1
    if n == 3:
        del gone
    return gone * 2 + TOTAL * 2 + 1


def sees_its_frame(n, log):
    hidden = n * n + 2 * n + 1  # noqa: F841
    return sorted(name for name in locals() if name.isalpha()), eval("hidden")


def run_and_capture(func, n):
    log = []
    try:
        return func(n, log), log
    except NameError as error:
        return type(error), log


@pytest.mark.parametrize(
    "func", [unbound_on_some_paths, jumps, closures, swallowed_errors, other_scopes, sees_its_frame]
)
def test_any_partition_behaves_like_the_function(func):
    positions = range(len(partition.list_statements(source.load_source(func).tree)))
    rng = random.Random(0)

    def split_again(outlined):
        count = len(partition.list_statements(source.load_source(outlined).tree))
        return driver.create_driver(outlined, frozenset([rng.randrange(count)]), lambda part: part)

    choices = [[], *([p] for p in positions), *(rng.choices(positions, k=3) for _ in range(15))]
    for blocked in map(frozenset, choices):
        for compile_ in (lambda outlined: outlined), split_again:
            run = driver.create_driver(func, blocked, compile_)
            for n in range(5):
                assert run_and_capture(run, n) == run_and_capture(func, n), (sorted(blocked), n)


def test_outlined_functions_take_and_return_only_live_variables():
    def solve(a, b, unused):
        for i in range(len(a)):
            scratch = a[i, i] * 2
            a[i, i] = scratch
        m = a @ a.T
        x = print(m, b)
        for i in range(3):
            x[i] += m[i, i]
        return x

    partitioned = partition.partition_function(source.load_source(solve).tree, solve.__code__, frozenset([4]))
    first, second = (ast.unparse(outlined).splitlines() for outlined in partitioned.outlined_functions)
    assert (first[0], first[-1].strip()) == ("def solve(a):", "return (False, m)")
    assert (second[0], second[-1].strip()) == ("def solve(m, x):", "return (True, x)")
    assert not partitioned.has_loops
