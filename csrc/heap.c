/* The allocator of generated code: reference-counted blocks aligned to cache lines, with a pool of large blocks.
 *
 * The C library returns large blocks to the system, so each call would fault them in again. The pool
 * keeps a few. Large blocks also start at different offsets, so that equal subscripts of equal arrays
 * do not compete for one cache set.
 */
#include "dispatch.h"

#include <sys/mman.h>
#include <unistd.h>

#define CACHE_LINE_BYTES 64
#define LARGE_BYTES ((size_t)64 << 10)
#define HUGE_PAGE_THRESHOLD ((size_t)4 << 20) /* NumPy's threshold */
#define POOL_SLOTS 32
#define POOL_BYTES ((size_t)512 << 20)
#define POOL_EXCESS_BYTES ((size_t)64 << 20) /* the most that idle blocks may add to peak memory */
#define RESIDENT_DIVISOR 8 /* with one page in 8 resident, filling a block is faster than faulting its pages in again */
#define NUMPY_TRACEMALLOC_DOMAIN 389047 /* numpy.lib.tracemalloc_domain */

typedef struct {
    void *memory;
    size_t size, capacity, reference_count;
    bool is_resident; /* mincore has confirmed it once */
} Header;

static struct {
    pthread_mutex_t mutex;
    void *blocks[POOL_SLOTS]; /* oldest first */
    int length;
    size_t bytes;
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static size_t live_block_count, page_size;
static unsigned large_block_count;
static PyObject *handler_capsule;

static Header *get_header(void *block) { return (Header *)block - 1; }
static void lock_pool(void) { pthread_mutex_lock(&pool.mutex); }
static void unlock_pool(void) { pthread_mutex_unlock(&pool.mutex); }

static void *remove_from_pool(int slot) {
    void *block = pool.blocks[slot];
    memmove(pool.blocks + slot, pool.blocks + slot + 1, (size_t)(--pool.length - slot) * sizeof block);
    pool.bytes -= get_header(block)->capacity;
    return block;
}

static void shrink_pool(size_t bytes, int length) {
    while (pool.bytes > bytes || pool.length > length)
        free(get_header(remove_from_pool(0))->memory);
}

/* Return the most recently used block with at most 25% excess capacity. If there is none, evict idle blocks. */
static void *take_from_pool(size_t bytes) {
    void *block = NULL;
    lock_pool();
    for (int slot = pool.length - 1; slot >= 0 && !block; slot--) {
        size_t capacity = get_header(pool.blocks[slot])->capacity;
        if (bytes <= capacity && capacity - bytes <= bytes / 4)
            block = remove_from_pool(slot);
    }
    if (!block)
        shrink_pool(pool.bytes > POOL_EXCESS_BYTES + bytes ? pool.bytes - bytes : POOL_EXCESS_BYTES, POOL_SLOTS);
    unlock_pool();
    return block;
}

static void return_to_pool(void *block) {
    size_t capacity = get_header(block)->capacity;
    lock_pool();
    shrink_pool(POOL_BYTES - capacity, POOL_SLOTS - 1);
    pool.blocks[pool.length++] = block;
    pool.bytes += capacity;
    unlock_pool();
}

static void clear_pool(void) {
    lock_pool();
    shrink_pool(0, 0);
    unlock_pool();
}

static void *allocate_new_block(size_t bytes) {
    size_t color_offset = 0, page_offset = bytes >= HUGE_PAGE_THRESHOLD ? 4096 : 0;
    if (bytes >= LARGE_BYTES)
        color_offset =
            __atomic_fetch_add(&large_block_count, 1, __ATOMIC_RELAXED) % 13 * (5 * CACHE_LINE_BYTES + page_offset);
    size_t total = sizeof(Header) + CACHE_LINE_BYTES + color_offset + bytes;
    char *memory = malloc(total);
    if (!memory)
        return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE_THRESHOLD) {
        size_t padding = -(uintptr_t)memory % page_size;
        madvise(memory + padding, total - padding, MADV_HUGEPAGE);
    }
#endif
    char *block = memory + sizeof(Header) + color_offset;
    block += -(uintptr_t)block % CACHE_LINE_BYTES;
    *get_header(block) = (Header){.memory = memory, .capacity = bytes};
    return block;
}

void *allocate_block(size_t bytes) {
    if (bytes > PTRDIFF_MAX / 2)
        return NULL;
    void *block = bytes >= LARGE_BYTES ? take_from_pool(bytes) : NULL;
    if (!block && !(block = allocate_new_block(bytes))) {
        clear_pool();
        if (!(block = allocate_new_block(bytes)))
            return NULL;
    }
    get_header(block)->size = bytes;
    get_header(block)->reference_count = 1;
    __atomic_fetch_add(&live_block_count, 1, __ATOMIC_RELAXED);
    return block;
}

