"""Random primitive sequences are rejected or match the interpreter, and each reported conflict really occurs."""

import os
import random
import sys

import pytest
from support import assert_matches_interpreter
from support.loop_kernels import (
    KERNELS,
    create_kernel_arguments,
    create_kernel_program,
    get_parameter_names,
    replay_schedule_script,
)

import polyopt
from polyopt.polyhedral.schedule_tree import compute_enclosing_loops

STORAGE_PRIMITIVES = ("pack", "accumulate", "privatize", "double_buffer", "trim", "rebase", "copy_lines")
SEED_COUNT = int(os.environ.get("POLYOPT_TEST_SEEDS", 2))


def choose_random_primitive(p, rng):
    view = rng.choice(p.scops)
    loops_by_statement = compute_enclosing_loops(view.scop.tree)
    loops_by_statement = {
        name: enclosing_loops for name, enclosing_loops in loops_by_statement.items() if enclosing_loops
    } or loops_by_statement
    statement, other = (rng.choice(list(loops_by_statement)) for _ in range(2))

    def choose_loops(count, name=statement):
        depths = range(len(loops_by_statement[name]))
        return [f"{name}.{depth}" for depth in (rng.sample(depths, count) if count <= len(depths) else [0] * count)]

    (loop,), pair = choose_loops(1), choose_loops(2)
    array = f"{statement}.{rng.choice(list(view.scop.statements[statement].arrays)).name}"
    primitives = [
        ("interchange", *pair),
        ("interchange", *pair),
        ("tile", {name: rng.choice([2, 3, 4]) for name in rng.choice([pair, [loop]])}),
        ("skew", *pair, rng.choice([-1, 1, 1, 2])),
        ("shift", loop, rng.choice([-1, 1, 2]), rng.choice([None, statement])),
        ("reverse", loop),
        ("fuse", loop, f"{other}.{loop.partition('.')[2]}"),
        ("fuse", loop, f"{other}.{loop.partition('.')[2]}"),
        ("distribute", loop),
        ("split", loop, rng.choice([2, "N // 2", "N - 1"])),
        ("wavefront", *pair),
        (rng.choice(["unroll", "unroll_and_jam"]), loop, rng.choice([2, 3])),
        (rng.choice(["vectorize", "parallelize"]), loop),
        ("bind", loop, rng.choice(["block", "thread"])),
        (rng.choice(["inline", "contract"]), array),
        (rng.choice(["privatize", "pack", "accumulate"]), array, loop),
        (rng.choice(["privatize", "pack", "accumulate"]), array, loop),
        rng.choice([("double_buffer", array, statement, loop), ("trim", statement), ("rebase", statement)]),
        ("copy_lines", loop, {statement: rng.choice("ijk")}),
        rng.choice([("reschedule", view.schedule), ("reschedule", view.tree), ("reschedule",), ("optimize",)]),
    ]
    return rng.choice(primitives)


class TracedArray:
    """An array that logs each access, with the line number and local variables of the accessing frame."""

    def __init__(self, name, array, log):
        self.name, self.array, self.log, self.shape = name, array, log, array.shape

    def __len__(self):
        return len(self.array)

    def _record_access(self, index, writes):
        frame = sys._getframe(2)
        element = index if isinstance(index, tuple) else (index,)
        self.log.append((self.name, element, frame.f_lineno, writes, dict(frame.f_locals)))

    def __getitem__(self, index):
        self._record_access(index, False)
        return self.array[index]

    def __setitem__(self, index, value):
        self._record_access(index, True)
        self.array[index] = value


def assert_conflict_occurs(conflict, func):
    """Assert that `func` makes both accesses, in different instances, and that one writes. Return their times."""
    log, instances = [], (conflict.first, conflict.second)
    values = create_kernel_arguments(func, conflict.sizes["N"])
    func(
        *(
            TracedArray(name, value * 0 + 0.75, log)
            for name, value in zip(get_parameter_names(func), values, strict=True)
        )
    )
    assert conflict.first.writes or conflict.second.writes
    assert (instances[0].statement, instances[0].iteration) != (instances[1].statement, instances[1].iteration)
    return [
        next(
            time
            for time, (*access, variables) in enumerate(log)
            if access == [conflict.array, conflict.element, instance.location.line, instance.writes]
            and instance.iteration.items() <= variables.items()
        )
        for instance in instances
    ]


def assert_pinned_loops_preserved(before, after):
    """Assert that each remaining statement has the same enclosing loops, down to the innermost pinned one."""
    for old, new in zip(before.scop_function.scops, after.scop_function.scops, strict=True):
        for name in old.statements.keys() & new.statements.keys():
            pinned_depth = max(
                (depth + 1 for depth, loop in enumerate(old.enclosing_loops[name]) if loop.pinned), default=0
            )
            old_names, new_names = (
                [loop.name for loop in scop.enclosing_loops[name][:pinned_depth]] for scop in (old, new)
            )
            assert old_names == new_names, after.script()


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("func", KERNELS, ids=lambda func: func.__name__)
def test_random_primitives_are_rejected_or_match_interpreter(func, seed):
    rng = random.Random(f"{func.__name__}{seed}")
    start = p = create_kernel_program(func, math=rng.choice(["strict", "default"]))
    for _ in range(14):
        name, *args = choose_random_primitive(p, rng)
        try:
            p = getattr(p, name)(*args)
        except polyopt.IllegalTransformError as error:
            conflict = error.conflict
            original = p.scop_function.scops[0].original_schedule is start.scop_function.scops[0].original_schedule
            if (
                conflict
                and conflict.sizes["N"] < 40
                and original
                and conflict.array in get_parameter_names(func)
                and name not in STORAGE_PRIMITIVES
            ):
                first, second = assert_conflict_occurs(conflict, func)
                assert first < second, str(error)
        if len(p.history) == 4:
            break
    print(p.script())
    assert_pinned_loops_preserved(p, p.optimize())
    kernel = p.compile()
    for n in (1, 2, 9):
        assert_matches_interpreter(kernel, *create_kernel_arguments(func, n), exact=kernel.options.math == "strict")
    assert len(kernel._variants) == 1, "a call did not use the scheduled variant"
    assert str(replay_schedule_script(start, p.script())) == str(p)
