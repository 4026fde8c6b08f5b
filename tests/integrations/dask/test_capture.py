"""Dask graphs and pickles capture the values that globals, closures and attributes had at creation time."""

import enum
import pickle
import types
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.tokenize import tokenize
from support import assert_same_value, run_script

import polyopt

GAIN = 2.0
TAPS = np.array([1.0, 2.0, 3.0])
CONFIG = types.ModuleType("config")
CONFIG.shift = 0.5
FIELD = np.random.default_rng(0).random(60)


class Mode(enum.Enum):
    PLAIN = 1
    SHIFTED = 2


class Range(NamedTuple):
    low: float
    high: float

    def __mul__(self, factor):
        return Range(self.low * factor, self.high * factor)

    def compute_width(self):
        return self.high - self.low


class Settings:
    __slots__ = ("mode", "options", "step_count")
    damping = 0.25

    def __init__(self):
        self.step_count, self.mode, self.options = 2, Mode.SHIFTED, {"bounds": Range(1.0, 4.0)}

    def damp(self, u):
        return u * self.damping

    @classmethod
    def get_damping(cls):
        return cls.damping


@polyopt.jit
def amplify(u, extra=1.0):
    return u * GAIN + extra


def test_a_graph_holds_the_values_of_the_call(monkeypatch):
    offset, taps, weights, settings = 1.0, TAPS.copy(), np.ones(2), Settings()
    monkeypatch.setitem(globals(), "TAPS", taps)

    @polyopt.jit(allow_python=False)
    def diffuse(u, settings, weights):
        u = amplify(u) + offset + (settings.options["bounds"] * 2).compute_width() + Settings.get_damping()
        for _ in range(settings.step_count):
            u[1:-1] = u[:-2] * TAPS[0] + u[2:] * TAPS[2] * weights[1]
        if isinstance(settings, Settings) and settings.mode is Mode.SHIFTED:
            u += CONFIG.shift * np.pi
        return settings.damp(u)

    expected = diffuse.py_func(FIELD, settings, weights)
    blocks = da.from_array(FIELD, chunks=20)
    lazy = diffuse(blocks, settings, weights)
    names = [lazy.name, diffuse(blocks, Settings(), weights.copy()).name]
    changes = [
        lambda: monkeypatch.setitem(globals(), "GAIN", 9.0),
        lambda: monkeypatch.setattr(CONFIG, "shift", 9.0),
        lambda: monkeypatch.setattr(Settings, "damping", 9.0),
        lambda: settings.options.update(bounds=Range(0.0, 9.0)),
        lambda: taps.fill(9.0),
        lambda: weights.fill(9.0),
    ]
    for change in changes:
        change()
        names.append(diffuse(blocks, settings, weights).name)
    offset, settings.step_count = 9.0, 9
    assert_same_value(lazy.compute(), expected)
    assert_same_value(pickle.loads(pickle.dumps(lazy)).compute(), expected)
    assert names[0] == names[1] and len(set(names)) == len(changes) + 1


def test_a_kernel_from_text_has_a_deterministic_token():
    first, second, other = (polyopt.from_source("def scale(a): return a * K", {"K": k}) for k in (2, 2, 3))
    blocks = da.ones(40, chunks=10)
    assert first(blocks).name == second(blocks).name != other(blocks).name
    assert tokenize(first, ensure_deterministic=True) == tokenize(second) != tokenize(other)


def test_a_script_sends_its_globals_to_worker_processes(tmp_path):
    text = """
    import copy, enum, multiprocessing, threading
    from typing import NamedTuple
    import numpy as np, polyopt

    SHARED = np.frombuffer(multiprocessing.RawArray("d", 2))
    GAIN, LOCK = 1.0, threading.Lock()
    Mode = enum.Enum("Mode", "ON OFF")

    class Result(NamedTuple):
        value: float

    class Config:
        shift = 0.0

    @polyopt.jit
    def apply_gain(x, mode):
        with LOCK:
            return Result(x * GAIN if mode is Mode.ON else 0.0)

    @polyopt.jit
    def apply_shift(x):
        return x + Config.shift

    @polyopt.jit
    def store_shared(index):
        SHARED[index] = GAIN

    if __name__ == "__main__":
        GAIN, Config.shift = 5.0, 7.0
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(apply_gain, (2.0, Mode.ON)) == Result(10.0)
            assert pool.apply(apply_shift, (2.0,)) == 9.0
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(store_shared, (1,))
        assert SHARED.tolist() == [0, 5]
        assert copy.deepcopy(apply_gain) is apply_gain
    """
    run_script(tmp_path, text)
