/* Counts how often each code of a narrow format occurs, which is cheaper than arithmetic on each element. */
#pragma once

#include "base.h"

/* Only the part in use is ever touched. */
typedef struct {
    union {
        uint32_t counts[1 << 16];
        uint64_t totals[1 << 15]; /* for binned_powers.h */
    };
    /* The codes that occur, stored as the format stores them, and their weights, padded with zeros. */
    uint16_t codes[1 << 16];
    double weights[(1 << 16) + LANES];
} Tally;

KERNEL bool pays_to_tally(const Format *format, size_t count) {
    return (format->bits == 8 && count >= 1024) || (format->bits == 16 && count >= 1 << 16);
}

KERNEL bool are_zeros(const void *data, size_t nbytes) {
    uint64_t any = 0;
    for (size_t i = 0; i < nbytes / 8; i++) any |= ((const any_u64 *)data)[i];
    return !any;
}

KERNEL void count_codes16(const uint8_t *restrict data, size_t count, uint32_t *restrict counts) {
    size_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        const any_u32 *pairs = (const any_u32 *)(data + 2 * at);
        /* Increments of one counter stall on each other, and sparse gradients have long runs of zeros. */
        if (!pairs[0] && are_zeros(pairs, 2 * LANES)) {
            counts[0] += LANES;
            continue;
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES / 2; i++) counts[pairs[i] & 0xFFFF]++, counts[pairs[i] >> 16]++;
    }
    for (; at < count; at++) counts[((const any_u16 *)data)[at]]++;
}

/* For formats of 8 and 16 bits. Returns how many codes occur. */
KERNEL size_t tally_codes(const Format *format, const uint8_t *data, size_t count, Tally *tally) {
    size_t possible = (size_t)1 << format->bits, found = 0;
    memset(tally->counts, 0, possible * sizeof *tally->counts);
    if (format->bits == 16)
        count_codes16(data, count, tally->counts);
    else
        for (size_t i = 0; i < count; i++) tally->counts[data[i]]++;
    for (size_t first = 0; first < possible; first += 64) {
        if (are_zeros(tally->counts + first, 64 * sizeof *tally->counts)) continue;
        for (size_t code = first; code < first + 64; code++) {
            if (format->bits == 16)
                tally->codes[found] = code;
            else
                ((uint8_t *)tally->codes)[found] = code;
            tally->weights[found] = tally->counts[code];
            found += tally->counts[code] != 0;
        }
    }
    memset(tally->weights + found, 0, LANES * sizeof *tally->weights);
    return found;
}
