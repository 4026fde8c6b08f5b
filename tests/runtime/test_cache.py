"""The disk cache: reuse, corruption, permissions, eviction and concurrent writers."""

import os
import subprocess
import sys
import tempfile

import pytest

import polyopt
from polyopt.support import cache
from polyopt.toolchain import compile_c


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYOPT_CACHE_DIR", str(tmp_path / "a cache"))
    return cache.get_directory()


@pytest.fixture
def compiled_sources(monkeypatch):
    """Record the sources that are passed to the C compiler."""
    compile_c.get_toolchain()
    sources, run_compiler = [], compile_c.run_compiler
    monkeypatch.setattr(compile_c, "run_compiler", lambda *args: (sources.append(args[1]), run_compiler(*args))[1])
    return sources


def create_kernel(helper="x + 1", **options):
    return polyopt.from_source(f"def g(x): return {helper}\ndef f(x): return g(x) * 2", allow_python=False, **options)


def test_code_is_reused_until_a_helper_changes(compiled_sources):
    assert [create_kernel()(1), create_kernel()(2), len(compiled_sources)] == [4, 6, 1]
    assert [create_kernel("x + 2")(1), create_kernel()(1), len(compiled_sources)] == [6, 4, 2]


@pytest.mark.parametrize("corrupt", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[::-1]])
def test_corrupt_files_are_replaced(cache_directory, compiled_sources, corrupt):
    create_kernel()(1)
    for path in sorted(cache_directory.glob("*/*")):
        content = corrupt(path.read_bytes())
        path.unlink()
        path.write_bytes(content)
        path.with_name("killed.partial").write_bytes(content)
        assert create_kernel()(1) == 4
    assert len(compiled_sources) == 2


def test_a_cleared_cache_leaves_loaded_code_working(cache_directory):
    kernel = create_kernel()
    kernel(1)
    assert cache.get_total_bytes() > 0 and cache_directory.stat().st_mode & 0o077 == 0
    cache.remove_all_entries()
    assert (cache.get_total_bytes(), kernel(2), create_kernel()(3)) == (0, 6, 8)


def test_a_kernel_runs_if_the_cache_directory_cannot_be_created(cache_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cache_directory.parent.write_text("a file is in the way")
    assert create_kernel("x + 3")(1) == 8
    assert list(tmp_path.iterdir()) == [cache_directory.parent]


def test_a_world_writable_directory_is_not_trusted(cache_directory):
    cache.add_entry("key", b"planted")
    cache_directory.chmod(0o777)
    assert not any(cache.iterate_entries("key"))
    assert cache.add_entry("other", b"mine") is None


def test_a_full_disk_keeps_the_entry_in_memory_and_leaves_nothing_behind(cache_directory, monkeypatch):
    def fail_with_enospc(path, content):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache.Path, "write_bytes", fail_with_enospc)
    cache.add_entry("key", b"content")
    assert list(cache.iterate_entries("key")) == [(None, b"content")]
    assert list(cache_directory.glob("*/*")) == []


def test_the_least_recently_used_keys_are_pruned(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 250)
    for age, key in enumerate("abc"):
        os.utime(cache.add_entry(key, bytes(100)).parent, (age, age))
    assert any(cache.iterate_entries("a"))
    cache.evict_entries()
    assert sorted(path.name for path in cache_directory.iterdir()) == ["a", "c"]


def test_eight_processes_write_and_evict_concurrently():
    text = """
from polyopt.support import cache
cache.MAX_BYTES = 1 << 20
for n in range(100):
    content = bytes([n % 20]) * 100_000
    cache.add_entry(f"00{n % 20}", content)
    assert all(actual == content for _, actual in cache.iterate_entries(f"00{n % 20}"))
"""
    processes = [subprocess.Popen([sys.executable, "-c", text]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8


@pytest.mark.parametrize("env", [{"CC": "no-such-compiler"}, {"CC": "false"}, {"CC": "", "PATH": "/nowhere"}])
def test_a_missing_or_broken_compiler_gives_an_install_hint(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(polyopt.ToolchainError, match="apt install gcc"):
        create_kernel()(1)
