/* Masked loads and stores: contiguous, strided and indexed. */
#include "vector_lanes.h"

/// po_load_masked_Sv for ?32 ?64
PO_INLINE po_Tv po_load_masked_Sv(po_Bv mask, const STORED_T *address) {
#if PO_AVX512
    return (po_Tv)PASTE(__builtin_ia32_loadu, X86_PACKED, 512_mask)((const FLOAT_T *)address, (po_Fv){0}, mask);
#elif PO_AVX
    return (po_Tv)PASTE(__builtin_ia32_maskload, X86_PACKED, 256)((const po_Fv *)address, (po_Iv_builtin)mask);
#else
    po_Tv result = {0};
    for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
        if (mask[lane]) result[lane] = address[lane];
    return result;
#endif
}

/// po_store_masked_Sv for ?32 ?64
PO_INLINE void po_store_masked_Sv(po_Bv mask, STORED_T *address, po_Tv value) {
#if PO_AVX512
    PASTE(__builtin_ia32_storeu, X86_PACKED, 512_mask)((FLOAT_T *)address, (po_Fv)value, mask);
#elif PO_AVX
    PASTE(__builtin_ia32_maskstore, X86_PACKED, 256)((po_Fv *)address, (po_Iv_builtin)mask, (po_Fv)value);
#else
    for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
        if (mask[lane]) address[lane] = value[lane];
#endif
}

/// po_load_lanes_Sv for i* u* f*
PO_INLINE po_Tv po_load_lanes_Sv(po_Bv mask, const STORED_T *address, int64_t stride, int before, int after) {
    po_Tv result = {0};
    (void)before, (void)after;
    if (po_test_all_lanes_Bv(mask)) {
        _Pragma("GCC unroll 16")
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            result[lane] = address[(int64_t)lane * stride];
        return result;
    }
    T lanes[PO_VECTOR_BYTES / BYTES];
    for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
        lanes[lane] = PO_HAS_LANE(mask, lane) ? address[(int64_t)lane * stride] : 0;
    __builtin_memcpy(&result, lanes, sizeof result);
    return result;
}

/// po_store_lanes_Sv for i* u* f*
PO_INLINE void po_store_lanes_Sv(po_Bv mask, STORED_T *address, po_Tv value, int64_t stride) {
    T lanes[PO_VECTOR_BYTES / BYTES];
    __builtin_memcpy(lanes, &value, sizeof value);
    if (po_test_all_lanes_Bv(mask)) {
        _Pragma("GCC unroll 16")
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            address[(int64_t)lane * stride] = lanes[lane];
    } else {
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            if (PO_HAS_LANE(mask, lane)) address[(int64_t)lane * stride] = lanes[lane];
    }
}

/// po_load_strided_Sv for ?32 ?64
PO_INLINE po_Tv po_load_strided_Sv(po_Bv mask, const STORED_T *address, int64_t stride, int before, int after) {
#if PO_AVX512 && defined(__BMI2__)
    if (__builtin_constant_p(stride) && 1 < stride && stride <= 4 && po_test_all_lanes_Bv(mask)) {
        /* Load full vectors, including `before` and `after` extra elements, so that a load group shares them. */
        const int lanes = 64 / BYTES, last = (lanes - 1) * (int)stride;
        const po_Iv indices = po_iota_Iv() * (SIGNED_T)stride;
        po_Tv result = {0};
        _Pragma("GCC unroll 6")
        for (int from = -before; from <= last; from += lanes) {
            const int offset = from + lanes - 1 <= last + after ? from : last + after + 1 - lanes;
            const po_Fv loaded = (po_Fv)*(const po_Tv_memory *)(address + offset);
            const po_Tv part = (po_Tv)PO_PERMUTE(X86_PERMUTE, po_Iv_builtin, loaded, indices - offset);
            result = from <= 0 ? part
                : po_select_Tv(po_make_prefix_mask_Bv((from + stride - 1) / stride), result, part);
        }
        return result;
    }
    if (__builtin_constant_p(stride) && 1 < stride && stride <= 4) {
        const uint64_t spread =
            __builtin_ia32_pdep_di(mask, stride == 2 ? 0x55555555 : stride == 3 ? 0x249249249249 : 0x1111111111111111);
        const po_Iv indices = po_iota_Iv() * (SIGNED_T)stride;
        po_Tv result = {0};
        _Pragma("GCC unroll 4")
        for (int offset = 0; offset < stride * 64 / BYTES; offset += 64 / BYTES) {
            const po_Tv part = po_load_masked_Sv((po_Bv)(spread >> offset), address + offset);
            const po_Bv earlier = po_make_prefix_mask_Bv((offset + stride - 1) / stride);
            result = po_select_Tv(earlier, result, (po_Tv)PO_PERMUTE(X86_PERMUTE, po_Iv_builtin, (po_Fv)part, indices));
        }
        return result;
    }
    if (__builtin_constant_p(stride) && stride == -1 && po_test_all_lanes_Bv(mask)) {
        const po_Tv reversed = po_load_masked_Sv(mask, address + 1 - 64 / BYTES);
        return (po_Tv)PO_PERMUTE(X86_PERMUTE, po_Iv_builtin, (po_Fv)reversed, 64 / BYTES - 1 - po_iota_Iv());
    }
    return po_load_lanes_Sv(mask, address, stride, before, after);
#elif PO_AVX && !defined(__clang__) && defined(__AVX2__)
    const SIGNED_T width = 32 / BYTES;
    const po_Iv lane = po_iota_Iv();
    if (__builtin_constant_p(stride) && stride == 2 && po_test_all_lanes_Bv(mask)) {
        /* The second vector ends at the last element, unless the loop is known to read the next one. */
        const po_Tv low = *(const po_Tv_memory *)address, high = *(const po_Tv_memory *)(address + width - !after);
        return __builtin_shuffle(low, high, 2 * lane + ((lane >= width / 2) & (SIGNED_T)!after));
    }
    if (__builtin_constant_p(stride) && stride == -1 && po_test_all_lanes_Bv(mask))
        return __builtin_shuffle((po_Tv)*(const po_Tv_memory *)(address + 1 - width), width - 1 - lane);
    return po_load_lanes_Sv(mask, address, stride, before, after);
#else
    return po_load_lanes_Sv(mask, address, stride, before, after);
#endif
}

