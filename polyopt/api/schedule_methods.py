"""The public scheduling primitives. Each resolves its names, builds a new schedule and runs the legality check."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, Literal, NamedTuple, Self, cast

import islpy as isl

from polyopt.errors import IllegalTransformError
from polyopt.ir import Buffer, LoopKind
from polyopt.ir.effects import Symbol
from polyopt.ir.names import get_base_name
from polyopt.polyhedral import isl_schedule, schedule_syntax
from polyopt.polyhedral.detect_scops import ScopFunction
from polyopt.polyhedral.legality_diagnostics import TransformRequest
from polyopt.polyhedral.name_resolution import (
    LoopRef,
    are_siblings,
    find_array,
    find_loops,
    find_statement,
    get_iterator_names,
)
from polyopt.polyhedral.primitives import inline_contract, loop_transforms, privatize_expand, stage_memory
from polyopt.polyhedral.primitives.overlapped_tiling import create_overlapped_tiles
from polyopt.polyhedral.primitives.untile import remove_source_tiling
from polyopt.polyhedral.schedule_syntax import MAX_SCHEDULE_CONSTANT, MAX_UNROLL_FACTOR
from polyopt.polyhedral.scheduler.contraction.blocked_factorization import stage_panel_lines
from polyopt.polyhedral.scheduler.contraction.canonicalize import merge_complex_stores, rebase_iterators
from polyopt.polyhedral.scop import Scop

_LOOP_KIND_BY_BINDING = {"block": LoopKind.BLOCK, "thread": LoopKind.VECTOR}


class HistoryEntry(NamedTuple):
    """One applied primitive, with the function before and after it."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    before: ScopFunction
    after: ScopFunction


