"""Plot a scop's iteration domains, projected onto two loops, and their dependences."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import islpy as isl
lazy from matplotlib import colormaps, colors
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import MaxNLocator

from polyopt.analysis.isl_conversion import OUT, SET, IterationSpace, NotAffineError, to_isl_val
from polyopt.errors import Error
from polyopt.ir import op
from polyopt.polyhedral.dependences import Dependence
from polyopt.polyhedral.legality import build_schedule_map
from polyopt.polyhedral.legality_diagnostics import fix_parameters, get_point_coordinates
from polyopt.polyhedral.name_resolution import get_size_names
from polyopt.polyhedral.schedule_syntax import format_schedule_expr
from polyopt.polyhedral.schedule_tree import ScheduleLoop, get_leaves
from polyopt.polyhedral.scheduler.stride_model import get_tile_sizes
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.reports.scop_view import ScopView
from polyopt.support.unpatched_modules import np

_MIN_DEFAULT_EXTENT, _MAX_DEFAULT_EXTENT, _MAX_EXTENT = 8, 40, 100
_MAX_ARROWS = 300
_MARKERS = "osD^vP"
_ARROW_COLORS = {"flow": "#444444", "reduction": "#8a8a8a", "anti": "#d9480f", "output": "#1c7ed6"}

Point = tuple[int, ...]


@dataclass(frozen=True)
class _Layer:
    """The plotted instances of one statement."""

    statement: ScopStatement
    axes: tuple[ScheduleLoop, ...]
    domain: isl.Set
    projection: isl.Map
    """Maps an instance to its row and column."""
    row_offset: float
    """Separates statements whose points coincide."""


def plot_iterations(
    name: str,
    views: Sequence[ScopView],
    loops: Sequence[str],
    sizes: Mapping[str, int],
    color: str | None,
    scop_index: int | None,
) -> Figure:
    """Implement `Program.plot`. If `scop_index` is None, use the first of `views` that contains `loops`."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise Error("plot needs matplotlib: pip install 'polyopt[plot]'") from None
    if color not in (None, "tile", "order") or len(loops) > 2:
        raise ValueError('plot takes at most two loops, and color="tile" or "order"')
    if scop_index is not None and scop_index not in range(len(views)):
        raise Error(f"there is no scop {scop_index}; this program has {len(views)}")
    candidates = (
        (view, _select_axes(view.scop, loops)) for view in (views if scop_index is None else [views[scop_index]])
    )
    view, axes = next((pair for pair in candidates if pair[1]), (None, {}))
    if view is None:
        loop_names = dict.fromkeys(
            loop.name
            for scop_view in views
            for enclosing_loops in scop_view.scop.enclosing_loops.values()
            for loop in enclosing_loops
        )
        raise Error(
            f"no statement is inside {' and '.join(loops) or 'a loop'}; the loops are {', '.join(loop_names) or 'none'}"
        )
    layers = list(_create_layers(view.scop, axes, sizes))
    if not layers:
        raise Error("the iteration domain is empty at these sizes; pass others, as in sizes={'N': 20}")
    figure, canvas = pyplot.subplots(figsize=(7.5, 5.2), layout="constrained")
    tiled = color != "order" and any(_get_tile_loop_depths(view.scop, layer) for layer in layers)
    point_count = _draw_points(canvas, view.scop, layers, tiled)
    _draw_arrows(canvas, view, layers, point_count)
    _label_axes(canvas, view.scop, layers[0])
    canvas.set_title(f"{name}, colored by {'tile' if tiled else 'execution order'}")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    if not figure.canvas.required_interactive_framework:
        pyplot.close(figure)  # otherwise a notebook displays it twice
    return figure


def _get_tile_sizes(scop: Scop, name: str, loop: ScheduleLoop) -> list[int]:
    return get_tile_sizes(scop.statements[name], loop.schedule[name])


def _select_axes(scop: Scop, loop_names: Sequence[str]) -> dict[str, tuple[ScheduleLoop, ...]]:
    """Return the loops to use as axes, for only the statements that have the most such loops."""
    axes_by_statement = {}
    for name, enclosing_loops in scop.enclosing_loops.items():
        loop_by_name = {loop.name: loop for loop in enclosing_loops}
        requested_loops = [loop_by_name[loop_name] for loop_name in loop_names if loop_name in loop_by_name]
        axes_by_statement[name] = tuple(
            requested_loops
            if loop_names
            else [loop for loop in enclosing_loops if not _get_tile_sizes(scop, name, loop)][:2]
        )
    axis_count = len(loop_names) or max(map(len, axes_by_statement.values()), default=0)
    return {name: axes for name, axes in axes_by_statement.items() if axes and len(axes) == axis_count}


