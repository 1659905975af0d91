/* The binding of describe.h. */
#pragma once

#include "call.h"

static PyObject *distribution_fields(const Distribution *found) {
    int first = 0, stop = FIELDS;
    while (stop && !found->fields[stop - 1]) stop--;
    while (first < stop && !found->fields[first]) first++;
    double counts[FIELDS];
    for (int field = first; field < stop; field++) counts[field] = found->fields[field];
    PyObject *above = PyTuple_New(LIMITS);
    for (int k = 0; above && k < LIMITS; k++) {
        PyObject *count = PyLong_FromLongLong(found->above[k]);
        if (!count || PyTuple_SetItem(above, k, count) < 0) Py_CLEAR(above);
    }
    return Py_BuildValue("ddddLNiy#", found->mean, found->squares, found->least, found->greatest,
                         (long long)found->negative, above, first, (const char *)(counts + first),
                         (Py_ssize_t)((stop - first) * sizeof *counts));
}

typedef struct {
    Sample sample;
    Rows rows;
    Distribution found;
} Described;

/* Returns false, with a Python error set, unless the spans fill the data and their rows fill the norms. */
static bool read_described(const Call *call, PyObject *list, const Py_buffer *norms, Described *spans) {
    size_t nbytes = 0, reached = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        Py_ssize_t count, column, width;
        int all_finite;
        if (!PyArg_Parse(PyList_GetItem(list, i), "(npnn)", &count, &all_finite, &column, &width)) return false;
        if (count < 0 || count > SPAN || column < 0 || width < 0 || (width && column >= width) ||
            bytes_of(&call->format, count) > call->data.len - nbytes)
            return mismatch();
        spans[i].sample = (Sample){&call->format, (const uint8_t *)call->data.buf + nbytes, NULL, count, all_finite};
        spans[i].rows = (Rows){column, width};
        nbytes += bytes_of(&call->format, count);
        reached += rows_reached(spans[i].rows, count);
    }
    return (nbytes == (size_t)call->data.len && holds_doubles(norms, reached)) || mismatch();
}

static PyObject *py_describe(PyObject *Py_UNUSED(module), PyObject *args) {
    Call call;
    Survey survey;
    Py_buffer norms;
    PyObject *span_list, *limit_tuple, *result = NULL;
    if (!PyArg_ParseTuple(args, "O&O&y*dO!O!w*", CALL_ARGUMENTS(call), &survey.loss_scale, &PyTuple_Type,
                          &limit_tuple, &PyList_Type, &span_list, &norms))
        return NULL;
    size_t count = PyList_Size(span_list);
    Described *spans = malloc((count + 1) * sizeof *spans);
    Tally *tally = malloc(sizeof *tally);
    if (!spans || !tally) PyErr_NoMemory();
    if (PyTuple_Size(limit_tuple) != LIMITS) mismatch();
    for (int k = 0; k < LIMITS && !PyErr_Occurred(); k++)
        survey.limits[k] = PyFloat_AsDouble(PyTuple_GetItem(limit_tuple, k));
    if (PyErr_Occurred() || !read_described(&call, span_list, &norms, spans)) goto done;

    Py_BEGIN_ALLOW_THREADS;
    double *next_norms = norms.buf;
    for (Described *span = spans; span < spans + count; span++) {
        call.kernels->describe(&span->sample, &survey, tally, &span->found);
        size_t reached = rows_reached(span->rows, span->sample.count);
        if (!reached) continue;
        call.kernels->row_norms(&span->sample, span->rows, survey.loss_scale, next_norms);
        next_norms += reached;
    }
    Py_END_ALLOW_THREADS;

    result = PyList_New(count);
    for (size_t i = 0; result && i < count; i++) {
        PyObject *fields = distribution_fields(&spans[i].found);
        if (!fields || PyList_SetItem(result, i, fields) < 0) Py_CLEAR(result);
    }
done:
    free(spans), free(tally);
    PyBuffer_Release(&call.data), PyBuffer_Release(&norms);
    return result;
}
