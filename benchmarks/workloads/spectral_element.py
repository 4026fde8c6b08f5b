"""Helmholtz operator on affine hexahedral spectral elements by sum factorization (array style, np.einsum)."""

import numpy as np


def kernel(u, D, weights, metric, jacobian, shift=0.7):
    w = weights[:, None, None] * weights[None, :, None] * weights[None, None, :]
    ur = np.einsum("il,eljk->eijk", D, u)
    us = np.einsum("jl,eilk->eijk", D, u)
    ut = np.einsum("kl,eijl->eijk", D, u)
    g = metric[:, :, :, None, None, None]
    fr = w * (g[:, 0, 0] * ur + g[:, 0, 1] * us + g[:, 0, 2] * ut)
    fs = w * (g[:, 1, 0] * ur + g[:, 1, 1] * us + g[:, 1, 2] * ut)
    ft = w * (g[:, 2, 0] * ur + g[:, 2, 1] * us + g[:, 2, 2] * ut)
    stiffness = (
        np.einsum("li,eljk->eijk", D, fr) + np.einsum("lj,eilk->eijk", D, fs) + np.einsum("lk,eijl->eijk", D, ft)
    )
    return stiffness + shift * jacobian[:, None, None, None] * w * u


def _make_inputs(rng, element_count, node_count):
    # Gauss-Lobatto-Legendre nodes, weights and differentiation matrix.
    order = node_count - 1
    legendre = np.polynomial.Legendre.basis(order)
    nodes = np.concatenate([[-1], np.sort(legendre.deriv().roots().real), [1]])
    values = legendre(nodes)
    D = values[:, None] / values[None, :] / (nodes[:, None] - nodes[None, :] + np.eye(node_count))
    D -= np.diag(D.sum(axis=1))
    mapping = np.eye(3) + rng.uniform(-0.2, 0.2, (element_count, 3, 3))
    inverse, jacobian = np.linalg.inv(mapping), np.linalg.det(mapping)
    metric = jacobian[:, None, None] * (inverse @ inverse.transpose(0, 2, 1))
    u = rng.standard_normal((element_count, node_count, node_count, node_count))
    return u, D, 2 / (order * node_count * values**2), metric, jacobian


def small(rng):
    return _make_inputs(rng, 11, 5)


def large(rng):
    return _make_inputs(rng, 32_000, 8)


def peers():
    from functools import cache

    import numba as nb
    from llvmlite import ir
    from numba.extending import intrinsic

    def define_product(n, row_stride, accumulate):
        """Return an unrolled n x n product C (+)= A B; A has row stride n, and B and C have row_stride."""

        @intrinsic
        def multiply_matrices(typing_context, c, c_offset, a, a_offset, b, b_offset):
            def generate_code(context, builder, signature, args):
                vector = ir.VectorType(ir.DoubleType(), n)
                c, a, b = (
                    builder.gep(context.make_array(signature.args[i])(context, builder, args[i]).data, [args[i + 1]])
                    for i in (0, 2, 4)
                )

                def get_row_pointer(base, row):
                    return builder.bitcast(builder.gep(base, [ir.IntType(64)(row * row_stride)]), vector.as_pointer())

                for first_row in range(0, n, 4):
                    rows = range(first_row, min(first_row + 4, n))
                    sums = {
                        i: builder.load(get_row_pointer(c, i), align=8) if accumulate else vector(None) for i in rows
                    }
                    for k in range(n):
                        b_row = builder.load(get_row_pointer(b, k), align=8)
                        for i in rows:
                            scalar = builder.load(builder.gep(a, [ir.IntType(64)(i * n + k)]))
                            lane = builder.insert_element(vector(None), scalar, ir.IntType(32)(0))
                            factor = builder.shuffle_vector(lane, lane, ir.VectorType(ir.IntType(32), n)(None))
                            sums[i] = builder.fadd(sums[i], builder.fmul(factor, b_row, flags=["fast"]), flags=["fast"])
                    for i in rows:
                        builder.store(sums[i], get_row_pointer(c, i), align=8)
                return context.get_dummy_value()

            return nb.void(c, nb.int64, a, nb.int64, b, nb.int64), generate_code

        return multiply_matrices

    @cache
    def compile_operator(n):
        plane, size = n * n, n**3
        assign_plane, add_plane = define_product(n, n, False), define_product(n, n, True)
        assign_strided, add_strided = define_product(n, plane, False), define_product(n, plane, True)

        @nb.njit(fastmath=True)
        def apply_elements(u, D, Dt, w, metric, mass, out):
            storage = np.empty(3 * size + 8)
            gradient = storage[(-np.int64(storage.ctypes.data) // 8) % 8 :]
            for e in range(len(u)):
                source, target = u[e], out[e]
                for i in range(n):
                    assign_plane(gradient, size + i * plane, D, 0, source, i * plane)
                for i in range(n):
                    assign_plane(gradient, 2 * size + i * plane, source, i * plane, Dt, 0)
                for i in range(n):
                    assign_strided(gradient, i * n, D, 0, source, i * n)
                g00, g01, g02 = metric[e, 0, 0], metric[e, 0, 1], metric[e, 0, 2]
                g10, g11, g12 = metric[e, 1, 0], metric[e, 1, 1], metric[e, 1, 2]
                g20, g21, g22 = metric[e, 2, 0], metric[e, 2, 1], metric[e, 2, 2]
                element_mass = mass[e]
                for p in range(size):
                    weight = w[p]
                    ur, us, ut = gradient[p], gradient[size + p], gradient[2 * size + p]
                    gradient[p] = weight * (g00 * ur + g01 * us + g02 * ut)
                    gradient[size + p] = weight * (g10 * ur + g11 * us + g12 * ut)
                    gradient[2 * size + p] = weight * (g20 * ur + g21 * us + g22 * ut)
                    target[p] = element_mass * weight * source[p]
                for i in range(n):
                    add_strided(target, i * n, Dt, 0, gradient, i * n)
                for i in range(n):
                    add_plane(target, i * plane, Dt, 0, gradient, size + i * plane)
                for i in range(n):
                    add_plane(target, i * plane, gradient, 2 * size + i * plane, D, 0)

        @nb.njit(parallel=True, fastmath=True)
        def apply_operator(u, D, Dt, w, metric, mass, out):
            for chunk in nb.prange(8):
                start, stop = np.int64(chunk) * len(u) // 8, (np.int64(chunk) + 1) * len(u) // 8
                apply_elements(u[start:stop], D, Dt, w, metric[start:stop], mass[start:stop], out[start:stop])

        return apply_operator

    def run_tuned(u, D, weights, metric, jacobian, shift=0.7):
        out = np.empty_like(u)
        w = np.einsum("i,j,k->ijk", weights, weights, weights).ravel()
        compile_operator(len(D))(
            u.reshape(len(u), -1), D, D.T.copy(), w, metric, shift * jacobian, out.reshape(len(u), -1)
        )
        return out

    compile_operator(8)(
        np.zeros((1, 512)), np.eye(8), np.eye(8), np.ones(512), np.ones((1, 3, 3)), np.ones(1), np.zeros((1, 512))
    )
    # no "numba" peer: njit does not support np.einsum
    return {"numpy": kernel, "numba-tuned": run_tuned}
