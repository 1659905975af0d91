/* The binding of combine.h. */
#pragma once

#include "call.h"

enum { MOST_TERMS = 8 }; /* _MAX_TERMS in native.py */

static PyObject *py_combine(PyObject *Py_UNUSED(module), PyObject *args) {
    Call out, inputs[MOST_TERMS];
    Term terms[MOST_TERMS];
    Mix mix = {.terms = terms, .format = &out.format};
    PyObject *term_list, *span_list, *result = NULL;
    if (!PyArg_ParseTuple(args, "O&O&w*O!dO!", CALL_ARGUMENTS(out), &PyList_Type, &term_list, &mix.divisor,
                          &PyList_Type, &span_list))
        return NULL;
    size_t spans = PyList_Size(span_list), *lengths = calloc(spans + 1, sizeof *lengths);
    size_t wanted = PyList_Size(term_list);
    RoundedOff *lost = calloc(spans + 1, sizeof *lost);
    if (!lengths || !lost) {
        PyErr_NoMemory();
        goto done;
    }
    bool valid = wanted && wanted <= MOST_TERMS && read_spans(&out, span_list, false, lengths);
    while (valid && mix.term_count < wanted) {
        Call *input = &inputs[mix.term_count];
        double weight;
        if (!PyArg_Parse(PyList_GetItem(term_list, mix.term_count), "(O&y*d)", to_format, &input->format,
                         &input->data, &weight))
            goto done;
        terms[mix.term_count++] = (Term){&input->format, input->data.buf, weight};
        valid = elements_in(input) == elements_in(&out) && input->format.bits >= 8;
    }
    if (!valid || out.format.nan_code < 0) {
        mismatch();
        goto done;
    }

    Py_BEGIN_ALLOW_THREADS;
    mix.out = out.data.buf;
    for (size_t i = 0, start = 0; i < spans; start += lengths[i++])
        out.kernels->combine(&mix, start, start + lengths[i], &lost[i]);
    Py_END_ALLOW_THREADS;

    result = PyList_New(spans);
    for (size_t i = 0; result && i < spans; i++) {
        PyObject *fields = Py_BuildValue("LL", (long long)lost[i].overflowed, (long long)lost[i].underflowed);
        if (!fields || PyList_SetItem(result, i, fields) < 0) Py_CLEAR(result);
    }
done:
    free(lengths), free(lost);
    for (size_t k = 0; k < mix.term_count; k++) PyBuffer_Release(&inputs[k].data);
    PyBuffer_Release(&out.data);
    return result;
}
