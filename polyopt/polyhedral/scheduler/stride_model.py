"""A cost model that classifies the stride of each memory access along a loop."""

from functools import lru_cache

from polyopt.analysis.isl_conversion import PARAM, to_isl_val
from polyopt.ir import ZERO, Buffer, Const, Expr, Load, Op, Var, const
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.expr import to_terms
from polyopt.ir.traversal import collect_nodes, collect_variables, substitute_expr
from polyopt.polyhedral.dependences import compute_minimum
from polyopt.polyhedral.schedule_tree import ScheduleLoop
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import MemoryAccess, ScopStatement
from polyopt.support.unpatched_modules import math
from polyopt.target import tuning

ZERO_STRIDE, UNIT_STRIDE, NON_UNIT_STRIDE = 0, 1, 2
"""Stride classes. Each class above `NON_UNIT_STRIDE` denotes the next slower axis."""


def get_innermost_iterator(statement: ScopStatement, value: Expr) -> Var | None:
    """Return the innermost iterator of `statement` that occurs in `value`, or None."""
    present = collect_variables(value)
    return next((var for var in reversed(statement.iterators) if var in present), None)


@lru_cache(maxsize=1 << 10)
def classify_axis_strides(array: Buffer) -> tuple[int, ...]:
    """Return the stride class of each axis of `array`. Where the strides tie, the later axis is the faster one."""
    sizes = {size: const(tuning.ASSUMED_EXTENT) for size in array.shape if not isinstance(size, Const)}
    assumed_values = dict.fromkeys(collect_variables(*array.strides), tuning.ASSUMED_EXTENT)
    strides = [abs(evaluate_expr(substitute_expr(stride, sizes), assumed_values) or 0) for stride in array.strides]
    is_small = [isinstance(size, Const) and size.value <= tuning.MAX_SMALL_STRIDE for size in array.shape]
    order = sorted((axis for axis in range(len(strides))), key=lambda axis: (strides[axis], -axis))
    return tuple(
        UNIT_STRIDE + sum(1 for faster in order[: order.index(axis)] if not is_small[faster])
        for axis in range(len(strides))
    )


def classify_stride(scop: Scop, access: MemoryAccess, var: Var | None) -> int:
    """Return the stride class of `access` along `var`. Expanded axes are ignored, since their layout is not fixed."""
    if not isinstance(access.array, Buffer) or var is None:
        return ZERO_STRIDE
    stride_class, axis_classes = ZERO_STRIDE, classify_axis_strides(access.array)
    for axis in range(scop.temporaries.get(access.array, 0), len(axis_classes)):
        for atom, scale in to_terms(access.index[axis]).items():
            if var in (parts := collect_nodes(atom)):
                nonlinear_parts = (p for p in parts if isinstance(p, Load) or (isinstance(p, Op) and p.name == "mul"))
                is_nonlinear = var in collect_variables(*nonlinear_parts)
                penalty = 1 if is_nonlinear or abs(scale) > tuning.MAX_SMALL_STRIDE else 0
                stride_class = max(stride_class, axis_classes[axis] + penalty)
    return stride_class


def get_grid_subscripts(scop: Scop, access: MemoryAccess) -> list[Expr]:
    """Return the subscripts of `access` from the slowest axis to the fastest, without expanded and small axes."""
    array = access.array
    if not isinstance(array, Buffer):
        return []
    source_axes = range(scop.temporaries.get(array, 0), len(array.shape))
    large_axes = [
        axis
        for axis in source_axes
        if not (isinstance(size := array.shape[axis], Const) and size.value <= tuning.MAX_SMALL_STRIDE)
    ]
    return [access.index[axis] for axis in sorted(large_axes, key=lambda axis: -classify_axis_strides(array)[axis])]


def find_access_streams(scop: Scop, statement: ScopStatement) -> list[MemoryAccess]:
    """Return one access of `statement` per array and stride pattern, so that stencil neighbors count once."""
    streams = {
        (access.array, access.writes, *(classify_stride(scop, access, var) for var in statement.iterators)): access
        for access in statement.accesses
    }
    return list(streams.values())


