/* The bindings for live tensors. They take many spans by address, and divide them among threads. */
#pragma once

#include "call.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MOST_THREADS = 64, COUNT_COLUMNS = 6 };

typedef struct {
    int64_t address, count;
} Span;

typedef struct {
    Call call; /* call.data holds the Spans */
    atomic_size_t taken, done;
    Request request; /* this field and the next are for summarize */
    double *rows;
    double steps[4], bounds[2]; /* for rescale and for clamp */
} Job;

static size_t spans_in(const Job *job) { return job->call.data.len / sizeof(Span); }

static bool spans_are_valid(const Job *job) {
    const Span *spans = job->call.data.buf;
    if (job->call.data.len % sizeof(Span) || (uintptr_t)spans % sizeof(int64_t)) return false;
    for (size_t i = 0; i < spans_in(job); i++)
        if (!spans[i].address || spans[i].count < 0 || spans[i].count > SPAN) return false;
    return true;
}

static void *summarize_spans(void *argument) {
    Job *job = argument;
    const Span *spans = job->call.data.buf;
    Scratch *scratch = malloc(sizeof *scratch + job->request.order_count * sizeof(GridSum));
    for (size_t i; scratch && (i = job->taken++) < spans_in(job); job->done++) {
        double *row = job->rows + i * (COUNT_COLUMNS + 2 * job->request.order_count);
        Counts counts;
        job->call.kernels->summarize(&job->call.format, (const uint8_t *)(uintptr_t)spans[i].address, spans[i].count,
                                     &job->request, scratch, &counts, row + COUNT_COLUMNS);
        double first[] = {spans[i].count, counts.nan, counts.posinf, counts.neginf, counts.zeros, counts.largest};
        memcpy(row, first, sizeof first);
    }
    free(scratch);
    return NULL;
}

static void *rescale_spans(void *argument) {
    Job *job = argument;
    const Span *spans = job->call.data.buf;
    for (size_t i; (i = job->taken++) < spans_in(job); job->done++) {
        const Span *span = &spans[spans_in(job) - 1 - i]; /* backwards: the last measured are still in the cache */
        job->call.kernels->rescale(&job->call.format, (uint8_t *)(uintptr_t)span->address, span->count, job->steps,
                                   false);
    }
    return NULL;
}

static void *clamp_spans(void *argument) {
    Job *job = argument;
    const Span *spans = job->call.data.buf;
    for (size_t i; (i = job->taken++) < spans_in(job); job->done++)
        job->call.kernels->clamp(&job->call.format, (uint8_t *)(uintptr_t)spans[i].address, spans[i].count, job->bounds);
    return NULL;
}

/* Starts new threads for each call. That costs microseconds, and leaves no pool for a fork to break. */
static PyObject *run_job(Job *job, void *(*work)(void *), int threads) {
    if (!spans_are_valid(job)) return mismatch();
    Py_BEGIN_ALLOW_THREADS;
    pthread_t helpers[MOST_THREADS];
    int started = 0;
    while (started < LESSER(threads, MOST_THREADS) - 1 && !pthread_create(&helpers[started], NULL, work, job))
        started++;
    work(job);
    while (started) pthread_join(helpers[--started], NULL);
    Py_END_ALLOW_THREADS;
    return job->done == spans_in(job) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *py_summarize_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    Job job = {0};
    Py_buffer orders, rows;
    int threads, portable;
    if (!PyArg_ParseTuple(args, "O&O&y*iy*pw*", CALL_ARGUMENTS(job.call), &threads, &orders, &portable, &rows))
        return NULL;
    job.request = (Request){orders.buf, orders.len / sizeof(double), portable};
    job.rows = rows.buf;
    size_t figures = spans_in(&job) * (COUNT_COLUMNS + 2 * job.request.order_count);
    bool fits = (size_t)rows.len == figures * sizeof(double) && (uintptr_t)rows.buf % sizeof(double) == 0 &&
                (!orders.len || (uintptr_t)orders.buf % sizeof(double) == 0);
    PyObject *result = fits ? run_job(&job, summarize_spans, threads) : mismatch();
    PyBuffer_Release(&job.call.data), PyBuffer_Release(&orders), PyBuffer_Release(&rows);
    return result;
}

static PyObject *py_rescale_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    Job job = {0};
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&y*i(dddd)", CALL_ARGUMENTS(job.call), &threads, job.steps, job.steps + 1,
                          job.steps + 2, job.steps + 3))
        return NULL;
    PyObject *result = run_job(&job, rescale_spans, threads);
    PyBuffer_Release(&job.call.data);
    return result;
}

static PyObject *py_clamp_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    Job job = {0};
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&y*i(dd)", CALL_ARGUMENTS(job.call), &threads, job.bounds, job.bounds + 1))
        return NULL;
    PyObject *result = job.call.format.storage <= BF16 ? run_job(&job, clamp_spans, threads) : mismatch();
    PyBuffer_Release(&job.call.data);
    return result;
}
