/* The `main` that `polyopt export` can add: it compares a function with its loops in source order, and times both. */
#include "prelude.h"

#define QUOTED_USAGE "[n]"
#define SETUP       /* declares and fills the arguments */
#define COMPARISONS /* PO_COMPARE for each output */
#define CLEANUP
#define OPTIMIZED_CALL 0
#define REFERENCE_CALL 0

/// test_includes
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/// po_read_seconds
static double po_read_seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/// PO_FILL
/* Two blocks of the same random numbers: floats from 0.5 to 1.5, or integers below `limit`. */
#define PO_FILL(pair, type, count, limit) \
    type *pair[2]; \
    for (int po_copy = 0; po_copy < 2; po_copy++) { \
        uint64_t po_state = __LINE__; \
        if (!(pair[po_copy] = (type *)calloc((size_t)(count) + 1, sizeof(type)))) return puts("out of memory"), 1; \
        for (int64_t po_index = 0; po_index < (count); po_index++) { \
            po_state = po_state * 6364136223846793005u + 1442695040888963407u; \
            const double po_unit = (double)(po_state >> 11) * 0x1p-53; \
            pair[po_copy][po_index] = (type)((limit) ? floor(po_unit * (double)(limit)) : 0.5 + po_unit); \
        } \
    }

/// PO_COMPARE
/* The largest difference, as a fraction of the largest finite magnitude. */
#define PO_COMPARE(pair, count, tolerance) do { \
    double po_difference = 0, po_scale = 0; \
    for (int64_t po_index = 0; po_index < (count); po_index++) { \
        const double po_a = (double)pair[0][po_index], po_b = (double)pair[1][po_index]; \
        if (isfinite(po_b)) po_scale = fmax(po_scale, fabs(po_b)); \
        if (pair[0][po_index] != pair[1][po_index] && !(isnan(po_a) && isnan(po_b))) \
            po_difference = isfinite(po_a - po_b) ? fmax(po_difference, fmax(fabs(po_a - po_b), 1e-300)) : INFINITY; \
    } \
    printf("%s: relative difference %.1e\n", #pair, po_difference ? po_difference / po_scale : 0); \
    po_failed |= po_difference > (tolerance) * po_scale; \
} while (0)

/// test_main
/* Usage: USAGE */
int main(int po_argc, char **po_argv) {
    int po_failed = 0;
    (void)po_argc; (void)po_argv;
SETUP
    double po_start = po_read_seconds();
    const int po_status = OPTIMIZED_CALL;
    double po_best = po_read_seconds() - po_start;
    if (po_status) {
        printf("returned %d on random data: see the header, or try other values of %s\n", po_status, QUOTED_USAGE);
        po_failed = 1;
    } else {
        po_start = po_read_seconds();
        po_failed = REFERENCE_CALL != 0;
        const double po_source_order = po_read_seconds() - po_start;
COMPARISONS
        for (const double po_end = po_read_seconds() + 0.2; (po_start = po_read_seconds()) < po_end && !OPTIMIZED_CALL;)
            po_best = fmin(po_best, po_read_seconds() - po_start);
        printf("%s: %.3f ms, against %.3f ms in source order\n", po_failed ? "FAILED" : "ok", 1e3 * po_best,
               1e3 * po_source_order);
    }
CLEANUP
    return po_failed;
}
