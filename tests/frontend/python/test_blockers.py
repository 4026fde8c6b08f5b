"""All unsupported constructs are reported in one error, each with its source location and a suggested rewrite."""

import numpy as np
import pytest
from support.lowering import lower_and_verify

from polyopt import UnsupportedError


def collect_blockers(text, *args):
    with pytest.raises(UnsupportedError) as exception_info:
        lower_and_verify(text, *(args or [np.ones((3, 3))]))
    return exception_info.value.blockers


def test_all_blockers_are_listed_with_their_callers():
    blockers = collect_blockers(
        """\
        def helper(a):
            return np.sort(a)
        def f(a):
            b = helper(a) + 1
            c = b * 2
            for row in c:
                print(row)
            return np.fft.fft(c)
        """
    )
    assert [(b.location.line, b.construct) for b in blockers] == [
        (2, "the call of np.sort"),
        (7, "the call of print"),
        (8, "the call of np.fft.fft"),
    ]
    assert [[caller.line for caller in b.callers] for b in blockers] == [[4], [], []]


@pytest.mark.parametrize(
    ("body", "construct", "rewrite"),
    [
        ("try: a[0] = 1\n except IndexError: pass", "a try statement", "if statement"),
        ("d = {1: a}", "a dict", "tuple"),
        ("out = []\n for row in a: out.append(row)\n return out", "a list whose length changes", "np.empty"),
        ("out = alias = []\n out.append(a)", "a list that is changed", "np.empty"),
        ("return a.sum(where=a > 0)", "this call of a.sum", "a.sum(a, axis=None"),
        ("return a.astype(np.float16)", "dtype float16", "float32"),
        ("return f(a - 1) if a[0, 0] else 0", "the recursion of f", "loop"),
        ("b = a if a[0, 0] else a[0]\n return b", "2-D float64 array on one path and a 1-D", "one type"),
        ("global g\n g = a", "global variable `g`", "return"),
        ("return missing", "`missing`, which is not defined", "define"),
        ("return int(a[0, 0]) & 2**64", "more than 64 bits", "uint64"),
        ("rows = zip(a, a)\n for r in rows: pass", "an iterator", "directly"),
        ("rows = (a * k for k in (1, 2))\n return sum(rows), sum(rows)", "an iterator", "tuple"),
        ("def make(b): return lambda: b\n return make(a)()", "a closure that outlives", "argument"),
        ("k = 0\n return any((k := e) > 1 for e in a[0]), k", "`:=` in a comprehension", "loop"),
        ("k = 5\n return [lambda: k for k in (1, 2)][0]()", "a lambda in a comprehension", "function"),
        ("return np.mgrid[0 : a.shape]", "a tuple of 2 in a slice of np.mgrid", "int()"),
        ("return np.ogrid[0 : 2 if a[0, 0] else np.int32(3)]", "(int or int32) in a slice of np.mgrid", "int()"),
        ("with np.errstate(all='raise'): a /= 0", "a with statement", "around the call"),
    ],
    ids=lambda text: text[:24],
)
def test_error_names_the_construct_and_a_rewrite(body, construct, rewrite):
    (blocker,) = collect_blockers(f"def f(a):\n {body}")
    assert construct in blocker.construct and rewrite in blocker.rewrite
    assert len(str(UnsupportedError(blocker)).splitlines()) <= 5


@pytest.mark.parametrize("array", [np.ma.ones(3), np.ones(3, ">f8"), np.ones(3, object), np.ones(3, "m8[s]")], ids=repr)
def test_unsupported_arrays_are_rejected_only_if_used(array):
    assert collect_blockers("def f(a): return a + a", array)
    assert lower_and_verify("def f(a): return 1", array).function.params == ()
