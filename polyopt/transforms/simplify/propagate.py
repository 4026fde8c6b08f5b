"""The forward pass: constant and copy propagation, and rewriting under the facts that hold at each statement.

k = i + 1                         for i in range(n - 1):
check(0 <= k < n)          ->         b[i] = a[i + 1]        (after dead code elimination removes `k`)
b[i] = a[k]
"""

from dataclasses import replace

from polyopt.analysis.expr_properties import get_flattened_operands, get_properties, is_inlinable, is_unaffected_by
from polyopt.analysis.loop_info import get_ordered_bounds
from polyopt.analysis.value_range.flow_facts import FlowFacts
from polyopt.ir import (
    BOOL,
    FALSE,
    INT,
    TRUE,
    Alloc,
    Assign,
    Block,
    Break,
    Buffer,
    Check,
    Const,
    Declare,
    Expr,
    For,
    If,
    Likelihood,
    Return,
    Stmt,
    Var,
    While,
    op,
)
from polyopt.ir.effects import Symbol, collect_symbols
from polyopt.ir.expr import is_linear_sum
from polyopt.ir.traversal import has_loop_break, map_operands, replace_buffers
from polyopt.transforms.simplify import simplify_branches, simplify_loops
from polyopt.transforms.simplify.context import SimplifyContext, reuse_if_equal
from polyopt.transforms.simplify.rewriter import ExprRewriter


def propagate_values(block: Block, context: SimplifyContext, rewrite: ExprRewriter) -> Block:
    """Return `block` with definitions propagated and every expression simplified by `rewrite`."""
    propagator = _Propagator(context, rewrite)
    block = propagator.rewrite_block(block, collect_entry_facts(context))
    context.allocations.update(propagator.resized.values())
    return replace_buffers(block, propagator.resized)


def collect_entry_facts(context: SimplifyContext) -> FlowFacts:
    """Return the facts at the entry of `context.function`: its guards hold, and array extents are nonnegative."""
    facts = FlowFacts()
    for param in context.function.params:
        for extent in param.shape if isinstance(param, Buffer) else ():
            facts.assume_condition(op("le", 0, extent))
    for guard in context.function.guards:
        facts.assume_condition(guard)
    return facts


def _has_terminator(block: Block) -> bool:
    """Return whether `block` ends in a jump or a failing check on every path."""
    match block[-1:]:
        case (Break() | Return() | Check(Const(False)),):
            return True
        case (If(_, then, otherwise),):
            return _has_terminator(then) and _has_terminator(otherwise)
    return False


