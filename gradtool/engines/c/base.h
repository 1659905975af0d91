/* Definitions that all kernels share. The kernels are plain loops, compiled once per instruction set (dispatch.h). */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "safetensors data is little-endian"
#endif

#define KERNEL static inline __attribute__((always_inline))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

enum {
    LANES = 32,    /* running sums; fixed, so that every vector width adds in the same order */
    BLOCK = 1024,  /* values decoded at once: they stay in the L1 cache */
    SPAN = 1 << 18 /* as in summary.py */
};

/* Unaligned types, since a tensor can start at any offset in a file. */
#define UNALIGNED(name, type) typedef type name __attribute__((aligned(1), may_alias))
UNALIGNED(any_u16, uint16_t);
UNALIGNED(any_u32, uint32_t);
UNALIGNED(any_u64, uint64_t);
UNALIGNED(any_i16, int16_t);
UNALIGNED(any_i32, int32_t);
UNALIGNED(any_i64, int64_t);
UNALIGNED(any_f32, float);
UNALIGNED(any_f64, double);

#define REINTERPRET(name, to, from)        \
    KERNEL to name(from value) {           \
        to out;                            \
        memcpy(&out, &value, sizeof out);  \
        return out;                        \
    }
REINTERPRET(bits_of, int64_t, double)
REINTERPRET(bits_of_float, uint32_t, float)
REINTERPRET(double_of, double, uint64_t)
REINTERPRET(float_of, float, uint32_t)

/* Adding this to a smaller magnitude rounds it to an integer, which the sum's low bits then hold. */
#define ROUNDER 0x1.8p52

KERNEL double lane_total(const double *lanes) {
    double eighths[8];
    for (int i = 0; i < 8; i++) eighths[i] = (lanes[i] + lanes[i + 8]) + (lanes[i + 16] + lanes[i + 24]);
    return ((eighths[0] + eighths[4]) + (eighths[2] + eighths[6])) +
           ((eighths[1] + eighths[5]) + (eighths[3] + eighths[7]));
}

/* Pads a block to a multiple of LANES, and returns its new size. */
KERNEL size_t pad_with(double *values, size_t count, double filler) {
    size_t padded = (count + LANES - 1) / LANES * LANES;
    for (size_t i = count; i < padded; i++) values[i] = filler;
    return padded;
}

KERNEL size_t pad(double *values, size_t count) { return pad_with(values, count, 0); }

/* Runs the body for each element of a padded block, `row + lane`. The pragma unrolls the vectorised loop. */
#define IN_LANES(count)                             \
    for (size_t row = 0; row < count; row += LANES) \
        _Pragma("GCC unroll 4") for (size_t lane = 0; lane < LANES; lane++)

KERNEL bool is_finite(double value) { return fabs(value) <= DBL_MAX; }

/* In the order of STORAGE in native.py. */
typedef enum { F64, F32, F16, BF16, C64, TABLE8, TABLE4, I16, U16, I32, U32, I64, U64, STORAGES } Storage;

/* A dtype, as dtypes.py describes it. A code that the format lacks is -1. */
typedef struct {
    double table[256]; /* the value of each code, for the TABLE storages */
    int64_t storage, bits, mantissa_bits, min_exponent, max_code, inf_code, nan_code, is_signed;
} Format;

KERNEL size_t bytes_of(const Format *format, size_t count) { return (count * format->bits + 7) / 8; }
