/* Decodes stored bit patterns (codes) to float64, and encodes them again. Complex values are pairs of F32. */
#pragma once

#include "base.h"

KERNEL float bfloat16_value(uint32_t code) { return float_of(code << 16); }

/* Decodes without using a subnormal float, which some CPUs handle slowly and torch can be told to flush. */
KERNEL float half_magnitude(uint32_t code) {
    int32_t magnitude = code & 0x7FFF;
    return magnitude < 0x400 ? (float)magnitude * 0x1p-24f : float_of((magnitude << 13) + (112 << 23));
}

/* Encodes a magnitude that is in range, rounding toward zero. */
KERNEL int32_t truncated_half(float magnitude) {
    return magnitude < 0x1p-14f ? (int32_t)(magnitude * 0x1p24f) : (int32_t)(bits_of_float(magnitude) >> 13) - (112 << 10);
}

KERNEL float half_value(uint32_t code) {
    float value = (code & 0x7C00) == 0x7C00 ? float_of(code << 13 | 0x7F800000) : half_magnitude(code);
    return copysignf(value, float_of(code << 16));
}

/* For F32, F16 and BF16, and finite codes. F16 loses its sign. */
KERNEL double narrow_value(Storage storage, const uint8_t *data, size_t i) {
    return storage == F32   ? ((const any_f32 *)data)[i]
           : storage == F16 ? half_magnitude(((const any_u16 *)data)[i])
                            : bfloat16_value(((const any_u16 *)data)[i]);
}

KERNEL double signed_value(Storage storage, const uint8_t *data, size_t i) {
    if (storage != F16) return narrow_value(storage, data, i);
    uint32_t code = ((const any_u16 *)data)[i];
    return copysignf(half_magnitude(code), float_of(code << 16));
}

/* Splitting a pair of BF16 codes into two floats is cheaper than widening each. So a row of lanes is read in two
   halves: the even and the odd elements of BF16, and otherwise the first and the last. */
enum { HALF = LANES / 2 };

KERNEL double value_in_half(Storage storage, const uint8_t *row, int half, size_t i) {
    if (storage != BF16) return signed_value(storage, row, half * HALF + i);
    uint32_t pair = ((const any_u32 *)row)[i];
    return float_of(half ? pair & 0xFFFF0000 : pair << 16);
}

KERNEL double total_of_halves(Storage storage, const double *halves) {
    double lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = halves[storage == BF16 ? lane / 2 + lane % 2 * HALF : lane];
    return lane_total(lanes);
}

/* Complex entries count by modulus, and are NaN if either part is. Squared floats are exact in float64. */
KERNEL double modulus(double real, double imaginary) { return sqrt(real * real + imaginary * imaginary); }

KERNEL void decode(const Format *format, const uint8_t *restrict data, size_t count, double *restrict out) {
#define EACH(storage, type, value)                            \
    case storage: {                                           \
        const type *in = (const type *)data;                  \
        for (size_t i = 0; i < count; i++) out[i] = (value);  \
        break;                                                \
    }
    switch (format->storage) {
        EACH(F64, any_f64, in[i])
        EACH(F32, any_f32, in[i])
        EACH(F16, any_u16, half_value(in[i]))
        EACH(BF16, any_u16, bfloat16_value(in[i]))
        EACH(C64, any_f32, modulus(in[2 * i], in[2 * i + 1]))
        EACH(TABLE8, uint8_t, format->table[in[i]])
        EACH(TABLE4, uint8_t, format->table[in[i / 2] >> (i % 2 * 4) & 15])
        EACH(I16, any_i16, in[i])
        EACH(U16, any_u16, in[i])
        EACH(I32, any_i32, in[i])
        EACH(U32, any_u32, in[i])
        EACH(I64, any_i64, in[i])
        EACH(U64, any_u64, in[i])
    }
#undef EACH
}

