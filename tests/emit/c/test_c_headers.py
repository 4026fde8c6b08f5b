"""The headers in csrc/include are valid by themselves, and generated code embeds only the definitions it uses."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from support.standalone import COMPILERS

from polyopt.emit.c.prelude import HelperLibrary, get_definition
from polyopt.include import HEADER_DIRECTORY
from polyopt.toolchain import find_compiler as compiler_module

MOCK_CUDA_DIRECTORY = Path(__file__).parents[2] / "support" / "mock"
C_HEADERS = sorted(path for path in HEADER_DIRECTORY.glob("*.h") if path.stem not in ("cuda_host", "opencl_prelude"))
TARGETS = ["x86-64", "haswell", "skylake-avx512"] if platform.machine() == "x86_64" else [None]


def assert_compiles(compiler, *arguments):
    command = [compiler, "-fsyntax-only", "-Wall", "-Wextra", "-Werror", *arguments]
    result = subprocess.run(command, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("target", TARGETS)
def test_each_c_header_compiles(compiler, target):
    assert_compiles(compiler, *([f"-march={target}"] if target else []), *C_HEADERS)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_cuda_host_header_compiles():
    assert_compiles("c++", "-std=c++20", f"-I{MOCK_CUDA_DIRECTORY}", "-xc++-header", HEADER_DIRECTORY / "cuda_host.h")


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_opencl_header_compiles():
    assert_compiles("clang", "-xcl", "-cl-std=CL1.2", HEADER_DIRECTORY / "opencl_prelude.h")


def test_helper_is_instantiated_after_only_its_dependencies():
    helpers = HelperLibrary()
    helpers.use_definition("po_mod_i16")
    definitions = [line.split("(")[0] for line in helpers.to_source().splitlines() if line.startswith("PO_INLINE")]
    assert definitions == ["PO_INLINE int16_t po_truncmod_i16", "PO_INLINE int16_t po_mod_i16"]


def test_placeholder_values_are_not_scanned_again():
    assert "table[] = {PASTE(T, BITS)" in get_definition("cuda_device", KERNEL_TABLE="PASTE(T, BITS)")


def test_cache_key_covers_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler_module, "HEADER_DIRECTORY", tmp_path)
    identities = set()
    for text in ("int a;", "long long a;"):
        (tmp_path / "prelude.h").write_text(text)
        identities.add(compiler_module.get_package_identity.__wrapped__())
    assert len(identities) == 2
