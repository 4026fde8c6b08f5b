"""Coupled-cluster style ladder and ring 4-index contractions divided by orbital energy gaps (np.einsum)."""

import numpy as np


def kernel(t2, vvvv, ovvo, e_occ, e_vir):
    r = 0.5 * np.einsum("ijcd,abcd->ijab", t2, vvvv)
    r += np.einsum("ikac,kbcj->ijab", t2, ovvo)
    gap = e_vir[None, :] - e_occ[:, None]
    return r / (gap[:, None, :, None] + gap[None, :, None, :])


def _make_inputs(rng, o, v):
    return (
        rng.random((o, o, v, v)),
        rng.random((v, v, v, v)),
        rng.random((o, v, v, o)),
        rng.uniform(-2, -0.5, o),
        rng.uniform(0.2, 3, v),
    )


def small(rng):
    return _make_inputs(rng, 5, 11)


def large(rng):
    return _make_inputs(rng, 16, 56)


def peers():
    def run_tuned(t2, vvvv, ovvo, e_occ, e_vir):
        o, _, v, _ = t2.shape
        r = (t2.reshape(o * o, v * v) @ vvvv.reshape(v * v, v * v).T).reshape(o, o, v, v)
        r *= 0.5
        r += np.tensordot(t2, ovvo, axes=([1, 3], [0, 2])).transpose(0, 3, 1, 2)
        gap = e_vir[None, :] - e_occ[:, None]
        r /= gap[:, None, :, None] + gap[None, :, None, :]
        return r

    # no "numba" peer: njit does not support np.einsum
    return {"numpy": kernel, "numba-tuned": run_tuned}
