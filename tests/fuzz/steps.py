"""Fuzzer modes for random manual schedules, and for functions with a statement that needs the interpreter fallback."""

import ast
import random
from collections import Counter
from dataclasses import replace

import polyopt
from fuzz import path_coverage
from fuzz.compare import compare_call, compare_program
from fuzz.programs import generate_calls


def _choose_transformation(rng, scheduled):
    """Return the name and arguments of a transformation of existing loops in `scheduled`. It may be illegal."""
    scop = rng.choice(scheduled.scop_function.scops)
    nested = [name for name in sorted(scop.statements) if scop.enclosing_loops.get(name)]
    if not nested:
        return ("simplify",)
    statement, other = rng.choice(nested), rng.choice(nested)
    depths = range(len(scop.enclosing_loops[statement]))
    first, second = sorted(rng.sample(depths, 2) if len(depths) > 1 else [0, 0])
    outer, inner, loop = (f"{statement}.{depth}" for depth in (first, second, rng.choice(depths)))
    array = rng.choice(sorted(name.name for name in scop.statements[statement].arrays) or ["a"])
    size = rng.choice([2, 3, 4, 8])
    return rng.choice([
        ("interchange", outer, inner), ("interchange", outer, inner), ("tile", {outer: size, inner: 3}),
        ("tile", {loop: size}), ("skew", inner, outer, rng.choice([1, 2, -1])), ("reverse", loop),
        ("shift", loop, rng.choice([1, 2, -1]), statement), ("fuse", outer, f"{other}.{first}"), ("distribute", loop),
        ("split", loop, size), ("wavefront", outer, inner), ("unroll", loop, size), ("unroll_and_jam", outer, size),
        ("vectorize", f"{statement}.{depths[-1]}"), ("parallelize", loop), ("parallelize", loop), ("inline", array),
        ("contract", array), ("privatize", array, loop), ("pack", array, loop), ("accumulate", array, loop),
        ("double_buffer", array, statement, outer), ("reschedule",),
    ])  # fmt: skip


def compare_scheduled(program):
    """Apply random transformations to `program`. Each schedule that is accepted as legal must match the interpreter."""
    kernel = polyopt.from_source(program.source, math=program.math, allow_python=False)
    rng, counts, applied = random.Random(program.seed), Counter(), []
    selected_calls = list(generate_calls(program))[:3]
    with path_coverage.record_compilations(path_coverage.create_machine(program.seed)):
        try:
            scheduled = kernel.program(*selected_calls[0].build_arguments()[0])
            for _ in range(12 if scheduled.scop_function.scops else 0):
                name, *arguments = transformation = _choose_transformation(rng, scheduled)
                applied.append(transformation)
                try:
                    scheduled = getattr(scheduled, name)(*arguments)
                except polyopt.IllegalTransformError:
                    applied.pop()
                    counts["steps rejected"] += 1
                if len(applied) == 1 + program.seed % 4:
                    break
            if rng.random() < 0.3:
                applied.append(("optimize",))
            compiled = (scheduled.optimize() if ("optimize",) in applied else scheduled).compile()
            counts.update(compare_call(compiled, kernel.py_func, call) for call in selected_calls)
        except polyopt.UnsupportedError as error:
            return Counter({f"unsupported: {error.blockers[0].construct}": 1})
        except Exception as error:
            error.add_note(f"steps: {applied}")
            raise
    return counts + Counter({"steps applied": len(applied)})


def compare_with_fallback(program):
    """Insert an unsupported statement into `program`, outside its inner loops, and compare with the interpreter."""
    tree, rng = ast.parse(program.source), random.Random(program.seed)
    body = tree.body[0].body
    block = rng.choice([body, body, *(node.body for node in body if isinstance(node, ast.For))])
    block.insert(rng.randrange(len(block)), ast.parse("'{}'.format(alpha).encode()").body[0])
    return compare_program(replace(program, source=ast.unparse(tree)), allow_python=True)
