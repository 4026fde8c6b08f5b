/* Convert the result words of a variant to the Python object that its `Return` describes. */
#include "dispatch.h"

/* The values of ResultKind in runtime/variant_metadata.py. */
enum { PYTHON, NUMPY, ARRAY, ARGUMENT, AGAIN, CONSTANT, TUPLE, LIST };

/* An array that has been built. The references are borrowed from the object being built. */
typedef struct {
    void *owner;
    PyObject *array, *base;
} BuiltArray;

typedef struct {
    const po_word *next_word;
    PyObject *const *parameters;
    BuiltArray *arrays;
    Py_ssize_t array_count;
    bool has_failed; /* the traversal continues after a failure, to release the remaining blocks */
} Builder;

/* The ints of a descriptor are enumerators, flags, ranks and indices, which are all compact. */
static inline long get_integer_item(PyObject *form, Py_ssize_t index) {
    return PyUnstable_Long_CompactValue((PyLongObject *)PyTuple_GET_ITEM(form, index));
}

static PyObject *build_scalar(Builder *builder, PyArray_Descr *dtype, bool is_python_scalar) {
    const po_word *word = builder->next_word;
    bool is_complex = dtype->kind == 'c';
    builder->next_word += is_complex ? 2 : 1;
    if (builder->has_failed)
        return NULL;
    if (is_python_scalar) {
        if (is_complex)
            return PyComplex_FromDoubles(word[0].f64, word[1].f64);
        if (dtype->kind == 'f')
            return PyFloat_FromDouble(word->f64);
        return dtype->kind == 'b' ? PyBool_FromLong(word->u8) : PyLong_FromLongLong(word->i64);
    }
    if (dtype->type_num == NPY_COMPLEX64)
        return PyArray_Scalar((float[]){word[0].f32, word[1].f32}, dtype, NULL);
    return PyArray_Scalar((void *)word, dtype, NULL);
}

static PyObject *wrap_memory(PyArray_Descr *dtype, int rank, npy_intp *shape, npy_intp *strides, void *data,
                             int flags) {
    Py_INCREF(dtype);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, data, flags, NULL);
}

/* The array that keeps `owner` alive, which is `array` itself if that covers a new block.
 * Unless the result is NULL, it has consumed the variant's reference to the block. */
static PyObject *get_base_array(Builder *builder, void *owner, PyArrayObject *array) {
    if (!is_block(owner))
        return Py_NewRef(builder->parameters[(uintptr_t)owner / 2]);
    for (Py_ssize_t i = 0; i < builder->array_count; i++)
        if (builder->arrays[i].owner == owner) {
            release_block(owner);
            return Py_NewRef(builder->arrays[i].base);
        }
    npy_intp size = (npy_intp)get_block_size(owner) / PyArray_ITEMSIZE(array);
    bool covers_block = PyArray_DATA(array) == owner && PyArray_SIZE(array) == size && PyArray_ISCARRAY(array);
    PyObject *base =
        covers_block ? Py_NewRef(array) : wrap_memory(PyArray_DESCR(array), 1, &size, NULL, owner, NPY_ARRAY_WRITEABLE);
    if (base)
        transfer_block_to_array((PyArrayObject *)base);
    return base;
}

/* The words are the owner, the address, the extents and the strides. */
static PyObject *build_array(Builder *builder, PyArray_Descr *dtype, bool writable, int rank) {
    void *owner = builder->next_word[0].address, *data = builder->next_word[1].address;
    npy_intp *shape = (npy_intp *)(builder->next_word + 2);
    builder->next_word += 2 + 2 * rank;
    int flags = writable ? NPY_ARRAY_WRITEABLE : 0;
    PyObject *array = builder->has_failed ? NULL : wrap_memory(dtype, rank, shape, shape + rank, data, flags);
    PyObject *base = array ? get_base_array(builder, owner, (PyArrayObject *)array) : NULL;
    if (!base) {
        release_block(owner);
        Py_XDECREF(array);
        return NULL;
    }
    if (base == array) {
        Py_DECREF(base);
    } else {
        if (!is_block(owner) && !PyArray_ISWRITEABLE((PyArrayObject *)base))
            PyArray_CLEARFLAGS((PyArrayObject *)array, NPY_ARRAY_WRITEABLE);
        if (PyArray_SetBaseObject((PyArrayObject *)array, base) < 0)
            Py_CLEAR(array);
    }
    builder->arrays[builder->array_count++] = (BuiltArray){owner, array, base};
    return array;
}

static PyObject *build_object(Builder *builder, PyObject *form);

static PyObject *build_sequence(Builder *builder, PyObject *form, bool is_list) {
    Py_ssize_t length = PyTuple_GET_SIZE(form) - 1;
    PyObject *sequence = builder->has_failed ? NULL : is_list ? PyList_New(length) : PyTuple_New(length);
    builder->has_failed |= !sequence;
    for (Py_ssize_t i = 0; i < length; i++) {
        PyObject *item = build_object(builder, PyTuple_GET_ITEM(form, i + 1));
        builder->has_failed |= !item;
        if (item)
            PySequence_Fast_ITEMS(sequence)[i] = item;
    }
    if (builder->has_failed)
        Py_CLEAR(sequence);
    return sequence;
}

static PyObject *build_object(Builder *builder, PyObject *form) {
    long kind = get_integer_item(form, 0);
    if (kind == TUPLE || kind == LIST)
        return build_sequence(builder, form, kind == LIST);
    PyObject *operand = PyTuple_GET_ITEM(form, 1);
    if (kind == ARRAY)
        return build_array(builder, (PyArray_Descr *)operand, get_integer_item(form, 2), (int)get_integer_item(form,
            3));
    if (kind == PYTHON || kind == NUMPY)
        return build_scalar(builder, (PyArray_Descr *)operand, kind == PYTHON);
    if (builder->has_failed)
        return NULL;
    if (kind == ARGUMENT)
        return Py_NewRef(builder->parameters[get_integer_item(form, 1)]);
    return Py_NewRef(kind == AGAIN ? builder->arrays[get_integer_item(form, 1)].array : operand);
}

/* `exit_descriptor` is the number of arrays in a form, and that form. */
PyObject *build_result(PyObject *exit_descriptor, const po_word *words, PyObject *const *parameters) {
    BuiltArray arrays[get_integer_item(exit_descriptor, 0) + 1];
    Builder builder = {.next_word = words, .parameters = parameters, .arrays = arrays};
    return build_object(&builder, PyTuple_GET_ITEM(exit_descriptor, 1));
}
