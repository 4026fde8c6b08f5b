"""The simplifier. `polyopt.rules.catalog` lists its rules.

The early run canonicalizes for scop extraction: it iterates to a fixed point, and preserves perfect loop nests.
The late run follows scheduling and processes much more code, so it applies each pass once; it ends with
loop-invariant code motion and common subexpression elimination.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from polyopt.ir import Block, Function
from polyopt.target import tuning
from polyopt.transforms.cse import eliminate_common_subexpressions, eliminate_redundant_loads
from polyopt.transforms.licm import hoist_loop_invariants
from polyopt.transforms.simplify.context import SimplifyContext
from polyopt.transforms.simplify.dead_code import eliminate_dead_code
from polyopt.transforms.simplify.fast_math import factor_expressions, introduce_reciprocals, reuse_products
from polyopt.transforms.simplify.fast_math_reductions import merge_sums, split_sums
from polyopt.transforms.simplify.propagate import propagate_values
from polyopt.transforms.simplify.repair_definitions import repair_definitions
from polyopt.transforms.simplify.rewriter import ExprRewriter
from polyopt.transforms.simplify.simplify_arrays import simplify_arrays
from polyopt.transforms.unswitch_loops import unswitch_loops

__all__ = ["prepare_for_vectorization", "simplify_function"]


def prepare_for_vectorization(function: Function) -> Function:
    """Eliminate repeated loads in `function`. This must run between scheduling and the lowering of loop annotations."""
    return replace(
        function, body=eliminate_redundant_loads(function.body, SimplifyContext(function, Counter(), late=True))
    )


def simplify_function(function: Function, *, rule_counts: Counter[str] | None = None, late: bool = False) -> Function:
    """Return `function` after the early run, or the late run if `late`. Add each rule's uses to `rule_counts`."""
    counts = Counter[str]() if rule_counts is None else rule_counts
    propagate = partial(propagate_values, rewrite=ExprRewriter(counts, late=late, math=function.math))

    def run_passes(function: Function, *passes: Callable[[Block, SimplifyContext], Block]) -> Function:
        context, body = SimplifyContext(function, counts, late=late), function.body
        for run_pass in passes:
            body = run_pass(body, context)
        return function if body == function.body else replace(function, body=body)

    def run_to_fixed_point(function: Function) -> Function:
        for _ in range(tuning.MAX_SIMPLIFIER_ROUNDS):
            previous = function
            function = run_passes(function, propagate, eliminate_dead_code)
            function = run_passes(function, simplify_arrays)
            if function is previous:
                break
        return function

    is_fast_math = function.math == "fast"
    if late:
        result = run_passes(
            function,
            unswitch_loops,
            propagate,
            eliminate_dead_code,
            *([introduce_reciprocals] if is_fast_math else []),
            hoist_loop_invariants,
            eliminate_common_subexpressions,
        )
    else:
        result = run_to_fixed_point(function)
        if is_fast_math:
            result = run_to_fixed_point(run_passes(result, merge_sums, split_sums, factor_expressions, reuse_products))
    return result if result is function else repair_definitions(result)
