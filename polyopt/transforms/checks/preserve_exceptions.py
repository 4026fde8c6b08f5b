"""Preserve exact exception semantics in a reordered nest: the same stores, exception and message as in the source.

Both techniques run the original nest for a failing call. Validation (inspector-executor) evaluates the checks first:

    for i in range(n):                   for i in range(n): failed |= x[i] < 0      # parallel
        check(x[i] >= 0)                 if not failed: for i in range(n): y[i] = f(x[i])
        y[i] = f(x[i])                   else: <the original nest>

Speculation with rollback handles checks that are expensive, or that read values which the nest computes:

    saved = copy(y)
    for i in range(n): y[i] = f(x[i]); failed |= y[i] < 0
    if failed: y = saved; <the original nest>
"""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace

from polyopt.analysis.cost_model import estimate_block_cost
from polyopt.analysis.footprint import BoundingBox, compute_write_footprint, get_accesses
from polyopt.analysis.loop_info import build_loop_nest, get_ordered_bounds
from polyopt.analysis.loop_parallelism import has_disjoint_slices
from polyopt.analysis.symbolic_bounds import compute_bound_before_loop
from polyopt.ir import (
    F64,
    INT,
    TRUE,
    ZERO,
    Alloc,
    Assign,
    Block,
    Break,
    Buffer,
    Expr,
    For,
    If,
    Likelihood,
    Load,
    LoopKind,
    Op,
    Stmt,
    Var,
    While,
    all_of,
    cast,
    const,
    make_buffer,
    op,
)
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.expr import make_max
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.ir.traversal import (
    collect_loop_variables,
    collect_nodes,
    get_child_blocks,
    get_defined_symbol,
    get_operands,
    has_loop_break,
    map_blocks,
    map_statements,
    substitute_block,
    walk_statements,
)
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning


def build_validation(nest: For, failed: Var, name_generator: NameGenerator) -> tuple[For, Var] | None:
    """Return the backward slice of `nest` for `failed`, with parallel loops, and its replacement for `failed`.

    Return None if the slice needs a value that an earlier iteration computes or that `nest` stores in an array.
    """
    needed: frozenset[Symbol] = frozenset([failed])
    while (expanded := needed | _get_scalars(get_effects(*_compute_slice((nest,), needed)).reads)) != needed:
        needed = expanded
    sliced = _compute_slice((nest,), needed)
    slice_effects = get_effects(*sliced)
    stored = (name for name in slice_effects.reads & get_effects(nest).writes if isinstance(name, Buffer))
    if not sliced or slice_effects.upward_exposed & slice_effects.writes != {failed}:
        return None
    if not all(_is_read_before_written(array, nest, needed) for array in stored):
        return None
    scalars = sorted(_get_scalars(slice_effects.writes) - collect_loop_variables(sliced), key=lambda var: var.name)
    renamed = {var: Var(name_generator(var.name), var.type) for var in scalars}
    (validation,) = _mark_parallel(substitute_block(sliced, renamed), renamed[failed], frozenset())
    assert isinstance(validation, For)
    return validation, renamed[failed]


def _get_scalars(names: Iterable[Symbol]) -> frozenset[Var]:
    return frozenset(name for name in names if isinstance(name, Var))


def _compute_slice(block: Block, needed: Set[Symbol]) -> Block:
    """Return the assignments in `block` to the `needed` scalars, and the statements they are control dependent on."""

    def visit_statement(stmt: Stmt) -> Block:
        if isinstance(stmt, For | While):
            is_in_slice = any(isinstance(inner, Assign) for inner in walk_statements(stmt.body))
        else:
            is_in_slice = isinstance(stmt, Break) or any(get_child_blocks(stmt)) or get_defined_symbol(stmt) in needed
        return (stmt,) if is_in_slice else ()

    return map_statements(block, visit_statement)


