"""The exceptions that polyopt raises, and the source locations they refer to."""

from typing import NamedTuple


class Location(NamedTuple):
    """A position in the user's source. Lines and columns count from 1; 0 means unknown."""

    file: str = ""
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class UnsupportedConstruct(NamedTuple):
    """A source construct that cannot be compiled, with a suggested rewrite."""

    location: Location
    construct: str
    rewrite: str
    callers: tuple[Location, ...] = ()
    """The call sites that lead to `location`, starting in the compiled function itself."""


class StatementInstance(NamedTuple):
    """One dynamic instance of a statement: its name and the values of its source loop variables."""

    statement: str
    location: Location
    iteration: dict[str, int]
    writes: bool


class DependenceConflict(NamedTuple):
    """Two instances that access the same element. With the given `sizes`, `first` must execute before `second`."""

    array: str
    element: tuple[int, ...]
    first: StatementInstance
    second: StatementInstance
    sizes: dict[str, int]


class Error(Exception):
    """The base class of all polyopt errors."""


class UnsupportedError(Error):
    """The source uses constructs that polyopt cannot compile faithfully."""

    def __init__(self, *blockers: UnsupportedConstruct) -> None:
        super().__init__(*blockers)
        self.blockers = blockers

    def __str__(self) -> str:
        return "\n".join(
            f"{blocker.location}: cannot compile {blocker.construct}\n  {blocker.rewrite}" for blocker in self.blockers
        )


class IllegalTransformError(Error):
    """A scheduling primitive would change the program's result, or does not apply to the loops it names."""

    conflict: DependenceConflict | None = None


class ToolchainError(Error):
    """A compiler, library or device is missing or failed."""


class RerunRequest(Exception):
    """Compiled code failed a check with `reruns` set. The dispatcher catches this, so it never reaches a user."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error
        """The exception to raise if interpreter fallback is not allowed."""


class PerformanceWarning(UserWarning):
    """A kernel computes the correct result, but much of it runs at interpreter speed."""
