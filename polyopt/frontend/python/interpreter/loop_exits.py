"""The exit paths of a loop, and the values of its array variables after it.

`loop_carried` defines the terms phase and period.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from polyopt import ir
from polyopt.frontend.python.interpreter import buffer_rotation
from polyopt.frontend.python.interpreter.frame import Frame, IncomingPath, get_view
from polyopt.frontend.python.symbolic.values import ArrayView, CountedSequence, Value, is_full_view, iter_views
from polyopt.ir import BOOL, FALSE, INT, TRUE, Buffer, Expr, Stmt, const
from polyopt.ir.builder import eq, le, logical_and


@dataclass
class LoopExits:
    """The paths on which control leaves one loop."""

    frame: Frame
    sequence: CountedSequence | None
    before: list[Stmt]
    """The loop preheader."""
    skipped: IncomingPath | None = None
    """The exit path of a `for` loop whose trip count may be zero."""
    iteration_ends: list[IncomingPath] = field(default_factory=list)
    """The end of each phase. A `while` loop exits only at its tests, which are treated as breaks."""
    first_phase_breaks: list[IncomingPath] = field(default_factory=list)
    """The breaks in the first phase of a period."""
    later_phase_breaks: list[IncomingPath] = field(default_factory=list)

    @property
    def paths(self) -> list[IncomingPath]:
        return [
            *filter(None, [self.skipped]),
            *(self.iteration_ends if self.sequence else ()),
            *self.first_phase_breaks,
            *self.later_phase_breaks,
        ]

    def find_exposed_buffers(self) -> set[Buffer]:
        """Return the buffers that variables may reference after the loop, except whole views at a first-phase break."""
        values = [value for end in (*self.iteration_ends, *self.later_phase_breaks) for value in end.env.values()]
        values += [
            v
            for end in self.first_phase_breaks
            for v in end.env.values()
            if not (isinstance(v, ArrayView) and is_full_view(v) and v.writable)
        ]
        return {view.buffer for view in iter_views(tuple(values))}

    def _build_exit_conditions(self) -> list[Expr]:
        """Return a condition for each of `paths`: on the trip count or, with breaks, on a recorded exit index."""
        cx, period = self.frame.cx, len(self.iteration_ends)
        if self.sequence and not self.first_phase_breaks and not self.later_phase_breaks:
            span = self.sequence.span
            phase_conditions = [
                eq(span % period, (phase + 1) % period) if period > 1 else TRUE for phase in range(period)
            ]
            return [le(span, 0), *phase_conditions] if self.skipped else phase_conditions
        exit_number = cx.create_variable("_exit_index", INT)
        for number, end in enumerate(self.paths):
            end.block.append(ir.Assign(exit_number, const(number), location=cx.location))
        return [eq(exit_number, number) for number in range(len(self.paths))]

    def _create_first_iteration_flag(self) -> Expr:
        cx = self.frame.cx
        flag = cx.create_variable("_is_first_iteration", BOOL)
        self.before.append(ir.Assign(flag, TRUE, location=cx.location))
        for end in self.iteration_ends[:1]:
            end.block.append(ir.Assign(flag, FALSE, location=cx.location))
        return flag

    def resolve_arrays(
        self,
        names: Sequence[str],
        reused_buffers: Mapping[Buffer, ArrayView],
        originals: Mapping[Buffer, ArrayView],
        others: list[Value] | None,
    ) -> dict[str, ArrayView]:
        """Return the values after the loop of the array variables `names`, whose buffers are known at every exit.

        At a break in the first iteration, a private copy still represents its entry in `originals`.
        Data may be copied between buffers that are not referenced by `others`, the remaining live values.
        `others` is None if the function only returns the variables after the loop.
        """
        cx, ends = self.frame.cx, self.paths
        options = {
            name: [buffer_rotation.remap_view(get_view(end.env, name), reused_buffers) for end in ends]
            for name in names
        }
        copied = {
            name
            for name in names
            if any(get_view(end.env, name).buffer in originals for end in self.first_phase_breaks)
        }
        resolved = {
            n: views[0] for n, views in options.items() if n not in copied and views.count(views[0]) == len(ends)
        }
        options = {name: views for name, views in options.items() if name not in resolved}
        if not options:
            return resolved
        conditions = self._build_exit_conditions()
        if others is not None and not copied:
            visible = [*others, *resolved.values()]
            private = all(
                buffer_rotation.is_private(self.frame, view, visible) for views in options.values() for view in views
            )
            if private and (final_views := buffer_rotation.copy_to_final_buffers(cx, conditions, options)):
                return resolved | final_views
        # Specializing on the parity of the trip count is better than an outer loop over unknown buffers.
        if cx.loops.trip_counts and not copied:
            exit_index = next(
                (index for index, test in enumerate(conditions) if cx.facts.decide_condition(test) is not False), -1
            )
            if cx.facts.can_prove(conditions[exit_index]):
                return resolved | {name: views[exit_index] for name, views in options.items()}
        first = self._create_first_iteration_flag() if copied else FALSE
        for name, views in options.items():
            initial = [
                (logical_and(first, condition), originals[get_view(end.env, name).buffer])
                for condition, end in zip(conditions, ends, strict=True)
                if any(end is other for other in self.first_phase_breaks)
                and get_view(end.env, name).buffer in originals
            ]
            resolved[name] = buffer_rotation.select_view(
                cx, name, [*initial, *zip(conditions, views, strict=True)], only_returned=others is None
            )
        return resolved
