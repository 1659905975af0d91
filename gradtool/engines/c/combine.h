/* Weighted sums of real values, added in float64 in the order given, and rounded once, to nearest. */
#pragma once

#include "codec.h"

typedef struct {
    const Format *format;
    const uint8_t *data;
    double weight;
} Term;

typedef struct {
    const Term *terms;
    size_t term_count;
    double divisor;
    const Format *format; /* of the result; must have a NaN code */
    uint8_t *out;
} Mix;

typedef struct {
    int64_t overflowed, underflowed;
} RoundedOff;

KERNEL void add_term(const Term *term, bool is_first, size_t at, size_t count, double *restrict totals) {
    const uint8_t *restrict data = term->data + bytes_of(term->format, at);
    const double weight = term->weight;
#define ADD(value)                                                          \
    if (is_first)                                                           \
        for (size_t i = 0; i < count; i++) totals[i] = (value) * weight;    \
    else                                                                    \
        for (size_t i = 0; i < count; i++) totals[i] += (value) * weight;
    if (term->format->storage == F32) {
        ADD(narrow_value(F32, data, i))
    } else if (term->format->storage == BF16) {
        ADD(narrow_value(BF16, data, i))
    } else {
        double values[BLOCK];
        decode(term->format, data, count, values);
        ADD(values[i])
    }
#undef ADD
}

/* The fast path for F32, F16 and BF16. Returns false, with invalid output, if a total overflows or is not finite. */
KERNEL bool store_narrow(Storage storage, const double *restrict totals, size_t count, uint8_t *restrict out,
                         RoundedOff *lost) {
    /* Rounds by adding and subtracting a number whose float64 spacing equals the format's spacing. */
    const double lift = storage == F16 ? ROUNDER * 0x1p-10 : ROUNDER * 0x1p-7;
    const double smallest_normal = storage == F16 ? 0x1p-14 : FLT_MIN;
    float rounded[BLOCK];
    for (size_t i = 0; i < count; i++) {
        double power = double_of(bits_of(totals[i]) & bits_of(INFINITY));
        double rounder = GREATER(power, smallest_normal) * lift;
        rounded[i] = storage == F32 ? totals[i] : copysign(totals[i] + rounder - rounder, totals[i]);
    }
    int32_t top = 0, bottom = INT32_MAX;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of_float(rounded[i]);
        top = GREATER(top, (int32_t)(bits & INT32_MAX));
        bottom = LESSER(bottom, (int32_t)(bits & INT32_MAX));
        if (storage == F32)
            ((any_u32 *)out)[i] = bits;
        else if (storage == F16)
            ((any_u16 *)out)[i] = (bits >> 16 & 0x8000) | truncated_half(fabsf(rounded[i]));
        else
            ((any_u16 *)out)[i] = bits >> 16;
    }
    if (!(float_of(top) <= (storage == F16 ? 65504 : FLT_MAX))) return false;
    int64_t underflowed = 0;
    if (!bottom)
        for (size_t i = 0; i < count; i++) underflowed += ((double)rounded[i] == 0) & (totals[i] != 0);
    lost->underflowed += underflowed;
    return true;
}

/* The general path, for any format and totals. Overwrites the totals. */
KERNEL void store_any(const Mix *mix, double *totals, size_t at, size_t count, uint8_t *out, RoundedOff *lost) {
    double stored[BLOCK];
    /* Which operand's NaN a sum keeps depends on the CPU and the compiler. */
    for (size_t i = 0; i < count; i++) totals[i] = totals[i] == totals[i] ? totals[i] : NAN;
    encode_block(mix->format, totals, count, true, false, out);
    decode(mix->format, out, count, stored);
    int64_t underflowed = 0, overflowed = 0;
    for (size_t i = 0; i < count; i++) {
        underflowed += (stored[i] == 0) & (totals[i] != 0);
        overflowed += !is_finite(stored[i]);
    }
    /* An entry with a NaN or Inf input does not count as an overflow. */
    for (const Term *term = mix->terms; overflowed && term < mix->terms + mix->term_count; term++) {
        decode_block(term->format, term->data, at, count, totals);
        overflowed = 0;
        for (size_t i = 0; i < count; i++) {
            stored[i] = is_finite(totals[i]) ? stored[i] : 0;
            overflowed += !is_finite(stored[i]);
        }
    }
    lost->underflowed += underflowed, lost->overflowed += overflowed;
}

/* Combines the elements from `start` to `stop`. The output must not overlap a term. */
KERNEL void combine(const Mix *mix, size_t start, size_t stop, RoundedOff *lost) {
    _Alignas(64) double totals[BLOCK];
    for (size_t at = start; at < stop; at += BLOCK) {
        size_t size = LESSER(stop - at, BLOCK);
        uint8_t *out = mix->out + bytes_of(mix->format, at);
        for (size_t k = 0; k < mix->term_count; k++) add_term(&mix->terms[k], k == 0, at, size, totals);
        divide(totals, size, mix->divisor);
#define CASE(own_storage) \
    if (mix->format->storage == own_storage && store_narrow(own_storage, totals, size, out, lost)) continue;
        CASE(F32) CASE(F16) CASE(BF16)
#undef CASE
        store_any(mix, totals, at, size, out, lost);
    }
}
