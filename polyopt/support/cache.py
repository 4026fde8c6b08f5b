"""The content-addressed disk cache: each key is a directory of files that are named by the hash of their contents.

Files are created by an atomic rename and are immutable, so processes need no locks, and a corrupt file is detected by
a hash mismatch. An entry that cannot be written is stored in the memory of this process.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
lazy import shutil

from polyopt.errors import ToolchainError
from polyopt.support.signals import raise_pending_error
lazy from polyopt.support.atomic_write import stage_file

MAX_BYTES = 1 << 30
MAX_ENTRIES = 64
"""The maximum number of entries per key."""

_memory_entries: dict[tuple[Path, str], tuple[bytes, ...]] = {}
"""The entries that could not be written, by cache directory and key."""


def get_directory() -> Path:
    """Return the cache directory. Cached files are executed, so it is per user, even under a shared root."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "polyopt")
    return Path(
        os.path.expanduser(os.environ.get("POLYOPT_CACHE_DIR") or default_root), f"user-{os.geteuid()}"
    ).absolute()


def make_key(*parts: object) -> str:
    """Return a cache key for `parts`, whose `repr` must be the same in every process."""
    return _compute_digest(repr(parts).encode())


def iterate_entries(key: str) -> Iterator[tuple[Path | None, bytes]]:
    """Yield the path and content of each valid entry of `key`, newest first. In-memory ones follow, with no path."""
    root = get_directory()
    for path in _list_newest_first(root / key) if _is_private(root) else ():
        try:
            content = path.read_bytes()
        except OSError:
            continue
        if _compute_digest(content) == path.name:
            with suppress(OSError):
                os.utime(path.parent)
            yield path, content
    for content in _memory_entries.get((root, key), ()):
        yield None, content


def add_entry(key: str, content: bytes) -> Path | None:
    """Add `content` under `key`. Return its path, or None if it could not be written and is stored in memory."""
    raise_pending_error()
    root = get_directory()
    with suppress(OSError):
        return _write_entry(root, key, content)
    _memory_entries[root, key] = content, *_memory_entries.get((root, key), ())[: MAX_ENTRIES - 1]
    return None


def make_storage_error(cause: OSError) -> ToolchainError:
    """Return the error for a `cause` that makes both the cache and the temporary directory unwritable."""
    return ToolchainError(
        f"cannot write to the cache in {get_directory()}, or to a temporary directory: {cause}\n"
        "  free some disk space, or set POLYOPT_CACHE_DIR to a writable directory"
    )


def create_directory(root: Path) -> Path:
    """Create `root` if it is missing, and return it. Raise `OSError` unless only this user can write to it."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_private(root):
        raise PermissionError(f"other users can write to {root}")
    return root


def get_total_bytes() -> int:
    """Return the size of this user's disk cache."""
    return sum(map(_get_directory_bytes, _list_newest_first(get_directory())))


def remove_all_entries() -> None:
    """Delete all of this user's cache entries. Code that is already loaded keeps working."""
    shutil.rmtree(get_directory(), ignore_errors=True)
    _memory_entries.clear()


def evict_entries() -> None:
    """Delete the least recently used keys until the cache size is at most `MAX_BYTES`."""
    total_bytes = 0
    for key_directory in _list_newest_first(get_directory()):
        total_bytes += _get_directory_bytes(key_directory)
        if total_bytes > MAX_BYTES:
            shutil.rmtree(key_directory, ignore_errors=True)


def _write_entry(root: Path, key: str, content: bytes) -> Path:
    create_directory(root)
    if key.startswith("00"):  # amortize the scan of the whole cache over about 256 writes
        evict_entries()
    path = root / key / _compute_digest(content)
    path.parent.mkdir(exist_ok=True)
    with stage_file(path, content) as temporary:
        temporary.replace(path)
    for evicted_path in _list_newest_first(path.parent)[MAX_ENTRIES:]:
        evicted_path.unlink(missing_ok=True)
    return path


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _is_private(root: Path) -> bool:
    status = _try_stat(root)
    return status is not None and status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _try_stat(path: Path) -> os.stat_result | None:
    """Return the status of `path`, or None if it is inaccessible, as after eviction by another process."""
    try:
        return path.stat()
    except OSError:
        return None


def _list_newest_first(directory: Path) -> list[Path]:
    try:
        modification_times = {path: status.st_mtime_ns for path in directory.iterdir() if (status := _try_stat(path))}
    except OSError:
        return []
    return sorted(modification_times, key=modification_times.__getitem__, reverse=True)


def _get_directory_bytes(directory: Path) -> int:
    return sum(status.st_size for path in _list_newest_first(directory) if (status := _try_stat(path)))
