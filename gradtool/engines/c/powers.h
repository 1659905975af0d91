/* Sums of (|x| / scale)^p. power_sums.py does the same operations in the same order, and so gets the same
   bits: change the two together. */
#pragma once

#include "codec.h"

typedef struct {
    double exponent, fraction;
} Log2;

/* log2 x in two parts, so that the difference of two logarithms loses nothing to their size. */
KERNEL Log2 log2_of(double x) {
    double lift = x < DBL_MIN ? 64 : 0;
    uint64_t bits = bits_of(x < DBL_MIN ? x * 0x1p64 : x);
    /* Split at sqrt(1/2), which leaves a mantissa m between 0.707 and 1.414. */
    uint64_t field = (bits + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD)) >> 52;
    double m = double_of(bits - ((field - 1023) << 52));
    /* ln m = 2 atanh s. With |s| < 0.172, nine terms of the series leave 1e-15. */
    double s = (m - 1) / (m + 1), z = s * s;
    double series = 1.0 / 17;
#pragma GCC unroll 8
    for (int odd = 15; odd > 0; odd -= 2) series = series * z + 1.0 / odd;
    double exponent = double_of(bits_of(ROUNDER) + field) - (ROUNDER + 1023) - lift;
    return (Log2){exponent, series * s * (2 / M_LN2)};
}

/* 2^t for t <= 0. Anything under 2^-100 is below the grid of add_terms anyway. */
KERNEL double exp2_of(double t) {
    static const double inverse_factorials[] = {1.0,       1.0,        1.0 / 2,     1.0 / 6,
                                                1.0 / 24,  1.0 / 120,  1.0 / 720,   1.0 / 5040,
                                                1.0 / 40320, 1.0 / 362880, 1.0 / 3628800};
    t = LESSER(GREATER(t, -100.0), 0.0);
    double rounded = t + ROUNDER, z = (t - (rounded - ROUNDER)) * M_LN2;
    double series = 1.0 / 39916800;
#pragma GCC unroll 11
    for (int k = 10; k >= 0; k--) series = series * z + inverse_factorials[k];
    return series * double_of((uint64_t)(bits_of(rounded) + 1023) << 52);
}

/* The scale: for p = 1 and 2 a power of two, which divides exactly; else the magnitude with the largest term. */
KERNEL double scale_for(double p, double largest, double smallest) {
    if (largest == 0) return 1;
    if (p == 1 || p == 2) return ldexp(1, ilogb(largest));
    return p > 0 ? largest : smallest;
}

typedef struct {
    double coarse, fine;
} GridSum;

/* Each term is split into a multiple of 2^-32 and a multiple of 2^-66. Up to SPAN of either add up without
   rounding, so the sum does not depend on their order. `count` is a multiple of LANES. */
KERNEL void add_terms(Storage storage, const void *restrict values, const double *restrict weights, size_t count,
                      double first_factor, double second_factor, bool squared, GridSum *sum) {
    const double coarse_rounder = ROUNDER * 0x1p-32, fine_rounder = ROUNDER * 0x1p-66;
    double coarse[LANES] = {0}, fine[LANES] = {0};
    for (size_t at = 0; at < count; at += LANES)
#pragma GCC unroll 4
        for (int lane = 0; lane < LANES; lane++) {
            size_t i = at + lane;
            double value = storage == F64 ? ((const double *)values)[i] : narrow_value(storage, values, i);
            double ratio = value * first_factor * second_factor;
            double term = squared ? ratio * ratio : fabs(ratio), weight = weights ? weights[i] : 1;
            double high = (term + coarse_rounder) - coarse_rounder;
            coarse[lane] += weight * high;
            fine[lane] += weight * ((term - high + fine_rounder) - fine_rounder);
        }
    sum->coarse += lane_total(coarse);
    sum->fine += lane_total(fine);
}

/* Adds (|x| / scale)^p, which is under 4, for at most BLOCK finite values. Zeros add nothing. */
KERNEL void add_powers(const double *restrict values, const double *restrict weights, size_t count, double p,
                       double scale, GridSum *sum) {
    if (p == 1 || p == 2) {
        /* In two steps, since the inverse of a subnormal scale is not a float64. */
        double first = scale < DBL_MIN ? 0x1p64 : 1, second = 1 / (scale * first);
        if (p == 2)
            add_terms(F64, values, weights, count, first, second, true, sum);
        else
            add_terms(F64, values, weights, count, first, second, false, sum);
        return;
    }
    /* Two loops: one long chain of dependent operations would leave the CPU waiting. */
    double terms[BLOCK];
    Log2 base = log2_of(scale);
    for (size_t i = 0; i < count; i++) {
        Log2 entry = log2_of(fabs(values[i]));
        double t = ((entry.exponent - base.exponent) + (entry.fraction - base.fraction)) * p;
        terms[i] = values[i] != 0 ? t : -100;
    }
    for (size_t i = 0; i < count; i++) terms[i] = exp2_of(terms[i]);
    add_terms(F64, terms, weights, count, 1, 1, false, sum);
}
