/* Scalar operations for CUDA and OpenCL kernels, which lack the overflow builtins. */
#include "prelude.h"

int64_t po_multiply_high(int64_t a, int64_t b); /* a macro of each GPU prelude */

/// po_mul_overflows
PO_INLINE bool po_mul_overflows(int64_t a, int64_t b) {
    return po_multiply_high(a, b) != (int64_t)((uint64_t)a * (uint64_t)b) >> 63;
}
