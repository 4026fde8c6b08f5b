"""Insert polls for Ctrl-C into long loops, without adding instructions to innermost loop bodies.

    for i in range(n):                 for i in range(n):
        for j in range(m): ...             counter -= 1
                                           if counter < 0: check not interrupted; counter = 65536
                                           counter -= max(m, 0)
                                           for j in range(m): ...

A sweep is a loop whose trip count is bounded by the size of an array. A nest of one or two sweeps with a cheap body
has a bounded run time, so it only decrements the poll counter. Any other innermost loop is strip-mined, with a poll
between the strips. Each task of a threaded loop polls when it starts, and has a private counter.
"""

from dataclasses import replace

from polyopt.analysis.array_bounded_loops import ArrayBoundedLoops, has_variant_bounds
from polyopt.analysis.cost_model import estimate_block_cost
from polyopt.analysis.loop_info import compute_loop_extent, compute_trip_count
from polyopt.ir import (
    INT,
    ZERO,
    Assign,
    Block,
    Check,
    Const,
    For,
    Function,
    If,
    LoopKind,
    Stmt,
    Var,
    While,
    const,
    op,
)
from polyopt.ir.effects import collect_symbols
from polyopt.ir.names import NameGenerator, get_base_name
from polyopt.ir.stmt import THREADED_KINDS
from polyopt.ir.traversal import get_child_blocks, has_loop_break, map_blocks, walk_statements
from polyopt.target import tuning

_POLL = Check(op("not", op("interrupted")), "KeyboardInterrupt", "")


def insert_interrupt_polls(function: Function) -> Function:
    """Return `function`, whose loops must already be lowered, with polls in its long loops."""
    return replace(
        function,
        body=_PollInserter(NameGenerator.from_function(function), ArrayBoundedLoops(function)).instrument_with_counter(
            function.body
        ),
    )


def has_long_tasks(loop: For) -> bool:
    """Return whether the tasks of the threaded `loop` poll after their start. Call after `insert_interrupt_polls`."""
    return any(isinstance(stmt, Check) and stmt == _POLL for stmt in walk_statements(loop.body[1:]))


class _PollInserter:
    def __init__(self, name_generator: NameGenerator, sweeps: ArrayBoundedLoops) -> None:
        self._name_generator, self._sweeps = name_generator, sweeps

    def instrument_with_counter(self, block: Block) -> Block:
        """Return `block` with polls that use a new counter."""
        counter = Var(self._name_generator("poll_counter"), INT)
        return Assign(counter, const(tuning.POLL_INTERVAL)), *self._instrument_block(block, counter)

    def _instrument_block(self, block: Block, counter: Var) -> Block:
        return tuple(new for stmt in block for new in self._instrument_statement(stmt, counter))

    def _instrument_statement(self, stmt: Stmt, counter: Var) -> Block:
        if isinstance(stmt, For) and stmt.kind in THREADED_KINDS:
            return (replace(stmt, body=(_POLL, *self.instrument_with_counter(stmt.body))),)
        if isinstance(stmt, While) or (isinstance(stmt, For) and _is_expensive_short_loop(stmt)):
            return (self._poll_every_iteration(stmt, counter),)
        if not isinstance(stmt, For) or _is_short(stmt):
            return (
                stmt
                if _is_vector_loop(stmt)
                else map_blocks(stmt, lambda inner: self._instrument_block(inner, counter)),
            )
        inner_loops = _find_long_loops(stmt.body)
        if not inner_loops:
            if self._is_cheap_sweep(stmt):
                return _build_decrement(stmt, counter, _compute_weight(stmt)), stmt
            return (
                (self._poll_every_iteration(stmt, counter),)
                if has_loop_break(stmt.body)
                else self._strip_mine(stmt, counter)
            )
        if all(
            isinstance(inner_loop, For)
            and inner_loop.kind not in THREADED_KINDS
            and not _find_long_loops(inner_loop.body)
            for inner_loop in inner_loops
        ):
            return self._instrument_two_level_nest(
                stmt, [inner_loop for inner_loop in inner_loops if isinstance(inner_loop, For)], counter
            )
        return (
            self._strip_mine(stmt, counter) if _is_vector_loop(stmt) else (self._poll_every_iteration(stmt, counter),)
        )

    def _instrument_two_level_nest(self, loop: For, inner_loops: list[For], counter: Var) -> Block:
        """Instrument `loop`, whose long `inner_loops` are all innermost.

        Their trip counts may be so low that one poll per inner loop would be a measurable overhead.
        """
        sweeps = [inner_loop for inner_loop in inner_loops if self._is_cheap_sweep(inner_loop)]
        irregular = [inner_loop for inner_loop in sweeps if not self._sweeps.is_array_bounded_nest(loop, inner_loop)]
        if len(sweeps) == len(inner_loops) and not irregular and self._sweeps.is_array_bounded(loop):
            return _build_decrement(loop, counter, tuning.POLL_ASSUMED_TRIP_COUNT), loop
        if _is_vector_loop(loop):
            return self._strip_mine(loop, counter)
        if has_loop_break(loop.body) or not all(has_variant_bounds(loop, inner_loop) for inner_loop in irregular):
            return (self._poll_every_iteration(loop, counter),)

        def instrument_non_sweeps(block: Block) -> Block:
            result: list[Stmt] = []
            for stmt in block:
                if stmt in sweeps:
                    result.append(stmt)
                else:
                    result += (
                        self._instrument_statement(stmt, counter)
                        if stmt in inner_loops
                        else [map_blocks(stmt, instrument_non_sweeps)]
                    )
            return tuple(result)

        return self._strip_mine(replace(loop, body=instrument_non_sweeps(loop.body)), counter)

    def _is_cheap_sweep(self, loop: For) -> bool:
        kinds = {stmt.kind for stmt in walk_statements((loop,)) if isinstance(stmt, For)}
        max_cost = (
            tuning.MAX_UNPOLLED_SERIAL_SWEEP_COST
            if kinds == {LoopKind.SERIAL}
            else tuning.MAX_UNPOLLED_VECTOR_SWEEP_COST
        )
        return _estimate_cost(loop.body) <= max_cost * abs(loop.step) and self._sweeps.is_array_bounded(loop)

    def _poll_every_iteration(self, loop: For | While, counter: Var) -> Stmt:
        decrement = Assign(counter, counter - _compute_weight(loop))
        return replace(loop, body=(decrement, _build_poll(counter), *self._instrument_block(loop.body, counter)))

    def _strip_mine(self, loop: For, counter: Var) -> Block:
        """Split `loop` into strips with a poll before each. Evaluate the stop first: the body may modify it."""
        strip_start, stop = (
            Var(self._name_generator(f"{get_base_name(loop.var.name)}_{role}"), INT)
            for role in ("strip_start", "limit")
        )
        weight = _compute_weight(loop)
        if _find_long_loops(loop.body):
            weight, trip_count = max(weight, tuning.POLL_ASSUMED_TRIP_COUNT), tuning.POLL_ASSUMED_TRIP_COUNT
        else:
            trip_count = max(
                tuning.POLL_STRIP_SIZE >> (weight.bit_length() - 1),
                min(tuning.POLL_STRIP_SIZE, tuning.POLL_ASSUMED_TRIP_COUNT),
            )
        strip_step = loop.step * trip_count
        inner = replace(
            loop,
            start=strip_start,
            stop=strip_start + op("min" if strip_step > 0 else "max", stop - strip_start, strip_step),
        )
        body = _build_decrement(inner, counter, weight), _build_poll(counter), inner
        return Assign(stop, loop.stop), For(strip_start, loop.start, stop, body, strip_step)


