/* Whether the caller traps floating-point errors. runtime/float_errors.py decides; this file caches its result
 * until NumPy's error state or the warning filters change. */
#include "dispatch.h"

static PyObject *errstate_variable, *get_filters, *is_trapping;
static PyObject *warnings_variable; /* NULL unless warnings are context-aware */
static PyObject *warnings_globals, *filters_name, *default_action_name;

/* The objects that the result depends on, which are compared by identity. Any but `errstate` may be NULL. */
typedef struct {
    PyObject *errstate, *warnings_context, *global_filters, *default_action;
} State;

typedef struct {
    State state;
    PyObject *filters, *filter_items; /* the list, which is modified in place, and a tuple of its items */
    int trapping;
} Cache;

static Cache cached;

/* On failure too, the caller releases `state`. */
static inline int read_state(State *state) {
    static NameCache filters_cache, default_action_cache;
    state->global_filters = Py_XNewRef(look_up_name(&filters_cache, warnings_globals, filters_name));
    state->default_action = Py_XNewRef(look_up_name(&default_action_cache, warnings_globals, default_action_name));
    if (PyContextVar_Get(errstate_variable, Py_None, &state->errstate) < 0)
        return -1;
    return warnings_variable ? PyContextVar_Get(warnings_variable, NULL, &state->warnings_context) : 0;
}

static inline void release_state(State state) {
    Py_XDECREF(state.errstate);
    Py_XDECREF(state.warnings_context);
    Py_XDECREF(state.global_filters);
    Py_XDECREF(state.default_action);
}

static inline bool is_cached_state(State state) {
    return state.errstate == cached.state.errstate && state.warnings_context == cached.state.warnings_context &&
           state.global_filters == cached.state.global_filters && state.default_action == cached.state.default_action;
}

/* Each function of the warnings module that edits the list appends to it, empties it, or puts a new tuple first. */
static bool are_filters_unchanged(void) {
    Py_ssize_t count = PyTuple_GET_SIZE(cached.filter_items);
    if (PyList_GET_SIZE(cached.filters) != count)
        return false;
    return !count || PyList_GET_ITEM(cached.filters, 0) == PyTuple_GET_ITEM(cached.filter_items, 0);
}

/* Other threads may run during the calls, so the cache is replaced only afterward, all at once. */
__attribute__((cold, noinline)) static int refresh_cache(State state) {
    PyObject *filters = PyObject_CallNoArgs(get_filters);
    PyObject *items = filters ? PySequence_Tuple(filters) : NULL;
    PyObject *result = items ? PyObject_CallOneArg(is_trapping, items) : NULL;
    int trapping = result ? result == Py_True : -1;
    if (result && PyList_Check(filters)) {
        Cache previous = cached;
        State retained = {
            Py_NewRef(state.errstate),
            Py_XNewRef(state.warnings_context),
            Py_XNewRef(state.global_filters),
            Py_XNewRef(state.default_action),
        };
        cached = (Cache){retained, Py_NewRef(filters), Py_NewRef(items), trapping};
        release_state(previous.state);
        Py_XDECREF(previous.filters);
        Py_XDECREF(previous.filter_items);
    }
    Py_XDECREF(result);
    Py_XDECREF(items);
    Py_XDECREF(filters);
    return trapping;
}

int float_errors_are_trapped(void) {
    State state = {0};
    int trapping = -1;
    if (read_state(&state) == 0)
        trapping = is_cached_state(state) && are_filters_unchanged() ? cached.trapping : refresh_cache(state);
    release_state(state);
    return trapping;
}

int init_float_errors(void) {
    int context_aware;
    if (PyConfig_GetInt("context_aware_warnings", &context_aware) < 0 ||
        !(filters_name = PyUnicode_InternFromString("filters")) ||
        !(default_action_name = PyUnicode_InternFromString("defaultaction")) ||
        !(warnings_globals = PyImport_ImportModuleAttrString("warnings", "__dict__")) ||
        !(errstate_variable = PyImport_ImportModuleAttrString("numpy._core.umath", "_extobj_contextvar")) ||
        !(get_filters = PyImport_ImportModuleAttrString("warnings", "_get_filters")) ||
        !(is_trapping = PyImport_ImportModuleAttrString("polyopt.runtime.float_errors", "is_trapping")))
        return -1;
    if (context_aware && !(warnings_variable = PyImport_ImportModuleAttrString("warnings", "_warnings_context")))
        return -1;
    return 0;
}
