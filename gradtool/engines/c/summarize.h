/* The fields of a Summary, for one span. */
#pragma once

#include "binned_powers.h"
#include "codec.h"
#include "powers.h"
#include "tally.h"

typedef struct {
    const double *orders;
    size_t order_count;
    bool portable; /* use only the sums that the torch engine reproduces bit for bit */
} Request;

typedef struct {
    int64_t nan, posinf, neginf, zeros;
    double largest, smallest; /* of the finite nonzero magnitudes */
} Counts;

typedef struct {
    Tally tally;
    GridSum sums[]; /* one for each order */
} Scratch;

/* The hot loop, for F32, F16 and BF16. The zeros and the largest magnitude come from the codes. A float's square
   is exact in float64 and far from its limits, so the sums need no scale. `wanted` is the sum of the orders to
   total: 0 to 3. Returns the largest code. */
KERNEL uint32_t scan_narrow(Storage storage, const uint8_t *data, size_t count, int wanted, int64_t *zeros,
                            double *totals) {
    /* Lanes as narrow as the codes keep the vectors full. SPAN / LANES zeros fit in 16 bits. */
    int32_t tops32[LANES] = {0}, zeros32[LANES] = {0};
    int16_t tops16[LANES] = {0}, zeros16[LANES] = {0};
    double magnitudes[LANES] = {0}, squares[LANES] = {0};
    const size_t width = storage == F32 ? 4 : 2, whole = count / LANES * LANES;
    uint8_t tail[4 * LANES] = {0};
    memcpy(tail, data + whole * width, (count - whole) * width);
    for (size_t at = 0; at <= whole; at += LANES) {
        const uint8_t *row = at < whole ? data + at * width : tail;
        /* The CPU's own prefetcher stops at each page. */
        for (size_t line = 0; line < LANES * width; line += 64)
            __builtin_prefetch((const void *)((uintptr_t)row + line + 2048));
#pragma GCC unroll 4
        for (int lane = 0; lane < LANES; lane++) {
            if (storage == F32) {
                int32_t code = ((const any_u32 *)row)[lane] & 0x7FFFFFFF;
                tops32[lane] = GREATER(tops32[lane], code);
                zeros32[lane] += code == 0;
            } else {
                int16_t code = ((const any_u16 *)row)[lane] & 0x7FFF;
                tops16[lane] = GREATER(tops16[lane], code);
                zeros16[lane] += code == 0;
            }
            if (storage == BF16) continue;
            double value = narrow_value(storage, row, lane);
            if (wanted & 1) magnitudes[lane] += fabs(value);
            if (wanted & 2) squares[lane] += value * value;
        }
        /* Splitting a pair of BF16 codes into two floats is cheaper than widening each. The even lanes come first. */
#pragma GCC unroll 2
        for (int pair = 0; storage == BF16 && pair < LANES / 2; pair++) {
            uint32_t codes = ((const any_u32 *)row)[pair];
            double even = float_of(codes << 16), odd = float_of(codes & 0xFFFF0000);
            if (wanted & 1) magnitudes[pair] += fabs(even), magnitudes[pair + LANES / 2] += fabs(odd);
            if (wanted & 2) squares[pair] += even * even, squares[pair + LANES / 2] += odd * odd;
        }
    }
    int32_t top = 0;
    *zeros = (int64_t)(count - whole) - LANES; /* less the tail's padding */
    for (int lane = 0; lane < LANES; lane++) {
        top = GREATER(top, tops32[lane] | tops16[lane]);
        *zeros += zeros32[lane] + zeros16[lane];
    }
    double ordered[2][LANES];
    for (int lane = 0; lane < LANES; lane++) {
        int at = storage == BF16 ? lane / 2 + lane % 2 * LANES / 2 : lane;
        ordered[0][lane] = magnitudes[at], ordered[1][lane] = squares[at];
    }
    totals[1] = lane_total(ordered[0]);
    totals[2] = lane_total(ordered[1]);
    return top;
}

/* Returns false, with invalid results, if an entry is not finite. */
KERNEL bool summarize_narrow(const Format *format, const uint8_t *data, size_t count, int wanted, Counts *counts,
                             double *totals) {
    uint32_t top = 0;
    *counts = (Counts){0};
    /* Constant arguments, so that each case becomes a loop of its own. */
#define CASE(own_storage, own_wanted)                           \
    if (format->storage == own_storage && wanted == own_wanted) \
        top = scan_narrow(own_storage, data, count, own_wanted, &counts->zeros, totals);
#define CASES(own_storage) CASE(own_storage, 0) CASE(own_storage, 1) CASE(own_storage, 2) CASE(own_storage, 3)
    CASES(F32) CASES(F16) CASES(BF16)
#undef CASES
#undef CASE
    counts->largest = narrow_value(format->storage, (const uint8_t *)&top, 0);
    return top <= format->max_code;
}

