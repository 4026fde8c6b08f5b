/* Find the arguments, globals, cells and attributes that a variant depends on, and test each.
 *
 * A recipe describes constants and types by fingerprints, which are stable across processes. The first
 * object that has the fingerprint is cached, and later calls compare with that. A class is cached by
 * its version tag, which Python replaces whenever the class or one of its bases changes.
 */
#include "dispatch.h"

/* The values of AccessKind and Expectation in runtime/variant_metadata.py. */
enum { FUNCTION, ARGUMENT, GLOBAL, CELL, DEFAULT, ATTRIBUTE, ITEM, FIELD, METHOD, ISINSTANCE, MODULE };
enum { ANY, ARRAY, INSTANCE, CONSTANT };

static PyObject *memmap_type, *lazy_import_type;

int init_inputs(void) {
    memmap_type = PyImport_ImportModuleAttrString("numpy", "memmap");
    lazy_import_type = memmap_type ? PyImport_ImportModuleAttrString("types", "LazyImportType") : NULL;
    return lazy_import_type ? 0 : -1;
}

int parse_input(Input *inputs, Py_ssize_t index, PyObject *entry) {
    Input *input = inputs + index;
    if (!PyArg_ParseTuple(entry, "inOniOiii", &input->step, &input->parent, &input->key, &input->index,
        &input->expect, &input->fingerprint,
                          &input->length, &input->writable, &input->layout))
        return -1;
    inputs[input->parent].is_used = true;
    if (input->step == ISINSTANCE)
        inputs[input->index].is_used = true;
    return input->expect != ARRAY ||
        PyArray_DescrConverter(input->fingerprint, (PyArray_Descr **)&input->cached_object) ? 0 : -1;
}

static PyObject *get_tuple_item(PyObject *tuple, Py_ssize_t index) {
    Py_ssize_t size = tuple ? PyTuple_GET_SIZE(tuple) : 0;
    index += index < 0 ? size : 0;
    return 0 <= index && index < size ? PyTuple_GET_ITEM(tuple, index) : NULL;
}

static PyObject *borrow_from_function(const Input *input, PyFunctionObject *owner) {
    PyObject *value;
    switch (input->step) {
    case CELL:
        value = get_tuple_item(owner->func_closure, input->index);
        return value ? PyCell_GET(value) : NULL;
    default:
        if (input->index < 0)
            return get_tuple_item(owner->func_defaults, input->index);
        return owner->func_kwdefaults ? PyDict_GetItemWithError(owner->func_kwdefaults, input->key) : NULL;
    }
}

/* Using the name of a lazy import performs it, and replaces the placeholder in the globals. */
static PyObject *import_global(PyObject *name, PyObject *globals) {
    const char *text = PyUnicode_AsUTF8(name);
    return text ? PyRun_String(text, Py_eval_input, globals, globals) : NULL;
}

static inline PyObject *get_global(Input *input, PyObject *owner) {
    if (!PyFunction_Check(owner))
        return NULL;
    PyFunctionObject *function = (PyFunctionObject *)owner;
    PyObject *value = look_up_name(&input->name, function->func_globals, input->key);
    if (!value && !(value = look_up_name(&input->builtin, function->func_builtins, input->key)))
        return NULL;
    if ((PyObject *)Py_TYPE(value) == lazy_import_type)
        return import_global(input->key, function->func_globals);
    return Py_NewRef(value);
}

/* PyModule_GetDict, inlined. NULL unless `owner` is a plain module, since a subclass may override attributes. */
static inline PyObject *get_module_dict(PyObject *owner) {
    return PyModule_CheckExact(owner) ? *(PyObject **)((char *)owner + Py_TYPE(owner)->tp_dictoffset) : NULL;
}

static inline PyObject *get_attribute(Input *input, PyObject *owner) {
    PyObject *dict = get_module_dict(owner);
    if (dict) {
        PyObject *value = look_up_name(&input->name, dict, input->key);
        if (value && (PyObject *)Py_TYPE(value) != lazy_import_type)
            return Py_NewRef(value);
    }
    return PyObject_GetAttr(owner, input->key);
}

static PyObject *get_field(PyObject *owner, PyObject *name) {
    PyObject *fields = PyObject_GenericGetDict(owner, NULL), *value = NULL;
    if (fields)
        PyDict_GetItemRef(fields, name, &value);
    Py_XDECREF(fields);
    return value;
}

static PyObject *get_method_function(PyObject *owner, PyObject *name) {
    PyObject *method = PyObject_GetAttr(owner, name);
    bool is_bound = method && PyMethod_Check(method) && PyMethod_GET_SELF(method) == owner;
    PyObject *function = is_bound ? Py_NewRef(PyMethod_GET_FUNCTION(method)) : NULL;
    Py_XDECREF(method);
    return function;
}

static PyObject *test_instance(PyObject *owner, PyObject *class) {
    int result = PyObject_IsInstance(owner, class);
    return result < 0 ? NULL : PyBool_FromLong(result);
}

