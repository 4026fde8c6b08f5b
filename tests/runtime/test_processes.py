"""Threads, forks, signals and startup, each in a separate process."""

import os
import shutil
import textwrap

import pytest
from support import run_script

PRELUDE = """
import os, sys, numpy as np, polyopt

@polyopt.jit(allow_python=False)
def wave(a):
    out = np.empty_like(a)
    for i in range(len(a)):
        out[i] = a[i] * a[i] + 1
    return out

BIG = np.arange(2e6)
def is_result_correct(_=None):
    return bool((wave(BIG) == BIG * BIG + 1).all())
"""


def run_with_prelude(directory, text, **env):
    return run_script(
        directory, PRELUDE + textwrap.dedent(text), env={**os.environ, "OMP_NUM_THREADS": "2", **env}
    ).split()


def test_a_warm_start_imports_no_compiler_pass(tmp_path):
    text = """
    @polyopt.jit
    def mixed(a):
        return np.sort(wave(a))

    assert is_result_correct() and mixed(BIG[:3]).tolist() == [1, 2, 5]
    print(*sorted({"islpy", "sympy", "pycparser", "polyopt.ir", "polyopt.driver.specialize"} & set(sys.modules)))
    """
    assert "polyopt.driver.specialize" in run_with_prelude(tmp_path, text, POLYOPT_CACHE_DIR=str(tmp_path))
    assert run_with_prelude(tmp_path, text, POLYOPT_CACHE_DIR=str(tmp_path)) == []


def test_many_threads_make_the_first_call(tmp_path):
    text = """
    from concurrent.futures import ThreadPoolExecutor
    print(all(ThreadPoolExecutor(8).map(is_result_correct, range(32))), len(wave._variants))
    """
    assert run_with_prelude(tmp_path, text) == ["True", "1"]


@pytest.mark.parametrize("compiler", [name for name in ("gcc", "clang") if shutil.which(name)])
def test_kernels_survive_fork_spawn_and_unloading(tmp_path, compiler):
    text = """
    import gc, multiprocessing
    if __name__ == "__main__":
        assert is_result_correct()
        for method in "fork", "spawn", "forkserver":
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert (pool.apply(wave, (BIG,)) == wave(BIG)).all()
        del wave
        gc.collect()
    """
    run_with_prelude(tmp_path, text, CC=compiler)


def test_ctrl_c_stops_long_loops_which_run_without_the_gil(tmp_path):
    text = """
    import signal, threading, time

    def forever(a, n):
        while a[0] >= 0:
            a[0] = 1

    def flat(a, n):
        a[0] = 1
        for i in range(n):
            a[1] = a[1] * 0.5 + 1

    def nested(a, n):
        for j in range(len(a)):
            a[j] = 1
        for j in range(len(a)):
            for t in range(n):
                a[j] = a[j] * 0.5 + 1

    def send_sigint(a):
        while not a[0]:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for func in forever, flat, nested:
        a = np.zeros(64)
        threading.Thread(target=send_sigint, args=(a,), daemon=True).start()
        try:
            polyopt.jit(func, allow_python=False)(a, 2**39)
        except KeyboardInterrupt:
            print(func.__name__)
    """
    assert run_with_prelude(tmp_path, text) == ["forever", "flat", "nested"]


@pytest.mark.parametrize(
    ("compiler", "wait_policy"), [pair for pair in [("gcc", "active"), ("clang", "passive")] if shutil.which(pair[0])]
)
def test_ctrl_c_stops_a_loop_in_any_one_thread(tmp_path, compiler, wait_policy):
    text = """
    import signal

    @polyopt.jit(allow_python=False, threads=2)
    def count_steps(values):
        step_counts = np.zeros(len(values), np.int64)
        for i in range(len(values)):
            value = values[i]
            while value != 1:
                value = value // 2 if value % 2 == 0 else 3 * value + 1
                step_counts[i] += 1
        return step_counts

    values = np.arange(1, 40_001)
    expected = count_steps(values)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for index in range(0, len(values), 7_000):
        endless = values.copy()
        endless[index] = 0
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            count_steps(endless)
        except KeyboardInterrupt:
            print((count_steps(values) == expected).all())
    """
    assert run_with_prelude(tmp_path, text, CC=compiler, OMP_WAIT_POLICY=wait_policy) == ["True"] * 6


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_thread_count_follows_threadpoolctl_and_the_threads_option(tmp_path):
    text = """
    from threadpoolctl import threadpool_limits
    initial_count = len(os.listdir("/proc/self/task"))
    def print_thread_count():
        print(len(os.listdir("/proc/self/task")) - initial_count + 1)

    with threadpool_limits(1, "openmp"):
        is_result_correct(), print_thread_count()
    is_result_correct(), print_thread_count()
    polyopt.jit(wave, threads=3)(BIG), print_thread_count()
    """
    assert run_with_prelude(tmp_path, text, CC="gcc") == ["1", "2", "3"]


def test_a_compiler_without_openmp_gives_serial_code(tmp_path):
    wrapper = tmp_path / "cc"
    wrapper.write_text('#!/bin/sh\nfor word; do [ "$word" = -fopenmp ] && exit 1; done\nexec cc "$@"\n')
    wrapper.chmod(0o755)
    text = """
    from polyopt.toolchain.compile_c import get_toolchain
    print(is_result_correct(), get_toolchain().has_openmp)
    """
    assert run_with_prelude(tmp_path, text, CC=str(wrapper)) == ["True", "False"]


def test_spin_count_is_set_without_changing_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    text = """
    import ctypes, subprocess
    os.dup2(1, 2)
    ctypes.CDLL("libgomp.so.1").omp_display_env(1)
    assert subprocess.run("test -z $GOMP_SPINCOUNT", shell=True).returncode == 0
    """
    assert "GOMP_SPINCOUNT = '10000'" in " ".join(run_with_prelude(tmp_path, text))
