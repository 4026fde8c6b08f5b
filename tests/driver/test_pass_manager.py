"""The services that `run_passes` gives to every pass."""

from dataclasses import replace

import islpy as isl
import numpy as np
import pytest
from support.scheduled import extract_single_scop, lower_to_ir, run_scop_pass

import polyopt
from polyopt.driver import pipelines
from polyopt.driver.pass_manager import FunctionPass, ScopPass, observe_passes, run_passes
from polyopt.driver.target import Target
from polyopt.ir import F64, Assign, Function, Var, const
from polyopt.ir.remarks import Remark, collect_remarks, emit_remarks
from polyopt.target.cpu import Machine

X = Var("x", F64)
FUNCTION = Function("f", (), (Assign(X, const(1.0, F64)),))
TARGET = Target(Machine())


def multiply(a, b):
    return a @ b


def clear_body(function, _):
    return replace(function, body=())


def keep_ir(unit, _):
    return unit


def exhaust_isl_quota(unit, _):
    emit_remarks(Remark(FUNCTION.location, "topic", "never took effect"))
    for _ in range(100):
        isl.Set("{ [i, j] : 0 <= i < j < 10 }")
    return unit


def record_passes(passes, unit, target=TARGET):
    results = []
    with observe_passes(results.append):
        run_passes(passes, unit, target)
    return results


def test_observer_sees_the_input_and_output_of_each_pass():
    first, second = record_passes([FunctionPass("keep", keep_ir), FunctionPass("clear", clear_body)], FUNCTION)
    assert (first.name, second.name) == ("keep", "clear")
    assert second.before == FUNCTION and second.after.body == ()


def test_conditional_and_disabled_passes_are_skipped():
    passes = [
        FunctionPass("keep", keep_ir),
        FunctionPass("after_keep", keep_ir, after_change=True),
        FunctionPass("gpu_only", keep_ir, when=lambda target: target.is_gpu),
        FunctionPass("disabled", keep_ir),
        FunctionPass("clear", clear_body),
        FunctionPass("after_clear", keep_ir, after_change=True),
    ]
    results = record_passes(passes, FUNCTION, replace(TARGET, disabled_passes=frozenset({"disabled"})))
    assert [result.name for result in results] == ["keep", "clear", "after_clear"]


def test_remarks_name_the_pass_that_emitted_them():
    def emit_remark(function, _):
        emit_remarks(Remark(function.location, "topic", "text"))
        return function

    with collect_remarks() as remarks:
        results = record_passes([FunctionPass("emit", emit_remark), FunctionPass("keep", keep_ir)], FUNCTION)
    assert [remark.pass_name for remark in remarks] == ["emit"]
    assert [len(result.remarks) for result in results] == [1, 0]


def test_optional_pass_that_exceeds_its_quota_is_skipped_with_a_remark():
    (result,) = record_passes([FunctionPass("slow", exhaust_isl_quota, isl_quota=10, is_optional=True)], FUNCTION)
    assert result.after is FUNCTION
    assert [remark.text for remark in result.remarks] == [
        "isl operation limit (10) exceeded in pass slow, which was skipped"
    ]
    assert not isl.Set("{ [x] : 0 < x < 3 }").is_empty()


def test_required_pass_that_exceeds_its_quota_raises():
    with pytest.raises(Exception, match="in the pass slow"):
        run_passes([FunctionPass("slow", exhaust_isl_quota, isl_quota=10)], FUNCTION, TARGET)


def test_scop_pass_that_exceeds_its_quota_keeps_the_schedule():
    scop = extract_single_scop(multiply, np.ones((9, 9)), np.ones((9, 9)))
    result = run_scop_pass(ScopPass("slow", exhaust_isl_quota, isl_quota=10), scop)
    assert result.tree is scop.tree
    assert [(remark.topic, remark.pass_name) for remark in result.remarks] == [("isl quota", "slow")]


def test_invalid_ir_names_its_pass_in_debug_mode_only(monkeypatch):
    faulty = FunctionPass("faulty", lambda function, _: replace(function, body=(Assign(X, Var("y", F64)),)))
    with pytest.raises(AssertionError, match="invalid IR after the pass faulty: y is undefined"):
        run_passes([FunctionPass("keep", keep_ir), faulty], FUNCTION, TARGET)
    monkeypatch.delenv("POLYOPT_DEBUG")
    assert run_passes([faulty], FUNCTION, TARGET) != FUNCTION


def test_invalid_statement_in_a_scop_names_its_pass():
    def read_undefined_variable(scop, _):
        name, statement = next(iter(scop.statements.items()))
        changed = replace(statement, body=(replace(statement.body[0], value=Var("undefined", F64)),))
        return replace(scop, statements={**scop.statements, name: changed})

    scop_function = pipelines.extract_scops(lower_to_ir(multiply, np.ones((9, 9)), np.ones((9, 9))))
    with pytest.raises(AssertionError, match="after the pass faulty: undefined is undefined"):
        run_passes([ScopPass("faulty", read_undefined_variable)], scop_function, TARGET)


@pytest.mark.parametrize("target_name", ["cpu", "cuda"])
def test_dump_prints_every_level_of_the_ir(monkeypatch, capsys, target_name):
    monkeypatch.setenv("POLYOPT_DUMP", "all")
    results = []
    with observe_passes(results.append):
        pipelines.optimize_function(
            lower_to_ir(multiply, np.ones((9, 9)), np.ones((9, 9))), Target(Machine(), target_name)
        )
    dump = capsys.readouterr().err
    assert [line.split()[3] for line in dump.splitlines() if line.startswith("# IR after")] == [r.name for r in results]
    assert "    scop(0)\n" in dump and "# contraction" in dump and "location=" not in dump


@pytest.mark.parametrize("pipeline", [pipelines.CPU, pipelines.GPU])
def test_pipeline_has_unique_names_and_the_common_prefix(pipeline):
    assert len({pass_.name for pass_ in pipeline}) == len(pipeline)
    assert pipeline[: len(pipelines.COMMON)] == pipelines.COMMON


def test_unknown_dump_name_raises_and_lists_the_passes(monkeypatch):
    monkeypatch.delenv("POLYOPT_DEBUG")
    monkeypatch.setenv("POLYOPT_DUMP", "simplify,simplfy")
    with pytest.raises(polyopt.Error, match=r"unknown pass 'simplfy'.* simplify, .*map_to_device"):
        polyopt.jit(multiply)(np.ones(3), np.ones(3))


def test_dump_and_timers_take_effect_with_a_warm_cache(monkeypatch, capsys):
    def increment(x):
        return x + 1

    assert polyopt.jit(increment)(1.0) == 2 and not capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setenv("POLYOPT_DUMP", "frontend, simplify")
        assert polyopt.jit(increment)(1.0) == 2
    headings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("# IR")]
    assert headings == ["# IR after frontend (increment)", "# IR after simplify (increment)"]

    monkeypatch.setenv("POLYOPT_TIME_PASSES", "1")
    assert polyopt.jit(increment)(1.0) == 2
    title, *rows = capsys.readouterr().err.splitlines()
    assert title == "polyopt: pass times for increment"
    assert {"frontend", "simplify", "generate_loops", "print_c", "c_compiler", "total"} <= {r.split()[-1] for r in rows}
