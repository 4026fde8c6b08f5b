/* Operations on integer scalars, defined for all operands. */
#define EXAMPLE_INT32
#include "template.h"

/// po_shl_T for b* i* u*
PO_INLINE T po_shl_T(T a, T b) { return (T)((UNSIGNED_T)b < BITS ? (UNSIGNED_T)a << b : 0); }

/// po_shr_T for i*
PO_INLINE T po_shr_T(T a, T b) { return (T)(a >> ((UNSIGNED_T)b < BITS ? b : BITS - 1)); }

/// po_truncdiv_T for i*
PO_INLINE T po_truncdiv_T(T a, T b) { return b == -1 ? (T)-(UNSIGNED_T)a : b ? (T)(a / b) : 0; }

/// po_truncmod_T for i*
PO_INLINE T po_truncmod_T(T a, T b) { return b && b != -1 ? (T)(a % b) : 0; }

/// po_floordiv_T for i*
PO_INLINE T po_floordiv_T(T a, T b) {
    T r = po_truncmod_T(a, b);
    return (T)(po_truncdiv_T(a, b) - ((r != 0) & ((r ^ b) < 0)));
}

/// po_mod_T for i*
PO_INLINE T po_mod_T(T a, T b) {
    T r = po_truncmod_T(a, b);
    return (T)(r + (b & -(T)((r != 0) & ((r ^ b) < 0))));
}

/// po_pow_T for b* i* u*
PO_INLINE T po_pow_T(T a, T b) {
    UNSIGNED_T power = 1, square = (UNSIGNED_T)a;
    for (uint64_t exponent = b > 0 ? (uint64_t)b : 0; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) power *= square;
    return (T)power;
}

/// po_ratio_T for i*
PO_INLINE double po_ratio_T(T a, T b) {
    uint64_t x = a < 0 ? -(uint64_t)a : (uint64_t)a, y = b < 0 ? -(uint64_t)b : (uint64_t)b;
    if (!((x | y) >> 53) || !x || !y) return (double)a / (double)b;
    /* Long division, to two bits more than a double's precision. The last bit is the sticky bit. */
    uint64_t q = x / y, r = x % y;
    double scale = (a ^ b) < 0 ? -1.0 : 1.0;
    for (; !(q >> 54); scale *= 0.5) {
        q = 2 * q + (2 * r >= y);
        r = 2 * r - (y & -(q & 1));
    }
    return (double)(q | (r != 0)) * scale;
}

/// po_mul_overflows_T for i*
PO_INLINE bool po_mul_overflows_T(T a, T b) { return __builtin_mul_overflow(a, b, &a); }
