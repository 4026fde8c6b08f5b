"""The CPU and GPU schedulers run one inlining step, with different profitability tests."""

import numpy as np
import pytest
from support.scheduled import extract_single_scop

from polyopt.polyhedral.scheduler.gpu import inline_producers
from polyopt.polyhedral.scheduler.inlining import inline_temporaries, is_cheaper_than_storing


def inline_for_cpu(scop):
    return inline_temporaries(scop, list(scop.users), is_cheaper_than_storing)


def read_once(a, b):
    values = np.exp(a)
    b[1:] = values[:-1]


def read_twice(a, b):
    values = np.exp(a)
    b[1:] = values[1:] - values[:-1]


def overwrite_input(a, b):
    values = np.exp(a)
    a[1:] = values[:-1]


def build_scop(func):
    scop = extract_single_scop(func, np.ones(9), np.ones(9))
    assert scop.temporaries
    return scop


def test_temporary_with_one_read_is_inlined_for_both_targets():
    scop = build_scop(read_once)
    assert not inline_for_cpu(scop).temporaries and not inline_producers(scop).temporaries


@pytest.mark.covers_pass("inline_producers")
def test_only_the_gpu_recomputes_a_math_call():
    scop = build_scop(read_twice)
    assert inline_for_cpu(scop) is scop
    assert [remark.text for remark in inline_producers(scop).remarks] == ["values is inlined"]


def test_fallback_receives_the_array_that_cannot_be_inlined():
    scop, rejected = build_scop(overwrite_input), []
    result = inline_temporaries(scop, list(scop.users), lambda *_: True, lambda _, array: rejected.append(array))
    assert result is scop and rejected == list(scop.temporaries)
