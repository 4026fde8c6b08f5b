/* Operations on float vectors that have an x86 instruction.
 * For 256-bit vectors, clang 22 and later provide fma and sqrt only as elementwise builtins. */
#include "vector_types.h"

/// po_muladd_Tv for f*
PO_INLINE po_Tv po_muladd_Tv(po_Tv a, po_Tv b, po_Tv c) {
#if PO_AVX512
    return PASTE(__builtin_ia32_vfmadd, X86_PACKED, 512_mask)(a, b, c, -1, 4);
#elif PO_AVX && defined(__FMA__) && PO_HAS_BUILTIN(__builtin_elementwise_fma)
    return __builtin_elementwise_fma(a, b, c);
#elif PO_AVX && defined(__FMA__)
    return PASTE(__builtin_ia32_vfmadd, X86_PACKED, 256)(a, b, c);
#else
    PORTABLE_BODY(a, b, c);
#endif
}

/// po_mulsub_Tv for f*
PO_INLINE po_Tv po_mulsub_Tv(po_Tv a, po_Tv b, po_Tv c) {
#if PO_AVX && !defined(__clang__) && defined(__FMA__)
    return PASTE(__builtin_ia32_vfnmadd, X86_PACKED, 256)(a, b, c);
#else
    PORTABLE_BODY(a, b, c);
#endif
}

/// po_sqrt_Tv for f*
PO_INLINE po_Tv po_sqrt_Tv(po_Tv a) {
#if PO_AVX512 && !defined(__clang__)
    return PASTE(__builtin_ia32_sqrt, X86_PACKED, 512_mask)(a, a, -1, 4);
#elif PO_AVX512
    return PASTE(__builtin_ia32_sqrt, X86_PACKED, 512)(a, 4);
#elif PO_AVX && PO_HAS_BUILTIN(__builtin_elementwise_sqrt)
    return __builtin_elementwise_sqrt(a);
#elif PO_AVX
    return PASTE(__builtin_ia32_sqrt, X86_PACKED, 256)(a);
#else
    PORTABLE_BODY(a);
#endif
}

/// po_scale_Tv for f*
PO_INLINE po_Tv po_scale_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512
    return PASTE(__builtin_ia32_scalef, X86_PACKED, 512_mask)(a, b, a, -1, 4);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_exponent_Tv for f*
PO_INLINE po_Tv po_exponent_Tv(po_Tv a) {
#if PO_AVX512
    return PASTE(__builtin_ia32_getexp, X86_PACKED, 512_mask)(a, a, -1, 4);
#else
    PORTABLE_BODY(a);
#endif
}

/// po_min_Tv for f*
PO_INLINE po_Tv po_min_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512 && !defined(__clang__)
    return PASTE(__builtin_ia32_min, X86_PACKED, 512_mask)(b, a, a, -1, 4);
#elif PO_AVX512
    return PASTE(__builtin_ia32_min, X86_PACKED, 512)(b, a, 4);
#elif PO_AVX
    return PASTE(__builtin_ia32_min, X86_PACKED, 256)(b, a);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_max_Tv for f*
PO_INLINE po_Tv po_max_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512 && !defined(__clang__)
    return PASTE(__builtin_ia32_max, X86_PACKED, 512_mask)(b, a, a, -1, 4);
#elif PO_AVX512
    return PASTE(__builtin_ia32_max, X86_PACKED, 512)(b, a, 4);
#elif PO_AVX
    return PASTE(__builtin_ia32_max, X86_PACKED, 256)(b, a);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_rint_Tv for f*
PO_INLINE po_Tv po_rint_Tv(po_Tv a) {
#if PO_AVX512
    return PASTE(__builtin_ia32_rndscale, X86_PACKED, _mask)(a, 8, a, -1, 4);
#elif PO_AVX
    return PASTE(__builtin_ia32_round, X86_PACKED, 256)(a, 8);
#else
    PORTABLE_BODY(a);
#endif
}

/// po_floor_Tv for f*
PO_INLINE po_Tv po_floor_Tv(po_Tv a) {
#if PO_AVX512
    return PASTE(__builtin_ia32_rndscale, X86_PACKED, _mask)(a, 9, a, -1, 4);
#elif PO_AVX
    return PASTE(__builtin_ia32_round, X86_PACKED, 256)(a, 9);
#else
    PORTABLE_BODY(a);
#endif
}

/// po_ceil_Tv for f*
PO_INLINE po_Tv po_ceil_Tv(po_Tv a) {
#if PO_AVX512
    return PASTE(__builtin_ia32_rndscale, X86_PACKED, _mask)(a, 10, a, -1, 4);
#elif PO_AVX
    return PASTE(__builtin_ia32_round, X86_PACKED, 256)(a, 10);
#else
    PORTABLE_BODY(a);
#endif
}

/// po_trunc_Tv for f*
PO_INLINE po_Tv po_trunc_Tv(po_Tv a) {
#if PO_AVX512
    return PASTE(__builtin_ia32_rndscale, X86_PACKED, _mask)(a, 11, a, -1, 4);
#elif PO_AVX
    return PASTE(__builtin_ia32_round, X86_PACKED, 256)(a, 11);
#else
    PORTABLE_BODY(a);
#endif
}

/// po_lt_Tv for f*
PO_INLINE po_Bv po_lt_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512
    return PASTE(__builtin_ia32_cmp, X86_PACKED, 512_mask)(a, b, 1, -1, 4);
#elif PO_OLD_SSE && BITS == 64
    po_Bv mask = (po_Bv)(a < b);
    __asm__("" : "+x"(mask));
    return mask;
#else
    return (po_Bv)(a < b);
#endif
}

/// po_le_Tv for f*
PO_INLINE po_Bv po_le_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512
    return PASTE(__builtin_ia32_cmp, X86_PACKED, 512_mask)(a, b, 2, -1, 4);
#elif PO_OLD_SSE && BITS == 64
    po_Bv mask = (po_Bv)(a <= b);
    __asm__("" : "+x"(mask));
    return mask;
#else
    return (po_Bv)(a <= b);
#endif
}

/// po_eq_Tv for f*
PO_INLINE po_Bv po_eq_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512
    return PASTE(__builtin_ia32_cmp, X86_PACKED, 512_mask)(a, b, 0, -1, 4);
#elif PO_OLD_SSE && BITS == 64
    po_Bv mask = (po_Bv)(a == b);
    __asm__("" : "+x"(mask));
    return mask;
#else
    return (po_Bv)(a == b);
#endif
}

/// po_ne_Tv for f*
PO_INLINE po_Bv po_ne_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512
    return PASTE(__builtin_ia32_cmp, X86_PACKED, 512_mask)(a, b, 4, -1, 4);
#elif PO_OLD_SSE && BITS == 64
    po_Bv mask = (po_Bv)(a != b);
    __asm__("" : "+x"(mask));
    return mask;
#else
    return (po_Bv)(a != b);
#endif
}

/// po_clear_fractions_Tv for f*
/* Set lanes that truncate to zero to +0.0, because gcc may drop a round trip through integers. */
PO_INLINE po_Tv po_clear_fractions_Tv(po_Tv a) {
    __typeof__(a < 1) is_fraction = (-1 < a) & (a < 1);
    return (po_Tv)((__typeof__(is_fraction))a & ~is_fraction);
}
