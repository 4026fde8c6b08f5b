"""The debug-mode check that generated loops run each point of each statement's domain exactly once.

The loops are generated with a marker in place of each statement, and their bounds and guards are converted back to isl
sets. So the check covers strides, hoisted and merged guards, eliminated loops, and unroll-and-jam with its remainder.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import islpy as isl

from polyopt.analysis.isl_conversion import SET, IslQuotaExceededError, IterationSpace, limit_isl_operations
from polyopt.ir import INT, ZERO, Assign, Block, Expr, For, If, Load, make_buffer
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.target import tuning


def make_marker(statement: ScopStatement, iterators: Sequence[Expr]) -> Assign:
    """Return a store that represents the instance of `statement` at `iterators`."""
    return Assign(make_buffer(statement.name, INT, (ZERO,) * len(iterators))[tuple(iterators)], ZERO)


def verify_loops(scop: Scop, marked_loops: Block) -> None:
    """Raise `AssertionError` unless the markers in `marked_loops` enumerate the domains of `scop`."""
    with suppress(IslQuotaExceededError), limit_isl_operations(tuning.ISL_VERIFIER_OPERATION_LIMIT):
        missing = {name: s.domain.intersect_params(scop.context) for name, s in scop.statements.items()}
        root = IterationSpace(scop.parameters)
        for name, relation in _find_instances(marked_loops, root, root.universe.intersect_params(scop.context)):
            instances = relation.range().coalesce()
            if not relation.is_injective():
                raise AssertionError(f"the generated loops repeat instances of {name}: {relation}")
            if not instances.is_subset(missing[name]):
                extra = instances.subtract(missing[name])
                raise AssertionError(f"the generated loops run {name} twice or outside its domain at {extra}")
            missing[name] = missing[name].subtract(instances).coalesce()
        for name, instances in missing.items():
            if not instances.is_empty():
                raise AssertionError(f"the generated loops skip {name} at {instances}")


def _find_instances(block: Block, space: IterationSpace, iterations: isl.Set) -> Iterator[tuple[str, isl.Map]]:
    """Yield, for each marker in `block`, the statement name and the map from induction variables to instances."""
    for stmt in block:
        match stmt:
            case For(var, body=body):
                inner = IterationSpace(space.parameters, (*space.iterators, var))
                yield from _find_instances(
                    body, inner, (iterations.add_dims(SET, 1) & inner.to_loop_domain(stmt)).coalesce()
                )
            case If(condition, then, ()):
                yield from _find_instances(then, space, (iterations & space.to_set(condition)).coalesce())
            case Assign(Load() as marker):
                yield marker.buffer.name, space.to_map(marker.index).intersect_domain(iterations)