def _build_poll(counter: Var) -> Stmt:
    """Return a statement that polls and resets `counter` if it is negative."""
    return If(op("lt", counter, ZERO), (_POLL, Assign(counter, const(tuning.POLL_INTERVAL))))


def _build_decrement(loop: For, counter: Var, weight: int) -> Stmt:
    """Return a statement that subtracts `weight` times the extent of `loop` from `counter`."""
    return Assign(counter, counter - weight * op("max", compute_loop_extent(loop), ZERO))


def _compute_weight(loop: For | While) -> int:
    """Return the counter decrement for one iteration of `loop`, excluding the long loops in it."""
    return min(max(_estimate_cost(loop.body) // tuning.POLL_COST_PER_COUNT, 1), tuning.POLL_INTERVAL)


def _is_vector_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind is LoopKind.VECTOR


def _is_short(loop: For | While) -> bool:
    if isinstance(loop, While):
        return False
    length = loop.stop - loop.start
    if isinstance(length, Const):
        is_small_range = abs(length.value) <= tuning.MAX_UNPOLLED_TRIP_COUNT
    else:
        is_small_range = not collect_symbols(length)  # a compile-time constant in C, such as the lane count
    return is_small_range or loop.kind is LoopKind.UNROLLED


def _is_expensive_short_loop(loop: For) -> bool:
    if not _is_short(loop) or loop.kind is not LoopKind.SERIAL:
        return False
    return (
        _estimate_cost((loop,)) > tuning.MAX_UNPOLLED_COST
        or _count_long_loop_runs((loop,)) > tuning.MAX_UNPOLLED_SWEEPS
    )


def _find_long_loops(block: Block) -> list[For | While]:
    """Return the loops in `block` that decrement the poll counter."""
    loops = (stmt for stmt in walk_statements(block) if isinstance(stmt, For | While))
    return [loop for loop in loops if not _is_short(loop) or (isinstance(loop, For) and _is_expensive_short_loop(loop))]


def _count_repetitions(stmt: Stmt) -> int:
    """Return the cost multiplier for the blocks of `stmt`: the trip count of a short loop, otherwise 1."""
    if not isinstance(stmt, For) or not _is_short(stmt):
        return 1
    count = compute_trip_count(stmt)
    if isinstance(count, Const):
        return max(int(count.value), 0)
    return 1 if _is_vector_loop(stmt) else tuning.POLL_ASSUMED_LANE_COUNT


def _estimate_cost(block: Block) -> int:
    """Return the cost of `block` in additions, counting one iteration of each long loop."""
    return estimate_block_cost(block, _count_repetitions)


def _count_long_loop_runs(block: Block) -> int:
    """Return how many times `block` starts a long `For` loop, multiplied through enclosing short loops."""
    return sum(
        1
        if isinstance(stmt, For) and not _is_short(stmt)
        else _count_repetitions(stmt) * sum(map(_count_long_loop_runs, get_child_blocks(stmt)))
        for stmt in block
    )