/* The two passes below take any format. `weights`, if given, is how often each element occurs. */
KERNEL void count_any(const Format *format, const uint8_t *data, const double *weights, size_t count,
                      Counts *counts) {
    /* Magnitudes sort like their bit patterns, and the compiler may reorder an integer maximum. */
    const int64_t infinite = bits_of(INFINITY);
    int64_t nan = 0, posinf = 0, neginf = 0, zeros = 0, largest = 0, smallest = infinite;
    double values[BLOCK];
    for (size_t at = 0; at < count; at += BLOCK) {
        size_t size = LESSER(count - at, BLOCK);
        decode(format, data + bytes_of(format, at), size, values);
        for (size_t i = 0; i < size; i++) {
            int64_t bits = bits_of(values[i]), magnitude = bits & INT64_MAX;
            int64_t weight = weights ? (int64_t)weights[at + i] : 1;
            nan += (magnitude > infinite) * weight;
            posinf += (bits == infinite) * weight;
            neginf += (bits == bits_of(-INFINITY)) * weight;
            zeros += (magnitude == 0) * weight;
            int64_t finite = magnitude & -(int64_t)(magnitude < infinite);
            int64_t nonzero = (int64_t)((uint64_t)magnitude - 1) & INT64_MAX; /* 0 wraps to the top */
            largest = GREATER(largest, finite);
            smallest = LESSER(smallest, nonzero);
        }
    }
    *counts = (Counts){nan, posinf, neginf, zeros, double_of(largest), double_of(smallest + 1)};
}

KERNEL void sum_any(const Format *format, const uint8_t *data, const double *weights, size_t count,
                    const Request *request, const Counts *counts, Scratch *scratch, double *sums) {
    GridSum *grid_sums = scratch->sums;
    for (size_t k = 0; k < request->order_count; k++) {
        sums[2 * k] = scale_for(request->orders[k], counts->largest, counts->smallest);
        grid_sums[k] = (GridSum){0, 0};
    }
    /* Clipping measures everything twice this way, so its usual case skips the decoding. */
    size_t direct = 0;
    bool all_finite = counts->nan + counts->posinf + counts->neginf == 0;
    if (all_finite && !weights && request->order_count == 1 && request->orders[0] == 2) {
#define DIRECT(own_storage)             \
    if (format->storage == own_storage) \
        add_terms(own_storage, data, NULL, direct = count / LANES * LANES, 1, 1 / sums[0], true, grid_sums);
        DIRECT(F32) DIRECT(F16) DIRECT(BF16)
#undef DIRECT
    }
    /* The norm of a single nonzero value must be exact. */
    bool binned = format->storage == F32 && all_finite && !request->portable && count >= LEAST_BINNED &&
                  count - counts->zeros > 1;
    size_t left = request->order_count;
    for (size_t k = 0; binned && k < request->order_count; k++) {
        if (!suits_bins(request->orders[k])) continue;
        add_binned_powers(format, data, count, request->orders[k], sums[2 * k], &scratch->tally, &grid_sums[k]);
        left--;
    }
    double values[BLOCK];
    for (size_t at = direct; at < count && counts->largest > 0 && left; at += BLOCK) {
        size_t size = LESSER(count - at, BLOCK), padded = (size + LANES - 1) / LANES * LANES;
        decode(format, data + bytes_of(format, at), size, values);
        if (!all_finite)
            for (size_t i = 0; i < size; i++) values[i] = fabs(values[i]) <= DBL_MAX ? values[i] : 0;
        for (size_t i = size; i < padded; i++) values[i] = 0;
        for (size_t k = 0; k < request->order_count; k++) {
            if (request->orders[k] != -INFINITY && !(binned && suits_bins(request->orders[k])))
                add_powers(values, weights ? weights + at : NULL, padded, request->orders[k], sums[2 * k], &grid_sums[k]);
        }
    }
    for (size_t k = 0; k < request->order_count; k++)
        sums[2 * k + 1] =
            request->orders[k] == -INFINITY ? counts->largest > 0 : grid_sums[k].coarse + grid_sums[k].fine;
}

/* `sums` gets a scale and a total for each order. */
KERNEL void summarize(const Format *format, const uint8_t *data, size_t count, const Request *request,
                      Scratch *scratch, Counts *counts, double *sums) {
    bool plain_orders = true, negative_order = false, powers = false;
    for (size_t k = 0; k < request->order_count; k++) {
        double p = request->orders[k];
        plain_orders &= p == 1 || p == 2;
        negative_order |= p < 0;
        powers |= p != 1 && p != 2 && p != -INFINITY;
    }
    if (pays_to_tally(format, count) && (format->bits == 8 || powers)) {
        Tally *tally = &scratch->tally;
        size_t found = tally_codes(format, data, count, tally);
        const uint8_t *codes = (const uint8_t *)tally->codes;
        count_any(format, codes, tally->weights, found, counts);
        sum_any(format, codes, tally->weights, found, request, counts, scratch, sums);
        return;
    }
    bool narrow = format->storage == F32 || format->storage == F16 || format->storage == BF16;
    bool quick = plain_orders && !request->portable;
    int wanted = 0;
    for (size_t k = 0; quick && k < request->order_count; k++) wanted |= (int)request->orders[k];
    double totals[3] = {0};
    bool counted = narrow && !negative_order && summarize_narrow(format, data, count, wanted, counts, totals);
    if (counted && quick) {
        for (size_t k = 0; k < request->order_count; k++) {
            sums[2 * k] = 1;
            sums[2 * k + 1] = totals[(int)request->orders[k]];
        }
        return;
    }
    if (!counted) count_any(format, data, NULL, count, counts);
    sum_any(format, data, NULL, count, request, counts, scratch, sums);
}
