/* In a JIT variant, allocation, interrupt polling and the thread count go through `po_caller`, a `po_call`. */
#include "call.h"

/// jit_macros
#define PO_ALLOC(bytes) po_caller->allocate(bytes)
#define PO_RETAIN(owner) po_caller->retain(owner)
#define PO_RELEASE(owner) po_caller->release(owner)
#define PO_INTERRUPTED (po_caller->interrupted(po_caller) != 0)
#ifdef _OPENMP
int omp_get_max_threads(void);
#define PO_THREADS (po_caller->threads ? po_caller->threads : omp_get_max_threads())
int omp_get_num_threads(void);
#define PO_JOIN_THREADS() po_caller->join(po_caller, omp_get_num_threads())
#else
#define PO_THREADS 1
#define PO_JOIN_THREADS() (void)0
#endif
