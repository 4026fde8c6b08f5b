/* Declarations shared by the files of the polyopt._dispatch extension. */
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL polyopt_numpy_api
#ifndef POLYOPT_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <pthread.h>
#include <stdbool.h>
#include <structmember.h>

#include "call.h"

#pragma GCC visibility push(hidden)

#define ALWAYS_INLINE inline __attribute__((always_inline))

/* heap.c. Only init_heap and transfer_block_to_array need the GIL. */
int init_heap(void);
void *allocate_block(size_t bytes);
void retain_block(void *owner);
void release_block(void *owner);
int zero_block_pages(void *const *blocks, int block_count);
size_t get_block_size(void *block);
void transfer_block_to_array(PyArrayObject *array);
PyObject *get_heap_usage(PyObject *module, PyObject *unused);
PyObject *trim_heap(PyObject *module, PyObject *unused);

static inline bool is_block(void *owner) { return owner && !((uintptr_t)owner & 1); }

/* names.c. The references are borrowed: the version changes before `dict` drops `value` or is deallocated. */
typedef struct {
    PyObject *dict, *value;
    const uint64_t *current_version;
    uint64_t version;
} NameCache;

extern uint64_t names_generation; /* changes whenever the version of any cache does */

void init_name_caches(void);
PyObject *refresh_name_cache(NameCache *cache, PyObject *dict, PyObject *name);

static inline bool is_cache_valid(const NameCache *cache, PyObject *dict) {
    return cache->dict == dict && cache->version == *cache->current_version;
}

/* Like PyDict_GetItemWithError. Each `cache` serves one `name`. */
static inline PyObject *look_up_name(NameCache *cache, PyObject *dict, PyObject *name) {
    return __builtin_expect(is_cache_valid(cache, dict), true) ? cache->value : refresh_name_cache(cache, dict, name);
}

/* One value for each parameter of the function. `tuple` is NULL until Python code needs the values. */
typedef struct {
    PyObject *const *items;
    Py_ssize_t count;
    PyObject *tuple;
} Arguments;

static inline Arguments view_tuple(PyObject *tuple) {
    return (Arguments){((PyTupleObject *)tuple)->ob_item, PyTuple_GET_SIZE(tuple), tuple};
}

/* dispatch.c. A borrowed reference; the creator of `args` releases it. */
PyObject *get_argument_tuple(Arguments *args);

/* float_errors.c. The result is 1 or 0, or -1 with an exception set. */
int init_float_errors(void);
int float_errors_are_trapped(void);

/* overlap.c */
bool may_arrays_overlap(PyArrayObject *a, PyArrayObject *b);
bool may_overlap_itself(PyArrayObject *a);

/* Consecutive inputs that are constants of one module, and need no test while `names_generation` is `generation`. */
typedef struct {
    PyObject *module_dict; /* borrowed */
    uint64_t generation;
    Py_ssize_t input_count;
} InputGroup;

/* inputs.c: one object that a variant depends on, its access path, and its expected type or value. */
typedef struct {
    int step, expect;
    Py_ssize_t parent, index;
    PyObject *key, *fingerprint; /* borrowed from the recipe */
    PyObject *cached_object;     /* the object with that fingerprint, a weak reference to a class, or a dtype */
    /* The version tags of the last classes that had and lacked the fingerprint. */
    unsigned accepted_version, rejected_version;
    int length, writable, layout; /* -1: any. The length of an array is its rank. */
    NameCache name, builtin;      /* `key` in the globals or the module, and in the builtins */
    InputGroup group;             /* the group that starts at this input */
    bool is_used;                 /* whether another input or the code needs the object */
} Input;

int init_inputs(void);
int classify_layout(PyArrayObject *array);
int parse_input(Input *inputs, Py_ssize_t index, PyObject *entry);
int match_inputs(Input *inputs, int input_count, PyObject **input_values, PyObject *func, const Arguments *args,
                 PyObject *get_fingerprint);

/* results.c */
PyObject *build_result(PyObject *exit_descriptor, const po_word *words, PyObject *const *parameters);

/* signals.c */
typedef struct {
    po_call call;
    PyThreadState *thread_state;
    pthread_t thread;
    int64_t next_poll_ms;
    int has_raised;
    int joined_workers, is_sleeping; /* see join_threads */
} CallState;

void init_signals(void);
int poll_interrupt(po_call *call);
void join_threads(po_call *call, int thread_count);
PyObject *replace_signal_handler(PyObject *module, PyObject *args);

/* variant.c. A call that does not match the variant returns `Miss`, as a borrowed reference.
 * With `is_dry_run`, a matching call returns True instead of running. */
extern PyTypeObject VariantType;
extern PyObject *Miss;
PyObject *call_variant(PyObject *variant, PyObject *func, Arguments *args, bool is_dry_run);

#pragma GCC visibility pop
