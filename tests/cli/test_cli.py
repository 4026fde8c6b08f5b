"""The command-line interface: startup, determinism, `info` and `cache`."""

import os
import subprocess
import sys

from support.c_programs import PROGRAMS, run_checked_command

from polyopt.cli.main import main


def test_help_does_not_import_numpy_isl_or_pycparser():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "polyopt", "--help"], capture_output=True, text=True
    )
    assert process.returncode == 0 and "export" in process.stdout
    assert not {"numpy", "islpy", "pycparser"} & {
        line.rpartition("|")[2].strip() for line in process.stderr.splitlines()
    }


def test_output_is_independent_of_hash_seed(tmp_path, monkeypatch):
    texts = set()
    for seed in ("1", "2"):
        monkeypatch.setitem(os.environ, "PYTHONHASHSEED", seed)
        polyopt = sys.executable, "-m", "polyopt"
        run_checked_command(
            *polyopt, "export", f"{PROGRAMS.parents[2]}/support/export_kernels.py:softmax", "f32[N,M]", cwd=tmp_path
        )
        exported = (tmp_path / "softmax.c").read_text() + (tmp_path / "softmax.h").read_text()
        texts.add(exported + run_checked_command(*polyopt, "opt", PROGRAMS / "rbf_predict.c", "-o", "-"))
    assert len(texts) == 1


def test_info_prints_toolchain_and_cache_clear_deletes_entries(tmp_path, monkeypatch, capsys):
    from polyopt.support import cache

    assert main(["info"]) == 0
    assert {"compiler", "vectors", "cache"} <= {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    monkeypatch.setenv("POLYOPT_CACHE_DIR", str(tmp_path))
    path = cache.add_entry("key", b"code")
    assert main(["cache", "clear"]) == 0
    assert not path.exists()
