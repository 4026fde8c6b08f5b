/* The interface between the dispatcher and a compiled variant, which embeds this text. */

/// call_interface
#include <stddef.h>
#include <stdint.h>

/* A scalar is one word. An array is its address, its extents, then its strides in bytes. */
typedef union {
    int64_t i64;
    int32_t i32;
    int16_t i16;
    int8_t i8;
    uint64_t u64;
    uint32_t u32;
    uint16_t u16;
    uint8_t u8;
    double f64;
    float f32;
    void *address;
} po_word;

/* Memory has an owner: a block of the heap, or the odd number 2 * index + 1 of a parameter. */
typedef struct po_call {
    const po_word *arguments;
    po_word *results;
    void *(*allocate)(size_t bytes);
    void (*retain)(void *owner);
    void (*release)(void *owner);
    int (*interrupted)(struct po_call *call);
    /* Each thread of a parallel region calls this last. The calling thread polls until all have. */
    void (*join)(struct po_call *call, int thread_count);
    /* Set new blocks to zero without committing their pages. Returns 0, and does nothing, if they are resident. */
    int (*zero_pages)(void *const *blocks, int block_count);
    int threads; /* 0 selects OpenMP's default */
} po_call;
