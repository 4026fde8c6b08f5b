"""`polyopt repl`: a Python console that retains its input, so that functions defined in it can be compiled."""

import builtins
import code
import rlcompleter
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np  # noqa: TID251 (for the user's namespace)
from rich.console import Console

import polyopt
from polyopt.api.program import Program, from_c
from polyopt.cli.load_function import import_file
from polyopt.errors import Error
from polyopt.reports import terminal
from polyopt.support.source_text import register_source_text


class _Console(code.InteractiveConsole):
    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace)
        self._input_numbers = count(1)

    def runsource(self, source: str, filename: str = "", symbol: str = "single") -> bool:
        return super().runsource(source, register_source_text(source, f"<input {next(self._input_numbers)}>"), symbol)

    def showtraceback(self) -> None:
        """Print polyopt's errors without a traceback, which would show only internal frames."""
        if isinstance(error := sys.exc_info()[1], Error):
            self.write(f"{type(error).__name__}: {error}\n")
        else:
            super().showtraceback()


def _display_value(value: object) -> None:
    if isinstance(value, Program):
        vars(builtins)["_"] = value
        Console().print(terminal.highlight_code(str(value)), soft_wrap=True)
    else:
        sys.__displayhook__(value)


def run_repl(file: str | None) -> None:
    """Start the console. A Python `file` is executed first, not as `__main__`. A C `file` becomes the program `p`."""
    namespace: dict[str, Any] = {"__name__": "__console__", "np": np, "polyopt": polyopt, "jit": polyopt.jit}
    summary = "np, polyopt and jit are imported"
    sys.path.insert(0, "")
    if file and file.endswith(".c"):
        namespace["p"], summary = from_c(file), f"{summary}, and p is the program in {file}"
    elif file:
        namespace |= vars(import_file(Path(file)))
        summary = f"{summary}, as are the globals of {file}"
    with suppress(ImportError):
        import readline

        readline.set_completer(rlcompleter.Completer(namespace).complete)
        readline.parse_and_bind("bind ^I rl_complete" if "libedit" in str(readline.__doc__) else "tab: complete")
    sys.displayhook = _display_value
    banner = f"polyopt {polyopt.__version__}: {summary}.\nTry p = jit(f).program(...), then help(p). Ctrl-D exits."
    _Console(namespace).interact(banner, exitmsg="")
