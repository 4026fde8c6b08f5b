"""Give source text that has no file a filename, under which `linecache` finds it."""

import linecache

from polyopt.support import cache


def register_source_text(text: str, filename: str | None = None) -> str:
    """Add `text` to `linecache`, for tracebacks and the front end. Return `filename` or a generated name."""
    filename = filename or f"<source {cache.make_key(text)[:12]}>"
    linecache.cache[filename] = len(text), None, [f"{line}\n" for line in text.split("\n")], filename
    return filename
