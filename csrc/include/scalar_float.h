/* Operations on float scalars. */
#include "template.h"

/* vector_libm_declaration declares an alias of a libm function. The new name prevents gcc from preserving errno,
 * and from merging sin and cos into sincos, which it cannot vectorize. */
#define HAS_VECTOR_LIBM 0
#define LIBM_FUNCTION sin
#define LIBM_PARAMETERS double
#define LIBM_SYMBOL "sin"

/// po_bitcast_T for f*
PO_INLINE UNSIGNED_T po_bitcast_T(T a) { UNSIGNED_T bits; __builtin_memcpy(&bits, &a, sizeof a); return bits; }

/// po_fmod_T for f*
PO_INLINE T po_fmod_T(T a, T b) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    /* A quotient below the limit is exact or too large by one. In both cases the remainder is exact. */
    T x = PASTE(fabs, LIBM_SUFFIX)(a), y = PASTE(fabs, LIBM_SUFFIX)(b);
    T q = PASTE(trunc, LIBM_SUFFIX)(x / y), r = PASTE(fma, LIBM_SUFFIX)(-q, y, x);
    if (q < EXACT_QUOTIENT_LIMIT && y < INFINITY) return PASTE(copysign, LIBM_SUFFIX)(r < 0 ? r + y : r, a);
#endif
    return PASTE(fmod, LIBM_SUFFIX)(a, b);
}

/// po_muladd_T for f*
PO_INLINE T po_muladd_T(T a, T b, T c) {
#if defined(__FMA__) || defined(__AVX512F__) || defined(__ARM_FEATURE_FMA) || defined(FP_FAST_FMA)
    return PASTE(fma, LIBM_SUFFIX)(a, b, c);
#else
    return a * b + c;
#endif
}

/// vector_libm_declaration
#if !defined(__clang__) && HAS_VECTOR_LIBM
T LIBM_ALIAS(LIBM_PARAMETERS) __asm__(LIBM_SYMBOL) __attribute__((const, nothrow, simd("notinbranch")));
#else
#define LIBM_ALIAS LIBM_FUNCTION
#endif
