/* The kernels, built for each instruction set. The build itself targets the baseline CPU. */
#pragma once

#include "summarize.h"

typedef struct {
    const char *name;
    bool (*supported)(void);
    void (*summarize)(const Format *, const uint8_t *, size_t, const Request *, Scratch *, Counts *, double *);
    void (*decode)(const Format *, const uint8_t *, size_t, double *);
    void (*encode)(const Format *, const double *, size_t, bool, bool, uint8_t *);
    void (*rescale)(const Format *, uint8_t *, size_t, const double *, bool);
} Kernels;

#define BUILD(set, target, test)                                                                             \
    static bool set##_supported(void) { return test; }                                                       \
    target static void set##_summarize(const Format *format, const uint8_t *data, size_t count,              \
                                       const Request *request, Scratch *scratch, Counts *counts,             \
                                       double *sums) {                                                       \
        summarize(format, data, count, request, scratch, counts, sums);                                      \
    }                                                                                                        \
    target static void set##_decode(const Format *format, const uint8_t *data, size_t count, double *out) {  \
        decode(format, data, count, out);                                                                    \
    }                                                                                                        \
    target static void set##_encode(const Format *format, const double *values, size_t count, bool nearest,  \
                                    bool keep, uint8_t *data) {                                              \
        encode(format, values, count, nearest, keep, data);                                                  \
    }                                                                                                        \
    target static void set##_rescale(const Format *format, uint8_t *data, size_t count, const double *steps, \
                                     bool nearest) {                                                         \
        rescale(format, data, count, steps, nearest);                                                        \
    }                                                                                                        \
    static const Kernels set = {#set, set##_supported, set##_summarize, set##_decode, set##_encode, set##_rescale};

BUILD(baseline, , true) /* SSE2 on x86-64, NEON on aarch64 */

#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
BUILD(avx2, __attribute__((target("avx2"))), HAS("avx2"))
BUILD(avx512, __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))),
      HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
static const Kernels *const INSTRUCTION_SETS[] = {&avx512, &avx2, &baseline, NULL};
#else
static const Kernels *const INSTRUCTION_SETS[] = {&baseline, NULL};
#endif