/* Decodes at most BLOCK values, from element `at` on. Returns their padded count. */
KERNEL size_t decode_block(const Format *format, const uint8_t *data, size_t at, size_t count, double *values) {
    decode(format, data + bytes_of(format, at), count, values);
    return pad(values, count);
}

KERNEL void divide(double *values, size_t count, double divisor) {
    if (divisor == 1) return;
    /* A loss scale is usually a power of two, whose inverse is exact. */
    if (divisor >= DBL_MIN && (uint64_t)bits_of(divisor) << 12 == 0)
        for (size_t i = 0; i < count; i++) values[i] *= 1 / divisor;
    else
        for (size_t i = 0; i < count; i++) values[i] /= divisor;
}

/* One rounding, for any format narrower than float64: count the steps of the format's spacing at this
   magnitude. Codes rise with magnitude, so a count that carries lands on the next exponent's first code. */
KERNEL void round_to_codes(const Format *format, const double *restrict values, size_t count, bool nearest,
                           uint32_t *restrict codes) {
    const int64_t mantissa_bits = format->mantissa_bits, lowest = format->min_exponent + 1023;
    const int64_t max_code = format->max_code, nan_code = format->nan_code, is_signed = format->is_signed;
    const int64_t overflow = format->inf_code >= 0 ? format->inf_code : nan_code >= 0 ? nan_code : max_code;
    const int64_t sign_bit = is_signed << (format->bits - 1);
    const int64_t zero_sign = nan_code == sign_bit ? 0 : sign_bit; /* the FNUZ types have no -0 */
    const int64_t undefined = nan_code >= 0 ? nan_code : max_code, truncating = !nearest;
    for (size_t i = 0; i < count; i++) {
        double value = values[i], magnitude = fabs(value) < 0x1p200 ? fabs(value) : 0x1p200;
        int64_t exponent = GREATER((int64_t)((uint64_t)bits_of(magnitude) >> 52), lowest);
        double steps = magnitude * double_of((uint64_t)(2046 + mantissa_bits - exponent) << 52);
        double rounded = steps + ROUNDER;
        int64_t code = bits_of(rounded) - bits_of(ROUNDER) - (rounded - ROUNDER > steps ? truncating : 0);
        code = GREATER(code + ((exponent - lowest) << mantissa_bits) + is_signed - 1, 0);
        code = code > max_code ? overflow : code;
        code |= bits_of(value) < 0 ? (code ? sign_bit : zero_sign) : 0;
        int64_t unstorable = (value != value ? 1 : 0) | (value < 0 ? 1 - is_signed : 0);
        codes[i] = (uint32_t)(unstorable ? undefined : code);
    }
}

/* Encodes at most BLOCK values. With `keep`, a nonfinite value leaves the stored code unchanged. */
KERNEL void encode_block(const Format *format, const double *restrict values, size_t count, bool nearest,
                         bool keep, uint8_t *restrict data) {
    uint32_t codes[BLOCK];
    if (format->bits < 64) round_to_codes(format, values, count, nearest, codes);
#define EACH(bits, type, code)                                                                      \
    case bits: {                                                                                    \
        type *out = (type *)data;                                                                   \
        if (keep)                                                                                   \
            for (size_t i = 0; i < count; i++) out[i] = is_finite(values[i]) ? (code) : out[i]; \
        else                                                                                        \
            for (size_t i = 0; i < count; i++) out[i] = (code);                                     \
        break;                                                                                      \
    }
    switch (format->bits) {
        EACH(64, any_u64, (uint64_t)bits_of(values[i]))
        EACH(32, any_u32, codes[i])
        EACH(16, any_u16, codes[i])
        EACH(8, uint8_t, codes[i])
    case 4:
        for (size_t i = 0; i < count / 2; i++) data[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
#undef EACH
}

KERNEL void encode(const Format *format, const double *values, size_t count, bool nearest, bool keep,
                   uint8_t *data) {
    for (size_t at = 0; at < count; at += BLOCK)
        encode_block(format, values + at, LESSER(count - at, BLOCK), nearest, keep, data + bytes_of(format, at));
}
