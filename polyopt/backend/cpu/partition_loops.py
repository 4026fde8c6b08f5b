"""Partition an innermost loop into a prologue, a steady state and an epilogue (loop partitioning, as in Halide).

The steady state is free of comparisons, clamps and modulo operations on the induction variable:

    for i in range(n):  # vector              for i in range(0, 1): <original body>
        b[i] = a[(i - 1) % n]                 for i in range(1, n): b[i] = a[i - 1]  # vector

A heuristic chooses the value that each condition has in the steady state. A wrong choice affects only speed, since
the bounds are derived from it.
"""

from collections import Counter
from dataclasses import replace

from polyopt.analysis.loop_info import compute_trip_count, is_innermost
from polyopt.backend.cpu.vectorize.inner_loops import can_vectorize_masked
from polyopt.backend.cpu.version_offsets import OffsetVersioner
from polyopt.ir import (
    BOOL,
    FALSE,
    INT,
    ONE,
    TRUE,
    ZERO,
    Assign,
    Block,
    Buffer,
    Check,
    Const,
    Expr,
    For,
    If,
    Likelihood,
    LoopKind,
    Op,
    Stmt,
    Var,
    const,
    op,
)
from polyopt.ir.builder import fold_node
from polyopt.ir.effects import get_effects, is_invariant
from polyopt.ir.expr import make_max, make_min, to_terms
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import (
    collect_expressions,
    collect_loads,
    collect_nodes,
    contains_statement,
    has_loop_break,
    map_expressions,
    map_operands,
    map_statements,
    substitute_block,
    substitute_expr,
    transform_expr,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.transforms.pass_context import LoweringContext


def partition_loops(block: Block, context: LoweringContext) -> Block:
    """Partition the innermost vector and parallel loops in `block` that have step 1."""

    def visit_statement(stmt: Stmt) -> Block:
        if not isinstance(stmt, For) or stmt.kind not in (LoopKind.VECTOR, LoopKind.PARALLEL) or stmt.step != 1:
            return (stmt,)
        is_short = (
            isinstance(trip_count := compute_trip_count(stmt), Const)
            and trip_count.value < tuning.MIN_PARTITION_TRIP_COUNT
        )
        return (
            (stmt,)
            if is_short or not is_innermost(stmt) or has_loop_break(stmt.body)
            else _partition_loop(stmt, context)
        )

    return map_statements(block, visit_statement)


def _partition_loop(loop: For, context: LoweringContext) -> Block:
    simplifier = _SteadyStateSimplifier(loop, context)
    body = simplifier.simplify_body(loop.body)
    if not simplifier.lower_bounds and not simplifier.upper_bounds:
        return (loop,)
    preheader = simplifier.versioner.preheader
    name = get_base_name(loop.var.name)
    start = context.create_temporary(preheader, f"{name}_start", loop.start)
    stop = context.create_temporary(preheader, f"{name}_stop", loop.stop)
    low = make_max([start, *simplifier.lower_bounds])
    low = (
        context.create_temporary(preheader, f"{name}_steady_start", op("min", low, stop))
        if simplifier.lower_bounds
        else start
    )
    high = make_min([stop, *simplifier.upper_bounds])
    high = (
        context.create_temporary(preheader, f"{name}_steady_stop", op("max", high, low))
        if simplifier.upper_bounds
        else stop
    )
    steady_state = replace(loop, start=low, stop=high, body=body)
    boundary_loop = replace(loop, kind=LoopKind.VECTOR)
    new_loads = set(collect_loads(*collect_expressions(body)))
    original_loads = set(collect_loads(*collect_expressions(simplifier.inline_derived_indices(loop.body))))
    has_rewritten_accesses = not new_loads <= original_loads
    if has_rewritten_accesses or context.machine.vector_bytes < 64 or not can_vectorize_masked(boundary_loop, context):
        boundary_loop = replace(loop, kind=LoopKind.SERIAL, reduces=frozenset())
    if not simplifier.upper_bounds:
        return *preheader, replace(boundary_loop, start=start, stop=low), steady_state
    if not simplifier.lower_bounds:
        return *preheader, steady_state, replace(boundary_loop, start=high, stop=stop)
    side = context.create_variable("boundary")
    is_prologue = op("eq", side, 0)
    merged_boundaries = replace(
        boundary_loop, start=op("select", is_prologue, start, high), stop=op("select", is_prologue, low, stop)
    )
    return *preheader, For(
        side, ZERO, const(2), (merged_boundaries, If(is_prologue, (steady_state,))), location=loop.location
    )


class _SteadyStateSimplifier:
    """Simplifies a loop body, and collects the bounds on the induction variable under which the result is valid."""

    def __init__(self, loop: For, context: LoweringContext) -> None:
        self.loop = loop
        self.versioner = OffsetVersioner(loop, context, self.build_nonempty_test)
        self.lower_bounds: dict[Expr, None] = {}
        self.upper_bounds: dict[Expr, None] = {}
        shapes = [extent for name in get_effects(loop).symbols if isinstance(name, Buffer) for extent in name.shape]
        self.size_terms = {
            atom for size in (*shapes, *collect_nodes(loop.stop)) if size.type == INT for atom in to_terms(size)
        } - {ONE}

    def simplify_body(self, body: Block) -> Block:
        """Return the steady-state form of `body`, iterating to a fixed point."""
        if not any(self.is_candidate(node) for node in collect_nodes(*collect_expressions(body))):
            return body
        while True:
            new_body = self.inline_derived_indices(
                body if contains_statement(body, Check) else self.version_offsets(body)
            )
            new_body = map_statements(
                map_expressions(new_body, lambda value: transform_expr(value, self.simplify_node)),
                _fold_constant_branch,
            )
            if new_body == body:
                return body
            body = new_body

    def build_nonempty_test(self) -> Expr:
        """Return the condition that the steady state has an iteration, given the bounds collected so far."""
        return op("lt", make_max([self.loop.start, *self.lower_bounds]), make_min([self.loop.stop, *self.upper_bounds]))

    def version_offsets(self, body: Block) -> Block:
        """Return `body` with overflow-free subscripts, and without loop-invariant checks."""
        versioner, var = self.versioner, self.loop.var
        body, new_body = versioner.rewrite_body(body), list[Stmt]()
        for stmt in body:
            if (
                isinstance(stmt, If)
                and stmt.likelihood is Likelihood.LIKELY
                and is_invariant(stmt.condition, self.loop)
            ):
                versioner.assume_condition(stmt.condition)
                new_body += stmt.then
            else:
                new_body.append(stmt)
        for margin in versioner.inequalities:
            if to_terms(margin)[var] > 0:
                self.lower_bounds[var - margin] = None
            else:
                self.upper_bounds[margin + var + 1] = None
        self.upper_bounds |= {
            op("select", condition, self.loop.stop, self.loop.start): None for condition in versioner.conditions
        }
        return tuple(new_body)

    @staticmethod
    def is_candidate(node: Expr) -> bool:
        """Return whether bounds on the induction variable could simplify `node`."""
        tests = ("lt", "le", "eq", "ne", "min", "max", "mod", "truncmod")
        return isinstance(node, Op) and node.name in tests and node.args[0].type == INT

    def inline_derived_indices(self, body: Block) -> Block:
        """Forward-substitute the integers that `body` assigns once, to the induction variable plus an invariant."""
        write_counts = Counter(stmt.target for stmt in walk_statements(body) if isinstance(stmt, Assign))
        exposed = get_effects(*body).upward_exposed
        definitions: dict[Expr, Expr] = {
            stmt.target: stmt.value
            for stmt in walk_statements(body)
            if isinstance(stmt, Assign) and isinstance(stmt.target, Var) and stmt.target.type == INT
            if write_counts[stmt.target] == 1
            and stmt.target not in exposed
            and self.is_invariant_scalar(stmt.value - self.loop.var)
        }

        def visit_statement(stmt: Stmt) -> Block:
            if isinstance(stmt, If):
                return (
                    map_operands(stmt, lambda value: transform_expr(value, lambda node: definitions.get(node, node))),
                )
            return (
                (stmt,)
                if isinstance(stmt, Assign) and stmt.target in definitions
                else substitute_block((stmt,), definitions)
            )

        return map_statements(body, visit_statement) if definitions else body

    def is_invariant_scalar(self, value: Expr) -> bool:
        return is_invariant(value, self.loop) and not collect_loads(value)

    def is_below(self, threshold: Expr) -> bool | None:
        """Predict whether the steady state lies below `threshold`, or return None if there is no prediction.

        A threshold that is an array size plus an offset is assumed to be near the end of the loop.
        """
        threshold = substitute_expr(threshold, dict.fromkeys(self.versioner.hoisted_offsets.values(), ZERO))
        positive_terms = [atom for atom, scale in to_terms(threshold).items() if scale > 0 and atom is not ONE]
        if self.size_terms.intersection(positive_terms):
            return True
        if any(isinstance(atom, Var) for atom in positive_terms):
            return None
        if isinstance(self.loop.stop, Const) and isinstance(threshold, Const):
            return 2 * threshold.value > self.loop.stop.value
        return None if to_terms(threshold).get(ONE, 0) > tuning.MAX_PROLOGUE_TRIP_COUNT else False

    def assume_sign(self, value: Expr) -> bool | None:
        """Predict whether `value < 0` in the steady state, and add the bound that guarantees it. None if unknown."""
        var = self.loop.var
        is_increasing = self.is_invariant_scalar(value - var)
        if not is_increasing and not self.is_invariant_scalar(value + var):
            return None
        threshold = var - value if is_increasing else value + var + 1
        below = self.is_below(threshold)
        if below is None:
            return None
        (self.upper_bounds if below else self.lower_bounds)[threshold] = None
        return below == is_increasing

    def simplify_node(self, node: Expr) -> Expr:
        """Return the steady-state form of `node`, and add the bounds that it requires."""
        if not self.is_candidate(node):
            return fold_node(node)
        assert isinstance(node, Op)
        (a, b), name = node.args, node.name
        if name in ("mod", "truncmod"):
            multiple = to_terms(a).get(b, 0)
            if (
                isinstance(b, Const)
                or not self.is_invariant_scalar(b)
                or not self.is_invariant_scalar(a - self.loop.var)
                or multiple < 0
            ):
                return node
            period_start = self.loop.var - (a - b * multiple)
            self.lower_bounds[period_start] = self.upper_bounds[period_start + b] = None
            return a - b * multiple
        if name in ("eq", "ne"):
            difference = a - b if self.is_invariant_scalar(a - b - self.loop.var) else b - a
            below = self.is_below(self.loop.var - difference)
            if below is None or self.assume_sign(difference if below else difference - 1) is not below:
                return node
            return FALSE if name == "eq" else TRUE
        is_less = self.assume_sign(a - b - 1 if name == "le" else a - b)
        if is_less is None:
            return node
        if node.type == BOOL:
            return const(is_less, BOOL)
        smaller, larger = (a, b) if is_less else (b, a)
        return smaller if name == "min" else larger


def _fold_constant_branch(stmt: Stmt) -> Block:
    if isinstance(stmt, If) and isinstance(stmt.condition, Const):
        return stmt.then if stmt.condition.value else stmt.otherwise
    return (stmt,)
