/* Sums of (|x| / scale)^p for F32, without a logarithm for each element.

   A float is c (1 + d), where c is the middle of the bin of floats with the same upper half, and |d| is at most about
   2^-8. So its power is c^p times a short series in d. The series are added up for each bin, and only the values of c
   that occur are raised to p. */
#pragma once

#include "powers.h"
#include "tally.h"

enum { LEAST_BINNED = 1 << 13 /* elements; for fewer, clearing the bins costs more than it saves */ };

/* For these orders, truncating the series and rounding it each change a norm by less than 1e-12. */
KERNEL bool suits_bins(double p) { return p >= 1.0 / 16 && p <= 8 && p != 1 && p != 2; }

/* Subnormals cannot be binned: their upper 16 bits do not hold their leading digits. */
KERNEL bool has_subnormals(const any_u32 *codes) {
    uint32_t smallest = UINT32_MAX; /* less 1, so that 0 wraps to the top */
#pragma GCC unroll 4
    for (size_t i = 0; i < BLOCK; i++) smallest = LESSER(smallest, (codes[i] & INT32_MAX) - 1);
    return smallest < bits_of_float(FLT_MIN) - 1;
}

/* 2^15 over the significand of c. This integer defines c, so truncating it costs no accuracy. */
KERNEL int32_t inverse_of(uint32_t code) { return 0x1p15f / float_of((code & 0x7F0000) | 0x3F808000); }

/* Each offset is exactly d, in units of 2^-38: the product is 1 + d, and the 1 overflows. */
KERNEL void split_codes(const any_u32 *restrict codes, size_t count, int32_t *restrict offsets,
                        uint32_t *restrict bins) {
#pragma GCC unroll 1
    for (size_t i = 0; i < count; i++) {
        offsets[i] = ((codes[i] & 0x7FFFFF) | 0x800000) * inverse_of(codes[i]);
        bins[i] = (codes[i] & INT32_MAX) >> 16;
    }
}

/* (1 + d)^p as an integer, in units of 2^-44, so that the totals are exact. */
KERNEL void series_of(const int32_t *restrict offsets, size_t count, const double *restrict b,
                      uint64_t *restrict terms) {
    const double rounder = ROUNDER * 0x1p-44;
#pragma GCC unroll 1
    for (size_t i = 0; i < count; i++) {
        double d = offsets[i];
        terms[i] = bits_of((((b[4] * d + b[3]) * d + b[2]) * d + b[1]) * d + (1 + rounder)) - bits_of(rounder);
    }
}

/* Bins a whole block. The three stages are pipelined, so that the CPU overlaps them. */
KERNEL void add_to_bins(const any_u32 *restrict codes, const double *restrict binomials, uint64_t *restrict totals) {
    enum { STEP = 8, TRAIL = 32 }; /* a step of 16 brings in 512-bit vectors, which are slower here */
    _Alignas(64) uint64_t terms[BLOCK];
    _Alignas(64) int32_t offsets[BLOCK];
    _Alignas(64) uint32_t bins[BLOCK];
    split_codes(codes, 2 * TRAIL, offsets, bins);
    series_of(offsets, TRAIL, binomials, terms);
    for (size_t at = 0; at < BLOCK - 2 * TRAIL; at += STEP) {
        split_codes(codes + at + 2 * TRAIL, STEP, offsets + at + 2 * TRAIL, bins + at + 2 * TRAIL);
        series_of(offsets + at + TRAIL, STEP, binomials, terms + at + TRAIL);
#pragma GCC unroll 8
        for (size_t i = 0; i < STEP; i++) totals[bins[at + i]] += terms[at + i];
    }
    series_of(offsets + BLOCK - TRAIL, TRAIL, binomials, terms + BLOCK - TRAIL);
    for (size_t i = BLOCK - 2 * TRAIL; i < BLOCK; i++) totals[bins[i]] += terms[i];
}

/* Adds a span of finite values, of which `scale` is the largest magnitude. */
KERNEL void add_binned_powers(const Format *format, const uint8_t *data, size_t count, double p, double scale,
                              Tally *tally, GridSum *sum) {
    const size_t bins = (bits_of_float(scale) >> 16 | (LANES - 1)) + 1;
    const bool subnormals_count = p * (ilogb(scale) - ilogb(FLT_MIN)) < 68; /* or they are below the grid of add_terms */
    double binomials[6] = {1}, values[BLOCK];
    for (int k = 1; k <= 5; k++) binomials[k] = binomials[k - 1] * (p - (k - 1)) / k * 0x1p-38;
    /* Chebyshev's nearest cubic stands in for the fifth power, with a sixteenth of the error of leaving it out. */
    binomials[3] += binomials[5] * 0x1p60 * 5 / 4, binomials[1] -= binomials[5] * 0x1p120 * 5 / 16;
    memset(tally->totals, 0, bins * sizeof *tally->totals);
    for (size_t at = 0; at < count; at += BLOCK) {
        const any_u32 *codes = (const any_u32 *)data + at;
        size_t size = LESSER(count - at, BLOCK);
        if (size < BLOCK || (subnormals_count && has_subnormals(codes)))
            add_powers(values, NULL, decode_block(format, data, at, size, values), p, scale, sum);
        else if (codes[0] || !are_zeros(codes, BLOCK * sizeof *codes))
            add_to_bins(codes, binomials, tally->totals);
    }
    /* The last c may exceed the scale, which add_powers forbids. So each c is reduced, and its weight raised. */
    const double shrink = exp2_of(-1.0 / 64), unit = 0x1p-44 / exp2_of(-p / 64);
    for (size_t first = 0; first < bins; first += LANES) {
        if (are_zeros(tally->totals + first, LANES * sizeof *tally->totals)) continue;
        double weights[LANES];
        for (size_t i = 0; i < LANES; i++) {
            uint32_t code = (first + i) << 16;
            values[i] = shrink * 0x1p15 * float_of(code & 0x7F800000) / inverse_of(code);
            weights[i] = (int64_t)tally->totals[first + i] * unit;
        }
        add_powers(values, weights, LANES, p, scale, sum);
    }
}
