"""The backward pass: dead code elimination, and forward substitution of single-use values."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, replace

from polyopt.analysis.liveness import compute_live_at_back_edge, find_required_symbols
from polyopt.ir import (
    Alloc,
    Assign,
    Bind,
    Block,
    Break,
    Buffer,
    Declare,
    For,
    Function,
    If,
    Load,
    Return,
    Stmt,
    Var,
    While,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.traversal import contains_statement, get_child_blocks, get_defined_symbol, get_operands, map_statements
from polyopt.transforms.simplify import forward_substitute, simplify_branches, simplify_loops
from polyopt.transforms.simplify.context import SimplifyContext, reuse_if_equal


def eliminate_dead_code(block: Block, context: SimplifyContext) -> Block:
    """Return `block` without dead statements. The early run also substitutes single-use values."""
    live_out = context.function.live_out
    eliminator = _DeadCodeEliminator(context, find_required_symbols(block, {*context.parameters, *live_out}))
    return eliminator.rewrite_block(block, set(live_out), frozenset())


def eliminate_dead_scalars(block: Block, live_out: Set[Symbol]) -> Block:
    """Return the C code `block` without the scalar computations on which neither `live_out` nor an array depends.

    As C permits, every loop is assumed to terminate.
    """
    buffers = tuple(symbol for symbol in get_effects(*block).symbols if isinstance(symbol, Buffer))
    context = SimplifyContext(Function("", buffers, ()), Counter(), late=True)
    result = simplify_branches.fold_constant_branches(block)
    while True:
        required = find_required_symbols(result, {*buffers, *live_out})
        eliminator = _DeadCodeEliminator(context, required, assumes_termination=True)
        previous, result = result, eliminator.rewrite_block(result, set(live_out), frozenset())
        if result == previous:
            return map_statements(result, _swap_empty_arm)


def _swap_empty_arm(stmt: Stmt) -> Block:
    return (stmt.swap_arms() if isinstance(stmt, If) and not stmt.then else stmt,)


@dataclass(frozen=True)
class _DeadCodeEliminator:
    context: SimplifyContext
    required: Set[Symbol]
    assumes_termination: bool = False

    def rewrite_block(self, block: Block, live: set[Symbol], live_at_break: Set[Symbol]) -> Block:
        """Return the rewritten `block`, and update `live` in place from its live-out set to its live-in set."""
        live_statements: list[Stmt] = []
        uses = forward_substitute.SingleUseTracker()
        referenced: set[Symbol] = set()
        pending = list(block)
        while pending:
            stmt = pending.pop()
            if self._is_dead(stmt, live, referenced):
                self.context.record_rule("dead-binding" if isinstance(get_defined_symbol(stmt), Var) else "dead-array")
                continue
            live_inside: set[Symbol] = set()
            if get_child_blocks(stmt):
                stmt, live_inside = self._rewrite_compound(stmt, live, live_at_break)
                if (replacement := self._simplify_control_flow(stmt, live)) is not None:
                    pending += replacement
                    continue
            elif isinstance(stmt, Break | Return):
                live.clear()
                live_inside = set(live_at_break if isinstance(stmt, Break) else self.context.function.live_out)
            if isinstance(stmt, Assign | Declare):
                live.discard(stmt.target if isinstance(stmt, Assign) else stmt.var)
            uses.record_statement(stmt, len(live_statements), live, live_inside)
            if isinstance(stmt, If):
                live.clear()
            live |= live_inside
            live.update(
                *map(collect_symbols, get_operands(stmt)), () if get_child_blocks(stmt) else get_effects(stmt).reads
            )
            referenced |= get_effects(stmt).symbols
            live_statements.append(stmt)
        return (
            tuple(reversed(live_statements))
            if self.context.late
            else forward_substitute.substitute_single_uses(live_statements, uses, self.context)
        )

    def _is_dead(self, stmt: Stmt, live: set[Symbol], referenced: set[Symbol]) -> bool:
        match stmt:
            case Assign(Var() as var):
                return var not in live or var not in self.required
            case Assign(Load(buffer)):
                return buffer not in self.required or (buffer not in live and self.context.is_private(buffer))
            case Bind(buffer):
                return buffer not in self.required
            case Alloc(buffer):
                return buffer not in referenced and buffer not in self.context.parameters
            case Declare(var):
                return var not in referenced
            case For() | While() if self.assumes_termination:
                return all(isinstance(symbol, Var) and symbol not in live for symbol in get_effects(stmt).writes)
        return False

    def _rewrite_compound(self, stmt: Stmt, live: set[Symbol], live_at_break: Set[Symbol]) -> tuple[Stmt, set[Symbol]]:
        """Return `stmt` with its child blocks rewritten, and the union of their live-in sets."""
        if isinstance(stmt, If):
            then_live, else_live = set(live), set(live)
            then = self.rewrite_block(stmt.then, then_live, live_at_break)
            otherwise = self.rewrite_block(stmt.otherwise, else_live, live_at_break)
            return reuse_if_equal(stmt, replace(stmt, then=then, otherwise=otherwise)), then_live | else_live
        assert isinstance(stmt, For | While)
        live_out = self.context.function.live_out
        may_return_results = live_out and contains_statement(stmt.body, Return)
        live_inside = compute_live_at_back_edge(stmt, live | live_out if may_return_results else live)
        body = self.rewrite_block(stmt.body, live_inside, live)
        new = replace(stmt, body=body)
        if isinstance(new, For):
            live_inside.discard(new.var)
            new = replace(new, reduces=new.reduces & get_effects(*body).writes) if new.reduces else new
        return reuse_if_equal(stmt, new), live_inside

    def _simplify_control_flow(self, stmt: Stmt, live: set[Symbol]) -> Block | None:
        """Return simpler statements that are equivalent to the loop or branch `stmt`, or None."""
        if not any(get_child_blocks(stmt)) and not isinstance(stmt, While):
            self.context.record_rule("empty-block")
            return ()
        if self.context.late:
            return None
        if isinstance(stmt, If):
            return simplify_branches.convert_to_selects(stmt, live, self.context)
        return simplify_loops.collapse_invariant_loop(stmt, self.context) if isinstance(stmt, For) else None
