"""Build the task graph that runs a kernel block by block."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import dask.array as da
from dask.array.overlap import ensure_minimum_chunksize
from dask.tokenize import tokenize

from polyopt import ir
from polyopt.analysis.alias import AliasAnalysis
from polyopt.driver.variant_cache import VariantCache
from polyopt.errors import UnsupportedConstruct, UnsupportedError
from polyopt.frontend import python
from polyopt.frontend.python.signature import LoweredFunction
from polyopt.integrations.dask.halo import Halo, compute_halo
from polyopt.integrations.dask.invalid_region import BlockDependenceError
from polyopt.integrations.dask.snapshot import InputSnapshot, capture_inputs
from polyopt.ir import Buffer, Var
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import collect_loads, collect_operands, collect_variables, walk_statements
from polyopt.options import Options
from polyopt.support.compile_lock import compile_lock
from polyopt.support.unpatched_modules import np

_MIN_CHUNK_LENGTH = 4
"""Shorter chunks are merged, because the front end specializes on such lengths."""


@dataclass(frozen=True)
class _BlockedAxis:
    """An axis that is divided into blocks."""

    axes: Mapping[str, int]
    """The index of this axis in each argument that has it."""
    lengths: frozenset[Var]
    chunks: tuple[int, ...]
    halo: Halo

    def compute_extended_lengths(self) -> list[int]:
        """Return the length of each block, including its halo."""
        lengths = [length + 2 * self.halo.depth for length in self.chunks]
        lengths[0] -= self.halo.depth
        lengths[-1] -= self.halo.depth
        return lengths


def apply_blockwise(kernel: VariantCache, args: Mapping[str, Any]) -> Any:
    """Return a Dask array equal to the result of `kernel` on the whole arrays in `args`."""
    dask_arrays = {name: value for name, value in args.items() if isinstance(value, da.Array)}
    if any(np.isnan(array.shape).any() for array in dask_arrays.values()):
        raise ValueError("a Dask array has chunks of unknown size; call its compute_chunk_sizes() first")
    placeholders = {
        name: np.broadcast_to(np.zeros((), array.dtype), array.shape) for name, array in dask_arrays.items()
    }
    with compile_lock:
        lowered = python.lower_python_function(kernel.py_func, {**args, **placeholders}, math=kernel.options.math)
        buffers = _get_argument_buffers(lowered)
        dtype, shape = _infer_result_type(lowered.function)
        blocked_axes: list[_BlockedAxis] = []
        for name, array in dask_arrays.items():
            for axis, chunks in enumerate(array.chunks):
                is_short = array.shape[axis] <= _MIN_CHUNK_LENGTH
                if (
                    len(chunks) > 1
                    and not is_short
                    and all(blocked_axis.axes.get(name) != axis for blocked_axis in blocked_axes)
                ):
                    blocked_axes.append(_analyze_axis(lowered.function, buffers, name, axis, chunks))
        _check_guards(lowered.function, blocked_axes)
        blocked_names = set(dask_arrays).union(*(blocked_axis.axes for blocked_axis in blocked_axes))
        snapshot = capture_inputs(kernel.py_func, args, lowered, blocked_names)
    return _build_graph(kernel, args, snapshot, blocked_axes, dtype, shape)


def _get_argument_buffers(lowered: LoweredFunction) -> dict[str, Buffer]:
    pairs = zip(lowered.parameters, lowered.function.params, strict=True)
    return {p.path[0].key: param for p, param in pairs if isinstance(param, Buffer) and p.path[-1].kind == "argument"}


def _create_unsupported_error(function: ir.Function, reason: str, rewrite: str) -> UnsupportedError:
    return UnsupportedError(
        UnsupportedConstruct(function.location, f"{function.name} for Dask arrays: {reason}", rewrite)
    )


def _infer_result_type(function: ir.Function) -> tuple[np.dtype[Any], tuple[Any, ...]]:
    aliases, result_types = AliasAnalysis(function), set()
    for stmt in walk_statements(function.body):
        match stmt:
            case ir.Assign(ir.Load(buffer)) if not aliases.find_underlying_buffers(buffer).isdisjoint(function.params):
                raise _create_unsupported_error(
                    function, f"it writes to {get_base_name(buffer.name)}", "modify a copy and return it"
                )
            case ir.Return((ir.ReturnedView(shape=shape),), ("array", dtype, _)):
                result_types.add((np.dtype(dtype), tuple(evaluate_expr(extent, function.hints) for extent in shape)))
    if len(result_types) != 1 or None in next(iter(result_types))[1]:
        raise _create_unsupported_error(
            function,
            "it must not modify its arguments, and must return one new array whose shape depends only on theirs",
            "or call compute() on the arguments first",
        )
    return result_types.pop()


def _analyze_axis(
    function: ir.Function, buffers: Mapping[str, Buffer], name: str, axis: int, chunks: tuple[int, ...]
) -> _BlockedAxis:
    extent = buffers[name].shape[axis]
    lengths = _find_aligned_lengths(function, extent) if isinstance(extent, Var) else frozenset()
    axes = {key: n for key, buffer in buffers.items() for n, size in enumerate(buffer.shape) if size in lengths}
    dependent_params = [
        p for p in function.params for size in getattr(p, "shape", [p]) if lengths.intersection(collect_variables(size))
    ]
    try:
        if not lengths or len(dependent_params) != len(axes):
            raise BlockDependenceError(
                function.location, "the axis length is constrained by a constant, another axis or a global array"
            )
        axis_halo = compute_halo(function, lengths)
        if axis_halo.min_block_length > max(*chunks, 2 * axis_halo.depth + _MIN_CHUNK_LENGTH):
            raise BlockDependenceError(
                function.location, f"blocks must have at least {axis_halo.min_block_length} elements"
            )
    except BlockDependenceError as error:
        location, reason = error.args
        construct = f"{function.name} block by block along axis {axis} of {name}: {reason}"
        raise UnsupportedError(
            UnsupportedConstruct(location, construct, f"use one chunk along that axis: {name}.rechunk({{{axis}: -1}})")
        ) from None
    min_length = min(max(axis_halo.min_block_length, _MIN_CHUNK_LENGTH), sum(chunks))
    return _BlockedAxis(axes, lengths, ensure_minimum_chunksize(min_length, chunks), axis_halo)


def _find_aligned_lengths(function: ir.Function, length: Var) -> frozenset[Var]:
    """Return the sizes that equal `length` in this call and whose axes are indexed by the same loops."""
    groups = []
    for loop in walk_statements(function.body):
        if isinstance(loop, ir.For):
            accesses = collect_loads(*collect_operands(loop.body))
            sizes = (
                n
                for a in accesses
                for i, n in zip(a.index, a.buffer.shape, strict=True)
                if loop.var in collect_variables(i)
            )
            groups.append(
                {
                    var
                    for var in collect_variables(loop.stop, *sizes)
                    if function.hints.get(var) == function.hints[length]
                }
            )
    aligned = {length}
    while (expanded := aligned.union(*(group for group in groups if group & aligned))) != aligned:
        aligned = expanded
    return frozenset(aligned)


def _check_guards(function: ir.Function, blocked_axes: list[_BlockedAxis]) -> None:
    """Raise unless every block passes the guards of `function`, the only variant for which the analysis holds."""
    for sizes in itertools.product(*(set(blocked_axis.compute_extended_lengths()) for blocked_axis in blocked_axes)):
        size_values = {
            **function.hints,
            **{var: n for blocked_axis, n in zip(blocked_axes, sizes, strict=True) for var in blocked_axis.lengths},
        }
        if not all(evaluate_expr(guard, size_values) for guard in function.guards):
            raise _create_unsupported_error(
                function, f"a guard fails for a block with lengths {sizes}", "use larger chunks"
            )


def _build_graph(
    kernel: VariantCache,
    args: Mapping[str, Any],
    snapshot: InputSnapshot,
    blocked_axes: list[_BlockedAxis],
    dtype: Any,
    shape: tuple[int, ...],
) -> Any:
    """Call `da.blockwise`. Result axes are labeled by their indices, and every other axis by a unique number."""
    unused_labels = itertools.count(len(shape))
    operands_: list[Any] = []
    for blocked_axis in blocked_axes:
        operands_ += da.arange(len(blocked_axis.chunks), chunks=1), (blocked_axis.halo.axis,)
    blocked = []
    for name, value in args.items():
        blocked_axis_by_index = {
            blocked_axis.axes[name]: blocked_axis for blocked_axis in blocked_axes if name in blocked_axis.axes
        }
        if not blocked_axis_by_index and not isinstance(value, da.Array):
            continue
        axes = range(value.ndim)
        array = da.asarray(value).rechunk(
            {axis: blocked_axis_by_index[axis].chunks if axis in blocked_axis_by_index else -1 for axis in axes}
        )
        if depths := {
            axis: blocked_axis.halo.depth
            for axis, blocked_axis in blocked_axis_by_index.items()
            if blocked_axis.halo.depth
        }:
            array = da.overlap.overlap(array, depths, "none", allow_rechunk=False)
        operands_ += (
            array,
            tuple(
                blocked_axis_by_index[axis].halo.axis if axis in blocked_axis_by_index else next(unused_labels)
                for axis in axes
            ),
        )
        blocked.append(name)
    chunks = {
        blocked_axis.halo.axis: (*blocked_axis.chunks[:-1], blocked_axis.chunks[-1] + blocked_axis.halo.length_delta)
        for blocked_axis in blocked_axes
    }
    return da.blockwise(
        _BlockTask(
            snapshot,
            kernel.options,
            tuple(args),
            tuple(blocked),
            tuple((blocked_axis.halo, len(blocked_axis.chunks)) for blocked_axis in blocked_axes),
        ),
        tuple(range(len(shape))),
        *operands_,
        token=kernel.__name__,
        meta=np.empty((0,) * len(shape), dtype),
        adjust_chunks=chunks,
        new_axes={axis: extent for axis, extent in enumerate(shape) if axis not in chunks},
        align_arrays=False,
        concatenate=True,
    )


@dataclass(frozen=True)
class _BlockTask:
    """Runs the kernel on one block with its halo, and trims the result."""

    snapshot: InputSnapshot
    options: Options
    parameters: tuple[str, ...]
    blocked_names: tuple[str, ...]
    halos: tuple[tuple[Halo, int], ...]
    """Each halo, with the number of blocks along its axis."""

    @cached_property
    def _restored(self) -> tuple[VariantCache, dict[str, Any]]:
        """The kernel, and the arguments shared by all blocks."""
        func, constants = self.snapshot.restore_inputs(
            tuple(name for name in self.parameters if name not in self.blocked_names)
        )
        return VariantCache(func, self.options), constants

    def __reduce__(self) -> tuple[Any, ...]:
        return _BlockTask, tuple(getattr(self, field.name) for field in fields(self))

    def __dask_tokenize__(self) -> object:
        return tokenize(
            self.snapshot.describe_nodes(), tuple(self.options), self.parameters, self.blocked_names, self.halos
        )

    def __call__(self, *block_args: Any) -> Any:
        """Run one block. `block_args` holds its index along each blocked axis, followed by the arrays."""
        kernel, constants = self._restored
        values = {**constants, **dict(zip(self.blocked_names, block_args[len(self.halos) :], strict=True))}
        result = kernel.dispatch_call(tuple(values[name] for name in self.parameters))
        slices = [slice(None)] * result.ndim
        for (axis_halo, block_count), (block_index,) in zip(self.halos, block_args, strict=False):
            start = axis_halo.depth if block_index > 0 else 0
            stop = result.shape[axis_halo.axis]
            if block_index < block_count - 1:
                stop -= axis_halo.length_delta + axis_halo.depth
            slices[axis_halo.axis] = slice(start, stop)
        return result[tuple(slices)]
