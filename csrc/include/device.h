/* Tracks whether the host or the device holds the current contents of each array. Valid as C and as C++.
 *
 * Every span of memory has a host copy and, once a kernel needs it, a device copy. At most one copy is stale, and
 * it is updated on demand. After a failure all operations are skipped, and host arguments are restored to their
 * initial contents.
 */

/// device_runtime
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Operations run in order. An int result is 0 on success. */
typedef struct {
    int (*allocate)(size_t bytes, uint64_t *address);
    int (*release)(uint64_t address);
    int (*upload)(uint64_t destination, const void *source, size_t bytes);
    int (*download)(void *destination, uint64_t source, size_t bytes);
    int (*launch)(int kernel, int64_t blocks, void **parameters);
    /* Return the device address of the argument at `start`, or 0 if it is a host array. */
    uint64_t (*locate)(const void *start);
    /* If not NULL, results stay on the device, and this takes ownership of each. */
    int (*adopt_result)(const void *start, size_t bytes, uint64_t address);
    /* Whether device arguments have host proxies backed by memory. */
    int has_host_proxies;
    int status; /* output: the result of po_close_session */
} po_device;

typedef union {
    int64_t i64; int32_t i32; int16_t i16; int8_t i8;
    uint64_t u64; uint32_t u32; uint16_t u16; uint8_t u8;
    double f64; float f32;
} po_value;

enum { PO_NEITHER, PO_HOST, PO_DEVICE };
enum { PO_DEVICE_FAILED = 1, PO_HOST_OUT_OF_MEMORY, PO_NO_HOST_PROXY };

typedef struct po_span {
    char *start, *backup;
    size_t bytes, reference_count;
    uint64_t address; /* of `start` on the device, or 0 */
    int stale, is_argument, is_device_array;
    struct po_span *next;
} po_span;

/* `layout` is the extents, then the strides in bytes. A scalar has no `data`. */
typedef struct {
    char *data;
    size_t item_size;
    int rank, is_written;
    const int64_t *layout;
    po_span own_span, *span; /* arguments that overlap share the span of one of them */
} po_argument;

typedef struct {
    const po_device *device;
    po_argument *arguments;
    int argument_count, failed;
    po_span *heap;
} po_session;

#define PO_LOCAL static inline __attribute__((unused))
#define PO_FOR_EACH_ARGUMENT(session, name) \
    for (po_argument *name = (session)->arguments; name < (session)->arguments + (session)->argument_count; name++)
#define PO_TRY(session, call) \
    ((session)->failed || ((session)->failed = (call) ? PO_DEVICE_FAILED : 0) != 0)

PO_LOCAL void po_open_session(po_session *session) {
    PO_FOR_EACH_ARGUMENT(session, argument) {
        int64_t low = 0, high = (int64_t)argument->item_size, is_empty = !argument->data;
        for (int axis = 0; axis < argument->rank; axis++) {
            const int64_t displacement = (argument->layout[axis] - 1) * argument->layout[argument->rank + axis];
            *(displacement < 0 ? &low : &high) += displacement;
            is_empty |= argument->layout[axis] <= 0;
        }
        if (is_empty) continue;
        po_span *span = argument->span = &argument->own_span;
        span->start = argument->data + low, span->bytes = (size_t)(high - low), span->is_argument = 1;
        for (po_argument *earlier = session->arguments; earlier < argument; earlier++) {
            po_span *other = earlier->span;
            if (!other || other == span) continue;
            char *end = span->start + span->bytes, *other_end = other->start + other->bytes;
            if (other_end <= span->start || end <= other->start) continue;
            if (other->start < span->start) span->start = other->start;
            span->bytes = (size_t)((other_end > end ? other_end : end) - span->start);
            for (po_argument *merged = session->arguments; merged < argument; merged++)
                if (merged->span == other) merged->span = span;
        }
    }
    PO_FOR_EACH_ARGUMENT(session, argument)
        if (argument->span == &argument->own_span) {
            argument->own_span.address = session->device->locate ?
                session->device->locate(argument->own_span.start) : 0;
            argument->own_span.is_device_array = argument->own_span.address != 0;
            argument->own_span.stale = argument->own_span.is_device_array ? PO_HOST : PO_DEVICE;
        }
}

