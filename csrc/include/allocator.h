/* The reference-counting allocator of exported and rewritten C. */
#include "prelude.h"

/// PO_ALLOC
#ifndef PO_ALLOC
#include <stdlib.h>
/* Each block is aligned to 64 bytes and is preceded by this header. */
typedef struct { void *start; size_t bytes, reference_count; } po_block;
/* Page faults cost more than most loops over the pages, so a few large blocks are pooled between calls. */
#ifndef PO_KEPT_BYTES
#define PO_KEPT_BYTES (128 << 20)
#endif
enum { po_large_bytes = 4 << 20, po_pool_slots = 4 };
static po_block *po_pool[po_pool_slots];
#ifdef __linux__
int po_madvise(void *, size_t, int) __asm__("madvise");
#endif
__attribute__((malloc, unused)) static void *po_allocate_block(size_t bytes) {
    for (int slot = 0; slot < po_pool_slots && bytes >= po_large_bytes; slot++) {
        po_block *pooled = __atomic_exchange_n(&po_pool[slot], NULL, __ATOMIC_ACQ_REL);
        if (pooled && pooled[-1].bytes >= bytes) return pooled[-1].reference_count = 1, pooled;
        if (pooled) free(pooled[-1].start);
    }
    char *start = bytes <= PTRDIFF_MAX - 128 ? (char *)malloc(bytes + 128) : NULL;
    if (!start) return NULL;
#ifdef __linux__
    if (bytes >= po_large_bytes) po_madvise(start + (-(uintptr_t)start & 4095), bytes - 4096, 14 /* huge pages */);
#endif
    po_block *block = (po_block *)(start + 128 - (uintptr_t)start % 64);
    block[-1] = (po_block){start, bytes, 1};
    return block;
}
__attribute__((unused)) static void po_release_block(void *memory) {
    po_block *block = (po_block *)memory;
    if (!block || --block[-1].reference_count) return;
    const int is_poolable = block[-1].bytes >= po_large_bytes && block[-1].bytes <= PO_KEPT_BYTES;
    for (int slot = 0; slot < po_pool_slots && is_poolable && block; slot++)
        block = __atomic_exchange_n(&po_pool[slot], block, __ATOMIC_ACQ_REL);
    if (block) free(block[-1].start);
}
#define PO_ALLOC(bytes) po_allocate_block(bytes)
#define PO_RETAIN(memory) ((void)((memory) && ++((po_block *)(memory))[-1].reference_count))
#define PO_RELEASE(memory) po_release_block(memory)
#endif
