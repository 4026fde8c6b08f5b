"""`explain` prints the decisions of the passes that thread loops and choose register tiles."""

import re

import pytest

import polyopt

MATRIX, VECTOR = "f64[N,N]", "f64[N]"


def get_remarks(text, topic):
    return re.findall(rf"^  {topic} +(.*)", text, re.MULTILINE)


def scale(a):
    for i in range(len(a)):
        a[i] *= 2


def scale_prefix(a):
    for i in range(100):
        a[i] *= 2


def multiply(a, b):
    return a @ b


def test_threaded_loop_reports_its_work_threshold():
    (remark,) = get_remarks(polyopt.jit(scale).explain(VECTOR), "threads")
    assert re.fullmatch(r"over i, if the estimated work is at least [\d,]+ additions", remark)


def test_short_loop_reports_its_estimated_work():
    (remark,) = get_remarks(polyopt.jit(scale_prefix).explain(VECTOR), "threads")
    assert re.fullmatch(r"i is not parallelized: its estimated work of \d+ additions is below [\d,]+", remark)


def test_unscheduled_program_reports_no_threads_and_no_vectors():
    text = polyopt.jit(scale).program(VECTOR).explain()
    assert get_remarks(text, "threads") == ["none: no enclosing loop is scheduled as parallel"]
    assert get_remarks(text, "vectors") == ["none: i is scheduled as a serial loop"]


@pytest.mark.parametrize(("threads", "expected"), [(None, "over blocks"), (1, "none: threading is disabled")])
def test_contraction_reports_its_register_tile_and_not_its_untiled_path(threads, expected):
    text = polyopt.jit(multiply, threads=threads).explain(MATRIX, MATRIX)
    (thread_remark,), (vector_remark,) = get_remarks(text, "threads"), get_remarks(text, "vectors")
    (register_remark,) = get_remarks(text, "registers")
    tile_width = int(re.match(r"tiles of \d+ by (\d+) ", register_remark)[1])
    assert thread_remark.startswith(expected) and tile_width % int(vector_remark.removesuffix(" lanes")) == 0


def test_contraction_in_a_threaded_loop_reports_that_loop():
    def multiply_batch(a, b, c):
        for batch in range(len(a)):
            for i in range(a.shape[1]):
                for j in range(a.shape[1]):
                    for k in range(a.shape[1]):
                        c[batch, i, j] += a[batch, i, k] * b[batch, k, j]

    text = polyopt.jit(multiply_batch).program(*["f64[B,N,N]"] * 3).parallelize("batch").optimize().explain()
    assert get_remarks(text, "registers") and get_remarks(text, "threads")[0].startswith("over batch")