class _Propagator:
    def __init__(self, context: SimplifyContext, rewrite: ExprRewriter) -> None:
        self.context, self.rewrite = context, rewrite
        self.resized: dict[Buffer, Buffer] = {}
        self._loop_depth = 0

    def rewrite_block(self, block: Block, facts: FlowFacts) -> Block:
        result: list[Stmt] = []
        for index, stmt in enumerate(block):
            new = self._rewrite_statement(stmt, facts)
            result += new
            if _has_terminator(new) and index + 1 < len(block):
                self.context.record_rule("unreachable")
                break
        return tuple(result)

    def _rewrite_statement(self, stmt: Stmt, facts: FlowFacts) -> Block:
        if isinstance(stmt, While):
            return self._rewrite_while(stmt, facts)
        stmt = reuse_if_equal(stmt, map_operands(stmt, lambda value: self.rewrite(value, facts)))
        match stmt:
            case Assign(target, value) if target is value:
                self.context.record_rule("self-assignment")
                return ()
            case Assign(Var() as var, value):
                self._record_assignment(var, value, facts)
            case Check(Const(True)):
                self.context.record_rule("passed-check")
                return ()
            case Check(condition):
                facts.assume_condition(condition)
            case If():
                return self._rewrite_if(stmt, facts)
            case For():
                return self._rewrite_for(stmt, facts)
            case _:
                if isinstance(stmt, Alloc):
                    self._rewrite_layout(stmt.buffer, facts)
                facts.invalidate_symbols(self.context.aliases.find_modified_symbols(stmt))
        return (stmt,)

    def _record_assignment(self, var: Var, value: Expr, facts: FlowFacts) -> None:
        is_scalar_integer = var.type.is_integer and not get_properties(value).has_vectors
        bounds = facts.compute_range(value) if is_scalar_integer else None
        facts.invalidate_symbols([var])
        can_propagate = is_inlinable(value) and var not in collect_symbols(value)
        if can_propagate and self._is_profitable_to_duplicate(value):
            facts.record_definition(var, value)
        elif can_propagate and var.type == INT and not get_properties(value).has_loads:
            facts.record_equality(var, value)
        if bounds:
            facts.restrict_range(var, bounds)

    def _is_profitable_to_duplicate(self, value: Expr) -> bool:
        """Return whether `value` should be substituted into all of its uses.

        Substituting index arithmetic makes subscripts affine, and substituting a cheap value makes a nest perfect.
        """
        properties = get_properties(value)
        if properties.node_count == 1 and not properties.has_loads:
            return True
        if self.context.late:
            return (
                is_linear_sum(value)
                and properties.node_count <= 16
                and all(isinstance(atom, Var) for atom in get_flattened_operands(value))
            )
        if value.type in (INT, BOOL) and not properties.has_loads:
            return properties.node_count <= 64
        if self._loop_depth:
            max_cost = 6
        elif properties.has_loads:
            max_cost = 0
        else:
            max_cost = 1
        return properties.node_count <= 32 and properties.cost <= max_cost

    def _rewrite_layout(self, buffer: Buffer, facts: FlowFacts) -> None:
        """Express the shape and strides of the temporary `buffer` in terms of variables that are never assigned."""
        if self.context.late or self.context.allocations[buffer] > 1 or not self.context.is_private(buffer):
            return
        shape, strides = (tuple(self.rewrite(e, facts) for e in axes) for axes in (buffer.shape, buffer.strides))
        symbols = set[Symbol]().union(*map(collect_symbols, (*shape, *strides)))
        is_immutable = all(isinstance(symbol, Var) and symbol not in self.context.assigned for symbol in symbols)
        if is_immutable and (shape, strides) != (buffer.shape, buffer.strides):
            self.resized[buffer] = Buffer(buffer.name, buffer.type, shape, strides)

    def _rewrite_if(self, stmt: If, facts: FlowFacts) -> Block:
        if isinstance(stmt.condition, Const):
            return self._inline_taken_arm(stmt, stmt.then if stmt.condition is TRUE else stmt.otherwise, facts)
        then, otherwise = (
            self._rewrite_arm(stmt.condition, truth, arm, facts)
            for truth, arm in ((True, stmt.then), (False, stmt.otherwise))
        )
        if _has_terminator(then) != _has_terminator(otherwise):
            facts.assume_condition(stmt.condition, _has_terminator(otherwise))
        facts.invalidate_symbols(self.context.aliases.find_modified_symbols(stmt))
        return simplify_branches.canonicalize_branch(
            reuse_if_equal(stmt, replace(stmt, then=then, otherwise=otherwise)), self.context
        )

    def _rewrite_arm(self, condition: Expr, truth: bool, block: Block, facts: FlowFacts) -> Block:
        if not block:
            return block
        inner = facts.copy_for_block()
        inner.assume_condition(condition, truth)
        return self.rewrite_block(block, inner)

    def _inline_taken_arm(self, stmt: If, arm: Block, facts: FlowFacts) -> Block:
        """Replace `stmt` with its taken `arm`. The arm remains a nested block if scheduling declared symbols in it."""
        if any(isinstance(s, Declare) or (self.context.late and isinstance(s, Alloc)) for s in arm):
            scope = If(TRUE, self.rewrite_block(arm, facts.copy_for_block()), location=stmt.location)
            facts.invalidate_symbols(self.context.aliases.find_modified_symbols(stmt))
            return (reuse_if_equal(stmt, scope),)
        self.context.record_rule("constant-branch")
        return self.rewrite_block(arm, facts)

    def _rewrite_loop_body(self, body: Block, facts: FlowFacts) -> Block:
        self._loop_depth += 1
        body = self.rewrite_block(body, facts)
        self._loop_depth -= 1
        return body

    def _rewrite_for(self, loop: For, facts: FlowFacts) -> Block:
        if facts.can_prove_inequality("le", *reversed(get_ordered_bounds(loop))):
            self.context.record_rule("zero-trip")
            return ()
        modified = self.context.aliases.find_modified_symbols(loop)
        start, stop = (
            self._get_invariant_bound(bound, modified, is_upper, facts)
            for bound, is_upper in ((loop.start, loop.step < 0), (loop.stop, loop.step > 0))
        )
        inner = facts.copy_for_block()
        inner.invalidate_symbols(modified)
        inner.enter_loop(loop, start, stop)
        loop = reuse_if_equal(loop, replace(loop, body=self._rewrite_loop_body(loop.body, inner)))
        if (copies := simplify_loops.unroll_short_loop(loop, self.context)) is not None:
            return self.rewrite_block(copies, facts)
        result = simplify_loops.substitute_induction_variables(loop, facts, self.context)
        if result == (loop,) and (guard := simplify_loops.build_closed_form_guard(loop, facts, self.context)):
            inner = facts.copy_for_block()
            inner.assume_condition(guard)
            if (closed_form := simplify_loops.substitute_induction_variables(loop, inner, self.context)) != result:
                result = (If(guard, closed_form, result, likelihood=Likelihood.LIKELY, location=loop.location),)
        facts.invalidate_symbols(modified)
        return result

    @staticmethod
    def _get_invariant_bound(bound: Expr, modified: set[Symbol], is_upper: bool, facts: FlowFacts) -> Expr | int:
        """Return the loop bound `bound` or, if it depends on `modified`, a conservative constant."""
        if is_unaffected_by(bound, modified):
            return bound
        low, high = facts.compute_range(bound)
        return high if is_upper else low

    def _rewrite_while(self, loop: While, facts: FlowFacts) -> Block:
        facts.invalidate_symbols(self.context.aliases.find_modified_symbols(loop))
        condition = self.rewrite(loop.condition, facts)
        if condition is FALSE:
            self.context.record_rule("zero-trip")
            return ()
        inner = facts.copy_for_block()
        inner.assume_condition(condition)
        body = self._rewrite_loop_body(loop.body, inner)
        if not has_loop_break(body):
            facts.assume_condition(condition, False)
        return (reuse_if_equal(loop, replace(loop, condition=condition, body=body)),)
