"""Recognize the body of a time loop as a sequence of sweeps over one grid, each of which reads at constant offsets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from polyopt.analysis.contraction import is_loop_free
from polyopt.backend.gpu.bands import (
    find_band,
    find_scalar_reductions,
    is_parallel_loop,
    iterate_outermost_parallel_loops,
)
from polyopt.ir import TRUE, Block, Buffer, Const, Expr, For, If, Load, Var, all_of, const, make_buffer
from polyopt.ir.effects import Symbol, collect_symbols, get_effects
from polyopt.ir.gpu import GpuMappingError
from polyopt.ir.stmt import guard_block
from polyopt.ir.traversal import (
    collect_loads,
    collect_operands,
    collect_stores,
    get_operands,
    substitute_block,
    substitute_expr,
)
from polyopt.transforms.pass_context import PassContext

StencilOffset = tuple[int, ...]
GridBox = tuple[tuple[Expr, Expr], ...]
"""The half-open range (start, stop) on each axis."""


@dataclass(frozen=True)
class StencilSweep:
    """One parallel loop nest, expressed in terms of `Stencil.point`, the grid point that it writes."""

    box: GridBox
    body: Block
    reads: Mapping[Expr, tuple[Buffer, StencilOffset]]
    """The array and offset of each load from an array that the time loop modifies."""
    writes: tuple[Buffer, ...]


@dataclass(frozen=True)
class Stencil:
    """The `sweeps` of one time step, in the grid coordinates `point`."""

    point: tuple[Var, ...]
    sweeps: tuple[StencilSweep, ...]
    origins: Mapping[Buffer, StencilOffset]
    """For each modified array, the grid coordinates of its first element."""

    def get_element(self, array: Buffer, point: Sequence[Expr]) -> Load:
        """Return the element of `array` at the grid coordinates `point`."""
        return array[tuple(coordinate - origin for coordinate, origin in zip(point, self.origins[array], strict=True))]

    def get_array_box(self, array: Buffer) -> GridBox:
        """Return the region of the grid that `array` covers."""
        return tuple((const(low), size + low) for low, size in zip(self.origins[array], array.shape, strict=True))


def detect_stencil(loop: For, context: PassContext) -> Stencil:
    """Return the stencil that the time `loop` iterates. Raise `GpuMappingError` if it is not one."""
    loop_effects, (first_loop, _) = get_effects(loop), next(iterate_outermost_parallel_loops(loop.body, {}))
    point = tuple(context.create_variable("point") for _ in find_band(first_loop).loops)
    sweeps = list(_iterate_sweeps(loop.body, point, loop_effects.writes))
    origins = _assign_origins(sweeps)
    may_alias = any(context.aliases.is_aliased_in(origin, loop) for origin in origins)
    if (
        may_alias
        or context.aliases.may_alias_parameters
        or any(a.strides != make_buffer("", a.type, a.shape).strides for a in origins)
    ):
        raise GpuMappingError("its arrays overlap, or are not dense")
    return Stencil(point, tuple(_translate_sweep(sweep, point, origins) for sweep in sweeps), origins)


def _require_constant(value: Expr) -> int:
    if not isinstance(value, Const):
        raise GpuMappingError("it is not a stencil")
    return int(value.value)


def _get_access_offset(element: Load, point: Sequence[Var]) -> StencilOffset:
    if len(element.index) != len(point):
        raise GpuMappingError("it is not a stencil")
    return tuple(_require_constant(index - var) for index, var in zip(element.index, point, strict=True))


def _iterate_sweeps(
    block: Block, point: Sequence[Var], modified_names: frozenset[Symbol], guard: Expr = TRUE
) -> Iterator[StencilSweep]:
    for stmt in block:
        if isinstance(stmt, If) and not stmt.otherwise and not collect_loads(stmt.condition):
            yield from _iterate_sweeps(stmt.then, point, modified_names, all_of(guard, stmt.condition))
            continue
        if not isinstance(stmt, For) or not is_parallel_loop(stmt):
            raise GpuMappingError("its body has a statement that is not a parallel loop")
        band = find_band(stmt)
        bounds = [bound for loop in band.loops for bound in get_operands(loop)]
        is_simple = (
            [loop.step for loop in band.loops] == [1] * len(point)
            and is_loop_free(band.body)
            and not band.reduction_arrays
        )
        if (
            not is_simple
            or find_scalar_reductions(band, frozenset())
            or any(collect_loads(b) or modified_names & collect_symbols(b) for b in bounds)
        ):
            raise GpuMappingError("it is not a stencil")
        stores = collect_stores(band.body)
        if len({store.index for store in stores}) != 1:
            raise GpuMappingError("it is not a stencil")
        axes = list(
            zip(band.loops, point, _get_access_offset(stores[0], [loop.var for loop in band.loops]), strict=True)
        )
        body = guard_block(guard, substitute_block(band.body, {loop.var: var - shift for loop, var, shift in axes}))
        accesses = collect_loads(*collect_operands(body))
        if any(
            collect_loads(index) or get_effects(*body).writes & collect_symbols(index)
            for load in accesses
            for index in load.index
        ):
            raise GpuMappingError("a subscript is data-dependent")
        yield StencilSweep(
            tuple((loop.start + shift, loop.stop + shift) for loop, _, shift in axes),
            body,
            {
                load: (load.buffer, _get_access_offset(load, point))
                for load in accesses
                if load.buffer in modified_names
            },
            tuple(dict.fromkeys(store.buffer for store in stores)),
        )


def _add_offsets(a: StencilOffset, b: StencilOffset, sign: int = 1) -> StencilOffset:
    return tuple(x + sign * y for x, y in zip(a, b, strict=True))


def _assign_origins(sweeps: Sequence[StencilSweep]) -> dict[Buffer, StencilOffset]:
    """Center each array on the inputs that first define it: `u[:-2] + u[2:]` has origin 1 relative to `u`."""
    zero = (0,) * len(sweeps[0].box)
    origins: dict[Buffer, StencilOffset] = {}
    for sweep in sweeps:
        read_offsets = [_add_offsets(offset, origins.setdefault(array, zero)) for array, offset in sweep.reads.values()]
        center = tuple(max((min(axis) + max(axis)) // 2, 0) for axis in zip(*read_offsets, strict=True)) or zero
        if len({origins.setdefault(array, center) for array in sweep.writes}) > 1:
            return {array: zero for other_sweep in sweeps for array in other_sweep.writes}
    return origins


def _translate_sweep(
    sweep: StencilSweep, point: Sequence[Var], origins: Mapping[Buffer, StencilOffset]
) -> StencilSweep:
    """Return `sweep` converted from array subscripts to the grid coordinates that `origins` define."""
    origin = origins[sweep.writes[0]]
    inverse_shift = {var: var - shift for var, shift in zip(point, origin, strict=True)}
    return StencilSweep(
        tuple((start + shift, stop + shift) for (start, stop), shift in zip(sweep.box, origin, strict=True)),
        substitute_block(sweep.body, inverse_shift),
        {
            substitute_expr(e, inverse_shift): (a, _add_offsets(_add_offsets(offset, origins[a]), origin, -1))
            for e, (a, offset) in sweep.reads.items()
        },
        sweep.writes,
    )