def compute_innermost_cost(scop: Scop, statement: ScopStatement, var: Var | None) -> float:
    """Return the memory cost of `statement` if `var` is its innermost iterator."""
    total = 0.0
    for access in find_access_streams(scop, statement):
        stride_class = classify_stride(scop, access, var)
        if stride_class == ZERO_STRIDE:
            if access.reads and access.writes and var not in collect_variables(*access.index):
                total += 1
            continue
        cost = 1 if stride_class == UNIT_STRIDE else tuning.NON_UNIT_STRIDE_COST + stride_class
        if not access.writes:
            total += cost
        elif stride_class == UNIT_STRIDE and _is_interleaved(scop, access):
            total += cost * tuning.INTERLEAVED_STORE_COST_FACTOR
        else:
            total += cost * tuning.STORE_COST_FACTOR
    return total + tuning.WINDOW_LOOP_COST if _is_window_iterator(scop, statement, var) else total


def _is_interleaved(scop: Scop, access: MemoryAccess) -> bool:
    """Return whether `access` is to an array of fixed layout with a small fastest axis, such as `x, y, z`."""
    array = access.array
    if not isinstance(array, Buffer) or array in scop.temporaries:
        return False
    return any(isinstance(stride, Const) and 1 < stride.value <= tuning.MAX_SMALL_STRIDE for stride in array.strides)


def _is_window_iterator(scop: Scop, statement: ScopStatement, var: Var | None) -> bool:
    """Return whether `var` is like `k` in `y[i] += x[i + k]`, where the loop over `k` is usually the short one."""
    stored = collect_variables(
        *(axis for access in statement.accesses if access.writes for axis in get_grid_subscripts(scop, access))
    )
    if var is None or var in stored:
        return False
    position = statement.iterators.index(var)
    sliding_iterators = [other for k, other in enumerate(statement.iterators) if k < position or other in stored]
    sums = (to_terms(subscript) for access in statement.accesses for subscript in access.index)
    return any(var in atoms and any(other in atoms for other in sliding_iterators) for atoms in sums)


def compute_hinted_extent(scop: Scop, statement: ScopStatement, var: Var | None) -> float:
    """Return the extent of `var` at the sizes of the first call, or infinity if it is unknown."""
    domain = statement.domain
    for position in range(domain.dim(PARAM)):
        value = evaluate_expr(scop.parameters.values[str(domain.get_dim_name(PARAM, position))], scop.hints)
        domain = domain if value is None else domain.fix_val(PARAM, position, to_isl_val(int(value)))
    iterator_value = statement.space.to_pw_aff(var or ZERO)
    trip_count = 1 - compute_minimum(domain, iterator_value.neg()) - compute_minimum(domain, iterator_value)
    return trip_count if var and trip_count > 0 else math.inf


def compute_stride_cost(scop: Scop, statement: ScopStatement, var: Var | None) -> int:
    """Return the stride classes of `statement` along `var`, weighted by rank. Costly loops belong outermost."""
    return sum(
        classify_stride(scop, access, var) * 4 ** len(access.index) for access in find_access_streams(scop, statement)
    )


def collect_stride_pairs(
    scop: Scop, statement: ScopStatement, first: Var | None, second: Var | None
) -> set[tuple[int, int]]:
    """Return the stride classes of each access along `first` and `second`, clamped to `NON_UNIT_STRIDE`."""
    return {
        (min(classify_stride(scop, a, first), NON_UNIT_STRIDE), min(classify_stride(scop, a, second), NON_UNIT_STRIDE))
        for a in statement.accesses
    }


def get_tile_sizes(statement: ScopStatement, value: Expr) -> list[int]:
    """Return the divisors in `value` if it is the schedule of a tile loop, and otherwise an empty list."""
    varying_atoms = [atom for atom in to_terms(value) if get_innermost_iterator(statement, atom)]
    sizes = [atom.args[1] for atom in varying_atoms if isinstance(atom, Op) and atom.name == "floordiv"]
    return (
        [abs(int(size.value)) for size in sizes if isinstance(size, Const)] if len(sizes) == len(varying_atoms) else []
    )


def is_tile_loop(scop: Scop, loop: ScheduleLoop) -> bool:
    """Return whether `loop` iterates over tiles for any of its statements."""
    return any(get_tile_sizes(scop.statements[name], loop.schedule[name]) for name in loop.statements)
