/* Vector operations for all lane types. A mask is one bit per lane on AVX-512, and an integer vector elsewhere. */
#include "vector_types.h"

/// po_broadcast_Tv for i* u* f*
PO_INLINE po_Tv po_broadcast_Tv(T a) { return a - (po_Tv){0}; }

/// po_iota_Tv for i* u*
PO_INLINE po_Tv po_iota_Tv(void) {
    static const T indices[] = {LANE_INDICES};
    return *(const po_Tv_memory *)indices;
}

/// po_test_all_lanes_Bv for i*
PO_INLINE bool po_test_all_lanes_Bv(po_Bv a) {
    bool all = true;
#if PO_AVX512
    all = a == (po_Bv)-1;
#elif PO_AVX
    all = PASTE(__builtin_ia32_movmsk, X86_PACKED, 256)((po_Fv)a) == (1 << 32 / BYTES) - 1;
#else
    for (size_t lane = 0; lane < sizeof a / sizeof a[0]; lane++)
        all &= a[lane] != 0;
#endif
    return all;
}

/// po_test_any_lane_Bv for i*
PO_INLINE bool po_test_any_lane_Bv(po_Bv a) {
#if PO_AVX512 && BITS >= 32
    return a != 0;
#elif PO_AVX && BITS >= 32
    return PASTE(__builtin_ia32_movmsk, X86_PACKED, 256)((po_Fv)a) != 0;
#else
    int64_t bits = 0;
    for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
        bits |= a[lane];
    return bits != 0;
#endif
}

/// po_make_prefix_mask_Bv for i*
PO_INLINE po_Bv po_make_prefix_mask_Bv(int64_t a) {
#if PO_AVX512 && BITS >= 32
    return (po_Bv)((1u << (a < 0 ? 0 : a > 16 ? 16 : a)) - 1);
#else
    return (po_Bv)(po_iota_Iv() < (SIGNED_T)(a < 0 ? 0 : a > 16 ? 16 : a));
#endif
}

/// po_select_Tv for i* u* f*
PO_INLINE po_Tv po_select_Tv(po_Bv a, po_Tv b, po_Tv c) {
#if PO_AVX512 && !defined(__clang__) && BITS >= 32
    return (po_Tv)PASTE(__builtin_ia32_blendm, X86_PACKED, _512_mask)((po_Fv)c, (po_Fv)b, a);
#elif PO_AVX512 && BITS >= 32
    return (po_Tv)PASTE(__builtin_ia32_select, X86_PACKED, _512)(a, (po_Fv)b, (po_Fv)c);
#elif PO_AVX && BITS >= 32
    return (po_Tv)PASTE(__builtin_ia32_blendv, X86_PACKED, 256)((po_Fv)c, (po_Fv)b, (po_Fv)a);
#else
    return (po_Tv)((a & (po_Bv)b) | (~a & (po_Bv)c));
#endif
}

/// po_pin_register_Tv for i* u* f*
PO_INLINE po_Tv po_pin_register_Tv(po_Tv a) {
#if PO_AVX && !defined(__clang__) && BITS >= 32
    __asm__("" : "+x"(a));
    return a;
#else
    return a;
#endif
}
