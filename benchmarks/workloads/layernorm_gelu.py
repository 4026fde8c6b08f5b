"""Residual add, layer norm and tanh-GELU over (batch, seq, hidden) float32 activations (array style)."""

import numpy as np


def gelu(x):
    return 0.5 * x * (1.0 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def layer_norm(x, gamma, beta, eps):
    mu = x.mean(axis=-1, keepdims=True)
    var = x.var(axis=-1, keepdims=True)
    return (x - mu) / np.sqrt(var + eps) * gamma + beta


def kernel(x, residual, gamma, beta, eps=1e-5):
    return gelu(layer_norm(x + residual, gamma, beta, eps))


def _make_inputs(rng, *s):
    return (
        rng.standard_normal(s, dtype=np.float32),
        rng.standard_normal(s, dtype=np.float32),
        rng.uniform(0.5, 1.5, s[-1]).astype(np.float32),
        rng.uniform(-0.1, 0.1, s[-1]).astype(np.float32),
    )


def small(rng):
    return _make_inputs(rng, 3, 17, 101)


def large(rng):
    return _make_inputs(rng, 64, 512, 1024)


def peers():
    import numba as nb

    f = np.float32

    @nb.njit(parallel=True, fastmath=True, error_model="numpy")
    def normalize_rows(x, r, gamma, beta, eps, out):
        n, d = x.shape
        for i in nb.prange(n):
            s = f(0)
            for j in range(d):
                s += x[i, j] + r[i, j]
            mu = s / f(d)
            q = f(0)
            for j in range(d):
                e = x[i, j] + r[i, j] - mu
                q += e * e
            inv = f(1) / np.sqrt(q / f(d) + eps)
            for j in range(d):
                y = (x[i, j] + r[i, j] - mu) * inv * gamma[j] + beta[j]
                # libm tanh does not vectorize here, so: tanh(z/2) = P/Q (Lambert), 1 + tanh z = (P+Q)^2/(P^2+Q^2)
                z = min(max(f(0.5 * 0.7978845608028654) * (y + f(0.044715) * y * y * y), f(-4.97)), f(4.97))
                w = z * z
                P = z * (f(135135) + w * (f(17325) + w * (f(378) + w)))
                Q = f(135135) + w * (f(62370) + w * (f(3150) + w * f(28)))
                out[i, j] = f(0.5) * y * (P + Q) * (P + Q) / (P * P + Q * Q)

    def run_tuned(x, residual, gamma, beta, eps=1e-5):
        out, d = np.empty_like(x), x.shape[-1]
        normalize_rows(x.reshape(-1, d), residual.reshape(-1, d), gamma, beta, f(eps), out.reshape(-1, d))
        return out

    # no "numba" peer: njit does not support mean(axis=, keepdims=)
    return {"numpy": kernel, "numba-tuned": run_tuned}
