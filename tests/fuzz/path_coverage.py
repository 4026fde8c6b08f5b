"""Machine descriptions that tile and parallelize small inputs, and coverage of the optimized code paths."""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from polyopt.driver.pass_manager import observe_passes
from polyopt.ir import Assign, For, If, LoopKind, Var, While
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.expr import const
from polyopt.ir.traversal import collect_nodes, get_operands, substitute_expr
from polyopt.target.tuning import CpuTuning
from polyopt.toolchain import compile_c

PATHS = ("tiled", "packed", "vector", "parallel")
_PROPERTIES = {"threads": 3, "lanes": 8, "vector_registers": 32, "interrupted": False}


def create_machine(seed):
    """Return a machine with tiny caches and thresholds for most values of `seed`, and the host machine otherwise."""
    rng, host = random.Random(seed), compile_c.get_toolchain().machine
    if rng.random() < 0.15:
        return host
    l1 = rng.choice([256, 512, 2048])
    tuning = CpuTuning(
        thread_work=rng.choice([1, 1, 200]),
        accumulators=rng.choice([1, 2, 4]),
        sum_block=rng.choice([2, 64]),
        stack_bytes=rng.choice([0, 4096]),
    )
    return replace(host, l1=l1, l2=4 * l1, l3=8 * l1, tuning=tuning)


@contextmanager
def record_compilations(machine):
    """Compile for `machine`. Yield a list that receives each function before and after `lower_for_cpu`."""
    compiled_functions, latest_outputs = [], {}

    def record_pass(result):
        latest_outputs[result.name] = result.after
        if result.name == "simplify_late":
            compiled_functions.append((latest_outputs["lower_contractions"], result.after))

    with (
        observe_passes(record_pass),
        mock.patch.object(compile_c, "get_host_machine", lambda: machine),
    ):
        yield compiled_functions


def find_executed_paths(annotated, lowered, values):
    """Return the members of `PATHS` that a call executes, by tracing the first, middle and last loop iterations.

    `values` maps size parameters to their values. Both arms of a data-dependent branch count as executed.
    """
    before, after = (
        set(_trace_block(annotated.body, dict(values), ())),
        set(_trace_block(lowered.body, dict(values), ())),
    )
    return (before - {"parallel"}) | (after & {"parallel"})


def _evaluate_on_machine(expr, values):
    properties = {
        n: const(_PROPERTIES[n.name], n.type) for n in collect_nodes(expr) if getattr(n, "name", "") in _PROPERTIES
    }
    return evaluate_expr(substitute_expr(expr, properties), values)


def _get_annotations(loop):
    annotations = ["tiled"] if "_tile" in loop.var.name else []
    if loop.kind is LoopKind.VECTOR:
        annotations.append("vector")
    if loop.kind in (LoopKind.PARALLEL, LoopKind.DYNAMIC):
        annotations.append("parallel")
    return annotations


def _sample_iterations(iterations, depth):
    """Return the middle one of `iterations`, and also the first and last if the nesting `depth` is below 3."""
    if not iterations:
        return set()
    middle = iterations[len(iterations) // 2]
    return {middle, iterations[0], iterations[-1]} if depth < 3 else {middle}


def _trace_block(block, values, enclosing_annotations):
    for stmt in block:
        match stmt:
            case If(condition, then, otherwise):
                is_true = _evaluate_on_machine(condition, values)
                for arm in (then, otherwise) if is_true is None else (then if is_true else otherwise,):
                    yield from _trace_block(arm, values, enclosing_annotations)
            case While(_, body):
                yield from _trace_block(body, values, enclosing_annotations)
            case For(var, start, stop, body, step):
                bounds = _evaluate_on_machine(start, values), _evaluate_on_machine(stop, values)
                iterations = [None, None] if None in bounds else range(*bounds, step)
                annotations = _get_annotations(stmt) if len(iterations) > 1 else []
                for value in _sample_iterations(iterations, len(enclosing_annotations)):
                    inner_values = {**values, var: value} if value is not None else values
                    yield from _trace_block(body, inner_values, (*enclosing_annotations, annotations))
            case Assign(target, value):
                yield from (annotation for annotations in enclosing_annotations for annotation in annotations)
                if any(node.type.vector for node in collect_nodes(*get_operands(stmt))):
                    yield "packed"
                if isinstance(target, Var):
                    if (number := _evaluate_on_machine(value, values)) is None:
                        values.pop(target, None)
                    else:
                        values[target] = number