/// po_store_strided_Sv for ?32 ?64
PO_INLINE void po_store_strided_Sv(po_Bv mask, STORED_T *address, po_Tv value, int64_t stride) {
#if PO_AVX512 && defined(__BMI2__)
    if (__builtin_constant_p(stride) && 1 < stride && stride <= 4) {
        const uint64_t spread =
            __builtin_ia32_pdep_di(mask, stride == 2 ? 0x55555555 : stride == 3 ? 0x249249249249 : 0x1111111111111111);
        _Pragma("GCC unroll 4")
        for (int offset = 0; offset < stride * 64 / BYTES; offset += 64 / BYTES) {
            const po_Iv indices = (po_iota_Iv() + offset) / (SIGNED_T)stride;
            po_store_masked_Sv((po_Bv)(spread >> offset), address + offset,
                (po_Tv)PO_PERMUTE(X86_PERMUTE, po_Iv_builtin, (po_Fv)value, indices));
        }
        return;
    }
    if (__builtin_constant_p(stride) && stride == -1 && po_test_all_lanes_Bv(mask)) {
        const po_Tv reversed =
            (po_Tv)PO_PERMUTE(X86_PERMUTE, po_Iv_builtin, (po_Fv)value, 64 / BYTES - 1 - po_iota_Iv());
        po_store_masked_Sv(mask, address + 1 - 64 / BYTES, reversed);
        return;
    }
    po_store_lanes_Sv(mask, address, value, stride);
#else
    po_store_lanes_Sv(mask, address, value, stride);
#endif
}

/// po_gather_lanes_Sv for i* u* f*
PO_INLINE po_Tv po_gather_lanes_Sv(po_Bv mask, const STORED_T *address, INDEX_PARAMETERS) {
    const po_i64v vectors[] = {INDEX_VECTORS};
    int64_t indices[PO_VECTOR_BYTES / BYTES];
    __builtin_memcpy(indices, vectors, sizeof indices);
    __asm__("" : "+m"(indices));
    po_Tv result = {0};
    if (po_test_all_lanes_Bv(mask)) {
        _Pragma("GCC unroll 16")
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            result[lane] = address[indices[lane]];
        return result;
    }
    T lanes[PO_VECTOR_BYTES / BYTES];
    for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
        lanes[lane] = PO_HAS_LANE(mask, lane) ? address[indices[lane]] : 0;
    __builtin_memcpy(&result, lanes, sizeof result);
    return result;
}

/// po_scatter_add_Sv for i* u* f*
PO_INLINE void po_scatter_add_Sv(po_Bv mask, STORED_T *address, po_Tv value, INDEX_PARAMETERS) {
    const po_i64v vectors[] = {INDEX_VECTORS};
    int64_t indices[PO_VECTOR_BYTES / BYTES];
    WRAPPING_T terms[PO_VECTOR_BYTES / BYTES];
    __builtin_memcpy(indices, vectors, sizeof indices);
    __builtin_memcpy(terms, &value, sizeof terms);
    __asm__("" : "+m"(indices), "+m"(terms)); /* Reloading lanes is faster than extracting them. */
    if (po_test_all_lanes_Bv(mask)) {
        _Pragma("GCC unroll 16")
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            address[indices[lane]] = (T)((WRAPPING_T)address[indices[lane]] + terms[lane]);
    } else {
        for (size_t lane = 0; lane < PO_VECTOR_BYTES / BYTES; lane++)
            if (PO_HAS_LANE(mask, lane)) address[indices[lane]] = (T)((WRAPPING_T)address[indices[lane]] + terms[lane]);
    }
}
