/* The call path of a kernel: bind the arguments, try each variant, and on a miss request a new one from Python. */
#define POLYOPT_IMPORTS_NUMPY
#include "dispatch.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *func;     /* the original Python function */
    PyObject *code;     /* its code, when `binder` and `variants` were created */
    PyObject *binder;   /* a function with the same parameters, which returns them as a tuple */
    PyObject *variants; /* a tuple, so that other threads can replace it during a call */
    char honors_errstate; /* whether a call is a miss while floating-point errors are trapped */
} Dispatcher;

static PyObject *miss_name, *reset_name, *rerun_name, *rerun_request_type;

/* A new tuple with the `count` values at `items`, and then the last `default_count` of `defaults`. */
static PyObject *pack_arguments(PyObject *const *items, Py_ssize_t count, PyObject *defaults,
                                Py_ssize_t default_count) {
    PyObject *tuple = PyTuple_New(count + default_count);
    if (!tuple)
        return NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
    for (Py_ssize_t i = 0; i < default_count; i++) {
        PyObject *value = PyTuple_GET_ITEM(defaults, PyTuple_GET_SIZE(defaults) - default_count + i);
        PyTuple_SET_ITEM(tuple, count + i, Py_NewRef(value));
    }
    return tuple;
}

PyObject *get_argument_tuple(Arguments *args) {
    if (!args->tuple)
        args->tuple = pack_arguments(args->items, args->count, NULL, 0);
    return args->tuple;
}

/* The number of parameters that a call omits at the end. Negative if binding takes more than appending defaults. */
static Py_ssize_t count_omitted(const Dispatcher *self, Py_ssize_t count, PyObject *keywords) {
    PyCodeObject *code = (PyCodeObject *)self->code;
    if (keywords || code->co_flags & (CO_VARARGS | CO_VARKEYWORDS) || code->co_kwonlyargcount)
        return -1;
    return code->co_argcount - count;
}

/* Return one value per parameter. `binder` handles keywords and variadic parameters, and raises the errors. */
static PyObject *bind_arguments(Dispatcher *self, PyObject *const *items, Py_ssize_t count, PyObject *keywords) {
    PyObject *defaults = PyFunction_GET_DEFAULTS(self->func), *keyword_defaults =
        PyFunction_GET_KW_DEFAULTS(self->func);
    Py_ssize_t omitted_count = count_omitted(self, count, keywords);
    if (0 <= omitted_count && omitted_count <= (defaults ? PyTuple_GET_SIZE(defaults) : 0))
        return pack_arguments(items, count, defaults, omitted_count);
    if (defaults != PyFunction_GET_DEFAULTS(self->binder) &&
        PyFunction_SetDefaults(self->binder, defaults ? defaults : Py_None) < 0)
        return NULL;
    if (keyword_defaults != PyFunction_GET_KW_DEFAULTS(self->binder) &&
        PyFunction_SetKwDefaults(self->binder, keyword_defaults ? keyword_defaults : Py_None) < 0)
        return NULL;
    return PyObject_Vectorcall(self->binder, items, (size_t)count, keywords);
}

/* Reloaders patch a function's code in place, which invalidates `binder` and `variants`. */
static inline int refresh_binder(Dispatcher *self) {
    if (!self->func || !PyFunction_Check(self->func))
        return PyErr_SetString(PyExc_TypeError, "py_func must be a Python function"), -1;
    if (PyFunction_GET_CODE(self->func) == self->code)
        return 0;
    PyObject *binder = PyObject_CallMethodNoArgs((PyObject *)self, reset_name);
    if (!binder)
        return -1;
    Py_XSETREF(self->binder, binder);
    Py_XSETREF(self->code, Py_NewRef(PyFunction_GET_CODE(self->func)));
    return 0;
}

static PyObject *try_variants(Dispatcher *self, Arguments *args) {
    PyObject *variants = Py_NewRef(self->variants), *func = Py_NewRef(self->func), *result = Miss;
    for (Py_ssize_t i = 0; result == Miss && i < PyTuple_GET_SIZE(variants); i++)
        result = call_variant(PyTuple_GET_ITEM(variants, i), func, args, false);
    Py_DECREF(variants);
    Py_DECREF(func);
    return result;
}

static PyObject *dispatch_call(Dispatcher *self, Arguments *args) {
    int trapped = self->honors_errstate ? float_errors_are_trapped() : 0;
    if (trapped < 0)
        return NULL;
    PyObject *result = trapped ? Miss : try_variants(self, args);
    if (!result && PyErr_ExceptionMatches(rerun_request_type)) {
        PyObject *request = PyErr_GetRaisedException();
        if (get_argument_tuple(args))
            result = PyObject_CallMethodObjArgs((PyObject *)self, rerun_name, args->tuple, request, NULL);
        Py_DECREF(request);
    }
    if (result != Miss)
        return result;
    return get_argument_tuple(args) ? PyObject_CallMethodOneArg((PyObject *)self, miss_name, args->tuple) : NULL;
}

static PyObject *dispatcher_run(Dispatcher *self, PyObject *tuple) {
    if (!PyTuple_Check(tuple))
        return PyErr_Format(PyExc_TypeError, "expected a tuple with one value for each parameter");
    Arguments args = view_tuple(tuple);
    return refresh_binder(self) < 0 ? NULL : dispatch_call(self, &args);
}

static PyObject *dispatcher_call(PyObject *callable, PyObject *const *items, size_t flagged_count, PyObject *keywords) {
    Dispatcher *self = (Dispatcher *)callable;
    Arguments args = {items, PyVectorcall_NARGS(flagged_count)};
    if (refresh_binder(self) < 0)
        return NULL;
    if (count_omitted(self, args.count, keywords) != 0) {
        PyObject *bound = bind_arguments(self, items, args.count, keywords);
        if (!bound)
            return NULL;
        args = view_tuple(bound);
    }
    PyObject *result = dispatch_call(self, &args);
    Py_XDECREF(args.tuple);
    return result;
}