void retain_block(void *owner) {
    if (is_block(owner))
        __atomic_fetch_add(&get_header(owner)->reference_count, 1, __ATOMIC_RELAXED);
}

void release_block(void *owner) {
    if (!is_block(owner) || __atomic_sub_fetch(&get_header(owner)->reference_count, 1, __ATOMIC_ACQ_REL))
        return;
    __atomic_fetch_sub(&live_block_count, 1, __ATOMIC_RELAXED);
    if (get_header(owner)->capacity >= LARGE_BYTES && get_header(owner)->capacity <= POOL_BYTES)
        return_to_pool(owner);
    else
        free(get_header(owner)->memory);
}

size_t get_block_size(void *block) { return get_header(block)->size; }

/* The number of pages that lie wholly inside `block`, and the first of them. */
static size_t get_page_range(void *block, char **first_page) {
    size_t padding = Py_MIN(-(uintptr_t)block % page_size, get_block_size(block));
    *first_page = (char *)block + padding;
    return (get_block_size(block) - padding) / page_size;
}

static bool is_resident(void *block) {
    char *first_page;
    size_t page_count = get_page_range(block, &first_page), resident_count = 0;
    unsigned char flags[4096];
    if (get_header(block)->is_resident || page_count == 0)
        return true;
    for (size_t start = 0; start < page_count; start += sizeof flags) {
        size_t batch_size = Py_MIN(sizeof flags, page_count - start);
        if (mincore(first_page + start * page_size, batch_size * page_size, (void *)flags) < 0)
            return false;
        for (size_t index = 0; index < batch_size; index++)
            resident_count += flags[index] & 1;
    }
    return get_header(block)->is_resident = resident_count * RESIDENT_DIVISOR >= page_count;
}

/* Replace whole pages of the C library's private anonymous memory by zero pages. */
static bool discard_pages(char *first_page, size_t bytes) {
#ifdef __linux__
    return madvise(first_page, bytes, MADV_DONTNEED) == 0;
#else
    return mmap(first_page, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) != MAP_FAILED;
#endif
}

static void zero_block(char *block) {
    char *first_page;
    size_t bytes = get_page_range(block, &first_page) * page_size;
    if (get_header(block)->is_resident || !discard_pages(first_page, bytes))
        bytes = 0;
    memset(block, 0, (size_t)(first_page - block));
    memset(first_page + bytes, 0, get_block_size(block) - (size_t)(first_page + bytes - block));
}

int zero_block_pages(void *const *blocks, int block_count) {
    bool are_all_resident = true;
    for (int index = 0; index < block_count; index++)
        are_all_resident &= is_resident(blocks[index]);
    if (are_all_resident)
        return 0;
    for (int index = 0; index < block_count; index++)
        zero_block(blocks[index]);
    return 1;
}

/* The heap as a NumPy allocator, so that a returned array owns its data and can be resized. */

static void *numpy_malloc(void *context, size_t bytes) { return allocate_block(bytes); }
static void numpy_free(void *context, void *block, size_t bytes) { release_block(block); }

static void *numpy_calloc(void *context, size_t count, size_t size) {
    void *block = allocate_block(count * size);
    return block ? memset(block, 0, count * size) : NULL;
}

static void *numpy_realloc(void *context, void *old_block, size_t bytes) {
    void *block = allocate_block(bytes);
    if (block && old_block) {
        memcpy(block, old_block, Py_MIN(bytes, get_block_size(old_block)));
        release_block(old_block);
    }
    return block;
}

static PyDataMem_Handler handler = {"polyopt", 1, {NULL, numpy_malloc, numpy_calloc, numpy_realloc, numpy_free}};

/* Transfer one reference to its data block to `array`. NumPy ends the trace when it frees the block. */
void transfer_block_to_array(PyArrayObject *array) {
    ((PyArrayObject_fields *)array)->mem_handler = Py_NewRef(handler_capsule);
    PyArray_ENABLEFLAGS(array, NPY_ARRAY_OWNDATA);
    PyTraceMalloc_Track(NUMPY_TRACEMALLOC_DOMAIN, (uintptr_t)PyArray_DATA(array), get_block_size(PyArray_DATA(array)));
}

PyObject *get_heap_usage(PyObject *module, PyObject *unused) {
    return Py_BuildValue("nn", (Py_ssize_t)live_block_count, (Py_ssize_t)pool.bytes);
}

PyObject *trim_heap(PyObject *module, PyObject *unused) {
    clear_pool();
    Py_RETURN_NONE;
}

int init_heap(void) {
    page_size = (size_t)sysconf(_SC_PAGESIZE);
    pthread_atfork(lock_pool, unlock_pool, unlock_pool);
    handler_capsule = PyCapsule_New(&handler, "mem_handler", NULL);
    return handler_capsule ? 0 : -1;
}