/* An owner is the start of a block of the heap, or the odd number 2 * index + 1 of an argument. */
PO_LOCAL po_span *po_find_span(po_session *session, const void *owner) {
    if ((uintptr_t)owner & 1) return session->arguments[(uintptr_t)owner / 2].span;
    po_span *span = session->heap;
    while (span && span->start != owner) span = span->next;
    return span;
}

PO_LOCAL int po_covers_span(const po_argument *argument) {
    size_t bytes = argument->item_size;
    for (int axis = 0; axis < argument->rank; axis++) {
        const int64_t extent = argument->layout[axis], stride = llabs(argument->layout[argument->rank + axis]);
        int64_t dense_stride = (int64_t)argument->item_size;
        for (int other = 0; other < argument->rank; other++)
            if (llabs(argument->layout[argument->rank + other]) < stride) dense_stride *= argument->layout[other];
        if (extent > 1 && stride != dense_stride) return 0;
        bytes *= (size_t)extent;
    }
    return bytes == argument->span->bytes;
}

PO_LOCAL int po_is_covered_by_output(po_session *session, const po_span *span) {
    PO_FOR_EACH_ARGUMENT(session, argument)
        if (argument->span == span && argument->is_written && po_covers_span(argument)) return 1;
    return 0;
}

PO_LOCAL void po_copy_elements(const po_argument *argument, int axis, char *destination, const char *source) {
    const int is_contiguous = axis == argument->rank - 1 &&
        argument->layout[argument->rank + axis] == (int64_t)argument->item_size;
    if (axis == argument->rank || is_contiguous)
        memcpy(destination, source, argument->item_size * (is_contiguous ? (size_t)argument->layout[axis] : 1));
    else
        for (int64_t i = 0, stride = argument->layout[argument->rank + axis]; i < argument->layout[axis]; i++)
            po_copy_elements(argument, axis + 1, destination + i * stride, source + i * stride);
}

/* Copy only the elements of written arguments. The gaps between them may belong to other arrays. */
PO_LOCAL void po_copy_outputs(po_session *session, const po_span *span, const char *source) {
    PO_FOR_EACH_ARGUMENT(session, argument)
        if (argument->span == span && argument->is_written)
            po_copy_elements(argument, 0, argument->data, source + (argument->data - span->start));
}

PO_LOCAL char *po_allocate_temporary(po_session *session, size_t bytes) {
    char *memory = session->failed ? NULL : (char *)malloc(bytes);
    if (!memory && !session->failed) session->failed = PO_HOST_OUT_OF_MEMORY;
    return memory;
}

/* Call this before the caller's memory changes, if a device operation may still follow. */
PO_LOCAL void po_back_up_span(po_session *session, po_span *span) {
    if (span->is_argument && !span->is_device_array && !span->backup &&
        (span->backup = po_allocate_temporary(session, span->bytes)))
        memcpy(span->backup, span->start, span->bytes);
}

PO_LOCAL void po_copy_to_host(po_session *session, po_span *span) {
    if (span->stale != PO_HOST || session->failed) return;
    if (span->is_device_array && !session->device->has_host_proxies) session->failed = PO_NO_HOST_PROXY;
    const int is_direct = !span->is_argument || span->is_device_array || po_is_covered_by_output(session, span);
    char *destination = is_direct ? span->start : po_allocate_temporary(session, span->bytes);
    if (!PO_TRY(session, session->device->download(destination, span->address, span->bytes))) {
        span->stale = PO_NEITHER;
        if (!is_direct) po_copy_outputs(session, span, destination);
    }
    if (!is_direct) free(destination);
}

/* The device copy has the same alignment as the host copy. */
#define PO_MISALIGNMENT(span) ((uintptr_t)(span)->start % 16)

PO_LOCAL void po_copy_to_device(po_session *session, po_span *span) {
    uint64_t address = 0;
    if (!span->address && !PO_TRY(session, session->device->allocate(span->bytes + 16, &address)))
        span->address = address + PO_MISALIGNMENT(span);
    if (span->stale == PO_DEVICE && span->bytes &&
        !PO_TRY(session, session->device->upload(span->address, span->start, span->bytes)))
        span->stale = PO_NEITHER;
}

/* Update the host copy of `owner` before host code accesses it. Return nonzero on failure. */
PO_LOCAL int po_acquire_on_host(po_session *session, const void *owner, int writes) {
    po_span *span = po_find_span(session, owner);
    if (!span) return session->failed;
    if (writes || span->stale == PO_HOST) po_back_up_span(session, span);
    po_copy_to_host(session, span);
    if (writes && !session->failed) span->stale = PO_DEVICE;
    return session->failed;
}

