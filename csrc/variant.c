/* One compiled variant: decide whether it matches a call, and if so run it without the GIL. */
#include "dispatch.h"

/* The values of PassingMode and OverlapMode in runtime/variant_metadata.py. */
enum { READ, WRITTEN, NUMBER, REAL, IMAGINARY };
enum { NEVER, ALWAYS, EITHER };

typedef struct {
    int input, passing;
} Parameter;

typedef struct {
    PyObject_HEAD
    PyObject *table, *fingerprint, *link; /* `table` owns what the inputs borrow */
    PyObject *delegate, *guard;           /* Python functions that replace `run` and `match` */
    PyObject *linked;                     /* what `link` returned; it keeps the code loaded */
    PyObject *exits;                      /* borrowed from `linked` */
    Input *inputs;
    Parameter *parameters;
    int input_count, parameter_count, argument_words, result_words, overlap, threads, priority;
    int (*match)(const po_word *arguments);
    int (*run)(po_call *call);
} Variant;

PyObject *Miss;

/* Store `value` in `word`. Return false for an int that needs more than 64 bits. */
static bool pass_number(po_word *word, PyObject *value, int passing) {
    int overflow = 0;
    if (PyFloat_Check(value)) {
        word->f64 = PyFloat_AS_DOUBLE(value);
    } else if (PyBool_Check(value)) {
        word->u8 = value == Py_True;
    } else if (PyLong_Check(value)) {
        word->i64 = PyLong_AsLongLongAndOverflow(value, &overflow);
    } else if (PyComplex_Check(value)) {
        word->f64 = passing == REAL ? PyComplex_RealAsDouble(value) : PyComplex_ImagAsDouble(value);
    } else if (passing == NUMBER) {
        PyArray_ScalarAsCtype(value, word);
    } else {
        float parts[2];
        PyArray_ScalarAsCtype(value, parts);
        word->f32 = passing == IMAGINARY ? parts[1] : parts[0];
    }
    return !overflow;
}

/* A complex array is passed as a real one with a last axis of 2. */
static po_word *pass_array(po_word *word, PyArrayObject *array) {
    int rank = PyArray_NDIM(array), real_rank = PyArray_ISCOMPLEX(array) ? rank + 1 : rank;
    po_word *shape = word + 1, *strides = shape + real_rank;
    word->address = PyArray_DATA(array);
    for (int axis = 0; axis < rank; axis++) {
        shape[axis].i64 = PyArray_DIM(array, axis);
        strides[axis].i64 = PyArray_STRIDE(array, axis);
    }
    if (real_rank > rank) {
        shape[rank].i64 = 2;
        strides[rank].i64 = PyArray_ITEMSIZE(array) / 2;
    }
    return strides + real_rank;
}

static bool has_overlapping_arguments(const Variant *self, PyObject *const *values) {
    for (int i = 0; i < self->parameter_count; i++) {
        if (self->parameters[i].passing != WRITTEN)
            continue;
        PyArrayObject *written = (PyArrayObject *)values[i];
        if (may_overlap_itself(written))
            return true;
        for (int j = 0; j < self->parameter_count; j++) {
            int passing = self->parameters[j].passing;
            if ((passing == READ || (passing == WRITTEN && j > i)) &&
                may_arrays_overlap(written, (PyArrayObject *)values[j]))
                return true;
        }
    }
    return false;
}

/* Load the code on first use. Return 0 if it has been evicted from the cache. */
static int link_code(Variant *self) {
    PyObject *linked = PyObject_CallNoArgs(self->link), *library, *exits;
    if (!linked)
        return -1;
    unsigned long long match, run;
    if (linked == Py_None || self->linked ||
        !PyArg_ParseTuple(linked, "OKKO!", &library, &match, &run, &PyTuple_Type, &exits)) {
        Py_DECREF(linked);
        return PyErr_Occurred() ? -1 : self->linked != NULL;
    }
    self->linked = linked;
    self->exits = exits;
    self->match = (int (*)(const po_word *))(uintptr_t)match;
    self->run = (int (*)(po_call *))(uintptr_t)run;
    return 1;
}

