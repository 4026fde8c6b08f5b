"""Recognize loops that access a new element in each iteration, so that an array's size bounds their trip count."""

from collections import Counter
from collections.abc import Iterator, Set

from polyopt.analysis.access_pattern import collect_unconditional_nodes
from polyopt.analysis.loop_info import compute_loop_extent
from polyopt.ir import INT, ZERO, Alloc, Assign, Block, Buffer, Const, Expr, For, Function, Load, Op, Stmt, Var
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.expr import split_extremum, to_terms
from polyopt.ir.traversal import collect_variables, get_direct_writes, walk_statements
from polyopt.target import tuning


class ArrayBoundedLoops:
    """Identifies the array-bounded loops of one function."""

    def __init__(self, function: Function) -> None:
        arrays = [param for param in function.params if isinstance(param, Buffer)]
        extents = {var for array in arrays for var in collect_variables(*array.shape)}
        strides = {var for array in arrays for var in collect_variables(*array.strides)}
        self._maybe_zero: Set[Symbol] = {*strides, *(p for p in function.params if isinstance(p, Var))} - extents
        """Factors of an address that the caller may set to 0, such as the stride of a broadcast array."""
        self._allocated = {stmt.buffer for stmt in walk_statements(function.body) if isinstance(stmt, Alloc)}

    def is_array_bounded(self, loop: For) -> bool:
        """Return whether the trip count of `loop` is bounded by the length of an array axis, or by a tile size."""
        is_tile = any(
            isinstance(arm, Const) and arm.value <= tuning.MAX_UNPOLLED_TILE_EXTENT
            for arm in split_extremum(compute_loop_extent(loop), "min")
        )
        return is_tile or any(self._find_advancing_axes(loop, loop).values())

    def is_array_bounded_nest(self, outer: For, row: For) -> bool:
        """Return whether `outer` and its inner loop `row` advance along different axes of one array."""
        outer_axes, row_axes = self._find_advancing_axes(outer, row), self._find_advancing_axes(row, row)
        return any(
            axes and row_axes[access] and len(axes | row_axes[access]) > 1 for access, axes in outer_axes.items()
        )

    def _find_advancing_axes(self, loop: For, inner: For) -> dict[Load, set[int]]:
        """Map each unconditional access in `inner` to the axes that advance with the variable of `loop`."""
        advancing, variant = self._classify_scalars(loop)
        bodies = (stmt.body for stmt in _walk_unconditional_statements((inner,)) if isinstance(stmt, For))
        return {
            access: {
                axis
                for axis, (index, stride) in enumerate(zip(access.index, access.buffer.strides, strict=True))
                if access.buffer in self._allocated or self._is_nonzero(stride)
                if self._is_advancing(index, advancing, variant)
            }
            for body in bodies
            for access in collect_unconditional_nodes(body)
            if isinstance(access, Load)
        }

    def _classify_scalars(self, loop: For) -> tuple[set[Expr], set[Symbol]]:
        """Return the integers that advance with the variable of `loop`, and all loop-variant symbols."""
        definition_counts = Counter(symbol for stmt in walk_statements(loop.body) for symbol in get_direct_writes(stmt))
        advancing: set[Expr] = {loop.var}
        variant = set(get_effects(loop).writes)
        for stmt in _walk_unconditional_statements(loop.body):
            match stmt:
                case Assign(Var() as var, value) | For(var, value) if var.type == INT and definition_counts[var] == 1:
                    if collect_symbols(value).isdisjoint(variant):
                        variant.discard(var)
                    elif self._is_advancing(value, advancing, variant):
                        advancing.add(var)
        return advancing, variant

    def _is_advancing(self, value: Expr, advancing: Set[Expr], variant: Set[Symbol]) -> bool:
        """Return whether `value` is a nonzero multiple of an `advancing` integer, plus terms that are not `variant`."""
        match [atom for atom in to_terms(value) if not collect_symbols(atom).isdisjoint(variant)]:
            case [Op("select", (_, *options))]:
                return all(self._is_advancing(option, advancing, variant) for option in options)
            case [Op("mul", (left, right))]:
                factor, operand = (left, right) if collect_symbols(left).isdisjoint(variant) else (right, left)
                is_constant_factor = collect_symbols(factor).isdisjoint(variant) and self._is_nonzero(factor)
                return is_constant_factor and self._is_advancing(operand, advancing, variant)
            case [atom]:
                return atom in advancing
        return False

    def _is_nonzero(self, factor: Expr) -> bool:
        return factor is not ZERO and collect_symbols(factor).isdisjoint(self._maybe_zero)


def has_variant_bounds(outer: For, row: For) -> bool:
    """Return whether both bounds of `row` vary with `outer`, as for a tile or a row of a sparse matrix."""
    variant: set[Symbol] = {outer.var}
    for stmt in walk_statements(outer.body):
        match stmt:
            case Assign(Var() as var, value) | For(var, value) if var.type == INT and variant & collect_symbols(value):
                variant.add(var)
    return all(variant & collect_symbols(bound) for bound in (row.start, row.stop))


def _walk_unconditional_statements(block: Block) -> Iterator[Stmt]:
    """Yield the statements of `block` and of its `For` loops that are outside every `If` and `While`."""
    for stmt in block:
        yield stmt
        if isinstance(stmt, For):
            yield from _walk_unconditional_statements(stmt.body)
