/* Argument parsing and checks that the Python bindings share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "dispatch.h"

/* The first arguments of every call: an instruction set, a format, and the stored bytes. */
typedef struct {
    const Kernels *kernels;
    Format format;
    Py_buffer data;
} Call;

static int to_kernels(PyObject *name, const Kernels **out) {
    for (const Kernels *const *set = INSTRUCTION_SETS; *set && PyUnicode_Check(name); set++)
        if (PyUnicode_CompareWithASCIIString(name, (*set)->name) == 0 && (*set)->supported()) {
            *out = *set;
            return 1;
        }
    PyErr_SetString(PyExc_ValueError, "not an instruction set of this CPU");
    return 0;
}

static int to_format(PyObject *packed, Format *out) {
    static const int bits[STORAGES] = {64, 32, 16, 16, 64, 8, 4, 16, 16, 32, 32, 64, 64};
    if (PyBytes_Check(packed) && PyBytes_Size(packed) == sizeof *out) {
        memcpy(out, PyBytes_AsString(packed), sizeof *out);
        if (out->storage >= 0 && out->storage < STORAGES && out->bits == bits[out->storage]) return 1;
    }
    PyErr_SetString(PyExc_ValueError, "not a packed format");
    return 0;
}

#define CALL_ARGUMENTS(call) to_kernels, &call.kernels, to_format, &call.format, &call.data

static size_t elements_in(const Call *call) { return (size_t)call->data.len * 8 / call->format.bits; }

static PyObject *mismatch(void) { return PyErr_Format(PyExc_ValueError, "the buffers do not match"); }

static bool holds_doubles(const Py_buffer *values, size_t count) {
    return (size_t)values->len == count * sizeof(double) && (!count || (uintptr_t)values->buf % sizeof(double) == 0);
}

static bool doubles_fit(const Call *call, const Py_buffer *values) { return holds_doubles(values, elements_in(call)); }

static PyObject *tuple_of_doubles(const double *values, size_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (size_t i = 0; tuple && i < count; i++) {
        PyObject *value = PyFloat_FromDouble(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

/* Parses the span lengths. Together they must fill the data; when reading a file, each must fit the buffer. */
static bool read_spans(const Call *call, PyObject *list, bool one_by_one, size_t *lengths) {
    size_t nbytes = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        lengths[i] = PyLong_AsSize_t(PyList_GetItem(list, i));
        if (lengths[i] > SPAN || bytes_of(&call->format, lengths[i]) > (size_t)call->data.len) return false;
        nbytes += bytes_of(&call->format, lengths[i]);
    }
    return one_by_one ? !call->data.readonly : nbytes == (size_t)call->data.len;
}