/* An exit is a form to build, or a function that raises the error from the bytes of the result words. */
static PyObject *handle_exit(const Variant *self, int exit_index, const po_word *results, PyObject *const *values) {
    PyObject *exit_descriptor = PyTuple_GET_ITEM(self->exits, exit_index);
    if (PyTuple_Check(exit_descriptor))
        return build_result(exit_descriptor, results, values);
    return PyObject_CallFunction(exit_descriptor, "y#", results, (Py_ssize_t)(self->result_words * sizeof *results));
}

static PyObject *run_without_gil(const Variant *self, const po_word *arguments, PyObject *const *values) {
    po_word results[self->result_words + 1];
    CallState call_state = {
        .call = {arguments, results, allocate_block, retain_block, release_block, poll_interrupt, join_threads,
                 zero_block_pages, self->threads},
        .thread = pthread_self(),
    };
    call_state.thread_state = PyEval_SaveThread();
    int exit_index = self->run(&call_state.call);
    PyEval_RestoreThread(call_state.thread_state);
    if (!call_state.has_raised)
        return handle_exit(self, exit_index, results, values);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(handle_exit(self, exit_index, results, values));
    PyErr_Restore(type, error, traceback);
    return NULL;
}

static PyObject *call_code(Variant *self, PyObject *const *input_values, bool is_dry_run) {
    po_word arguments[self->argument_words + 1], *word = arguments;
    PyObject *values[self->parameter_count + 1];
    for (int i = 0; i < self->parameter_count; i++) {
        int passing = self->parameters[i].passing;
        values[i] = input_values[self->parameters[i].input];
        if (passing <= WRITTEN)
            word = pass_array(word, (PyArrayObject *)values[i]);
        else if (!pass_number(word++, values[i], passing))
            return Miss;
    }
    if (self->overlap != EITHER && has_overlapping_arguments(self, values) != (self->overlap == ALWAYS))
        return Miss;
    int linked = self->linked ? 1 : link_code(self);
    if (linked < 0)
        return NULL;
    if (!linked || !self->match(arguments))
        return Miss;
    return is_dry_run ? Py_NewRef(Py_True) : run_without_gil(self, arguments, values);
}

static PyObject *call_delegate(Variant *self, PyObject *func, Arguments *arguments, bool is_dry_run) {
    PyObject *args = get_argument_tuple(arguments);
    if (!args)
        return NULL;
    PyObject *guard_result =
        self->guard ? PyObject_CallFunctionObjArgs(self->guard, func, args, NULL) : Py_NewRef(Py_True);
    int accepted = guard_result ? PyObject_IsTrue(guard_result) : -1;
    Py_XDECREF(guard_result);
    if (accepted <= 0)
        return accepted ? NULL : Miss;
    return is_dry_run ? Py_NewRef(Py_True) : PyObject_CallFunctionObjArgs(self->delegate, func, args, NULL);
}

PyObject *call_variant(PyObject *variant, PyObject *func, Arguments *args, bool is_dry_run) {
    Variant *self = (Variant *)variant;
    PyObject *input_values[self->input_count + 1];
    int matches = match_inputs(self->inputs, self->input_count, input_values, func, args, self->fingerprint);
    if (matches <= 0)
        return matches ? NULL : Miss;
    PyObject *result =
        self->delegate ? call_delegate(self, func, args, is_dry_run) : call_code(self, input_values, is_dry_run);
    for (Py_ssize_t index = self->input_count - 1; index >= 0; index--)
        Py_XDECREF(input_values[index]);
    return result;
}

static PyObject *call_from_python(PyObject *self, PyObject *pair, bool is_dry_run) {
    PyObject *func, *args;
    if (!PyArg_ParseTuple(pair, "OO!", &func, &PyTuple_Type, &args))
        return NULL;
    Arguments arguments = view_tuple(args);
    return call_variant(self, func, &arguments, is_dry_run);
}

static PyObject *variant_can_run(PyObject *self, PyObject *pair) {
    PyObject *result = call_from_python(self, pair, true);
    return result == Miss ? Py_NewRef(Py_False) : result;
}

