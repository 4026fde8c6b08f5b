"""The output of `benchmarks.dump_sources` is independent of the hash seed, the other inputs and the C compiler."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_dump(output_directory, *arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.dump_sources", output_directory, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_sources_are_reproducible(tmp_path):
    first = run_dump(tmp_path / "first", "minplus", PYTHONHASHSEED="1", CC="no-such-compiler")
    second = run_dump(tmp_path / "second", "fuzz/1", "fuzz_c/1", "minplus", "--jobs=1", PYTHONHASHSEED="2")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    sources = read_files(tmp_path / "first/workloads/minplus")
    assert sources == read_files(tmp_path / "second/workloads/minplus")
    assert "__global__" in sources["cuda.cu"] and "__kernel" in sources["opencl.cl"]
    assert len({sources[f"vector{width}.c"] for width in (16, 32, 64)}) == 3
    assert not any(str(ROOT) in text for text in sources.values())


def test_directory_with_files_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("keep")
    result = run_dump(tmp_path, "minplus")
    assert result.returncode == 2 and "is not an empty directory" in result.stderr
    assert read_files(tmp_path) == {"notes.txt": "keep"}
