"""Rules for whole-array operations, which the IR represents as loop nests that store each element once."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from polyopt.analysis.expr_properties import get_properties, is_inlinable, is_unaffected_by
from polyopt.ir import (
    ONE,
    ZERO,
    Alloc,
    Assign,
    Bind,
    Block,
    Break,
    Buffer,
    Const,
    Expr,
    For,
    Load,
    Return,
    ReturnedView,
    Stmt,
    Var,
    const,
    op,
)
from polyopt.ir.effects import collect_symbols, get_effects, may_raise
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import (
    collect_loads,
    collect_operands,
    collect_stores,
    collect_variables,
    contains_statement,
    get_defined_symbol,
    get_operands,
    map_blocks,
    map_expressions,
    map_statements,
    substitute_expr,
    transform_expr,
    walk_statements,
)
from polyopt.target import tuning
from polyopt.transforms.scalar_replacement import find_constant_elements, replace_with_scalars
from polyopt.transforms.simplify.context import SimplifyContext

IndexBox = tuple[tuple[Expr, Expr], ...]
"""The start and stop of each subscript."""


@dataclass(frozen=True)
class BoxStore:
    """A store in a rectangular nest that writes every element of `box` exactly once."""

    store: Assign
    target: Load
    loop_variables: tuple[Var | None, ...]
    """The loop variable of each subscript, or None if the subscript is invariant."""
    box: IndexBox


def simplify_arrays(block: Block, context: SimplifyContext) -> Block:
    """Apply scalar replacement, array copy propagation and dead store elimination to `block`."""
    if context.allocations:
        block = _forward_copies(_scalarize_arrays(_drop_undefined_copies(block, context), context), context)
    return _drop_overwritten_stores(block, context)


def _find_box_stores(stmt: Stmt, context: SimplifyContext) -> Iterator[BoxStore]:
    nest: dict[Var, For] = {}
    modified = context.aliases.find_modified_symbols(stmt)
    body: Block = (stmt,)
    while len(body) == 1 and isinstance(loop := body[0], For):
        if loop.step != 1 or not is_unaffected_by(loop.start, modified) or not is_unaffected_by(loop.stop, modified):
            return
        nest[loop.var], body = loop, loop.body
    for store in body if not contains_statement(body, Break, Return) else ():
        if isinstance(store, Assign) and isinstance(store.target, Load):
            loop_variables = tuple(
                next((v for v in collect_variables(i) if v in nest), None) for i in store.target.index
            )
            offsets = [i - (var or ZERO) for i, var in zip(store.target.index, loop_variables, strict=True)]
            if Counter(filter(None, loop_variables)) == Counter(nest.keys()) and all(
                is_unaffected_by(o, modified) for o in offsets
            ):
                spans = ((nest[c].start, nest[c].stop) if c else (ZERO, ONE) for c in loop_variables)
                box = tuple((start + o, stop + o) for (start, stop), o in zip(spans, offsets, strict=True))
                yield BoxStore(store, store.target, loop_variables, box)


def _get_full_box(buffer: Buffer) -> IndexBox:
    return tuple((ZERO, extent) for extent in buffer.shape)


def _find_returned_buffers(block: Block) -> set[Buffer]:
    return {
        v.buffer
        for stmt in walk_statements(block)
        if isinstance(stmt, Return)
        for v in stmt.values
        if isinstance(v, ReturnedView)
    }


def _drop_undefined_copies(block: Block, context: SimplifyContext) -> Block:
    """Remove the copies in `block` from arrays that are never written."""
    undefined = set(filter(context.is_private, context.allocations)) - {store.buffer for store in collect_stores(block)}

    def rewrite_statement(stmt: Stmt) -> Block:
        match stmt:
            case Assign(Load(), Load(source)) if source in undefined:
                context.record_rule("undefined-copy")
                return ()
        return (stmt,)

    return map_statements(block, rewrite_statement) if undefined else block


def _scalarize_arrays(block: Block, context: SimplifyContext) -> Block:
    """Replace each small temporary in `block` that has only constant subscripts with scalars."""
    candidates = {
        b for b in context.allocations if context.is_private(b) and isinstance(b.size, Const)
    } - _find_returned_buffers(block)
    if not candidates:
        return block
    scalars: dict[Load, Var] = {}
    for buffer, elements in find_constant_elements(block, sorted(candidates, key=lambda buffer: buffer.name)).items():
        if 0 < len(elements) <= tuning.MAX_SCALARIZED_ELEMENTS:
            context.record_rule("array-to-scalars")
            for element in elements:
                name_hint = "_".join([get_base_name(buffer.name), *map(repr, element.index)])
                scalars[element] = context.create_variable(name_hint, element.type)
    return replace_with_scalars(block, scalars, lambda var: Assign(var, const(0, var.type))) if scalars else block


def _forward_copies(block: Block, context: SimplifyContext) -> Block:
    """Replace the loads of each temporary in `block` with the stored values, if these are cheap and unmodified."""
    result = [map_blocks(stmt, lambda inner: _forward_copies(inner, context)) for stmt in block]
    local_buffers = [stmt.buffer for stmt in block if isinstance(stmt, Alloc) and context.is_private(stmt.buffer)]
    returned = _find_returned_buffers(block) if local_buffers else set()
    for buffer in (buffer for buffer in local_buffers if buffer not in returned):
        writers = [k for k, s in enumerate(result) if buffer in get_effects(s).writes and not isinstance(s, Alloc)]
        readers = [k for k, stmt in enumerate(result) if buffer in get_effects(stmt).reads]
        if context.allocations[buffer] > 1 or not writers or not readers or readers[0] <= writers[-1]:
            continue
        box_stores = [
            box_store
            for k in writers
            for box_store in _find_box_stores(result[k], context)
            if box_store.target.buffer is buffer
        ]
        store_count = sum(1 for k in writers for store in collect_stores((result[k],)) if store.buffer is buffer)
        if (
            len(box_stores) != store_count
            or not all(map(_is_cheap_to_recompute, box_stores))
            or (axis := _find_concatenation_axis(box_stores)) is None
        ):
            continue
        if len(box_stores) > 1 and not (len(readers) == 1 and _has_single_read_per_element(result[readers[0]], buffer)):
            continue
        modified = context.aliases.find_modified_symbols(*result[writers[0] : readers[-1] + 1])
        inputs = ((box_store, (*get_operands(box_store.store), *sum(box_store.box, ()))) for box_store in box_stores)
        if all(
            is_unaffected_by(value, modified.difference(box_store.loop_variables))
            for box_store, values in inputs
            for value in values
        ):
            context.record_rule("forward-copy")
            for k in readers:
                (result[k],) = map_expressions((result[k],), _make_load_forwarder(box_stores, axis))
    return tuple(result)


def _find_concatenation_axis(box_stores: list[BoxStore]) -> int | None:
    """Return the axis along which `box_stores`, in order, cover their buffer, or None."""
    full_box = _get_full_box(box_stores[0].target.buffer)
    if len(box_stores) == 1:
        return 0 if box_stores[0].box == full_box else None
    for axis, (start, stop) in enumerate(full_box):
        starts, stops = zip(*(box_store.box[axis] for box_store in box_stores), strict=True)
        covers_other_axes = all(
            box_store.box[k] == span for box_store in box_stores for k, span in enumerate(full_box) if k != axis
        )
        if (
            covers_other_axes
            and (*starts, stop) == (start, *stops)
            and len(box_stores) <= tuning.MAX_CONCATENATED_STORES
        ):
            return axis
    return None


def _has_single_read_per_element(stmt: Stmt, buffer: Buffer) -> bool:
    """Return whether `stmt` reads no element of `buffer` twice. Otherwise, selecting a source is unprofitable."""
    sites = collect_loads(*collect_operands([stmt]))
    sites = [site for site in sites if site.buffer is buffer]
    loop_variables = {loop.var for loop in walk_statements([stmt]) if isinstance(loop, For)}
    return len(sites) == 1 and loop_variables <= collect_symbols(sites[0]) and len(loop_variables) <= len(buffer.shape)


def _make_load_forwarder(box_stores: list[BoxStore], axis: int) -> Callable[[Expr], Expr]:
    """Return a function that replaces loads with the values of `box_stores`, which are concatenated along `axis`."""

    def get_stored_value(box_store: BoxStore, element: Load) -> Expr:
        axes = zip(box_store.loop_variables, box_store.target.index, element.index, strict=True)
        return substitute_expr(box_store.store.value, {var: new - (old - var) for var, old, new in axes if var})

    def forward_load(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer is not box_stores[0].target.buffer:
            return node
        value = get_stored_value(box_stores[0], node)
        for box_store in box_stores[1:]:
            value = op(
                "select", op("lt", node.index[axis], box_store.box[axis][0]), value, get_stored_value(box_store, node)
            )
        return value

    return lambda value: transform_expr(value, forward_load)


def _is_cheap_to_recompute(box_store: BoxStore) -> bool:
    """Return whether `box_store` is a fill, a range, or a copy that preserves the element order.

    Other copies are kept, because they may improve cache locality.
    """
    if not isinstance(box_store.store.value, Load):
        return (
            is_inlinable(box_store.store.value)
            and not get_properties(box_store.store.value).has_loads
            and get_properties(box_store.store.value).cost <= tuning.MAX_FORWARDED_FILL_COST
        )
    loop_variables = [var for var in box_store.loop_variables if var]
    index = box_store.store.value.index
    source_variables = [var for i in index for var in loop_variables if var in collect_symbols(i)]
    if not loop_variables or loop_variables[-1] not in source_variables:
        return not any(get_properties(i).cost for i in index)
    is_unit_stride = (
        loop_variables[-1] not in collect_symbols(index[-1] - loop_variables[-1])
        and box_store.store.value.buffer.strides[-1] is ONE
    )
    return (
        is_unit_stride
        and source_variables == [c for c in loop_variables if c in source_variables]
        and not any(get_properties(i).cost for i in index)
    )


def _drop_overwritten_stores(block: Block, context: SimplifyContext) -> Block:
    """Remove the stores in `block` that a later box store overwrites before they can be observed."""
    covered: dict[Buffer, set[IndexBox]] = {}
    result: list[Stmt] = []
    for stmt in reversed(block):
        stmt = map_blocks(stmt, lambda inner: _drop_overwritten_stores(inner, context))
        if contains_statement([stmt], Break, Return, Bind):
            covered.clear()
            result.append(stmt)
            continue
        modified = context.aliases.find_modified_symbols(stmt)
        observed = context.aliases.expand_aliases(get_effects(stmt).reads)
        if may_raise([stmt]):
            observed |= context.aliases.expand_aliases(context.parameters)
        covered = {
            buffer: {box for box in boxes if all(is_unaffected_by(bound, modified) for span in box for bound in span)}
            for buffer, boxes in covered.items()
            if buffer not in observed and len(boxes) <= tuning.MAX_SCALARIZED_ELEMENTS
        }
        box_stores = [
            box_store for box_store in _find_box_stores(stmt, context) if box_store.target.buffer not in observed
        ]
        dead_store_ids = {
            id(box_store.store) for box_store in box_stores if box_store.box in covered.get(box_store.target.buffer, ())
        }
        result += _remove_stores(
            stmt, dead_store_ids, {b for b, boxes in covered.items() if _get_full_box(b) in boxes}, context
        )
        for box_store in box_stores:
            covered.setdefault(box_store.target.buffer, set()).add(box_store.box)
    return tuple(reversed(result))


def _remove_stores(stmt: Stmt, dead_store_ids: set[int], buffers: set[Buffer], context: SimplifyContext) -> Block:
    """Return `stmt` without the stores whose `id` is in `dead_store_ids` or whose target is in `buffers`."""

    def rewrite_statement(inner: Stmt) -> Block:
        if isinstance(inner, Assign) and (id(inner) in dead_store_ids or get_defined_symbol(inner) in buffers):
            context.record_rule("overwritten")
            return ()
        return (inner,)

    return (
        map_statements((stmt,), rewrite_statement)
        if dead_store_ids or not buffers.isdisjoint(get_effects(stmt).writes)
        else (stmt,)
    )
