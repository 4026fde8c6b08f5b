"""The storage class, ownership and lifetime of each buffer."""

from collections.abc import Iterable

from polyopt.analysis.alias import AliasAnalysis
from polyopt.ir import (
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Call,
    Expr,
    For,
    Function,
    Op,
    Return,
    ReturnedView,
    VectorStore,
    const,
)
from polyopt.ir.effects import get_effects
from polyopt.ir.evaluate import evaluate_expr
from polyopt.ir.gpu import Atomic
from polyopt.ir.stmt import THREADED_KINDS
from polyopt.ir.traversal import get_child_blocks, get_direct_writes, transform_expr, walk_statements
from polyopt.target.cpu import Machine

_MAX_VECTOR_BYTES = 64
_MAX_VECTOR_REGISTERS = 32


def _assume_widest_target(node: Expr) -> Expr:
    """Replace `node`, if it is a lane or register count, with its maximum over all targets."""
    match node:
        case Op("lanes", (sample,)):
            return const(_MAX_VECTOR_BYTES // sample.type.bytes)
        case Op("vector_registers"):
            return const(_MAX_VECTOR_REGISTERS)
    return node


def _iterate_serial_binds(block: Block) -> Iterable[Bind]:
    """Yield the `Bind` statements in `block` that are outside threaded loops."""
    for stmt in block:
        if isinstance(stmt, Bind):
            yield stmt
        elif not (isinstance(stmt, For) and stmt.kind in THREADED_KINDS):
            for inner in get_child_blocks(stmt):
                yield from _iterate_serial_binds(inner)


class AllocationInfo:
    """The aliasing, storage class and ownership of the buffers of one function."""

    def __init__(self, function: Function, machine: Machine) -> None:
        self._machine, self._aliases = machine, AliasAnalysis(function)
        all_statements = list(walk_statements(function.body))
        binds = [stmt for stmt in all_statements if isinstance(stmt, Bind)]
        returned = (
            v.buffer for s in all_statements if isinstance(s, Return) for v in s.values if isinstance(v, ReturnedView)
        )
        self._bound = {stmt.buffer for stmt in binds}
        self._reference_counted = {*returned, *self._bound, *(stmt.source for stmt in binds)}
        self._shared = {
            origin
            for bind in _iterate_serial_binds(function.body)
            for origin in self._aliases.find_underlying_buffers(bind.buffer)
        }
        stores = (stmt for stmt in all_statements if isinstance(stmt, Assign | VectorStore | Atomic | Call))
        stored = {name for stmt in stores for name in get_direct_writes(stmt)}
        self.written = {
            origin
            for name in stored
            if isinstance(name, Buffer)
            for origin in self._aliases.find_underlying_buffers(name)
        }

    def is_exclusive(self, buffer: Buffer) -> bool:
        """Return whether all accesses to the memory of `buffer` use its pointer, so that it can be `restrict`."""
        return buffer not in self._shared and buffer not in self._aliases.may_alias_parameters

    def get_stack_element_count(self, buffer: Buffer) -> int | None:
        """Return the length of the stack array for `buffer`, or None if it is allocated on the heap."""
        count = (
            None
            if buffer in self._reference_counted
            else evaluate_expr(transform_expr(buffer.size, _assume_widest_target), {})
        )
        size = _MAX_VECTOR_BYTES if buffer.type.vector else buffer.type.bytes
        return None if count is None or count * size > self._machine.tuning.stack_bytes else max(int(count), 1)

    def find_bound_buffers(self, block: Block, *, threaded: bool) -> list[Buffer]:
        """Return the buffers bound in the scope of `block`. Those bound in a threaded loop are private to its tasks."""
        binds = (s for s in walk_statements(block) if isinstance(s, Bind)) if threaded else _iterate_serial_binds(block)
        return list(dict.fromkeys(bind.buffer for bind in binds))

    def needs_owner(self, buffer: Buffer, block: Block, *, threaded: bool) -> bool:
        """Return whether `buffer` needs reference counting in `block`.

        Memory allocated outside a `threaded` block outlives it, so only the block's own allocations are counted.
        """
        origins = self._aliases.find_underlying_buffers(buffer)
        return not threaded or any(
            isinstance(stmt, Alloc) and stmt.buffer in origins for stmt in walk_statements(block)
        )

    def find_last_uses(self, block: Block, owned: Iterable[Buffer]) -> list[list[Buffer]]:
        """Return, for each statement, the `owned` buffers and heap allocations of `block` that it uses last."""
        heap_buffers = (
            stmt.buffer for stmt in block if isinstance(stmt, Alloc) and not self.get_stack_element_count(stmt.buffer)
        )
        last_uses: list[list[Buffer]] = [[] for _ in block]
        for buffer in dict.fromkeys((*owned, *(buffer for buffer in heap_buffers if buffer not in self._bound))):
            last_uses[max(n for n, stmt in enumerate(block) if buffer in get_effects(stmt).symbols)].append(buffer)
        return last_uses
