"""Signals and forks that arrive while a kernel compiles, and unusual import modes."""

import ctypes
import os
import signal
from contextlib import suppress

import numpy as np
import pytest
from support import run_script

import polyopt
from polyopt.driver import pipelines, specialize
from polyopt.runtime import variants
from polyopt.support import cache
from polyopt.support.compile_lock import compile_lock
from polyopt.toolchain import compile_c

SOURCE = "def scale(a):\n    return a * 5 + 1\n"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("POLYOPT_DEBUG")


@pytest.fixture
def timeout_handler():
    def raise_timeout(signal_number, frame):
        raise TimeoutError("from the handler")

    previous = signal.signal(signal.SIGUSR1, raise_timeout)
    yield raise_timeout
    signal.signal(signal.SIGUSR1, previous)


def signal_before(patch, owner, name, ignored=()):
    """Make `owner.name` receive SIGUSR1 first, and discard the `ignored` exception types."""
    original = getattr(owner, name)

    def call_after_signal(*args, **kwargs):
        with suppress(ignored):
            signal.raise_signal(signal.SIGUSR1)
        return original(*args, **kwargs)

    patch.setattr(owner, name, call_after_signal)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (specialize.python, "lower_python_function"),
        (pipelines, "normalize_scop"),
        (compile_c, "run_compiler"),
        (cache, "_write_entry"),
    ],
)
def test_a_handler_exception_propagates_from_each_stage(monkeypatch, timeout_handler, owner, name):
    kernel = polyopt.from_source(SOURCE)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="from the handler"):
        signal_before(patch, owner, name)
        kernel(np.ones(3))
    assert signal.getsignal(signal.SIGUSR1) is timeout_handler
    assert not kernel._variants and not kernel._miss_counts
    assert kernel(np.ones(3)).tolist() == [6, 6, 6]


def test_a_discarded_exception_propagates_and_nothing_is_cached(monkeypatch, timeout_handler):
    kernel = polyopt.from_source(SOURCE)
    signal_before(monkeypatch, pipelines, "normalize_scop", ignored=BaseException)
    with pytest.raises(TimeoutError):
        kernel(np.ones(3))
    assert not kernel._variants and not any(cache.iterate_entries(kernel._compute_cache_key()))


def test_check_does_not_report_a_handler_exception_as_an_outcome(timeout_handler):
    names = {"raise_signal": signal.raise_signal}
    kernel = polyopt.from_source(f"def run(a):\n    raise_signal({int(signal.SIGUSR1)})\n    return a", names)
    with pytest.raises(TimeoutError):
        kernel.check(np.ones(3))


def test_a_handler_exception_propagates_from_the_input_tests(monkeypatch, timeout_handler):
    fingerprint, pending_signals = variants.compute_fingerprint, []

    def fingerprint_after_signal(value):
        if pending_signals:
            signal.raise_signal(pending_signals.pop())
        return fingerprint(value)

    monkeypatch.setattr(variants, "compute_fingerprint", fingerprint_after_signal)
    kernel = polyopt.from_source("def scale(a):\n    return a * FACTOR", {"FACTOR": np.float64(2)})
    kernel(np.ones(3))
    kernel.py_func.__globals__["FACTOR"] = np.float64(2)
    pending_signals.append(signal.SIGUSR1)
    with pytest.raises(TimeoutError):
        kernel(np.ones(3))


def test_compiling_keeps_the_c_handler_of_a_signal(timeout_handler):
    set_c_handler = ctypes.CDLL(None).signal
    set_c_handler.argtypes, set_c_handler.restype = (ctypes.c_int, ctypes.c_size_t), ctypes.c_size_t
    set_c_handler(signal.SIGUSR1, signal.SIG_IGN)
    with compile_lock:
        signal.raise_signal(signal.SIGUSR1)
    assert set_c_handler(signal.SIGUSR1, signal.SIG_IGN) == signal.SIG_IGN


@pytest.mark.parametrize("trigger", ["kernel(np.ones(3))", "polyopt.Program.__name__"])
def test_ctrl_c_during_the_import_of_islpy(tmp_path, trigger):
    text = f"""
    import signal, sys, numpy as np, polyopt

    def send_sigint(frame, event, argument):
        if event == "call" and "islpy._isl" in sys.modules and "enum" in frame.f_code.co_filename:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    kernel = polyopt.from_source({SOURCE!r}, allow_python=False)
    sys.setprofile(send_sigint)
    try:
        {trigger}
    except KeyboardInterrupt:
        print("interrupted", kernel(np.ones(2)))
    """
    assert run_script(tmp_path, text) == "interrupted [6. 6.]\n"


def test_a_fork_during_the_first_call_of_another_thread(tmp_path):
    text = f"""
    import faulthandler, os, sys, threading, time, numpy as np, polyopt
    kernel = polyopt.from_source({SOURCE!r}, allow_python=False)
    threads = [threading.Thread(target=kernel, args=(np.ones(3),)) for _ in range(2)]
    for thread in threads:
        thread.start()
    while "islpy" not in sys.modules:
        time.sleep(0.001)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(60, exit=True)
        thread = threading.Thread(target=lambda: os._exit(int(kernel(np.ones(3, int))[0])))
        thread.start()
        thread.join()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), kernel(np.ones(2)))
    """
    assert run_script(tmp_path, text) == "6 [6. 6.]\n"


def test_lazy_imports_of_all_modules_give_the_same_code(tmp_path):
    text = """
    import sys, numpy as np, polyopt

    @polyopt.jit(math="fast", allow_python=False)
    def combine(a, b):
        return (a * b + a * a) @ b.T

    print(combine(np.ones((9, 9)), np.ones((9, 9))).sum(), combine.explain("f64[N,N]", "f64[N,N]"))
    print(sys.get_lazy_imports())
    """
    environment = {**os.environ, "POLYOPT_DEBUG": "1"}
    outputs = [
        run_script(tmp_path, text, env={**environment, "PYTHON_LAZY_IMPORTS": mode}) for mode in ("all", "normal")
    ]
    assert outputs[0].removesuffix("all\n") == outputs[1].removesuffix("normal\n")
