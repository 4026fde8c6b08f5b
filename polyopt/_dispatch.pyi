from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

_Args = tuple[Any, ...]

class Variant:
    def __init__(
        self,
        inputs: tuple[tuple[Any, ...], ...],
        fingerprint: Callable[[object], str],
        rank: int,
        *,
        delegate: Callable[[Any, _Args], object] = ...,
        guard: Callable[[Any, _Args], bool] | None = ...,
        link: Callable[[], tuple[object, int, int, tuple[object, ...]] | None] = ...,
        parameters: tuple[tuple[int, int], ...] = ...,
        result_words: int = ...,
        overlap: int = ...,
        threads: int = ...,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    def accepts(self, func: object, args: _Args, /) -> bool: ...

class Dispatcher:
    _variants: tuple[Variant, ...]
    _honors_errstate: bool
    py_func: Any  # a FunctionType, which mypy would take for a method
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def _bind(self, /, *args: Any, **kwargs: Any) -> _Args: ...
    def _refresh(self) -> None: ...
    def _run(self, args: _Args, /) -> Any: ...

def are_float_errors_trapped() -> bool: ...
def may_overlap(a: NDArray[Any], b: NDArray[Any] = ..., /) -> bool: ...
def layout(array: NDArray[Any], /) -> int: ...
def heap_usage() -> tuple[int, int]: ...
def heap_trim() -> None: ...
