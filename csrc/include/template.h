/* Placeholders of the header templates, with one example instance so that C tools can check every header.
 *
 * The C printer (`Helpers`) copies definitions from these headers into generated code. A definition starts at a
 * line `/// NAME` and ends at the next such line. Text before the first one, like this file, is never copied.
 * `/// NAME for PATTERNS` marks a template, instantiated for each element type that matches a glob such as `?32`.
 *
 * In a `po_` identifier, `_T` stands for the suffix of the lane type and `_S` for that of the type in memory.
 * `_I`, `_F` and `_B` stand for the integer, float and mask types as wide as a lane: `po_Iv` may become `po_i64v`.
 */
#include "prelude.h"

/* Concatenate up to five tokens. */
#define PASTE(...) PASTE_EXPANDED(__VA_ARGS__, , , , , )
#define PASTE_EXPANDED(a, b, c, d, e, ...) a##b##c##d##e

#ifdef EXAMPLE_INT32
#define T int32_t
#define BITS 32
#define BYTES 4
#define SIGNED_T int32_t
#define UNSIGNED_T uint32_t /* at least 32 bits, so that C does not promote it to int */
#define WRAPPING_T uint32_t /* addition in this type has no undefined overflow */
#define FLOAT_T float
#define BUILTIN_T int /* the integer type of x86 builtins */
#define BIT_MASK_T unsigned short
#define X86_PACKED ps
#define X86_PERMUTE __builtin_ia32_permvarsf512
#define X86_INTEGER d
#define INDEX_PARAMETERS po_i64v low_indices, po_i64v high_indices
#define INDEX_VECTORS low_indices, high_indices
#else
#define T double
#define BITS 64
#define BYTES 8
#define SIGNED_T int64_t
#define UNSIGNED_T uint64_t
#define WRAPPING_T double
#define FLOAT_T double
#define BUILTIN_T long long
#define BIT_MASK_T unsigned char
#define X86_PACKED pd
#define X86_PERMUTE __builtin_ia32_permvardf512
#define X86_INTEGER q
#define INDEX_PARAMETERS po_i64v low_indices
#define INDEX_VECTORS low_indices
#endif

#ifndef STORED_T
#define STORED_T T
#endif
#define LIBM_SUFFIX         /* `f` for float */
#define X86_UNSIGNED_PREFIX /* `u` for unsigned types */
#define X86_SIGNEDNESS s    /* `u` for unsigned types */
#define EXACT_QUOTIENT_LIMIT 0x1p52
#define LANE_INDICES 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
/* Statements that the printer generates, for targets that lack the instruction. */
#define PORTABLE_BODY(...) po_use_operands(0, __VA_ARGS__), __builtin_trap()
void po_use_operands(int unused, ...);

/* Instances for other types, to which the templates refer. */
#define EXAMPLE_VECTOR(element, name)                                   \
    typedef element name __attribute__((vector_size(PO_VECTOR_BYTES))); \
    typedef element name##_half __attribute__((vector_size(PO_VECTOR_BYTES / 2)))
EXAMPLE_VECTOR(SIGNED_T, po_Iv);
EXAMPLE_VECTOR(BUILTIN_T, po_Iv_builtin);
EXAMPLE_VECTOR(FLOAT_T, po_Fv);
EXAMPLE_VECTOR(int32_t, po_i32v);
EXAMPLE_VECTOR(int64_t, po_i64v);
EXAMPLE_VECTOR(uint64_t, po_u64v);
EXAMPLE_VECTOR(float, po_f32v);
EXAMPLE_VECTOR(double, po_f64v);
#if PO_AVX512
typedef unsigned short po_b32v;
typedef unsigned char po_b64v;
#else
typedef po_i32v po_b32v;
typedef po_i64v po_b64v;
#endif
po_Iv po_iota_Iv(void);
po_i32v po_iota_i32v(void);
double po_ratio_i64(int64_t a, int64_t b);