def _is_read_before_written(array: Buffer, nest: For, needed: frozenset[Symbol]) -> bool:
    """Return whether iterations access disjoint elements of `array`, and assign `needed` before they store to it."""
    writers = [stmt for stmt in walk_statements([nest]) if array in get_effects(stmt).writes]
    if any(isinstance(stmt, While | Alloc) for stmt in writers):
        return False
    loops = [stmt for stmt in writers if isinstance(stmt, For)]
    if not all(has_disjoint_slices(get_accesses(loop.body, array), loop) for loop in loops):
        return False
    ordered = list(walk_statements([nest]))
    first_store = next(position for position, stmt in enumerate(ordered) if get_defined_symbol(stmt) is array)
    scalars = needed - collect_loop_variables([nest])
    return not any(isinstance(stmt, Break) or get_defined_symbol(stmt) in scalars for stmt in ordered[first_store:])


def _mark_parallel(block: Block, failed: Var, live: frozenset[Symbol]) -> Block:
    """Annotate the loops that carry only `failed` as parallel. `live` has the symbols read outside `block`."""
    result = []
    for position, stmt in enumerate(block):
        live_outside = live | get_effects(*block[:position], *block[position + 1 :]).upward_exposed
        if isinstance(stmt, For | While):
            live_outside |= get_effects(stmt).upward_exposed
        if (
            isinstance(stmt, For)
            and not has_loop_break(stmt.body)
            and get_effects(stmt).writes & live_outside == {failed}
        ):
            stmt = replace(stmt, kind=LoopKind.PARALLEL, reduces=frozenset([failed]))
        result.append(map_blocks(stmt, lambda inner: _mark_parallel(inner, failed, live_outside)))  # noqa: B023
    return tuple(result)


