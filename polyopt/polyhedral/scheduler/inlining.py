"""The inlining step of the CPU and GPU schedulers, which differ in their profitability tests."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from polyopt.errors import IllegalTransformError
from polyopt.ir import Buffer
from polyopt.ir.effects import Symbol
from polyopt.ir.names import get_base_name
from polyopt.polyhedral.dataflow import AccessRelation, collect_reads
from polyopt.polyhedral.primitives.inline_contract import inline_temporary
from polyopt.polyhedral.scheduler.stride_model import UNIT_STRIDE, classify_stride
from polyopt.polyhedral.scop import Scop
from polyopt.polyhedral.statement import ScopStatement
from polyopt.target import tuning


@dataclass(frozen=True)
class InliningCandidate:
    """A temporary `array` that the single assignment `writer` defines, and the `reads` of it in other statements."""

    array: Buffer
    writer: ScopStatement
    reads: list[AccessRelation]

    @property
    def has_injective_reads(self) -> bool:
        """Whether each of `reads` accesses each element at most once."""
        return all(read.relation.is_injective() for read in self.reads)

    @property
    def recomputation_count(self) -> int:
        """The number of additional evaluations of each element after inlining, if the reads are injective."""
        return len(self.reads) - 1

    @property
    def operation_count(self) -> int:
        """An upper bound on the number of operations in a reader after inlining."""
        reader_counts = (read.statement.operations.total() for read in self.reads)
        return max(reader_counts, default=0) + len(self.reads) * self.writer.operations.total()


def inline_temporaries(
    scop: Scop,
    arrays: Iterable[Symbol],
    is_profitable: Callable[[Scop, InliningCandidate], bool],
    fallback: Callable[[Scop, Buffer], Scop | None] | None = None,
) -> Scop:
    """Inline, in order, the temporaries among `arrays` that satisfy `is_profitable`.

    Where inlining is illegal, `fallback` may return a scop in which it has inlined the array by other means.
    """
    for array in arrays:
        if (candidate := _find_candidate(scop, array)) and is_profitable(scop, candidate):
            inlined = try_inline(scop, candidate.array)
            if inlined is None and fallback:
                inlined = fallback(scop, candidate.array)
            scop = inlined or scop
    return scop


def _find_candidate(scop: Scop, array: Symbol) -> InliningCandidate | None:
    if not isinstance(array, Buffer) or array not in scop.temporaries:
        return None
    writers = scop.get_writers(array)
    if len(writers) != 1 or writers[0].assignment is None:
        return None
    readers = (user for user in scop.users[array] if user is not writers[0])
    return InliningCandidate(array, writers[0], collect_reads(readers, array))


def try_inline(scop: Scop, array: Buffer) -> Scop | None:
    """Return `scop` with `array` inlined, or None if that is illegal. An expanded scalar gets no remark."""
    with suppress(IllegalTransformError):
        if len(array.shape) > scop.temporaries[array]:
            scop = scop.add_remark(scop.get_writers(array)[0].name, "inline", f"{get_base_name(array.name)} is inlined")
        return inline_temporary(scop, array)
    return None


def is_cheaper_than_storing(scop: Scop, candidate: InliningCandidate) -> bool:
    """Return whether recomputing the elements of `candidate` at each read costs less than storing them in a cache."""
    array, writer = candidate.array, candidate.writer
    if any(loop.pinned for loop in scop.enclosing_loops[writer.name][-1:]):
        return False
    if candidate.operation_count > tuning.MAX_INLINED_OPERATIONS:
        return False
    input_count = len(writer.accesses) - 1
    is_cheap = writer.cost <= tuning.MAX_CHEAP_INLINE_COST
    if not candidate.has_injective_reads:
        return is_cheap and input_count <= 1 and _is_layout_preserving(scop, writer, array)
    has_smaller_inputs = all(len(access.index) < len(array.shape) for access in writer.accesses if access.reads)
    added_cost = candidate.recomputation_count * (writer.cost + input_count - 1)
    return added_cost <= 2 * tuning.MAX_CHEAP_INLINE_COST or (is_cheap and (input_count <= 1 or has_smaller_inputs))


def _is_layout_preserving(scop: Scop, writer: ScopStatement, array: Buffer) -> bool:
    """Return whether `writer` neither transposes nor gathers. A copy that does is profitable if it is reused."""
    unit_stride_iterators = [
        var for var in writer.iterators if classify_stride(scop, writer.arrays[array][0], var) == UNIT_STRIDE
    ]
    return all(
        classify_stride(scop, access, var) <= UNIT_STRIDE for access in writer.accesses for var in unit_stride_iterators
    )
