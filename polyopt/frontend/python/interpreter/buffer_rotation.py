"""Buffer rotation: keep the arrays that a loop rebinds in fixed buffers, so that every access has a static buffer.

Swapped variables return to their initial buffers with a short period, so the loop is unrolled by that period.
A new array reuses the buffer of an old array of the same shape once that is dead:

    for t in range(n):              for t in range(0, n, 2):
        u = step(u)         ->          spare[:] = step(u)
                                        if t + 1 < n: u[:] = step(spare)
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from polyopt import ir
from polyopt.analysis.expr_properties import get_leaves
from polyopt.analysis.loop_parallelism import is_pointwise_nest
from polyopt.frontend.python.interpreter.frame import Frame, IncomingPath
from polyopt.frontend.python.semantics import arrays, casts, memory_order, phi_variables
from polyopt.frontend.python.symbolic.builder import Builder, InsertionPoint, finalize_block
from polyopt.frontend.python.symbolic.values import ArrayView, Value, is_full_view, iter_views
from polyopt.ir import TRUE, Block, Buffer, Expr, Stmt
from polyopt.ir.builder import eq, logical_and, logical_not
from polyopt.ir.effects import get_effects
from polyopt.ir.traversal import get_child_blocks, replace_buffers, walk_statements


def _is_whole_and_writable(view: ArrayView) -> bool:
    return is_full_view(view) and view.writable is True


def is_private(frame: Frame, view: ArrayView, others: Iterable[Value]) -> bool:
    """Return whether `view` covers a whole allocated buffer that `others`, temporaries and callers do not reference."""
    outside = [value for outer in frame.iterate_callers() for value in (*outer.env.values(), *outer.temporaries)]
    shared = any(other.buffer is view.buffer for other in iter_views((*others, *outside, *frame.temporaries)))
    return (
        view.buffer in frame.cx.buffers.allocated
        and view.buffer not in frame.cx.buffers.bind_sources
        and _is_whole_and_writable(view)
        and not shared
    )


def have_same_order(cx: Builder, first: ArrayView, second: ArrayView) -> bool:
    """Return whether copies of `first` and `second` have the same, data-independent memory order."""
    expected, actual = (
        memory_order.get_permutation(v.shape, memory_order.get_storage_order(cx, v)) for v in (first, second)
    )
    return expected is not None and expected == actual


def can_reuse_buffer(cx: Builder, new: ArrayView, old: ArrayView, first_allocation: int) -> bool:
    """Return whether `new` is allocated in the loop and has the shape of `old`. This may add a guard."""
    is_new = cx.buffers.allocated.get(new.buffer, -1) >= first_allocation and _is_whole_and_writable(new)
    return is_new and cx.facts.try_assume(logical_and(*map(eq, new.shape, old.shape, strict=True)), required=True)


def is_dead_at_allocation(cx: Builder, old: Buffer, new: Buffer, body: Block, exits: Iterable[IncomingPath]) -> bool:
    """Return whether `old` is dead once `body` allocates `new`, except in a first nest that is pointwise in both."""
    for end in exits:
        if end.allocation_count > cx.buffers.allocated[new] and any(
            view.buffer is old for view in iter_views(tuple(end.env.values()))
        ):
            return False
    later_statements = _get_statements_after_allocation(body, new)
    if later_statements and old not in cx.buffers.bind_sources and is_pointwise_nest(later_statements[0], old, new):
        later_statements = later_statements[1:]
    names = (
        {name for name in get_effects(*later_statements).symbols if isinstance(name, Buffer)}
        if later_statements is not None
        else {old}
    )
    return old not in names and not (old in cx.buffers.bind_sources and names & cx.buffers.bind_targets.keys())


def _get_statements_after_allocation(block: Block, buffer: Buffer) -> Block | None:
    for position, stmt in enumerate(block):
        if isinstance(stmt, ir.Alloc) and stmt.buffer is buffer:
            return block[position + 1 :]
        for arm in get_child_blocks(stmt) if isinstance(stmt, ir.If) else ():
            if (later_statements := _get_statements_after_allocation(arm, buffer)) is not None:
                return later_statements + block[position + 1 :]
    return None


def rewrite_in_place(block: list[Stmt], rewrite: Callable[[Stmt], Iterable[Stmt]]) -> None:
    """Apply `rewrite` to the statements of `block` at any depth, keeping the insertion points usable.

    `rewrite` receives compound statements without their child blocks.
    """

    def visit_statement(stmt: Stmt) -> Iterable[Stmt]:
        if isinstance(stmt, InsertionPoint):
            rewrite_in_place(stmt.body, rewrite)
            return (stmt,)
        if not get_child_blocks(stmt):
            return rewrite(stmt)
        fields = ("then", "otherwise") if isinstance(stmt, ir.If) else ("body",)
        inner = {name: tuple(new for old in getattr(stmt, name) for new in visit_statement(old)) for name in fields}
        return [replace(new, **inner) for new in rewrite(replace(stmt, **dict.fromkeys(fields, ())))]  # type: ignore[arg-type]

    block[:] = [new for stmt in block for new in visit_statement(stmt)]


def assign_buffers(
    loop: list[Stmt], before: list[Stmt], reused_buffers: Mapping[Buffer, Buffer], hoisted: set[Buffer]
) -> None:
    """Substitute `reused_buffers` in `loop`, and move the allocations of the `hoisted` buffers to `before`."""

    def rewrite_statement(stmt: Stmt) -> Block:
        if isinstance(stmt, ir.Alloc) and (stmt.buffer in reused_buffers or stmt.buffer in hoisted):
            if stmt.buffer not in reused_buffers:
                before.append(stmt)
            return ()
        return replace_buffers((stmt,), reused_buffers)

    if reused_buffers or hoisted:
        rewrite_in_place(loop, rewrite_statement)


def remap_view(value: ArrayView, reused_buffers: Mapping[Buffer, ArrayView]) -> ArrayView:
    """Return `value`, or if it views a key of `reused_buffers`, the same view of the replacement buffer."""
    if value.buffer in reused_buffers:
        target = reused_buffers[value.buffer]
        return target if _is_whole_and_writable(value) else replace(value, buffer=target.buffer, cases=())
    return value


def is_valid_after_loop(view: ArrayView, body: Block) -> bool:
    """Return whether `view` is valid after the loop `body`, provided that its allocation is hoisted."""
    written = get_effects(*body).writes
    parts = (*view.shape, *view.origin, *sum(view.steps, ()), *view.buffer.shape, *view.buffer.strides)
    is_rebound = any(isinstance(stmt, ir.Bind) and stmt.buffer is view.buffer for stmt in walk_statements(body))
    return not is_rebound and all(written.isdisjoint(get_leaves(part)) for part in parts)


def copy_to_final_buffers(
    cx: Builder, conditions: Sequence[Expr], options: Mapping[str, Sequence[ArrayView]]
) -> dict[str, ArrayView] | None:
    """Copy private arrays so that each name in `options` ends in one buffer, whichever of `conditions` holds.

    This costs a pass over the data, but the code after the loop then accesses statically known buffers.
    Return the final views, or None if the layouts differ or two names share a buffer.
    """
    cases = list(zip(*options.values(), strict=True))
    targets = cases[-1]
    have_same_layout = all(
        is_full_view(v)
        and (v.shape, v.dtype, v.buffer.strides) == (targets[0].shape, targets[0].dtype, end.buffer.strides)
        for case in cases
        for v, end in zip(case, targets, strict=True)
    )
    if not have_same_layout or any(len({view.buffer for view in case}) < len(case) for case in cases):
        return None
    earlier: list[Expr] = []
    for condition, case in zip(conditions, cases, strict=True):
        moves = [(target, view) for target, view in zip(targets, case, strict=True) if target != view]
        case_condition = logical_and(*map(logical_not, earlier), condition)
        if moves and not cx.facts.can_prove(logical_not(case_condition)):
            with cx.emit_if(case_condition), cx.emit_loop_nest(targets[0].shape) as index:
                values = [view.get_element(index) for _, view in moves]
                values = [casts.capture_scalar(cx, value) for value in values] if moves[1:] else values
                for (target, _), value in zip(moves, values, strict=True):
                    arrays.store_element(cx, target.get_lvalues(index), value, target.dtype)
        earlier.append(condition)
    return dict(zip(options, targets, strict=True))


def select_view(cx: Builder, name: str, cases: Sequence[tuple[Expr, ArrayView]], *, only_returned: bool) -> ArrayView:
    """Return the first view in `cases` whose condition holds at run time. At least one must hold."""
    cases = [case for case in cases if not cx.facts.can_prove(logical_not(case[0]))] or cases[-1:]
    if all(view == cases[0][1] for _, view in cases):
        return cases[0][1]
    flags = [(cx.capture_value(condition, "_selector"), view) for condition, view in cases[:-1]]
    if only_returned and any(view.buffer in cx.buffers.unaligned for _, view in cases):  # `Bind` requires alignment.
        return replace(cases[-1][1], writable=None, identity=object(), cases=(*flags, (TRUE, cases[-1][1])))
    kinds = [phi_variables.get_value_kind(cx, view) for _, view in cases]
    kind = reduce(lambda a, b: phi_variables.join_kinds(a, phi_variables.unify_extents(cx, b, a)), kinds)
    phi = phi_variables.create_phi(cx, kind, name)
    assert isinstance(phi, ArrayView)
    block = cx.block
    for condition, view in cases[:-1]:
        with cx.emit_into([]) as then:
            phi_variables.assign_phi(cx, kind, phi, view)
        block.append(ir.If(condition, finalize_block(then), (else_block := InsertionPoint(),), location=cx.location))
        block = else_block.body
    with cx.emit_into(block):
        phi_variables.assign_phi(cx, kind, phi, cases[-1][1])
    return replace(phi, cases=(*flags, (TRUE, cases[-1][1])))
