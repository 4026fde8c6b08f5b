"""The options of `jit`."""

from typing import Literal, NamedTuple, get_args

TargetName = Literal["cpu", "cuda", "opencl"]
Math = Literal["strict", "default", "fast"]


class Options(NamedTuple):
    target: TargetName = "cpu"
    math: Math = "default"
    threads: int | None = None
    allow_python: bool = True

    @property
    def separates_kernels(self) -> bool:
        """Whether the interpreter may call a helper kernel with a different `math` mode, instead of inlining it."""
        return self.allow_python and self.target == "cpu"

    def validate_values(self) -> Options:
        """Return `self`, or raise `ValueError` if an option has an invalid value."""
        for name, choices in (("target", TargetName), ("math", Math)):
            if getattr(self, name) not in get_args(choices):
                raise ValueError(f"{name} must be one of {get_args(choices)}, not {getattr(self, name)!r}")
        if self.threads is not None and (type(self.threads) is not int or not 1 <= self.threads <= 4096):
            raise ValueError(f"threads must be None or an int from 1 to 4096, not {self.threads!r}")
        return self
