/* Conversions between vector types. `widen` converts half `b` of `a`, and `narrow` concatenates `a` and `b`. */
#define EXAMPLE_INT32
#include "vector_types.h"

/// po_convert_to_float_i64v
PO_INLINE po_f64v po_convert_to_float_i64v(po_i64v a) {
#if PO_AVX
    /* Insert each half into the mantissa of a power of two. Only the last addition rounds. */
    const po_u64v low = ((po_u64v)a & 0xffffffff) | 0x4330000000000000, high = ((po_u64v)a >> 32) ^ 0x4530000080000000;
    return ((po_f64v)high - (0x1p84 + 0x1p63 + 0x1p52)) + (po_f64v)low;
#else
    return __builtin_convertvector(a, po_f64v);
#endif
}

/// po_convert_to_integer_f64v
PO_INLINE po_i64v po_convert_to_integer_f64v(po_f64v a) {
#if PO_AVX
    const po_i64v sum = (po_i64v)(__builtin_ia32_roundpd256(a, 11) + 0x1.8p52);
    const po_f64v small = (po_f64v)((po_u64v)sum >> 52 == 0x433);
    if (__builtin_expect(__builtin_ia32_movmskpd256(small) == 15, 1)) return sum - 0x4338000000000000;
    return __builtin_convertvector(a, po_i64v);
#else
    return __builtin_convertvector(a, po_i64v);
#endif
}

/// po_ratio_i64v
PO_INLINE po_f64v po_ratio_i64v(po_i64v a, po_i64v b) {
    po_f64v result = {0};
    for (size_t lane = 0; lane < PO_VECTOR_BYTES / 8; lane++)
        result[lane] = po_ratio_i64(a[lane], b[lane]);
    return result;
}

/// po_widen_b32v_b64v
PO_INLINE po_b64v po_widen_b32v_b64v(po_b32v a, int b) {
#if PO_AVX512
    return (unsigned char)(b ? __builtin_ia32_kshiftrihi(a, 8) : a);
#elif defined(__x86_64__) && !defined(__clang__)
    return (po_b64v)__builtin_shuffle(a, po_iota_i32v() / 2 + b * PO_VECTOR_BYTES / 8);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_narrow_b64v_b32v
PO_INLINE po_b32v po_narrow_b64v_b32v(po_b64v a, po_b64v b) {
#if PO_AVX512
    return (unsigned short)(a | b << 8);
#elif defined(__x86_64__) && !defined(__clang__)
    return (po_b32v)__builtin_shuffle((po_i32v)a, (po_i32v)b, po_iota_i32v() * 2);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_narrow_i64v_Tv for i32 u32
PO_INLINE po_Tv po_narrow_i64v_Tv(po_i64v a, po_i64v b) {
#if defined(__x86_64__) && !defined(__clang__)
    return (po_Tv)__builtin_shuffle((po_i32v)a, (po_i32v)b, po_iota_i32v() * 2);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_narrow_u64v_Tv for i32 u32
PO_INLINE po_Tv po_narrow_u64v_Tv(po_u64v a, po_u64v b) {
#if defined(__x86_64__) && !defined(__clang__)
    return (po_Tv)__builtin_shuffle((po_i32v)a, (po_i32v)b, po_iota_i32v() * 2);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_widen_i32v_f64v
PO_INLINE po_f64v po_widen_i32v_f64v(po_i32v a, int b) {
#if PO_AVX512 && !defined(__clang__)
    union { po_i32v whole; po_i32v_half part[2]; } u = {a};
    return __builtin_ia32_cvtdq2pd512_mask(u.part[b], (po_f64v){0}, -1);
#elif PO_AVX && !defined(__clang__)
    union { po_i32v whole; po_i32v_half part[2]; } u = {a};
    return __builtin_ia32_cvtdq2pd256(u.part[b]);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_widen_f32v_f64v
PO_INLINE po_f64v po_widen_f32v_f64v(po_f32v a, int b) {
#if PO_AVX512
    union { po_f32v whole; po_f32v_half part[2]; } u = {a};
    return __builtin_ia32_cvtps2pd512_mask(u.part[b], (po_f64v){0}, -1, 4);
#elif PO_AVX && !defined(__clang__)
    union { po_f32v whole; po_f32v_half part[2]; } u = {a};
    return __builtin_ia32_cvtps2pd256(u.part[b]);
#else
    PORTABLE_BODY(a, b);
#endif
}

/// po_narrow_f64v_f32v
PO_INLINE po_f32v po_narrow_f64v_f32v(po_f64v a, po_f64v b) {
#if PO_AVX512
    po_f32v_half low = __builtin_ia32_cvtpd2ps512_mask(a, (po_f32v_half){0}, -1, 4),
                 high = __builtin_ia32_cvtpd2ps512_mask(b, (po_f32v_half){0}, -1, 4);
    return (po_f32v){low[0], low[1], low[2], low[3], low[4], low[5], low[6], low[7],
                     high[0], high[1], high[2], high[3], high[4], high[5], high[6], high[7]};
#else
    PORTABLE_BODY(a, b);
#endif
}
