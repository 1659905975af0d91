/* Scales finite values in place. `steps` is Scale.steps in strategies.py. */
#pragma once

#include "codec.h"

/* Rounds a value in range toward zero: cast, and step back if the cast rounded outward. */
KERNEL uint32_t truncated_float(double value) {
    float cast = (float)value;
    return bits_of_float(cast) - (fabs((double)cast) > fabs(value));
}

/* The reference path: decode, apply the steps, encode. */
KERNEL void divide_block(const Format *format, uint8_t *block, size_t size, const double *steps, bool nearest) {
    const double multiplier = steps[0], divisor = steps[1], first_shift = steps[2], second_shift = steps[3];
    double values[BLOCK];
    decode(format, block, size, values);
    for (size_t i = 0; i < size; i++) values[i] = values[i] * multiplier / divisor * first_shift * second_shift;
    if (!nearest && format->storage == F32)
        for (size_t i = 0; i < size; i++) ((any_u32 *)block)[i] = truncated_float(values[i]);
    else if (!nearest && format->storage == BF16)
        for (size_t i = 0; i < size; i++) ((any_u16 *)block)[i] = truncated_float(values[i]) >> 16;
    else
        encode_block(format, values, size, nearest, false, block);
}

/* Division is slow. So each value is multiplied by a factor just under the true one and by one just over it, and
   where both products truncate alike, so does the quotient. Each loop below returns whether all did. */
typedef struct {
    double under, over;
} Bracket;

/* Avoids slow conversions: shifted left by 29, a float's bits are those of a float64 2^896 times smaller, and
   shifting them back truncates. */
KERNEL bool multiply_floats(any_u64 *pairs, size_t count, Bracket bracket) {
    const uint64_t field = (uint64_t)0x7FFFFFFF << 29;
    uint64_t differing = 0;
    for (size_t i = 0; i < count; i++) {
        double first = double_of(pairs[i] << 29 & field), second = double_of(pairs[i] >> 3 & field);
        uint64_t low = bits_of(first * bracket.under), high = bits_of(second * bracket.under);
        differing |= (low ^ bits_of(first * bracket.over)) | (high ^ bits_of(second * bracket.over));
        pairs[i] = low >> 29 | (high & field) << 3 | (pairs[i] & 0x8000000080000000);
    }
    return !(differing & field);
}

KERNEL bool multiply_bfloats(any_u32 *pairs, size_t count, Bracket bracket) {
    const float under = bracket.under, over = bracket.over;
    uint32_t differing = 0;
    for (size_t i = 0; i < count; i++) {
        float first = float_of(pairs[i] << 16), second = float_of(pairs[i] & 0xFFFF0000);
        uint32_t low = bits_of_float(first * under), high = bits_of_float(second * under);
        differing |= (low ^ bits_of_float(first * over)) | (high ^ bits_of_float(second * over));
        pairs[i] = low >> 16 | (high & 0xFFFF0000);
    }
    return !(differing >> 16);
}

KERNEL bool multiply_halves(any_u16 *codes, size_t count, Bracket bracket) {
    const float under = bracket.under, over = bracket.over;
    int32_t differing = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t code = truncated_half(half_magnitude(codes[i]) * under);
        differing |= code ^ truncated_half(half_magnitude(codes[i]) * over);
        codes[i] = code | (codes[i] & 0x8000);
    }
    return !differing;
}

/* Also returns the smallest nonzero magnitude, as the code of a float, less 1 so that 0 wraps to the top. */
KERNEL uint32_t keep(Storage storage, const uint8_t *restrict data, size_t count, uint8_t *restrict copy) {
    uint32_t smallest = UINT32_MAX;
    uint16_t smallest16 = UINT16_MAX;
    for (size_t i = 0; i < count; i++) {
        if (storage == F32) {
            uint32_t code = ((any_u32 *)copy)[i] = ((const any_u32 *)data)[i];
            smallest = LESSER(smallest, (code & 0x7FFFFFFF) - 1);
        } else {
            uint16_t code = ((any_u16 *)copy)[i] = ((const any_u16 *)data)[i];
            smallest16 = LESSER(smallest16, (uint16_t)((code & 0x7FFF) - 1));
        }
    }
    return storage == BF16 ? (uint32_t)smallest16 << 16 : smallest;
}

enum { STRIP = 1024, AHEAD = 2048 }; /* bytes: multiplied at once, and fetched ahead */

KERNEL void multiply(Storage storage, const Format *format, uint8_t *data, size_t count, const double *steps,
                     double factor) {
    /* The bracket is wider than the rounding errors of both paths together, unless a product is subnormal. */
    const double margin = storage == F32 ? 0x1p-50 : 0x1.1p-23;
    const Bracket bracket = {factor * (1 - margin), factor * (1 + margin)};
    const uint32_t least = bits_of_float(2 * FLT_MIN / factor);
    const size_t size = STRIP / (storage == F32 ? 4 : 2);
    uint8_t copy[STRIP] __attribute__((aligned(64)));
    for (; count >= size; count -= size, data += STRIP) {
        for (size_t line = 0; line < STRIP; line += 64)
            __builtin_prefetch((const void *)((uintptr_t)data + line + AHEAD), 1);
        if (keep(storage, data, size, copy) >= least &&
            (storage == F32    ? multiply_floats((void *)data, size / 2, bracket)
             : storage == BF16 ? multiply_bfloats((void *)data, size / 2, bracket)
                               : multiply_halves((void *)data, size, bracket)))
            continue;
        memcpy(data, copy, STRIP);
        divide_block(format, data, size, steps, false);
    }
    divide_block(format, data, count, steps, false);
}

KERNEL void rescale(const Format *format, uint8_t *data, size_t count, const double *steps, bool nearest) {
    const double factor = steps[0] / steps[1] * steps[2] * steps[3];
#define MULTIPLY(own_storage)                                                              \
    if (format->storage == own_storage && !nearest && factor > 0x1p-100 && factor <= 1) \
        return multiply(own_storage, format, data, count, steps, factor);
    MULTIPLY(F32) MULTIPLY(F16) MULTIPLY(BF16)
#undef MULTIPLY
    for (size_t at = 0; at < count; at += BLOCK)
        divide_block(format, data + bytes_of(format, at), LESSER(count - at, BLOCK), steps, nearest);
}