static PyObject *dispatcher_bind(Dispatcher *self, PyObject *const *items, Py_ssize_t count, PyObject *keywords) {
    return refresh_binder(self) < 0 ? NULL : bind_arguments(self, items, count, keywords);
}

static PyObject *dispatcher_refresh(Dispatcher *self, PyObject *unused) {
    return refresh_binder(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *get_variants(Dispatcher *self, void *unused) { return Py_NewRef(self->variants); }

static int set_variants(Dispatcher *self, PyObject *variants, void *unused) {
    bool is_valid = variants && PyTuple_Check(variants);
    for (Py_ssize_t i = 0; is_valid && i < PyTuple_GET_SIZE(variants); i++)
        is_valid = Py_IS_TYPE(PyTuple_GET_ITEM(variants, i), &VariantType);
    if (!is_valid)
        return PyErr_SetString(PyExc_TypeError, "expected a tuple of Variant objects"), -1;
    Py_SETREF(self->variants, Py_NewRef(variants));
    return 0;
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = dispatcher_call;
    self->variants = PyTuple_New(0);
    return (PyObject *)self;
}

static int dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg) {
    Py_VISIT(self->func);
    Py_VISIT(self->binder);
    Py_VISIT(self->variants);
    return 0;
}

static int dispatcher_clear(Dispatcher *self) {
    Py_CLEAR(self->func);
    Py_CLEAR(self->code);
    Py_CLEAR(self->binder);
    Py_SETREF(self->variants, PyTuple_New(0));
    return 0;
}

static void dispatcher_dealloc(Dispatcher *self) {
    PyObject_GC_UnTrack(self);
    dispatcher_clear(self);
    Py_DECREF(self->variants);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef dispatcher_methods[] = {
    {"_bind_arguments", (PyCFunction)(void (*)(void))dispatcher_bind, METH_FASTCALL | METH_KEYWORDS},
    {"dispatch_call", (PyCFunction)dispatcher_run, METH_O},
    {"_refresh_binder", (PyCFunction)dispatcher_refresh, METH_NOARGS},
    {0},
};

static PyMemberDef dispatcher_members[] = {
    {"py_func", T_OBJECT_EX, offsetof(Dispatcher, func), 0, "The function as written."},
    {"_honors_errstate", T_BOOL, offsetof(Dispatcher, honors_errstate)},
    {0},
};

static PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "polyopt._dispatch.Dispatcher",
    .tp_doc = "Subclasses define _reset_variants(), which returns the binder, _handle_miss(args) and "
              "_rerun_interpreted(args, request).",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = dispatcher_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_traverse = (traverseproc)dispatcher_traverse,
    .tp_clear = (inquiry)dispatcher_clear,
    .tp_dealloc = (destructor)dispatcher_dealloc,
    .tp_members = dispatcher_members,
    .tp_getset = (PyGetSetDef[]){{"_variants", (getter)get_variants, (setter)set_variants}, {0}},
    .tp_methods = dispatcher_methods,
};

static PyObject *may_overlap(PyObject *module, PyObject *args) {
    PyArrayObject *a, *b = NULL;
    if (!PyArg_ParseTuple(args, "O!|O!", &PyArray_Type, &a, &PyArray_Type, &b))
        return NULL;
    return PyBool_FromLong(b ? may_arrays_overlap(a, b) : may_overlap_itself(a));
}

static PyObject *get_layout_class(PyObject *module, PyObject *args) {
    PyArrayObject *array;
    return PyArg_ParseTuple(args, "O!", &PyArray_Type, &array) ? PyLong_FromLong(classify_layout(array)) : NULL;
}

static PyObject *are_float_errors_trapped(PyObject *module, PyObject *unused) {
    int trapped = float_errors_are_trapped();
    return trapped < 0 ? NULL : PyBool_FromLong(trapped);
}

static PyMethodDef functions[] = {
    {"are_float_errors_trapped", are_float_errors_trapped, METH_NOARGS, "The call path's test of the error state."},
    {"classify_layout", get_layout_class, METH_VARARGS,
        "Return an integer that encodes an array's alignment and unit-stride axis."},
    {"may_overlap", may_overlap, METH_VARARGS, "The call path's test for two arrays, or for one array and itself."},
    {"replace_signal_handler", replace_signal_handler, METH_VARARGS, "Set a Python handler, and keep the C handler."},
    {"get_heap_usage", get_heap_usage, METH_NOARGS, "The number of blocks in use, and the idle bytes in the pool."},
    {"trim_heap", trim_heap, METH_NOARGS, "Release the pool's idle memory."},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "polyopt._dispatch", NULL, -1, functions};

PyMODINIT_FUNC PyInit__dispatch(void) {
    import_array();
    init_signals();
    init_name_caches();
    PyObject *module = PyModule_Create(&definition);
    miss_name = PyUnicode_InternFromString("_handle_miss");
    reset_name = PyUnicode_InternFromString("_reset_variants");
    rerun_name = PyUnicode_InternFromString("_rerun_interpreted");
    rerun_request_type = PyImport_ImportModuleAttrString("polyopt.errors", "RerunRequest");
    Miss = PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type);
    if (!module || !miss_name || !reset_name || !rerun_name || !rerun_request_type || !Miss ||
        init_heap() < 0 || init_inputs() < 0 || init_float_errors() < 0 ||
        PyModule_AddType(module, &DispatcherType) < 0 || PyModule_AddType(module, &VariantType) < 0)
        Py_CLEAR(module);
    return module;
}
