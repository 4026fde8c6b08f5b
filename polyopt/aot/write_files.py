"""Write generated files atomically."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from polyopt.errors import Error
from polyopt.support.atomic_write import stage_file


def require_generated(path: Path, signature: str) -> None:
    """Raise if `path` is a nonempty file that does not match `signature`, a regex for polyopt's own output."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError as error:
        raise Error(f"{path}: cannot read: {error.strerror}") from error
    if text and not re.match(signature, text):
        raise Error(
            f"{path}: exists and is not an earlier export by polyopt; "
            "choose another output path, or overwrite it with --force (force=True in Python)"
        )


def require_distinct(outputs: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    """Raise if any of `outputs` is the same file as one of `inputs`."""
    existing_inputs = [other for other in inputs if os.path.exists(other)]
    for path in outputs:
        if path.exists() and any(path.samefile(other) for other in existing_inputs):
            raise Error(f"{path}: is an input; choose another output path")


def write_files(contents: Mapping[Path, bytes], *, inputs: Iterable[str | Path] = ()) -> None:
    """Stage all `contents`, then replace the files. Follow symbolic links, and never overwrite `inputs`."""
    require_distinct(contents, inputs)
    staged_files: dict[Path, Path] = {}
    cleanup = ExitStack()
    try:
        for path, content in contents.items():
            if path.exists() and not path.is_file():
                path.write_bytes(content)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            resolved_path = path.resolve()
            if resolved_path in staged_files:
                raise Error(f"{path}: is the same file as another output, {resolved_path}")
            staged_files[resolved_path] = cleanup.enter_context(stage_file(resolved_path, content))
            if resolved_path.exists():
                shutil.copymode(resolved_path, staged_files[resolved_path])
        for path, staged_path in staged_files.items():
            staged_path.replace(path)
    except OSError as error:
        raise Error(f"{path}: cannot write: {error.strerror}") from error
    finally:
        cleanup.close()
