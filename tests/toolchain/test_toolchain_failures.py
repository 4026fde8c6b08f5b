"""Kernels without a compiler, with a broken one, and with full or read-only storage."""

import errno
import os
import tempfile
import warnings

import numpy as np
import pytest
from support import run_script

import polyopt
from polyopt.runtime import toolchain_fallback
from polyopt.support import cache
from polyopt.toolchain import compile_c, find_compiler

SOURCE = "def scale(a):\n    return a * 3 + 1\n"
MIXED_SOURCE = """
def scale(a):
    a = a.copy()
    for _ in range(2):
        for i in range(len(a)):
            a[i] *= 2
        offset = len(repr(a[0]))
        for i in range(len(a)):
            a[i] += offset
    return a
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)


def collect_warnings(kernel, *arrays):
    """Compare the kernel with the interpreter on each array, and return the texts of the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for array in arrays:
            assert np.array_equal(kernel(array), kernel.py_func(array))
    assert all(warning.category is polyopt.PerformanceWarning for warning in caught)
    return [str(warning.message) for warning in caught]


def write_compiler(directory, commands):
    """A compiler that runs the shell `commands`, and then cc."""
    path = directory / "wrapped-cc"
    path.write_text(f'#!/bin/sh\n{commands}\nexec cc "$@"\n')
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("source", [SOURCE, MIXED_SOURCE])
def test_without_a_compiler_a_kernel_is_interpreted_with_one_warning(monkeypatch, source):
    monkeypatch.setenv("PATH", "/nonexistent")
    (message,) = collect_warnings(polyopt.from_source(source), np.ones(5), np.ones(6), np.ones(5, np.int32))
    assert "no C compiler was found" in message


@pytest.mark.parametrize("source", [SOURCE, MIXED_SOURCE])
def test_without_a_compiler_cached_code_still_runs(monkeypatch, source):
    polyopt.from_source(source)(np.ones(5))
    monkeypatch.setenv("PATH", "/nonexistent")
    kernel = polyopt.from_source(source)
    assert collect_warnings(kernel, np.ones(7)) == []
    assert len(collect_warnings(kernel, np.ones(7, np.float32), np.ones(8))) == 1


def test_cached_code_of_another_compiler_is_not_used_while_one_is_available(monkeypatch):
    polyopt.from_source(SOURCE)(np.ones(5))
    monkeypatch.setenv("CC", "false")
    with pytest.raises(polyopt.ToolchainError, match="failed with status 1"):
        polyopt.from_source(SOURCE, allow_python=False)(np.ones(5))


def test_a_broken_compiler_falls_back_outside_debug_mode(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(polyopt.ToolchainError):
        polyopt.from_source(SOURCE)(np.ones(5))
    monkeypatch.delenv("POLYOPT_DEBUG")
    (message,) = collect_warnings(polyopt.from_source(SOURCE), np.ones(5), np.ones(5))
    assert "failed with status 1" in message


def test_compilation_is_retried(monkeypatch):
    monkeypatch.setattr(toolchain_fallback, "RETRY_SECONDS", 0)
    kernel = polyopt.from_source(SOURCE)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nonexistent")
        assert len(collect_warnings(kernel, np.ones(5))) == 1
    assert collect_warnings(kernel, np.ones(5)) == []
    assert len(kernel._variants) == 1


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT, errno.EROFS])
def test_unwritable_storage_keeps_the_result_and_names_the_cause(monkeypatch, error_number):
    def fail_to_write(*args, **kwargs):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(cache.Path, "write_bytes", fail_to_write)
    monkeypatch.setattr(cache.Path, "write_text", fail_to_write)
    source = SOURCE.replace("3", str(100 + error_number))
    (message,) = collect_warnings(polyopt.from_source(source), np.ones(5), np.ones(5))
    assert os.strerror(error_number) in message and "install" not in message
    with pytest.raises(polyopt.ToolchainError, match="free some disk space"):
        polyopt.from_source(source, allow_python=False)(np.ones(5))


def test_an_unwritable_temporary_directory_builds_in_the_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    assert polyopt.from_source(SOURCE, allow_python=False)(np.ones(2)).tolist() == [4, 4]
    assert not list(cache.get_directory().glob("polyopt-*"))


@pytest.mark.parametrize("failure", ["echo 'ld: No space left on device' >&2; exit 1", "kill -KILL $$"])
def test_a_transient_failure_of_a_probe_is_not_cached(tmp_path, monkeypatch, failure):
    marker = tmp_path / "failing"
    marker.touch()
    commands = f'case "$*" in *-fopenmp\\ *) if [ -e "{marker}" ]; then {failure}; fi; esac'
    monkeypatch.setenv("CC", write_compiler(tmp_path, commands))
    with pytest.raises(polyopt.ToolchainError) as caught:
        compile_c.get_toolchain()
    assert "install" not in str(caught.value)
    marker.unlink()
    assert compile_c.get_toolchain().has_openmp


def test_a_file_size_limit_that_stops_the_linker(tmp_path):
    text = f"""
    import resource, warnings, numpy as np, polyopt
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
    with warnings.catch_warnings(record=True) as caught:
        print(polyopt.from_source({SOURCE!r})(np.ones(2)), *(warning.message for warning in caught))
    """
    output = run_script(tmp_path, text, env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"})
    assert output.startswith("[4. 4.]") and "free some disk space" in output and "install" not in output


def test_musl_has_no_gnu_libc_version(monkeypatch):
    def fail_with_einval(name):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "confstr", fail_with_einval)
    assert os.uname().machine in find_compiler._describe_processor.__wrapped__()
