/* Run-time tests on the pointer arguments of exported and rewritten C. */
#include "prelude.h"

/// po_test_overlap
typedef struct { uintptr_t start, end; } po_byte_range;
__attribute__((unused))
static inline po_byte_range po_get_byte_range(const void *base, int64_t first, int64_t last, size_t size) {
    const uintptr_t address = (uintptr_t)base;
    const po_byte_range bytes = {address + (uintptr_t)first * size, address + (uintptr_t)(last + 1) * size};
    return bytes;
}
__attribute__((unused))
static inline int po_test_overlap(po_byte_range a, po_byte_range b) {
    return (a.start > b.start ? a.start : b.start) < (a.end < b.end ? a.end : b.end);
}

/// po_compute_row_stride
/* Replace `*table` by the address of row 0 and set `*stride`. Return 0 if the rows are not evenly spaced. */
__attribute__((unused))
static inline int po_compute_row_stride(const void **table, int64_t first, int64_t last, uintptr_t size,
                                        int64_t *stride) {
    uintptr_t start, previous, row, step = size << 32;
    __builtin_memcpy(&start, (const char *)*table + first * (int64_t)sizeof start, sizeof start);
    previous = start;
    for (int64_t i = first + 1; i <= last; i++, previous = row) {
        __builtin_memcpy(&row, (const char *)*table + i * (int64_t)sizeof row, sizeof row);
        if (i == first + 1) step = row - previous;
        if (row <= previous || row - previous != step || step % size) return 0;
    }
    *table = (const void *)(start - (uintptr_t)first * step);
    *stride = (int64_t)(step / size);
    return 1;
}
