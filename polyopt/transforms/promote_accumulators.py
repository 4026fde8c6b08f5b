"""Promote reduction accumulators from memory to scalars."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from polyopt.analysis.alias import AliasAnalysis
from polyopt.analysis.loop_parallelism import is_buffer_disjoint_across_iterations
from polyopt.analysis.reductions import find_accumulators
from polyopt.ir import (
    F32,
    F64,
    Assign,
    Block,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Likelihood,
    Load,
    MathMode,
    Return,
    Stmt,
    Var,
    any_of,
    cast,
    op,
)
from polyopt.ir.effects import Symbol, get_effects, is_invariant
from polyopt.ir.names import NameGenerator
from polyopt.ir.reductions import ReductionUpdate, get_reduction_identity, match_reduction_update
from polyopt.ir.traversal import (
    contains_statement,
    get_child_blocks,
    get_defined_symbol,
    map_blocks,
    map_statements,
    walk_statements,
)
from polyopt.target import tuning


def iterate_reduction_updates(block: Block) -> Iterator[ReductionUpdate]:
    """Yield the reduction updates in `block` and its nested blocks."""
    for stmt in block:
        if update := match_reduction_update(stmt):
            yield update
        else:
            for inner in get_child_blocks(stmt):
                yield from iterate_reduction_updates(inner)


def map_reduction_updates(block: Block, rewrite: Callable[[ReductionUpdate], Assign | None]) -> Block:
    """Replace each reduction update in `block` with the result of `rewrite`, unless that is None.

    An update in a branch with a likelihood remains in that branch.
    """

    def visit_statement(stmt: Stmt) -> Stmt:
        has_likelihood = isinstance(stmt, If) and stmt.likelihood is not Likelihood.UNKNOWN
        if not has_likelihood and (update := match_reduction_update(stmt)):
            return replace(rewritten, location=stmt.location) if (rewritten := rewrite(update)) else stmt
        return map_blocks(stmt, lambda inner: map_reduction_updates(inner, rewrite))

    return tuple(map(visit_statement, block))


def build_reduction_update(
    target: Var | Load, operator: str, operand: Expr, allow_reassociation: bool = False
) -> Assign:
    """Build the assignment `target = operator(target, operand)`."""
    return Assign(target, op(operator, target, operand), allow_reassociation)


def merge_partial_result(target: Load, operator: str, partial: Expr) -> Stmt:
    """Build the statement that combines `partial` into `target` with `operator`.

    The store is skipped if `partial` is still the identity, because `target` may then be out of bounds.
    """
    changed = op("ne", partial, get_reduction_identity(operator, partial.type))
    if partial.type.is_float and operator == "add":
        changed = any_of(changed, op("not", op("signbit", partial)))
    return If(changed, (Assign(target, cast(op(operator, cast(target, partial.type), partial), target.type)),))


def rename_reduction_targets(block: Block, original_names: Mapping[Symbol, Symbol]) -> Block:
    """Update `reduces` of the loops in `block`. `original_names` maps each new accumulator to the one it replaces."""

    def visit_statement(stmt: Stmt) -> tuple[Stmt]:
        if not isinstance(stmt, For):
            return (stmt,)
        new_names = {
            name for name, original in original_names.items() if isinstance(name, Var) or original in stmt.reduces
        }
        return (replace(stmt, reduces=(stmt.reduces | new_names) & get_effects(stmt).writes),)

    return map_statements(block, visit_statement)


def _has_invariant_target(update: ReductionUpdate, loop: For) -> bool:
    return all(is_invariant(index, loop) for index in update.target.children)


def _promote_to_scalars(
    loop: For, promoted: list[ReductionUpdate], name_generator: NameGenerator, widen: bool = False
) -> tuple[Block, For, Block]:
    """Replace the target of each update in `promoted` with a scalar, which is float64 if `widen` is true.

    Return the initializations to the identity, the rewritten `loop`, and the statements that merge the scalars back.
    """
    updates_by_target = {update.target: update for update in promoted}
    scalars = {
        t: Var(name_generator(f"{u.symbol.name}.sum"), F64 if widen else t.type) for t, u in updates_by_target.items()
    }

    def redirect_update(update: ReductionUpdate) -> Assign | None:
        if (scalar := scalars.get(update.target)) is None:
            return None
        return build_reduction_update(
            scalar, update.operator, cast(update.operand, scalar.type), update.allow_reassociation
        )

    rewritten = replace(loop, body=map_reduction_updates(loop.body, redirect_update))
    (result,) = rename_reduction_targets(
        (rewritten,), {scalars[target]: u.symbol for target, u in updates_by_target.items()}
    )
    assert isinstance(result, For)
    before = tuple(
        Assign(scalars[t], get_reduction_identity(u.operator, scalars[t].type)) for t, u in updates_by_target.items()
    )
    after = tuple(
        merge_partial_result(t, u.operator, scalars[t])
        if isinstance(t, Load)
        else Assign(t, cast(op(u.operator, cast(t, scalars[t].type), scalars[t]), t.type))
        for t, u in updates_by_target.items()
    )
    return before, result, after


def promote_accumulators(
    loop: For, mode: MathMode, aliases: AliasAnalysis, name_generator: NameGenerator
) -> tuple[Block, For, Block]:
    """Promote the array reductions of the annotated `loop` that have loop-invariant subscripts to scalars.

    The loop may also read the buffer. The annotation guarantees that such a read never accesses an element that two
    iterations update, and every iteration updates each promoted target, because the updates are then unconditional.
    """
    buffers = [name for name in loop.reduces if isinstance(name, Buffer)]
    if not buffers:
        return (), loop, ()
    pure_accumulators, all_updates = find_accumulators(loop.body), list(iterate_reduction_updates(loop.body))
    branches = (s for s in walk_statements(loop.body) if isinstance(s, If) and not match_reduction_update(s))
    conditional = get_effects(*branches).writes

    def can_promote(buffer: Buffer) -> bool:
        buffer_updates = [update for update in all_updates if update.symbol is buffer]
        safe = buffer in pure_accumulators or (
            buffer not in conditional and len(buffer_updates) == _count_stores(loop.body, buffer)
        )
        consistent = len({(u.target, u.operator) for u in buffer_updates}) == len({u.target for u in buffer_updates})
        is_reorderable = all(
            (buffer in pure_accumulators or _has_invariant_target(update, loop)) and update.may_reorder(mode)
            for update in buffer_updates
        )
        return safe and consistent and is_reorderable and not aliases.is_aliased_in(buffer, loop)

    names = set(filter(can_promote, buffers))
    promoted = [update for update in all_updates if update.symbol in names and _has_invariant_target(update, loop)]
    before, loop, after = _promote_to_scalars(loop, promoted, name_generator)
    disjoint = {buffer for buffer in names if is_buffer_disjoint_across_iterations(buffer, loop, aliases)}
    return before, replace(loop, reduces=loop.reduces - disjoint), after


def _count_stores(block: Block, buffer: Buffer) -> int:
    return sum(1 for stmt in walk_statements(block) if get_defined_symbol(stmt) is buffer)


def widen_sum_accumulators(block: Block, aliases: AliasAnalysis, name_generator: NameGenerator) -> Block:
    """Accumulate the long float32 library sums in `block` in float64, at least as accurately as pairwise summation."""

    def visit_statement(stmt: Stmt) -> Block:
        if not any(
            isinstance(s, Assign) and s.allow_reassociation and s.target.type == F32 for s in walk_statements((stmt,))
        ):
            return (stmt,)
        before: Block = ()
        after: Block = ()
        if isinstance(stmt, For) and not _is_short(stmt) and not contains_statement([stmt], Return):
            promoted = [
                update
                for name, name_updates in find_accumulators(stmt.body).items()
                if all(
                    update.allow_reassociation
                    and update.operator == "add"
                    and update.target.type == F32
                    and _has_invariant_target(update, stmt)
                    for update in name_updates
                )
                and not aliases.is_aliased_in(name, stmt)
                and _is_only_assigned(name, stmt)
                for update in name_updates
            ]
            before, stmt, after = _promote_to_scalars(stmt, promoted, name_generator, widen=True)
        return *before, map_blocks(stmt, lambda inner: widen_sum_accumulators(inner, aliases, name_generator)), *after

    return tuple(new for stmt in block for new in visit_statement(stmt))


def _is_only_assigned(name: Symbol, loop: For) -> bool:
    """Return whether `loop` modifies `name` only by assignments, and does not allocate or bind it."""
    return all(isinstance(stmt, Assign) for stmt in walk_statements(loop.body) if get_defined_symbol(stmt) is name)


def _is_short(loop: For) -> bool:
    trip_count = loop.stop - loop.start
    is_innermost = not contains_statement(loop.body, For)
    return is_innermost and isinstance(trip_count, Const) and abs(trip_count.value) <= tuning.MAX_SHORT_SUM_LENGTH