/* Update the device copy of `owner` before a launch, and return the device address of `pointer`. */
PO_LOCAL uint64_t po_acquire_on_device(po_session *session, const void *owner, const void *pointer, int writes) {
    po_span *span = po_find_span(session, owner);
    if (!span) return 0;
    po_copy_to_device(session, span);
    if (writes && span->bytes && !session->failed) span->stale = PO_HOST;
    return span->address + (uint64_t)((const char *)pointer - span->start);
}

PO_LOCAL int po_launch_kernel(po_session *session, int kernel, int64_t blocks, po_value *values, void **pointers,
    int count) {
    for (int i = 0; i < count; i++) pointers[i] = values + i;
    return PO_TRY(session, session->device->launch(kernel, blocks, pointers));
}

PO_LOCAL void po_discard_contents(po_session *session, const void *owner) {
    po_span *span = po_find_span(session, owner);
    if (span && span->stale == PO_DEVICE && po_is_covered_by_output(session, span)) span->stale = PO_NEITHER;
}

/* Read `element` from whichever copy is current. */
PO_LOCAL po_value po_load_element(po_session *session, const void *owner, const void *element, size_t bytes) {
    po_span *span = po_find_span(session, owner);
    po_value value = {0};
    if (!span || span->stale != PO_HOST)
        memcpy(&value, element, bytes);
    else
        (void)PO_TRY(session, session->device->download(&value,
            span->address + (uint64_t)((const char *)element - span->start), bytes));
    return value;
}

PO_LOCAL void po_store_element(po_session *session, const void *owner, void *element, const void *value, size_t bytes) {
    po_span *span = po_find_span(session, owner);
    if (span && span->stale != PO_HOST) po_back_up_span(session, span);
    if (session->failed) return;
    if (!span || span->stale != PO_HOST) memcpy(element, value, bytes);
    if (span && !span->address) span->stale = PO_DEVICE;
    if (span && span->stale != PO_DEVICE)
        (void)PO_TRY(session, session->device->upload(span->address + (uint64_t)((char *)element - span->start),
            value, bytes));
}

/* Register a new heap block. Return 0 on failure. */
PO_LOCAL int po_track_block(po_session *session, void *start, size_t bytes) {
    po_span *span = (po_span *)calloc(1, sizeof *span);
    if (!span) return 0;
    span->start = (char *)start, span->bytes = bytes, span->reference_count = 1, span->next = session->heap;
    session->heap = span;
    return 1;
}

PO_LOCAL void po_release_span(po_session *session, po_span *span) {
    if (span->address && !span->is_device_array &&
        session->device->release(span->address - PO_MISALIGNMENT(span)) && !session->failed)
        session->failed = PO_DEVICE_FAILED;
    po_span **link = &session->heap;
    while (*link && *link != span) link = &(*link)->next;
    if (*link) *link = span->next, free(span);
}

PO_LOCAL void po_add_references(po_session *session, const void *owner, int change) {
    po_span *span = po_find_span(session, owner);
    if (span && !span->is_argument && !(span->reference_count += (size_t)change)) po_release_span(session, span);
}

/* Move a returned array to the device if `adopt_result` is set, and otherwise to the host. */
PO_LOCAL void po_return_array(po_session *session, const void *owner) {
    po_span *span = po_find_span(session, owner);
    if (!span || span->is_argument || span->is_device_array) return;
    (session->device->adopt_result ? po_copy_to_device : po_copy_to_host)(session, span);
    span->is_device_array = session->device->adopt_result &&
        !PO_TRY(session, session->device->adopt_result(span->start, span->bytes, span->address));
}

PO_LOCAL int po_close_session(po_session *session) {
    PO_FOR_EACH_ARGUMENT(session, argument)
        if (argument->span == &argument->own_span) (argument->own_span.is_device_array ?
            po_copy_to_device : po_copy_to_host)(session, argument->span);
    PO_FOR_EACH_ARGUMENT(session, argument)
        if (argument->span == &argument->own_span) {
            if (session->failed && argument->own_span.backup) po_copy_outputs(session, argument->span,
                argument->own_span.backup);
            free(argument->own_span.backup);
            po_release_span(session, argument->span);
        }
    while (session->heap) po_release_span(session, session->heap);
    return session->failed;
}
