/* Operations on integer vectors that have an x86 instruction. */
#define EXAMPLE_INT32
#include "vector_types.h"

/// po_min_Tv for i32 u32
PO_INLINE po_Tv po_min_Tv(po_Tv a, po_Tv b) {
#if PO_AVX && !defined(__clang__) && defined(__AVX2__)
    return (po_Tv)PASTE(__builtin_ia32_pmin, X86_SIGNEDNESS, d256)((po_Iv_builtin)a, (po_Iv_builtin)b);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_max_Tv for i32 u32
PO_INLINE po_Tv po_max_Tv(po_Tv a, po_Tv b) {
#if PO_AVX && !defined(__clang__) && defined(__AVX2__)
    return (po_Tv)PASTE(__builtin_ia32_pmax, X86_SIGNEDNESS, d256)((po_Iv_builtin)a, (po_Iv_builtin)b);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_lt_Tv for i* u*
PO_INLINE po_Bv po_lt_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512 && BITS >= 32
    return PASTE(__builtin_ia32_, X86_UNSIGNED_PREFIX, cmp, X86_INTEGER, 512_mask)(
        (po_Iv_builtin)a, (po_Iv_builtin)b, 1, -1);
#elif PO_OLD_SSE && BITS == 64
    po_Bv mask = (po_Bv)(a < b);
    __asm__("" : "+x"(mask));
    return mask;
#else
    return (po_Bv)(a < b);
#endif
}

/// po_le_Tv for i* u*
PO_INLINE po_Bv po_le_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512 && BITS >= 32
    return PASTE(__builtin_ia32_, X86_UNSIGNED_PREFIX, cmp, X86_INTEGER, 512_mask)(
        (po_Iv_builtin)a, (po_Iv_builtin)b, 2, -1);
#elif PO_OLD_SSE && BITS == 64
    po_Bv mask = (po_Bv)(a <= b);
    __asm__("" : "+x"(mask));
    return mask;
#else
    return (po_Bv)(a <= b);
#endif
}

/// po_eq_Tv for i* u*
PO_INLINE po_Bv po_eq_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512 && BITS >= 32
    return PASTE(__builtin_ia32_, X86_UNSIGNED_PREFIX, cmp, X86_INTEGER, 512_mask)(
        (po_Iv_builtin)a, (po_Iv_builtin)b, 0, -1);
#elif PO_OLD_SSE && BITS == 64
    po_Bv mask = (po_Bv)(a == b);
    __asm__("" : "+x"(mask));
    return mask;
#else
    return (po_Bv)(a == b);
#endif
}

/// po_ne_Tv for i* u*
PO_INLINE po_Bv po_ne_Tv(po_Tv a, po_Tv b) {
#if PO_AVX512 && BITS >= 32
    return PASTE(__builtin_ia32_, X86_UNSIGNED_PREFIX, cmp, X86_INTEGER, 512_mask)(
        (po_Iv_builtin)a, (po_Iv_builtin)b, 4, -1);
#elif PO_OLD_SSE && BITS == 64
    po_Bv mask = (po_Bv)(a != b);
    __asm__("" : "+x"(mask));
    return mask;
#else
    return (po_Bv)(a != b);
#endif
}
