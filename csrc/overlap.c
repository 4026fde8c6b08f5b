/* A conservative test of whether arrays share memory: a false positive only costs speed. */
#include "dispatch.h"

typedef struct {
    npy_intp low, length;
} Span;

static npy_intp get_absolute_stride(PyArrayObject *a, int axis) {
    return PyArray_DIM(a, axis) > 1 ? Py_ABS(PyArray_STRIDE(a, axis)) : 0;
}

/* Return the byte range of `a`, ignoring axes whose stride is a multiple of a nonzero `period`. */
static ALWAYS_INLINE Span get_span(PyArrayObject *a, npy_intp period) {
    Span s = {(npy_intp)PyArray_DATA(a), PyArray_ITEMSIZE(a)};
    for (int axis = 0; axis < PyArray_NDIM(a); axis++) {
        if (PyArray_DIM(a, axis) == 0)
            return (Span){0, 0};
        if (period && PyArray_STRIDE(a, axis) % period == 0)
            continue;
        npy_intp extent_bytes = PyArray_STRIDE(a, axis) * (PyArray_DIM(a, axis) - 1);
        s.low += Py_MIN(extent_bytes, 0);
        s.length += Py_ABS(extent_bytes);
    }
    return s;
}

/* Interleaved arrays, such as two column blocks of a matrix, are disjoint modulo one of the strides. */
static bool are_interleaved(PyArrayObject *a, PyArrayObject *b) {
    for (int axis = 0; axis < PyArray_NDIM(a); axis++) {
        npy_intp period = get_absolute_stride(a, axis);
        if (!period)
            continue;
        Span s = get_span(a, period), t = get_span(b, period);
        npy_intp distance = ((t.low - s.low) % period + period) % period;
        if (s.length <= distance && distance + t.length <= period)
            return true;
    }
    return false;
}

bool may_arrays_overlap(PyArrayObject *a, PyArrayObject *b) {
    Span s = get_span(a, 0), t = get_span(b, 0);
    if (!s.length || !t.length || s.low + s.length <= t.low || t.low + t.length <= s.low)
        return false;
    return !are_interleaved(a, b) && !are_interleaved(b, a);
}

/* Elements are disjoint if each stride is at least the extent in bytes of the axes with smaller strides. */
bool may_overlap_itself(PyArrayObject *a) {
    if (PyArray_FLAGS(a) & (NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS))
        return false;
    for (int axis = 0; axis < PyArray_NDIM(a); axis++) {
        npy_intp extent_bytes = PyArray_ITEMSIZE(a);
        for (int other = 0; other < PyArray_NDIM(a); other++)
            if (other != axis && get_absolute_stride(a, other) <= get_absolute_stride(a, axis))
                extent_bytes += get_absolute_stride(a, other) * (PyArray_DIM(a, other) - 1);
        if (PyArray_DIM(a, axis) > 1 && get_absolute_stride(a, axis) < extent_bytes)
            return true;
    }
    return false;
}
