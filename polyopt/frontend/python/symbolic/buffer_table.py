"""The allocation, aliasing and write state of the buffers in one lowering attempt."""

from dataclasses import dataclass, field

from polyopt.frontend.python.symbolic.values import Order
from polyopt.ir import Buffer


@dataclass
class BufferTable:
    """The facts about each buffer that have been recorded so far."""

    arguments_may_overlap: bool
    allocated: dict[Buffer, int] = field(default_factory=dict)
    """The sequence number of each allocated buffer."""
    bind_targets: dict[Buffer, int] = field(default_factory=dict)
    """For each target of a `Bind`, the number of buffers allocated before the `Bind`."""
    bind_sources: set[Buffer] = field(default_factory=set)
    """The source buffers of all `Bind` statements."""
    roots: dict[Buffer, Buffer] = field(default_factory=dict)
    """For a buffer that is always bound to the same memory, the original buffer of that memory."""
    unaligned: set[Buffer] = field(default_factory=set)
    orders: dict[Buffer, Order] = field(default_factory=dict)
    """The memory order of each `Bind` target that has variable strides, but the same order on every path."""
    labels: dict[Buffer, str] = field(default_factory=dict)
    """For each temporary, the name of the first source variable that it was assigned to."""
    write_log: list[Buffer | None] = field(default_factory=list)
    """The buffer of each write so far. None denotes an assignment to a loop-carried variable."""
    written: set[Buffer] = field(default_factory=set)
    frozen: set[Buffer] = field(default_factory=set)
    """The buffers that must not be written, because a copy replaces a view of them."""
    has_read_only_store: bool = False
    """Whether a store into a read-only array was lowered."""

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        """Return whether the buffers `a` and `b` may share memory."""
        a, b = self.roots.get(a, a), self.roots.get(b, b)
        if a is b or (self.arguments_may_overlap and a not in self.allocated and b not in self.allocated):
            return True
        return a.type == b.type and any(
            self.allocated.get(y, -1) < self.bind_targets.get(x, -1) for x, y in ((a, b), (b, a))
        )