static PyObject *get_module(PyObject *name) {
    PyObject *module = PyImport_GetModule(name);
    return module || PyErr_Occurred() ? module : PyImport_Import(name);
}

/* A new reference. NULL, with or without an exception, means that the object no longer exists. */
static ALWAYS_INLINE PyObject *fetch_input(Input *input, PyObject *const *input_values, PyObject *func,
                                           const Arguments *args) {
    if (input->step == ARGUMENT)
        return (size_t)input->index < (size_t)args->count ? Py_NewRef(args->items[input->index]) : NULL;
    if (input->step == ATTRIBUTE)
        return get_attribute(input, input_values[input->parent]);
    if (input->step == GLOBAL)
        return get_global(input, input_values[input->parent]);
    if (input->step == FUNCTION)
        return Py_NewRef(func);
    PyObject *owner = input_values[input->parent];
    switch (input->step) {
    case ITEM:
        return PyObject_GetItem(owner, input->key);
    case FIELD:
        return get_field(owner, input->key);
    case METHOD:
        return get_method_function(owner, input->key);
    case ISINSTANCE:
        return test_instance(owner, input_values[input->index]);
    case MODULE:
        return get_module(input->key);
    }
    return PyFunction_Check(owner) ? Py_XNewRef(borrow_from_function(input, (PyFunctionObject *)owner)) : NULL;
}

static int has_fingerprint(Input *input, PyObject *value, PyObject *get_fingerprint) {
    PyObject *actual = PyObject_CallOneArg(get_fingerprint, value);
    int is_equal = actual ? PyObject_RichCompareBool(actual, input->fingerprint, Py_EQ) : -1;
    Py_XDECREF(actual);
    return is_equal;
}

/* A weak reference, since a class may hold closures and arrays. */
static int compare_class(Input *input, PyTypeObject *type, PyObject *get_fingerprint) {
    PyObject *cached_object = NULL;
    if (input->cached_object &&
        (!PyWeakref_CheckRef(input->cached_object) || PyWeakref_GetRef(input->cached_object, &cached_object) < 0))
        return 0;
    bool is_other_class = cached_object && cached_object != (PyObject *)type;
    Py_XDECREF(cached_object);
    if (is_other_class)
        return 0;
    PyUnstable_Type_AssignVersionTag(type);
    unsigned version = type->tp_version_tag;
    int is_equal = has_fingerprint(input, (PyObject *)type, get_fingerprint);
    if (is_equal == 0)
        input->rejected_version = version;
    if (is_equal <= 0)
        return is_equal;
    PyObject *reference = PyWeakref_NewRef((PyObject *)type, NULL);
    if (!reference)
        return -1;
    Py_XSETREF(input->cached_object, reference);
    input->accepted_version = version;
    return 1;
}

/* Version tag 0 means that a class has none. */
static inline int is_class(Input *input, PyTypeObject *type, PyObject *get_fingerprint) {
    unsigned version = type->tp_version_tag;
    if (version && (version == input->accepted_version || version == input->rejected_version))
        return version == input->accepted_version;
    return compare_class(input, type, get_fingerprint);
}

static int compare_constant(Input *input, PyObject *value, PyObject *get_fingerprint) {
    PyObject *cached_object = input->cached_object;
    if (cached_object) {
        if (Py_TYPE(value) != Py_TYPE(cached_object) || PyBool_Check(value) || PyCode_Check(value))
            return 0;
        if (PyFloat_CheckExact(value))
            return !memcmp(&((PyFloatObject *)value)->ob_fval, &((PyFloatObject *)cached_object)->ob_fval,
                sizeof(double));
        if (PyLong_CheckExact(value) || PyUnicode_CheckExact(value))
            return PyObject_RichCompareBool(value, cached_object, Py_EQ);
    }
    int is_equal = has_fingerprint(input, value, get_fingerprint);
    if (is_equal > 0)
        Py_XSETREF(input->cached_object, Py_NewRef(value));
    return is_equal;
}

static inline int is_constant(Input *input, PyObject *value, PyObject *get_fingerprint) {
    if (PyFunction_Check(value))
        value = PyFunction_GET_CODE(value); /* its globals, cells and defaults are separate inputs */
    if (value == input->cached_object)
        return 1;
    if (PyType_Check(value))
        return is_class(input, (PyTypeObject *)value, get_fingerprint);
    return compare_constant(input, value, get_fingerprint);
}

/* Encode the properties that variants specialize on for speed: alignment and the unit-stride axis. */
int classify_layout(PyArrayObject *array) {
    int unit_stride_axis = 0;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        if (PyArray_DIM(array, axis) > 1 && PyArray_STRIDE(array, axis) == PyArray_ITEMSIZE(array))
            unit_stride_axis = axis + 1;
    return PyArray_ISALIGNED(array) ? 2 * unit_stride_axis : 2 * unit_stride_axis + 1;
}

