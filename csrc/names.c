/* Cache the lookups of names in globals, builtins and modules.
 *
 * A dictionary watcher increments a version before each change to such a dictionary. There is one version for each
 * bucket of hashes, so that assigning to a loop variable at module level leaves the caches of other names valid.
 * Python has few watcher IDs. Without one, nothing is cached.
 */
#include "dispatch.h"

#define BUCKET_COUNT 1024

static uint64_t versions[BUCKET_COUNT];
static bool is_bucket_cached[BUCKET_COUNT];
static int watcher_id;
uint64_t names_generation;

static size_t get_bucket(PyObject *name) { return (size_t)PyUnicode_Type.tp_hash(name) % BUCKET_COUNT; }

static void invalidate_bucket(size_t bucket) {
    versions[bucket]++;
    if (is_bucket_cached[bucket])
        names_generation++;
}

/* An event without a key concerns the whole dictionary, and a key of another type may equal any name. */
static int invalidate_caches(PyDict_WatchEvent event, PyObject *dict, PyObject *key, PyObject *value) {
    if (key && PyUnicode_CheckExact(key))
        invalidate_bucket(get_bucket(key));
    else
        for (size_t bucket = 0; bucket < BUCKET_COUNT; bucket++)
            invalidate_bucket(bucket);
    return 0;
}

void init_name_caches(void) {
    watcher_id = PyDict_AddWatcher(invalidate_caches);
    if (watcher_id < 0)
        PyErr_Clear();
}

/* The `__dict__` of an instance may have a split table, whose values Python assigns without an event. */
static bool is_watchable(PyObject *dict) {
    return watcher_id >= 0 && PyDict_CheckExact(dict) && !((PyDictObject *)dict)->ma_values;
}

PyObject *refresh_name_cache(NameCache *cache, PyObject *dict, PyObject *name) {
    if (!is_watchable(dict) || !PyUnicode_CheckExact(name))
        return PyDict_GetItemWithError(dict, name);
    if (PyDict_Watch(watcher_id, dict) < 0)
        return NULL;
    size_t bucket = get_bucket(name);
    is_bucket_cached[bucket] = true;
    const uint64_t *current_version = versions + bucket;
    uint64_t version = *current_version; /* before the lookup, which may call a key's `__eq__` */
    PyObject *value = PyDict_GetItemWithError(dict, name);
    if (value || !PyErr_Occurred())
        *cache = (NameCache){dict, value, current_version, version};
    return value;
}