static PyObject *variant_run(PyObject *self, PyObject *pair) {
    PyObject *result = call_from_python(self, pair, false);
    if (result == Miss)
        return PyErr_Format(PyExc_RuntimeError, "an input of %R changed during the call", PyTuple_GET_ITEM(pair, 0));
    return result;
}

static int parse_tables(Variant *self, PyObject *parameters) {
    int inputs = (int)PyTuple_GET_SIZE(self->table);
    self->parameter_count = parameters ? (int)PyTuple_GET_SIZE(parameters) : 0;
    self->inputs = PyMem_Calloc(inputs + 1, sizeof(Input));
    self->parameters = PyMem_Calloc(self->parameter_count + 1, sizeof(Parameter));
    if (!self->inputs || !self->parameters)
        return PyErr_NoMemory(), -1;
    self->input_count = inputs;
    for (int i = 0; i < inputs; i++)
        if (parse_input(self->inputs, i, PyTuple_GET_ITEM(self->table, i)) < 0)
            return -1;
    for (int i = 0; i < self->parameter_count; i++) {
        Parameter *parameter = self->parameters + i;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(parameters, i), "ii", &parameter->input, &parameter->passing))
            return -1;
        self->inputs[parameter->input].is_used = true;
        self->argument_words += parameter->passing <= WRITTEN ? 1 + 2 * (self->inputs[parameter->input].length + 1) : 1;
    }
    return 0;
}

static PyObject *variant_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"inputs",     "fingerprint",  "priority", "delegate", "guard", "link",
                            "parameters", "result_words", "overlap",  "threads",  NULL};
    PyObject *table, *fingerprint, *delegate = NULL, *guard = NULL, *link = NULL, *parameters = NULL;
    int priority, result_words = 0, overlap = NEVER, threads = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!Oi|$OOOO!iii", names, &PyTuple_Type, &table, &fingerprint,
                                     &priority, &delegate, &guard, &link, &PyTuple_Type, &parameters, &result_words,
                                     &overlap, &threads))
        return NULL;
    if (!delegate == !link)
        return PyErr_Format(PyExc_TypeError, "a Variant needs either delegate or link");
    Variant *self = (Variant *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->table = Py_NewRef(table);
    self->fingerprint = Py_NewRef(fingerprint);
    self->delegate = Py_XNewRef(delegate);
    self->guard = guard == Py_None ? NULL : Py_XNewRef(guard);
    self->priority = priority;
    self->link = Py_XNewRef(link);
    self->result_words = result_words;
    self->overlap = overlap;
    self->threads = threads;
    if (parse_tables(self, parameters) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int variant_traverse(Variant *self, visitproc visit, void *arg) {
    Py_VISIT(self->delegate);
    Py_VISIT(self->guard);
    Py_VISIT(self->link);
    for (int i = 0; i < self->input_count; i++)
        Py_VISIT(self->inputs[i].cached_object);
    return 0;
}

static void variant_dealloc(Variant *self) {
    PyObject_GC_UnTrack(self);
    for (int i = 0; i < self->input_count; i++)
        Py_XDECREF(self->inputs[i].cached_object);
    PyMem_Free(self->inputs);
    PyMem_Free(self->parameters);
    Py_XDECREF(self->table);
    Py_XDECREF(self->fingerprint);
    Py_XDECREF(self->delegate);
    Py_XDECREF(self->guard);
    Py_XDECREF(self->link);
    Py_XDECREF(self->linked);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject VariantType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "polyopt._dispatch.Variant",
    .tp_doc = "Code for the calls whose inputs are as its table expects.",
    .tp_basicsize = sizeof(Variant),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = variant_new,
    .tp_methods = (PyMethodDef[]){{"can_run", variant_can_run, METH_VARARGS},
                                  {"run_call", variant_run, METH_VARARGS},
                                  {0}},
    .tp_members = (PyMemberDef[]){{"priority", T_INT, offsetof(Variant, priority), READONLY}, {0}},
    .tp_traverse = (traverseproc)variant_traverse,
    .tp_dealloc = (destructor)variant_dealloc,
};