def schedule_primitive[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate `method` so that it runs under the compile lock and is recorded in the program's history."""

    @wraps(method)
    def apply_and_record(self: ScheduleMethods, *args: Any, **kwargs: Any) -> ScheduleMethods:
        result: ScheduleMethods = self._run_locked(lambda: method(self, *args, **kwargs))
        history_entry = HistoryEntry(
            method.__name__, _copy_as_literal(args), _copy_as_literal(kwargs), self.scop_function, result.scop_function
        )
        return replace(result, history=(*self.history, history_entry))

    return cast(Method, apply_and_record)


def _copy_as_literal(value: Any) -> Any:
    """Return a deep copy of `value` whose `repr` is a Python literal."""
    if isinstance(value, Mapping):
        return {_copy_as_literal(key): _copy_as_literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_copy_as_literal(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if value is None:
        return None
    return operator.index(value) if hasattr(value, "__index__") else str(value)


def _validate_integer(
    value: Any, description: str, minimum: int = -MAX_SCHEDULE_CONSTANT, maximum: int = MAX_SCHEDULE_CONSTANT
) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{description} must be an int, not {value!r}")
    if not minimum <= value <= maximum:
        raise IllegalTransformError(f"{description} must be from {minimum} to {maximum}, not {value}")
    return operator.index(value)


def _join_with_and(names: Iterable[str]) -> str:
    *leading, last = names
    return f"{', '.join(leading)} and {last}" if leading else last


def _parse_statement_names(group: str | Sequence[str]) -> list[str]:
    return group.replace(",", " ").split() if isinstance(group, str) else list(group)


@dataclass(frozen=True, eq=False, repr=False)
class ScheduleMethods:
    """Every primitive returns a new program, or raises `IllegalTransformError`.

    A loop is named by its variable (`"j"`), by a statement inside it and its variable (`"S1.j"`), or by a statement
    and a depth (`"S1.0"`).
    """

    scop_function: ScopFunction
    history: tuple[HistoryEntry, ...]

    def _run_locked(self, callback: Callable[[], Any]) -> Any:
        """Return the result of `callback`, which uses isl. Subclasses add the locking."""
        return callback()

    def _transform_scop(self, scop_index: int, action: str, transform: Callable[[Scop], Scop]) -> Self:
        """Apply `transform` to one scop and check legality. `action` describes it in error messages."""
        scops = self.scop_function.scops
        request = TransformRequest(self.scop_function.function, scops, scops[scop_index], action, transform)
        new_scop = request.apply_checked()
        return replace(self, scop_function=self.scop_function.replace_scop(scop_index, new_scop))

    def _transform_scops(self, action: str, statement: str | None, transform: Callable[[Scop], Scop]) -> Self:
        """Apply `transform` to the scop that contains `statement`, or to every scop if `statement` is None."""
        scops, result = self.scop_function.scops, self
        for scop_index in range(len(scops)) if statement is None else [find_statement(scops, statement)]:
            result = result._transform_scop(scop_index, action, transform) if scops[scop_index].statements else result
        return result

    def _transform_loops(
        self, action: str, names: Sequence[str], transform: Callable[..., Scop], *args: Any, **kwargs: Any
    ) -> Self:
        scop_index, loop_refs = find_loops(self.scop_function.scops, names)
        return self._transform_scop(scop_index, action, lambda scop: transform(scop, *loop_refs, *args, **kwargs))

    def _transform_array(self, verb: str, name: str, transform: Callable[[Scop, Buffer], Scop]) -> Self:
        scop_index, array = find_array(self.scop_function.scops, name)
        return self._transform_scop(
            scop_index, f"{verb} {name}", lambda scop: transform(scop, _require_buffer(verb, array))
        )

    def _transform_array_in_loop(
        self, verb: str, name: str, loop: str, transform: Callable[[Scop, Symbol, LoopRef], Scop]
    ) -> Self:
        scop_index, (loop_ref,) = find_loops(self.scop_function.scops, [loop])
        _, array = find_array(self.scop_function.scops, name, (scop_index, loop_ref))
        return self._transform_scop(
            scop_index, f"{verb} {name} at {loop}", lambda scop: transform(scop, array, loop_ref)
        )

    @schedule_primitive
    def interchange(self, first: str, second: str) -> Self:
        """Swap the nested loops `first` and `second`. Statements between them are distributed into separate loops."""
        return self._transform_loops(
            f"interchange {first} and {second}", (first, second), loop_transforms.interchange_loops
        )

    @schedule_primitive
    def tile(self, sizes: Mapping[str, int]) -> Self:
        """Tile the nested loops in `sizes`: `tile({"i": 32, "j": 32})` produces `i_tile`, `j_tile`, `i`, `j`."""
        if not isinstance(sizes, Mapping) or not sizes:
            raise TypeError(f'tile needs a size for each loop, as in tile({{"i": 32}}), not {sizes!r}')
        tile_sizes = [_validate_integer(size, f"the tile size of {name}", 1) for name, size in sizes.items()]
        scop_index, loop_refs = find_loops(self.scop_function.scops, list(sizes))
        size_by_loop = dict(zip(loop_refs, tile_sizes, strict=True))
        return self._transform_scop(
            scop_index, f"tile {_join_with_and(sizes)}", lambda scop: loop_transforms.tile_loops(scop, size_by_loop)
        )

    @schedule_primitive
    def skew(self, loop: str, by: str, factor: int = 1) -> Self:
        """Make `loop` iterate over `loop + factor * by`."""
        return self._transform_loops(
            f"skew {loop} by {by}",
            (loop, by),
            loop_transforms.skew_loop,
            _validate_integer(factor, "factor", -1024, 1024),
        )

    @schedule_primitive
    def shift(self, loop: str, by: int, only: str | Sequence[str] | None = None) -> Self:
        """Delay the statements of `loop`, or those in `only`, by `by` iterations."""
        statement_names = None if only is None else _parse_statement_names(only)
        return self._transform_loops(
            f"shift {loop}",
            [loop],
            loop_transforms.shift_loop,
            _validate_integer(by, "the shift distance"),
            statement_names,
        )

    @schedule_primitive
    def reverse(self, loop: str) -> Self:
        """Reverse the iteration order of `loop`."""
        return self._transform_loops(f"reverse {loop}", [loop], loop_transforms.reverse_loop)

    @schedule_primitive
    def fuse(self, first: str, second: str, *others: str) -> Self:
        """Fuse the sibling loops `first`, `second` and `others`. The result has the name of `first`."""
        names = (first, second, *others)
        scop_index, loop_refs = find_loops(self.scop_function.scops, names, are_siblings)
        return self._transform_scop(
            scop_index, f"fuse {_join_with_and(names)}", lambda scop: loop_transforms.fuse_loops(scop, loop_refs)
        )

    @schedule_primitive
    def distribute(self, loop: str, *groups: str | Sequence[str]) -> Self:
        """Distribute `loop` over the nodes of its body, or over `groups`, as in `distribute("i", "S2", "S0 S1")`."""
        return self._transform_loops(
            f"distribute {loop}", [loop], loop_transforms.distribute_loop, list(map(_parse_statement_names, groups))
        )

    @schedule_primitive
    def split(self, loop: str, at: int | str, *more: str) -> Self:
        """Split `loop` in two before iteration `at`, such as `1` or `"N // 2"`. The second part of `S0` is `S0a`.

        Given a statement and isl sets instead, as in `split("S0", "{ S0[i, j] : i = j }")`, perform index-set
        splitting: the instances in each set become a separate statement, at the same position in the schedule.
        """
        if isinstance(at, isl.Set | isl.BasicSet) or (isinstance(at, str) and "{" in at):
            scop_index = find_statement(self.scop_function.scops, loop)
            parts = isl_schedule.parse_instance_sets(self.scop_function.scops[scop_index], loop, map(str, (at, *more)))
            return self._transform_scop(
                scop_index, f"split {loop}", lambda scop: inline_contract.split_statement(scop, loop, parts)[0]
            )
        if more:
            raise TypeError("split accepts only one split point for a loop")
        point = at if isinstance(at, str) else str(_validate_integer(at, "the split point"))
        return self._transform_loops(f"split {loop}", [loop], loop_transforms.split_loop_range, point)

    @schedule_primitive
    def wavefront(self, outer: str, inner: str, *others: str) -> Self:
        """Replace `outer` with the loop `wave`, which iterates over a sum of the loops, and parallelize `inner`."""
        names = (outer, inner, *others)
        return self._transform_loops(
            f"run {_join_with_and(names)} as a wavefront",
            names,
            lambda s, *at: loop_transforms.skew_to_wavefront(s, at),
        )

    @schedule_primitive
    def unroll(self, loop: str, factor: int = 4) -> Self:
        """Unroll `loop` by `factor`, preserving the iteration order."""
        return self._transform_loops(
            f"unroll {loop}",
            [loop],
            loop_transforms.unroll_loop,
            _validate_integer(factor, "factor", 1, MAX_UNROLL_FACTOR),
        )

    @schedule_primitive
    def unroll_and_jam(self, loop: str, factor: int = 4) -> Self:
        """Unroll `loop` by `factor`, and fuse the copies of its inner loops."""
        jam = _validate_integer(factor, "factor", 1, MAX_UNROLL_FACTOR)
        return self._transform_loops(f"unroll and jam {loop}", [loop], loop_transforms.annotate_loop, jam=jam)

    @schedule_primitive
    def vectorize(self, loop: str) -> Self:
        """Map the iterations of `loop` to vector lanes."""
        return self._transform_loops(f"vectorize {loop}", [loop], loop_transforms.mark_vector_loop)

    @schedule_primitive
    def parallelize(self, loop: str) -> Self:
        """Run `loop` on multiple threads, in calls with enough work. An innermost loop is also vectorized."""
        return self._transform_loops(
            f"parallelize {loop}", [loop], loop_transforms.annotate_loop, kind=LoopKind.PARALLEL
        )

    @schedule_primitive
    def bind(self, loop: str, to: Literal["block", "thread"]) -> Self:
        """Map `loop` to GPU blocks or threads, according to `to`. On a CPU, these become threads and vector lanes."""
        if to not in _LOOP_KIND_BY_BINDING:
            raise IllegalTransformError(f'the binding must be "block" or "thread", not {to!r}')
        return self._transform_loops(
            f"bind {loop} to {to}s", [loop], loop_transforms.annotate_loop, kind=_LOOP_KIND_BY_BINDING[to]
        )

    @schedule_primitive
    def reschedule(self, schedule: isl.Schedule | isl.UnionMap | isl.Map | str | None = None) -> Self:
        """Replace a scop's schedule with `schedule`: an isl schedule or map, its text, or text like `scop.tree`.

        If `schedule` is None, run isl's scheduler on every scop.
        """
        scops = self.scop_function.scops
        if schedule is None:
            return self._transform_scops("use isl's schedule", None, isl_schedule.run_isl_scheduler)
        if isinstance(schedule, str) and "{" not in schedule:
            scop_index = find_statement(scops, next(iter(schedule_syntax.parse_statement_names(schedule)), schedule))
            return self._transform_scop(
                scop_index, "reschedule", lambda s: s.replace_tree(schedule_syntax.parse_schedule_tree(s, schedule))
            )
        schedule_maps = isl_schedule.flatten_schedule(
            isl_schedule.parse_isl_schedule(schedule) if isinstance(schedule, str) else schedule
        )
        scop_index = find_statement(scops, next(iter(schedule_maps), ""))
        return self._transform_scop(
            scop_index, "reschedule", lambda s: s.replace_tree(isl_schedule.import_isl_schedule(s, schedule_maps))
        )

    @schedule_primitive
    def inline(self, array: str) -> Self:
        """Compute the elements of the temporary `array` at their uses."""
        return self._transform_array("inline", array, inline_contract.inline_temporary)

    @schedule_primitive
    def contract(self, array: str) -> Self:
        """Shrink the temporary `array` to its live elements (storage folding), and pin the loops that allow this."""
        return self._transform_array("contract", array, stage_memory.contract_array)

    @schedule_primitive
    def privatize(self, array: str, at: str) -> Self:
        """Give each iteration of the loop `at` a private copy of `array`."""
        return self._transform_array_in_loop("privatize", array, at, stage_memory.privatize_array)

    @schedule_primitive
    def double_buffer(self, array: str, statement: str, at: str) -> Self:
        """In each iteration of `at`, make `statement` write a second buffer of `array`, so it overwrites no input."""
        find_statement(self.scop_function.scops, statement)

        def apply_double_buffering(scop: Scop, symbol: Symbol, loop_ref: LoopRef) -> Scop:
            return privatize_expand.double_buffer_array(
                scop, _require_buffer("double-buffer", symbol), statement, loop_ref.get_loop(scop)
            )

        return self._transform_array_in_loop("double-buffer", array, at, apply_double_buffering)

    @schedule_primitive
    def trim(self, statement: str) -> Self:
        """Eliminate dead stores: the instances of `statement` whose values are overwritten before any read."""
        scop_index = find_statement(self.scop_function.scops, statement)
        return self._transform_scop(
            scop_index, f"trim {statement}", lambda scop: inline_contract.remove_dead_instances(scop, statement)
        )

    @schedule_primitive
    def pack(self, array: str, at: str) -> Self:
        """At the start of each iteration of `at`, copy the elements it reads from `array` into a contiguous buffer."""
        return self._transform_array_in_loop(
            "pack", array, at, lambda s, a, loop_ref: stage_memory.stage_array(s, a, loop_ref, "pack")
        )

    @schedule_primitive
    def accumulate(self, array: str, at: str) -> Self:
        """In each iteration of `at`, update a local copy of part of `array`, and write it back at the end."""
        return self._transform_array_in_loop(
            "accumulate", array, at, lambda s, a, loop_ref: stage_memory.stage_array(s, a, loop_ref, "accumulate")
        )

    @schedule_primitive
    def copy_lines(self, at: str, lines: Mapping[str, str]) -> Self:
        """In each iteration of `at`, use local copies of the elements indexed by a source loop.

        `lines` maps each statement to that loop, as in `{"S1": "j"}`.
        """
        scop_index, (loop_ref,) = find_loops(self.scop_function.scops, [at])
        scop = self.scop_function.scops[scop_index]
        statement_names = loop_ref.get_loop(scop).statements
        iterator_by_statement = {
            name: var
            for name in statement_names
            for var, iterator_name in get_iterator_names(scop.statements[name]).items()
            if lines.get(name) == iterator_name
        }
        if unknown := lines.keys() - iterator_by_statement.keys():
            raise IllegalTransformError(
                f"{at} contains no statement {min(unknown)} with source loop {lines[min(unknown)]}"
            )
        return self._transform_scop(
            scop_index,
            f"copy lines at {at}",
            lambda s: stage_panel_lines(s, statement_names, loop_ref.depth + 1, iterator_by_statement),
        )

    @schedule_primitive
    def untile(self, statement: str | None = None) -> Self:
        """Remove the tile loops written in the source, in every scop or in the one that contains `statement`."""
        return self._transform_scops("untile", statement, remove_source_tiling)

    @schedule_primitive
    def overlap(self, arrays: Sequence[str], blocks: Mapping[str, str]) -> Self:
        """Apply overlapped tiling: each block recomputes the elements of the temporaries `arrays` that it reads.

        `blocks` maps each consumer to its block index, as in `overlap(["tmp"], {"S1": "i // 32"})`.
        """
        if isinstance(arrays, str) or not arrays or not isinstance(blocks, Mapping) or not blocks:
            raise TypeError('overlap needs arrays and blocks, as in overlap(["tmp"], {"S1": "i // 32"})')
        located_arrays = [find_array(self.scop_function.scops, name) for name in arrays]
        scop_index, *other_indices = {
            *(n for n, _ in located_arrays),
            *(find_statement(self.scop_function.scops, name) for name in blocks),
        }
        if other_indices:
            raise IllegalTransformError("cannot overlap arrays and statements of different scops")
        scop = self.scop_function.scops[scop_index]
        buffers = [_require_buffer("overlap", array) for _, array in located_arrays]
        block_indices = {
            name: schedule_syntax.parse_schedule_expr(scop, scop.statements[name], text)
            for name, text in blocks.items()
        }
        return self._transform_scop(
            scop_index,
            f"overlap {_join_with_and(arrays)}",
            lambda scop: create_overlapped_tiles(scop, buffers, block_indices),
        )

    @schedule_primitive
    def rebase(self, statement: str) -> Self:
        """Renumber the source loops of the update `statement` to match the subscripts of its operands."""
        scop_index = find_statement(self.scop_function.scops, statement)
        accesses = self.scop_function.scops[scop_index].statements[statement].accesses
        if not any(access.writes for access in accesses):
            raise IllegalTransformError(f"cannot rebase {statement}: it writes nothing")
        return self._transform_scop(scop_index, f"rebase {statement}", lambda scop: rebase_iterators(scop, statement))

    @schedule_primitive
    def join_halves(self, array: str) -> Self:
        """Merge the statements that write the real and imaginary parts of an element of `array`."""
        return self._transform_array("join the real and imaginary parts of", array, merge_complex_stores)

    @schedule_primitive
    def simplify(self, statement: str | None = None) -> Self:
        """Eliminate dead statements, in every scop or in the one that contains `statement`."""
        return self._transform_scops("simplify", statement, inline_contract.remove_dead_statements)


def _require_buffer(verb: str, array: Symbol) -> Buffer:
    if not isinstance(array, Buffer):
        raise IllegalTransformError(
            f"cannot {verb} {get_base_name(array.name)}: it is a scalar that is live after these loops"
        )
    return array