def _create_layers(
    scop: Scop, axes: Mapping[str, tuple[ScheduleLoop, ...]], sizes: Mapping[str, int]
) -> Iterator[_Layer]:
    size_by_name = {name: size for size, name in get_size_names(scop).items()}
    if unknown := sizes.keys() - size_by_name.keys():
        raise Error(f"unknown size {min(unknown)!r}; the sizes are {', '.join(size_by_name) or 'none'}")
    all_tile_sizes = [
        tile_size
        for name in axes
        for loop in scop.enclosing_loops[name]
        for tile_size in _get_tile_sizes(scop, name, loop)
    ]
    default_extent = min(max(3 * max(all_tile_sizes, default=0), _MIN_DEFAULT_EXTENT), _MAX_DEFAULT_EXTENT)
    context = scop.context
    for name in sorted(size_by_name, key=lambda name: name not in sizes):
        with suppress(NotAffineError):
            size_constraint = op("eq", size_by_name[name], sizes.get(name, default_extent))
            constrained = context & IterationSpace(scop.parameters).to_set(size_constraint).params()
            context = context if constrained.is_empty() and name not in sizes else constrained
    context = context if context.is_empty() else fix_parameters(scop, context, {})[0]
    max_extent = min(max(default_extent, *sizes.values(), 0), _MAX_EXTENT)
    for index, (name, loops) in enumerate(axes.items()):
        statement = scop.statements[name]
        domain = statement.domain.intersect_params(context)
        if domain.is_empty():
            continue
        for axis in range(domain.dim(SET)):
            domain = domain.upper_bound_val(SET, axis, domain.dim_min_val(axis).add(to_isl_val(max_extent - 1)))
        projection = build_schedule_map(statement, loops).intersect_domain(domain)
        projection = projection if len(loops) == 2 else projection.insert_dims(OUT, 0, 1).fix_val(OUT, 0, to_isl_val(0))
        yield _Layer(statement, loops, domain, projection, index / len(axes) if len(loops) == 2 else index)


def _enumerate_points(points: isl.Set) -> list[Point]:
    result: list[Point] = []
    points.project_out_all_params().foreach_point(lambda point: result.append(get_point_coordinates(point)))
    return result


def _get_tile_loop_depths(scop: Scop, layer: _Layer) -> list[int]:
    name = layer.statement.name
    return [depth for depth, loop in enumerate(scop.enclosing_loops[name]) if _get_tile_sizes(scop, name, loop)]


def _compute_first_timestamps(scop: Scop, layer: _Layer) -> dict[Point, Point]:
    """Map each point of `layer` to the values of all enclosing loops at its first instance."""
    timestamps = (
        layer.projection.reverse()
        .apply_range(build_schedule_map(layer.statement, scop.enclosing_loops[layer.statement.name]))
        .lexmin()
    )
    return {point[:2]: point[2:] for point in _enumerate_points(timestamps.wrap().flatten())}


def _draw_points(canvas: Axes, scop: Scop, layers: Sequence[_Layer], tiled: bool) -> int:
    """Draw `layers`, colored by tile or by execution order, and return the number of points."""
    order = get_leaves(scop.tree)

    def get_color_key(layer: _Layer, timestamp: Point) -> Point:
        name = layer.statement.name
        if tiled:
            return tuple(timestamp[depth] for depth in _get_tile_loop_depths(scop, layer))
        loop_positions = (order.index(loop.statements[0]) for loop in scop.enclosing_loops[name])
        return *(number for pair in zip(loop_positions, timestamp, strict=True) for number in pair), order.index(name)

    keys = [
        {point: get_color_key(layer, time) for point, time in _compute_first_timestamps(scop, layer).items()}
        for layer in layers
    ]
    color_keys = sorted({color_key for layer_keys in keys for color_key in layer_keys.values()})
    ranks = {color_key: rank for rank, color_key in enumerate(color_keys)}
    point_count = sum(map(len, keys))
    color_settings: dict[str, Any] = {"cmap": colormaps["viridis"], "norm": colors.Normalize(0, max(len(ranks) - 1, 1))}
    palette = dict(zip(ranks, _assign_tile_colors(keys, list(ranks)), strict=True)) if tiled else ranks
    color_settings = {"cmap": colormaps["tab10"], "norm": colors.Normalize(-0.5, 9.5)} if tiled else color_settings
    for index, (layer, layer_keys) in enumerate(zip(layers, keys, strict=True)):
        rows, columns = np.array(list(layer_keys)).T
        style: dict[str, Any] = {"marker": _MARKERS[index % len(_MARKERS)], "linewidths": 0}
        values, area = [palette[color_key] for color_key in layer_keys.values()], np.clip(30000 / point_count, 5, 90)
        dots = canvas.scatter(columns, rows + layer.row_offset, area, values, zorder=2, **style, **color_settings)
        label = f"{layer.statement.name}, line {layer.statement.location.line}"
        canvas.scatter([], [], 40, "gray", label=label, **style)
    if not tiled:
        canvas.figure.colorbar(dots, ax=canvas, ticks=[0, max(len(ranks) - 1, 1)]).set_ticklabels(["first", "last"])
    return point_count


