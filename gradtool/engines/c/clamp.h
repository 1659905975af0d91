/* Clamps F64, F32, F16 or BF16 values in place. Inf goes to the bound, and NaN stays. */
#pragma once

#include "codec.h"

/* The format must represent both bounds. Compares signed codes, which sort in the same order as their values. */
KERNEL void clamp(const Format *format, uint8_t *data, size_t count, const double *bounds) {
    uint8_t codes[2 * sizeof(double)];
    encode_block(format, bounds, 2, true, false, codes);
#define RANK(code, most) ((code) < 0 ? -((code) & (most)) : (code))
#define EACH(bits, type, most, infinite)                                         \
    case bits: {                                                                 \
        const type low = ((any_i##bits *)codes)[0], high = ((any_i##bits *)codes)[1]; \
        const type least = RANK(low, most), greatest = RANK(high, most), top = infinite; \
        for (size_t i = 0; i < count; i++) {                                     \
            type code = ((any_i##bits *)data)[i], rank = RANK(code, most);       \
            type clamped = rank < least ? low : rank > greatest ? high : code;   \
            ((any_i##bits *)data)[i] = (type)(code & most) > top ? code : clamped; \
        }                                                                        \
        break;                                                                   \
    }
    switch (format->bits) {
        EACH(64, int64_t, INT64_MAX, bits_of(INFINITY))
        EACH(32, int32_t, INT32_MAX, format->inf_code)
        EACH(16, int16_t, INT16_MAX, format->inf_code)
    }
#undef EACH
#undef RANK
}
