"""The staging step of an atomic file replacement, shared by the cache and the output files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def stage_file(path: Path, content: bytes) -> Iterator[Path]:
    """Yield a temporary sibling of `path` that holds `content`. It is deleted on exit unless it has been renamed."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        temporary.write_bytes(content)
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)
