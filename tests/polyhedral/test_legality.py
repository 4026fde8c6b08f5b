"""Compare dependence analysis and the legality check with brute-force enumeration on random affine nests."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches_interpreter

import polyopt
from polyopt.analysis.isl_conversion import SET
from polyopt.ir import F64, INT, ZERO, Assign, For, Function, LoopKind, Var, const, make_buffer
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.traversal import collect_loads
from polyopt.polyhedral.detect_scops import find_scops
from polyopt.polyhedral.legality import find_violation
from polyopt.polyhedral.schedule_tree import ScheduleLoop

ROW, COLUMN, SIZE = Var("i", INT), Var("j", INT), 4
ARRAYS = [make_buffer(name, F64, (40, 40)) for name in "ab"]


def generate_random_scop(rng):
    def generate_element():
        terms = [ROW, COLUMN, ROW, COLUMN, ROW + COLUMN, SIZE - ROW, COLUMN // 2, ZERO]
        return rng.choice(ARRAYS)[rng.choice(terms) + rng.randint(0, 2), rng.choice(terms) + rng.randint(0, 2)]

    body = tuple(Assign(generate_element(), generate_element() - generate_element()) for _ in range(rng.randint(1, 3)))
    inner = For(COLUMN, rng.choice([ZERO, ROW]), const(SIZE), body)
    return find_scops(Function("f", tuple(ARRAYS), (For(ROW, ZERO, const(SIZE), (inner,)),), math="strict")).scops[0]


def list_points(domain):
    points = []
    domain.foreach_point(
        lambda p: points.append([p.get_coordinate_val(SET, k).to_python() for k in range(domain.dim(SET))])
    )
    return [tuple(point) for point in points]


def enumerate_timestamps(scop, tree, prefix=()):
    """Yield each statement instance in `tree` with its timestamp, a tuple."""
    for position, node in enumerate(tree):
        if isinstance(node, ScheduleLoop):
            yield from enumerate_timestamps(scop, node.body, (*prefix, position, node))
            continue
        for point in list_points(scop.statements[node].domain):
            iterator_values = dict(zip(scop.statements[node].iterators, point, strict=True))
            time = (
                evaluate_expr(part.schedule[node], iterator_values) if isinstance(part, ScheduleLoop) else part
                for part in prefix
            )
            yield (node, point), (*time, position)


def enumerate_conflicts(scop):
    """Return the pairs of instances, in source order, that access one element where at least one writes it."""

    def list_accessed_elements(name, point):
        (stmt,), iterator_values = scop.statements[name].body, dict(zip((ROW, COLUMN), point, strict=True))
        return [
            (load.buffer, *(evaluate_expr(s, iterator_values) for s in load.index))
            for load in (stmt.target, *collect_loads(stmt.value))
        ]

    order = [
        instance for instance, _ in sorted(enumerate_timestamps(scop, scop.original_schedule), key=lambda pair: pair[1])
    ]
    uses = {instance: list_accessed_elements(*instance) for instance in order}
    return {(a, b) for a, b in itertools.combinations(order, 2) if uses[a][0] in uses[b] or uses[b][0] in uses[a]}


@pytest.mark.parametrize("seed", range(25))
def test_dependences_are_exactly_the_conflicts(seed):
    scop = generate_random_scop(random.Random(seed))
    actual = {((d.source.name, p[:2]), (d.sink.name, p[2:])) for d in scop.dependences for p in list_points(d.pairs)}
    assert actual == enumerate_conflicts(scop)


def generate_random_tree(scop, rng):
    names = rng.sample(list(scop.statements), len(scop.statements)) if rng.random() < 0.3 else list(scop.statements)
    first, second = rng.choice(
        [(ROW, COLUMN), (COLUMN, ROW), (ROW, -COLUMN), (ROW + COLUMN, ROW), (2 * ROW + COLUMN, ROW)]
    )
    inner = ScheduleLoop("y", {name: second + rng.choice([0, 0, 1]) for name in names}, tuple(names))
    outer = ScheduleLoop("x", {name: first + rng.choice([0, 0, 1]) for name in names}, (inner,))
    return (ScheduleLoop("tile", dict.fromkeys(names, second // 2), (outer,)),) if rng.random() < 0.3 else (outer,)


def test_legality_check_accepts_exactly_the_schedules_that_preserve_conflicts():
    rng, verdicts = random.Random(1), []
    for _ in range(40):
        scop = generate_random_scop(rng)
        pairs = enumerate_conflicts(scop)
        for _ in range(4):
            tree = generate_random_tree(scop, rng)
            time = dict(enumerate_timestamps(scop, tree))
            verdicts.append(all(time[a] < time[b] for a, b in pairs))
            assert (find_violation(scop.replace_tree(tree)) is None) == verdicts[-1]
            threaded = (replace(tree[0], kind=LoopKind.PARALLEL),)
            is_parallel_legal = verdicts[-1] and all(time[a][1] == time[b][1] for a, b in pairs)
            assert (find_violation(scop.replace_tree(threaded)) is None) == is_parallel_legal
    assert 10 < sum(verdicts) < len(verdicts) - 10


def every_other_row(last, rows):
    for i in range(0, len(rows), 2):
        for j in range(len(last)):
            last[j] = rows[i, j]
        last[i] = -1


def first_two_rows_meet(out, rows):
    for i in range(1, len(rows)):
        for j in range(1, len(rows) - 1):
            rows[i, j] += rows[1, j + 1] if i == 2 else out[j]


def test_jammed_groups_follow_the_start_and_step_of_their_loop():
    args = np.zeros(12), np.arange(144.0).reshape(12, 12)
    assert_matches_interpreter(polyopt.jit(every_other_row).program(*args).unroll_and_jam("i", 2).compile(), *args)
    with pytest.raises(polyopt.IllegalTransformError):
        polyopt.jit(first_two_rows_meet).program(*args).unroll_and_jam("i", 2)
