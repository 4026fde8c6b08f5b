"""The footprint of a loop: the elements of an array that it accesses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from polyopt.analysis.symbolic_bounds import compute_bound_before_loop
from polyopt.ir.expr import ONE, ZERO, Buffer, Expr, Load, make_extremum, op
from polyopt.ir.stmt import Assign, Block, For
from polyopt.ir.traversal import collect_loads, collect_operands, collect_stores, get_child_blocks
from polyopt.support.unpatched_modules import math


def get_accesses(block: Block, array: Buffer) -> list[Load]:
    """Return the elements of `array` that `block` reads or writes."""
    return [
        access for access in collect_loads(*collect_operands(block), *collect_stores(block)) if access.buffer is array
    ]


@dataclass(frozen=True)
class BoundingBox:
    """A rectangular region of an array that contains every element that a loop writes."""

    lower_bounds: tuple[Expr, ...]
    shape: tuple[Expr, ...]

    @property
    def size(self) -> Expr:
        return math.prod(self.shape, start=ONE)


def compute_write_footprint(loop: For, target: Buffer) -> BoundingBox:
    """Return a bounding box, computable before `loop`, of the elements of `target` that `loop` writes."""
    stores = list(_walk_stores((loop,), target, {}))
    lower_bounds, shape = [], []
    for axis, extent in enumerate(target.shape):
        subscripts = [(load.index[axis], enclosing_loops) for load, enclosing_loops in stores]
        minima = [compute_bound_before_loop(*subscript, loop, upper=False) for subscript in subscripts]
        maxima = [compute_bound_before_loop(*subscript, loop, upper=True) for subscript in subscripts]
        lower, upper = _combine_bounds("min", minima, ZERO), _combine_bounds("max", maxima, extent - 1)
        lower_bounds.append(lower if lower is ZERO else op("max", lower, 0))
        stop = extent if upper is extent - 1 else op("min", upper + 1, extent)
        shape.append(extent if stop - lower_bounds[-1] is extent else op("max", stop - lower_bounds[-1], 0))
    return BoundingBox(tuple(lower_bounds), tuple(shape))


def _combine_bounds(name: str, bounds: list[Expr | None], default: Expr) -> Expr:
    """Return the "min" or "max" (`name`) of `bounds`, or `default` if any of them is unknown."""
    known_bounds = [bound for bound in bounds if bound is not None]
    return make_extremum(name, known_bounds) if len(known_bounds) == len(bounds) else default


def _walk_stores(
    block: Block, target: Buffer, enclosing_loops: Mapping[Expr, For]
) -> Iterable[tuple[Load, Mapping[Expr, For]]]:
    for stmt in block:
        if isinstance(stmt, Assign) and isinstance(stmt.target, Load) and stmt.target.buffer is target:
            yield stmt.target, enclosing_loops
        for inner in get_child_blocks(stmt):
            yield from _walk_stores(
                inner, target, {**enclosing_loops, stmt.var: stmt} if isinstance(stmt, For) else enclosing_loops
            )
