/* Macros and functions that are independent of the element type. template.h describes the format. */

/// standard_includes
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/// no_contraction
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off")
#endif

/// PO_VECTOR_BYTES
#if defined(__AVX512F__)
#define PO_VECTOR_BYTES 64
#elif defined(__AVX__)
#define PO_VECTOR_BYTES 32
#else
#define PO_VECTOR_BYTES 16
#endif

/// PO_AVX512
#if defined(__AVX512F__) && PO_VECTOR_BYTES == 64
#define PO_AVX512 1
#else
#define PO_AVX512 0
#endif

/// PO_AVX
#if defined(__AVX__) && PO_VECTOR_BYTES == 32
#define PO_AVX 1
#else
#define PO_AVX 0
#endif

/// PO_HAS_BUILTIN
#ifdef __has_builtin
#define PO_HAS_BUILTIN(name) __has_builtin(name)
#else
#define PO_HAS_BUILTIN(name) 0
#endif

/// PO_HAS_LANE
#if PO_AVX512
#define PO_HAS_LANE(mask, lane) ((mask) >> (lane) & 1)
#else
#define PO_HAS_LANE(mask, lane) (mask)[lane]
#endif

/// PO_PERMUTE
#ifdef __clang__
#define PO_PERMUTE(builtin, type, vector, indices) builtin(vector, (type)(indices))
#else
#define PO_PERMUTE(builtin, type, vector, indices) __builtin_shuffle(vector, indices)
#endif

/// PO_INLINE
#define PO_INLINE static inline __attribute__((always_inline, unused))

/// PO_VECTOR_REGISTERS
#if defined(__AVX512F__) || defined(__aarch64__)
#define PO_VECTOR_REGISTERS 32
#else
#define PO_VECTOR_REGISTERS 16
#endif

/// PO_OMP
#ifdef _OPENMP
#define PO_OMP(directive) _Pragma(#directive)
#else
#define PO_OMP(directive)
#endif

/// PO_SIMD
#if defined(__clang__)
#define PO_SIMD _Pragma("clang loop vectorize(assume_safety)")
#elif defined(_OPENMP)
#define PO_SIMD _Pragma("omp simd")
#else
#define PO_SIMD _Pragma("GCC ivdep")
#endif

/// PO_NO_SIMD
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define PO_NO_SIMD __asm__ volatile("");
#else
#define PO_NO_SIMD
#endif

/// PO_THREADS
#ifndef PO_THREADS
#ifdef _OPENMP
#include <omp.h>
#define PO_THREADS omp_get_max_threads()
#else
#define PO_THREADS 1
#endif
#endif

/// po_read_clock
#include <time.h>
__attribute__((unused))
static inline int64_t po_read_clock(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/// PO_INTERRUPTED
#ifndef PO_INTERRUPTED
#define PO_INTERRUPTED false
#endif

/// po_multiply_size
__attribute__((unused))
static inline size_t po_multiply_size(size_t bytes, int64_t count) {
    return count <= 0 ? 0 : __builtin_mul_overflow(bytes, count, &bytes) ? SIZE_MAX : bytes;
}

/// PO_OLD_SSE
/* Before SSE4.2, gcc 12 crashes if it merges a comparison of 64-bit lanes into a select, so the mask is hidden. */
#if defined(__SSE2__) && !defined(__SSE4_2__) && PO_VECTOR_BYTES == 16
#define PO_OLD_SSE 1
#else
#define PO_OLD_SSE 0
#endif