def is_validation_cheaper(validation: For, nest: For, saved: Iterable[Buffer]) -> bool:
    """Return whether `validation` is cheap relative to `nest`, or to the copies of `saved` that speculation needs."""
    ranks = (sum(1 for extent in array.shape if extent is not const(1)) for array in saved)
    copy_cost: int = sum(tuning.SPECULATION_COPY_COST * tuning.SPECULATION_ASSUMED_TRIP_COUNT**rank for rank in ranks)
    return _estimate_cost((validation,)) <= max(copy_cost, _estimate_cost((nest,)) // 8)


def _estimate_cost(block: Block) -> int:
    return estimate_block_cost(
        block, lambda stmt: tuning.SPECULATION_ASSUMED_TRIP_COUNT if isinstance(stmt, For | While) else 1
    )


@dataclass(frozen=True)
class Speculation:
    """The information needed to roll back `nest`, if `failed` is true after it."""

    nest: For
    failed: Expr
    saved: frozenset[Buffer]
    """The arrays that `nest` writes, and that it reads too or the caller can observe."""

    def add_rollback(
        self,
        optimized: Block,
        original: Block,
        uninitialized: Set[Symbol],
        live: Set[Var],
        name_generator: NameGenerator,
    ) -> tuple[Expr, Block]:
        """Return a profitability test, and code that runs `optimized` and on failure rolls back and runs `original`.

        `original` may succeed because it rounds differently, so the rollback restores all state that it may not
        overwrite. The `uninitialized` arrays need no backup. `live` contains the scalars that are read afterward.
        """
        original_effects = get_effects(*original)
        save: list[Stmt] = []
        restore: list[Stmt] = []
        live_in = original_effects.upward_exposed | (live - original_effects.killed)
        for var in sorted(live_in & _get_scalars(original_effects.writes), key=lambda var: var.name):
            initial = Var(name_generator(f"{get_base_name(var.name)}_saved"), var.type)
            save.append(Assign(initial, var))
            restore.append(Assign(var, initial))
        private = {stmt.buffer for stmt in walk_statements(original) if isinstance(stmt, Alloc)}
        computed = original_effects.writes - collect_loop_variables(original)
        arrays = self.saved.union(_find_irregular_stores(original, computed)) - private - uninitialized
        boxes = []
        for array in sorted(arrays, key=lambda array: array.name):
            boxes.append(compute_write_footprint(self.nest, array))
            before, after = _build_copies(array, boxes[-1], name_generator)
            save += before
            restore.append(after)
        rollback = If(self.failed, (*restore, *original), likelihood=Likelihood.UNLIKELY)
        return self._build_cost_guard(boxes), (*save, *optimized, rollback)

    def _build_cost_guard(self, boxes: list[BoundingBox]) -> Expr:
        """Build the test that the nest has enough iterations to amortize the copies of `boxes`."""
        if not boxes:
            return TRUE
        iterations = make_max(_bound_iterations((self.nest,), {}, self.nest))
        size_guards = (
            op("le", cast(box.size, F64), iterations * tuning.SPECULATION_MAX_COPIES_PER_ITERATION) for box in boxes
        )
        return all_of(op("le", tuning.SPECULATION_MIN_ITERATIONS, iterations), *size_guards)


def _find_irregular_stores(block: Block, computed: Set[Symbol], is_regular: bool = True) -> Iterator[Buffer]:
    """Yield the arrays for which rounding, or a `computed` value, may decide which elements `block` writes.

    `is_regular` is false if that is so for an enclosing branch or loop.
    """

    def are_reproducible(values: tuple[Expr, ...]) -> bool:
        has_rounding = any(isinstance(node, Op) and node.type.is_float for node in collect_nodes(*values))
        return not has_rounding and all(computed.isdisjoint(collect_symbols(value)) for value in values)

    for stmt in block:
        match stmt:
            case Assign(Load(buffer, index)) if not (is_regular and are_reproducible(index)):
                yield buffer
            case If() | For() | While():
                has_exit = not isinstance(stmt, If) and has_loop_break(stmt.body)
                is_inner_regular = is_regular and not has_exit and are_reproducible(get_operands(stmt))
                for inner in get_child_blocks(stmt):
                    yield from _find_irregular_stores(inner, computed, is_inner_regular)


def _bound_iterations(block: Block, enclosing_loops: Mapping[Expr, For], nest: For) -> Iterator[Expr]:
    """Yield, for each loop in `block`, an upper estimate of its total iteration count in `nest`."""
    for stmt in block:
        loops = {**enclosing_loops, stmt.var: stmt} if isinstance(stmt, For) else enclosing_loops
        if isinstance(stmt, For):
            yield math.prod((_bound_trip_count(loop, loops, nest) for loop in loops.values()), start=const(1, F64))
        for inner in get_child_blocks(stmt):
            yield from _bound_iterations(inner, loops, nest)


def _bound_trip_count(loop: For, enclosing_loops: Mapping[Expr, For], nest: For) -> Expr:
    low, high = get_ordered_bounds(loop)
    extent = compute_bound_before_loop(high - low, enclosing_loops, nest, upper=True)
    return const(tuning.SPECULATION_ASSUMED_TRIP_COUNT, F64) if extent is None else cast(extent // abs(loop.step), F64)


def _build_copies(array: Buffer, box: BoundingBox, name_generator: NameGenerator) -> tuple[Block, Stmt]:
    """Return the statements that save `box` of `array`, and the statement that restores it."""
    name = get_base_name(array.name)
    shape = tuple(Var(name_generator(f"{name}_count"), INT) for _ in box.shape)
    index = tuple(Var(name_generator("element"), INT) for _ in box.shape)
    backup = make_buffer(name_generator(f"{name}_saved"), array.type, shape)
    element = array[tuple(low + offset for low, offset in zip(box.lower_bounds, index, strict=True))]
    copy: Stmt = Assign(backup[index], element)
    for var, extent in reversed(list(zip(index, shape, strict=True))):
        copy = For(var, ZERO, extent, (copy,), kind=LoopKind.PARALLEL)
    save = (*map(Assign, shape, box.shape, strict=True), Alloc(backup), copy)
    return save, build_loop_nest(index, shape, Assign(element, backup[index]))