def _assign_tile_colors(keys: Sequence[Mapping[Point, Point]], tiles: Sequence[Point]) -> list[int]:
    """Assign one of ten colors to each of `tiles` by greedy graph coloring, so that adjacent tiles differ."""
    neighbors: dict[Point, set[Point]] = {tile: set() for tile in tiles}
    for layer_keys in keys:
        for (row, column), tile in layer_keys.items():
            adjacent_points = (
                (row + row_delta, column + column_delta) for row_delta in (-1, 0, 1) for column_delta in (-1, 0, 1)
            )
            neighbors[tile] |= {other[point] for point in adjacent_points for other in keys if point in other}
    color_by_tile: dict[Point, int] = {}
    for rank, tile in enumerate(tiles):
        used_colors = {color_by_tile.get(other) for other in neighbors[tile]}
        color_by_tile[tile] = next((color % 10 for color in range(rank, rank + 10) if color % 10 not in used_colors), 0)
    return list(color_by_tile.values())


def _draw_arrows(canvas: Axes, view: ScopView, layers: Sequence[_Layer], point_count: int) -> None:
    """Draw each dependence once, as its first kind. Above `_MAX_ARROWS`, draw only those starting near the center."""
    layer_by_name = {layer.statement.name: layer for layer in layers}
    arrows: dict[tuple[float, ...], str] = {}
    kinds: list[tuple[str, Dependence]] = [
        (("reduction" if dep.is_reduction else dep.kind), dep) for dep in view.exact_dependences
    ]
    for kind, dep in sorted(kinds, key=lambda pair: list(_ARROW_COLORS).index(pair[0])):
        if (source := layer_by_name.get(dep.source.name)) and (sink := layer_by_name.get(dep.sink.name)):
            pairs = dep.relation.apply_domain(source.projection).apply_range(sink.projection)
            for row, column, to_row, to_column in _enumerate_points(pairs.wrap().flatten()):
                if (row + source.row_offset, column) != (to_row + sink.row_offset, to_column):
                    arrows.setdefault((column, row + source.row_offset, to_column, to_row + sink.row_offset), kind)
    if not arrows:
        return
    endpoints, arrow_kinds = np.array(list(arrows)), np.array(list(arrows.values()))
    if len(endpoints) > _MAX_ARROWS:
        starts = endpoints[:, :2]
        center_distances = np.abs(starts - np.median(starts, axis=0)).max(axis=1)
        is_central = center_distances <= np.sort(center_distances)[_MAX_ARROWS // 10]
        endpoints, arrow_kinds = endpoints[is_central], arrow_kinds[is_central]
    for kind in filter(arrow_kinds.__contains__, _ARROW_COLORS):
        start = endpoints[arrow_kinds == kind, :2]
        displacement = endpoints[arrow_kinds == kind, 2:] - start
        margin = displacement / np.linalg.norm(displacement, axis=1, keepdims=True) * 0.14
        canvas.quiver(
            *(start + margin).T,
            *(displacement - 2 * margin).T,
            color=_ARROW_COLORS[kind],
            angles="xy",
            scale_units="xy",
            scale=1,
            width=0.0022 if point_count < 200 else 0.0016,
            headwidth=5,
            headlength=6,
            headaxislength=5.5,
            zorder=3 if kind == "flow" else 1.5,
        )
        canvas.plot([], [], color=_ARROW_COLORS[kind], label=kind)


def _label_axes(canvas: Axes, scop: Scop, layer: _Layer) -> None:
    def format_label(loop: ScheduleLoop) -> str:
        value = format_schedule_expr(scop, layer.statement, loop.schedule[layer.statement.name])
        return loop.name if value == loop.name else f"{loop.name}  ({value} in the source)"

    canvas.set_xlabel(format_label(layer.axes[-1]))
    canvas.set_ylabel(format_label(layer.axes[0]) if len(layer.axes) == 2 else "")
    for axis in canvas.xaxis, canvas.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    if len(layer.axes) == 1:
        canvas.set_yticks([])
    canvas.spines[["top", "right"]].set_visible(False)
