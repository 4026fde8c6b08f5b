/* Masked contiguous accesses to 8-bit and 16-bit elements, which are extended to 32-bit lanes. */
#define EXAMPLE_INT32
#define STORED_T int8_t
#define STORED_BYTES 1
#define PACKED_T char  /* the type that x86 builtins use for STORED_T */
#define X86_STORED b   /* `w` for 16 bits */
#define X86_LOAD qi128 /* `hi256` for 16 bits */
#define X86_EXTEND s   /* `z` for unsigned types */
#define LOW_BYTE_INDICES 0, 4, 8, 12
#include "vector_lanes.h"

/// po_load_masked_Sv for ?8 ?16
PO_INLINE po_Tv po_load_masked_Sv(po_Bv mask, const STORED_T *address) {
#if PO_AVX512 && defined(__AVX512BW__) && defined(__AVX512VL__)
    typedef PACKED_T packed __attribute__((vector_size(16 * STORED_BYTES)));
    const packed elements = PASTE(__builtin_ia32_loaddqu, X86_LOAD, _mask)((const void *)address, (packed){0}, mask);
#ifdef __clang__
    typedef STORED_T typed __attribute__((vector_size(16 * STORED_BYTES)));
    return __builtin_convertvector((typed)elements, po_Tv);
#else
    return (po_Tv)PASTE(__builtin_ia32_pmov, X86_EXTEND, x, X86_STORED, d512_mask)(elements, (po_Iv_builtin){0}, -1);
#endif
#elif PO_AVX && defined(__AVX2__) && !defined(__clang__)
    int64_t words[2] = {0, 0};
    if (po_test_all_lanes_Bv(mask)) {
        __builtin_memcpy(words, address, 8 * sizeof *address);
    } else {
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            if (mask[lane]) __builtin_memcpy((char *)words + lane * sizeof *address, address + lane, sizeof *address);
    }
    typedef PACKED_T packed __attribute__((vector_size(16)));
    const packed elements = (packed)(po_i64v_half){words[0], words[1]};
    return (po_Tv)PASTE(__builtin_ia32_pmov, X86_EXTEND, x, X86_STORED, d256)(elements);
#else
    po_Tv result = {0};
    if (po_test_all_lanes_Bv(mask)) {
        _Pragma("GCC unroll 16")
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            result[lane] = address[lane];
    } else {
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            if (PO_HAS_LANE(mask, lane)) result[lane] = address[lane];
    }
    return result;
#endif
}

/// po_store_masked_Sv for ?8 ?16
PO_INLINE void po_store_masked_Sv(po_Bv mask, STORED_T *address, po_Tv value) {
#if PO_AVX512 && defined(__AVX512BW__) && defined(__AVX512VL__)
    typedef PACKED_T packed __attribute__((vector_size(16 * STORED_BYTES)));
    PASTE(__builtin_ia32_pmovd, X86_STORED, 512mem_mask)((packed *)address, (po_Iv_builtin)value, mask);
#elif PO_AVX && defined(__AVX2__)
    if (po_test_all_lanes_Bv(mask)) {
        typedef char bytes __attribute__((vector_size(32)));
        const bytes indices = {LOW_BYTE_INDICES};
#if STORED_BYTES == 1
        const po_i32v packed = (po_i32v)__builtin_ia32_pshufb256((bytes)value, indices);
        const int32_t low = packed[0], high = packed[4];
#else
        const po_i64v packed = (po_i64v)__builtin_ia32_pshufb256((bytes)value, indices);
        const int64_t low = packed[0], high = packed[2];
#endif
        __builtin_memcpy(address, &low, sizeof low);
        __builtin_memcpy(address + 4, &high, sizeof high);
    } else {
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            if (mask[lane]) address[lane] = value[lane];
    }
#else
    if (po_test_all_lanes_Bv(mask)) {
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            address[lane] = value[lane];
    } else {
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            if (PO_HAS_LANE(mask, lane)) address[lane] = value[lane];
    }
#endif
}