static inline int is_array(const Input *input, PyObject *value) {
    if (!PyArray_CheckExact(value) && (PyObject *)Py_TYPE(value) != memmap_type)
        return 0;
    PyArrayObject *array = (PyArrayObject *)value;
    PyArray_Descr *dtype = PyArray_DESCR(array), *expected = (PyArray_Descr *)input->cached_object;
    return (dtype == expected || (dtype->kind == expected->kind && PyArray_EquivTypes(dtype, expected))) &&
           (input->length < 0 || input->length == PyArray_NDIM(array)) &&
           (input->writable < 0 || input->writable == !!PyArray_ISWRITEABLE(array)) &&
           (input->layout < 0 || input->layout == classify_layout(array));
}

static inline int is_instance(Input *input, PyObject *value, PyObject *get_fingerprint) {
    int is_equal = is_class(input, Py_TYPE(value), get_fingerprint);
    if (is_equal <= 0 || input->length < 0)
        return is_equal;
    Py_ssize_t length = PyObject_Length(value);
    return length < 0 ? -1 : length == input->length;
}

/* 1 or 0, or -1 with an exception. */
static ALWAYS_INLINE int check_input(Input *input, PyObject *value, PyObject *get_fingerprint) {
    switch (input->expect) {
    case ARRAY:
        return is_array(input, value);
    case INSTANCE:
        return is_instance(input, value, get_fingerprint);
    case CONSTANT:
        return is_constant(input, value, get_fingerprint);
    }
    return 1;
}

/* Reading an input may run Python code. If that fails every time, the call is a miss and compilation reports it.
 * An exception that does not recur came from a signal handler, and propagates. */
static bool clear_recurring_error(Input *input, PyObject *const *input_values, PyObject *func, const Arguments *args,
                                  PyObject *get_fingerprint) {
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyObject *error = PyErr_GetRaisedException();
    PyObject *value = fetch_input(input, input_values, func, args);
    if (value)
        check_input(input, value, get_fingerprint);
    Py_XDECREF(value);
    bool is_recurring = PyErr_Occurred() == (PyObject *)Py_TYPE(error);
    if (is_recurring)
        PyErr_Clear();
    else if (!PyErr_Occurred())
        PyErr_SetRaisedException(Py_NewRef(error));
    Py_DECREF(error);
    return is_recurring;
}

static inline bool is_group_valid(const InputGroup *group, PyObject *owner) {
    return group->input_count && group->generation == names_generation && group->module_dict == get_module_dict(owner);
}

/* Whether `input`, which has accepted `value`, accepts it for as long as `module_dict` holds it. */
static bool is_stable_constant(const Input *input, PyObject *value, PyObject *module_dict) {
    if (!module_dict || !is_cache_valid(&input->name, module_dict) || input->name.value != value)
        return false;
    if (PyType_Check(value))
        return PyType_HasFeature((PyTypeObject *)value, Py_TPFLAGS_IMMUTABLETYPE);
    return value == input->cached_object; /* never a function, whose code can be replaced */
}

/* Append `input` to the group that starts at `first` if possible, or else start one. Returns the new `first`. */
static Input *add_to_group(Input *first, Input *input, PyObject *value, PyObject *owner) {
    PyObject *module_dict = get_module_dict(owner);
    if (!is_stable_constant(input, value, module_dict))
        return first;
    if (first + first->group.input_count == input && first->parent == input->parent &&
        is_group_valid(&first->group, owner)) {
        first->group.input_count++;
        return first;
    }
    input->group = (InputGroup){module_dict, names_generation, 1};
    return input;
}

/* 1 if every input is as expected, else 0, or -1 with an exception.
 * After a match, `input_values` has a new reference to each object, or NULL for an input in a group. */
int match_inputs(Input *inputs, int input_count, PyObject **input_values, PyObject *func, const Arguments *args,
                 PyObject *get_fingerprint) {
    Input *group_start = inputs;
    for (Py_ssize_t index = 0; index < input_count; index++) {
        Input *input = inputs + index;
        bool may_be_grouped = input->step == ATTRIBUTE && input->expect == CONSTANT && !input->is_used;
        if (may_be_grouped && is_group_valid(&input->group, input_values[input->parent])) {
            memset(input_values + index, 0, (size_t)input->group.input_count * sizeof *input_values);
            index += input->group.input_count - 1;
            continue;
        }
        PyObject *value = input_values[index] = fetch_input(input, input_values, func, args);
        if (value && check_input(input, value, get_fingerprint) > 0) {
            if (may_be_grouped)
                group_start = add_to_group(group_start, input, value, input_values[input->parent]);
            continue;
        }
        bool has_failed = PyErr_Occurred() && !clear_recurring_error(input, input_values, func, args, get_fingerprint);
        for (; index >= 0; index--)
            Py_XDECREF(input_values[index]);
        return has_failed ? -1 : 0;
    }
    return 1;
}
