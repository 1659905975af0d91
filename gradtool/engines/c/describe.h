/* The fields of a Distribution, and the norms of rows, for one span. Squares are unscaled, so the caller
   checks their range. */
#pragma once

#include "codec.h"
#include "tally.h"

enum {
    FIELDS = 2048, /* float64 exponent fields */
    LIMITS = 10    /* as in native_describe.py */
};

typedef struct {
    double loss_scale, limits[LIMITS];
} Survey;

/* Statistics of the finite values, divided by the loss scale. */
typedef struct {
    double mean, squares; /* `squares` sums (x - mean)^2 */
    double least, greatest;
    int64_t negative, above[LIMITS]; /* how many magnitudes are above each limit */
    uint32_t fields[FIELDS];         /* how many have each exponent field, without the zeros */
} Distribution;

/* Values to describe. `weights`, if given, is how often each occurs. */
typedef struct {
    const Format *format;
    const uint8_t *data;
    const double *weights;
    size_t count;
    bool all_finite;
} Sample;

typedef struct {
    double values[BLOCK], weights[BLOCK];
    size_t size;
} Block;

/* Decodes at most BLOCK values, and keeps the finite ones. */
KERNEL void load_block(const Sample *sample, bool weighted, size_t at, double loss_scale, Block *block) {
    size_t size = LESSER(sample->count - at, BLOCK);
    decode(sample->format, sample->data + bytes_of(sample->format, at), size, block->values);
    if (weighted) memcpy(block->weights, sample->weights + at, size * sizeof(double));
    block->size = sample->all_finite ? size : 0;
    for (size_t i = 0; !sample->all_finite && i < size; i++) {
        double value = block->values[block->size] = block->values[i];
        if (weighted) block->weights[block->size] = block->weights[i];
        block->size += is_finite(value);
    }
    divide(block->values, block->size, loss_scale);
    if (weighted) pad(block->weights, block->size);
}

#define WEIGHT(i) (weighted ? block->weights[i] : 1)
#define WHOLE_WEIGHT(i) (weighted ? bits_of(block->weights[i] + ROUNDER) - bits_of(ROUNDER) : 1)

KERNEL void add_extremes(Block *block, double *restrict least, double *restrict greatest) {
    if (!block->size) return;
    size_t padded = pad_with(block->values, block->size, block->values[0]);
    IN_LANES(padded) {
        least[lane] = LESSER(least[lane], block->values[row + lane]);
        greatest[lane] = GREATER(greatest[lane], block->values[row + lane]);
    }
}

KERNEL void add_values(Block *block, bool weighted, double *restrict sums) {
    size_t padded = pad(block->values, block->size);
    IN_LANES(padded) sums[lane] += block->values[row + lane] * WEIGHT(row + lane);
}

KERNEL void add_centred(Block *block, bool weighted, double mean, double *restrict gaps, double *restrict squares) {
    size_t padded = pad_with(block->values, block->size, mean);
    IN_LANES(padded) {
        double gap = block->values[row + lane] - mean;
        gaps[lane] += gap * WEIGHT(row + lane);
        squares[lane] += gap * gap * WEIGHT(row + lane);
    }
}

KERNEL int64_t count_negative(const Block *block, bool weighted) {
    int64_t found = 0;
#pragma GCC unroll 4
    for (size_t i = 0; i < block->size; i++) found += block->values[i] < 0 ? WHOLE_WEIGHT(i) : 0;
    return found;
}

KERNEL int64_t count_above(const Block *block, bool weighted, double limit) {
    int64_t found = 0;
#pragma GCC unroll 4
    for (size_t i = 0; i < block->size; i++) found += fabs(block->values[i]) > limit ? WHOLE_WEIGHT(i) : 0;
    return found;
}

KERNEL size_t field_of(double value) { return (uint64_t)bits_of(value) << 1 >> 53; }

/* Most values share a few exponents, and increments of one counter stall. So it rotates among copies. */
enum { TURNS = 4 };

KERNEL void count_fields(const Block *restrict block, bool weighted, uint32_t (*restrict counts)[TURNS]) {
    size_t i = 0;
    for (; i + TURNS <= block->size; i += TURNS)
        for (size_t turn = 0; turn < TURNS; turn++)
            counts[field_of(block->values[i + turn])][turn] += WHOLE_WEIGHT(i + turn);
    for (; i < block->size; i++) counts[field_of(block->values[i])][0] += WHOLE_WEIGHT(i);
}

#undef WEIGHT
#undef WHOLE_WEIGHT

/* Two passes: the squares need the mean, and the exponents settle most limits with no counting. */
KERNEL void describe_sample(const Sample *sample, bool weighted, const Survey *survey, Distribution *found) {
    _Alignas(64) Block block;
    _Alignas(64) double least[LANES], greatest[LANES], sums[LANES] = {0}, gaps[LANES] = {0}, squares[LANES] = {0};
    uint32_t counts[FIELDS][TURNS] = {{0}}, from_field[FIELDS + 1] = {0};
    *found = (Distribution){.least = INFINITY, .greatest = -INFINITY};
    for (int lane = 0; lane < LANES; lane++) least[lane] = INFINITY, greatest[lane] = -INFINITY;
    for (size_t at = 0; at < sample->count; at += BLOCK) {
        load_block(sample, weighted, at, survey->loss_scale, &block);
        add_extremes(&block, least, greatest);
        add_values(&block, weighted, sums);
        found->negative += count_negative(&block, weighted);
        count_fields(&block, weighted, counts);
    }
    for (int lane = 0; lane < LANES; lane++) {
        found->least = LESSER(found->least, least[lane]);
        found->greatest = GREATER(found->greatest, greatest[lane]);
    }
    for (int field = FIELDS - 1; field >= 0; field--) {
        for (int turn = 0; turn < TURNS; turn++) found->fields[field] += counts[field][turn];
        from_field[field] = from_field[field + 1] + found->fields[field];
    }
    const int64_t count = from_field[0];
    found->mean = lane_total(sums) / GREATER(count, 1);
    for (size_t at = 0; at < sample->count; at += BLOCK) {
        load_block(sample, weighted, at, survey->loss_scale, &block);
        add_centred(&block, weighted, found->mean, gaps, squares);
        for (int k = 0; k < LIMITS; k++)
            if (found->fields[field_of(survey->limits[k])])
                found->above[k] += count_above(&block, weighted, survey->limits[k]);
    }
    /* The deviations sum to the rounding error of the first mean, which would otherwise inflate the variance. */
    const double missed = lane_total(gaps) / GREATER(count, 1);
    found->mean += missed;
    found->squares = GREATER(lane_total(squares) - missed * lane_total(gaps), 0);
    for (int k = 0; k < LIMITS; k++)
        if (!found->fields[field_of(survey->limits[k])]) found->above[k] = from_field[field_of(survey->limits[k])];
    found->fields[0] -= count - found->above[0]; /* the first limit is 0 */
}

KERNEL void describe(const Sample *sample, const Survey *survey, Tally *tally, Distribution *found) {
    const Format *format = sample->format;
    if (!pays_to_tally(format, sample->count)) return describe_sample(sample, false, survey, found);
    size_t codes = tally_codes(format, sample->data, sample->count, tally);
    Sample tallied = {format, (const uint8_t *)tally->codes, tally->weights, codes, sample->all_finite};
    describe_sample(&tallied, true, survey, found);
}

/* F64 stands for decoded values. */
KERNEL double sum_of_squares(Storage storage, const uint8_t *data, size_t count) {
#define VALUE(i) (storage == F64 ? ((const double *)data)[i] : narrow_value(storage, data, i))
    const size_t whole = count / LANES * LANES;
    double squares[LANES] = {0}, rest = 0;
    if (storage == BF16)
        for (size_t row = 0; row < whole; row += LANES)
#pragma GCC unroll 2
            for (size_t i = 0; i < HALF; i++) {
                double even = value_in_half(BF16, data + 2 * row, 0, i), odd = value_in_half(BF16, data + 2 * row, 1, i);
                squares[i] += even * even, squares[HALF + i] += odd * odd;
            }
    else
        IN_LANES(whole) squares[lane] += VALUE(row + lane) * VALUE(row + lane);
    for (size_t i = whole; i < count; i++) rest += VALUE(i) * VALUE(i);
    return lane_total(squares) + rest;
#undef VALUE
}

/* Where a span lies in its tensor's rows. */
typedef struct {
    size_t column, width;
} Rows;

KERNEL size_t rows_reached(Rows rows, size_t count) {
    return rows.width && count ? (rows.column + count - 1) / rows.width + 1 : 0;
}

KERNEL void add_row_squares(Storage storage, const uint8_t *data, size_t count, Rows rows, double *squares) {
    const size_t bytes = storage == F64 ? 8 : storage == F32 ? 4 : 2;
    squares += rows.column / rows.width;
    for (size_t at = 0, size = rows.width - rows.column % rows.width; at < count; at += size, size = rows.width)
        *squares++ += sum_of_squares(storage, data + at * bytes, LESSER(size, count - at));
}

/* The L2 norm of the finite entries of each row that the span reaches. `norms` starts as zeros. */
KERNEL void row_norms(const Sample *sample, Rows rows, double loss_scale, double *norms) {
    const Storage storage = sample->format->storage;
    if (sample->all_finite && storage == F32)
        add_row_squares(F32, sample->data, sample->count, rows, norms);
    else if (sample->all_finite && storage == F16)
        add_row_squares(F16, sample->data, sample->count, rows, norms);
    else if (sample->all_finite && storage == BF16)
        add_row_squares(BF16, sample->data, sample->count, rows, norms);
    else
        for (size_t at = 0; at < sample->count; at += BLOCK) {
            double values[BLOCK];
            size_t size = LESSER(sample->count - at, BLOCK);
            decode_block(sample->format, sample->data, at, size, values);
            for (size_t i = 0; i < size; i++) values[i] = is_finite(values[i]) ? values[i] : 0;
            add_row_squares(F64, (const uint8_t *)values, size, (Rows){rows.column + at, rows.width}, norms);
        }
    for (size_t row = 0; row < rows_reached(rows, sample->count); row++) norms[row] = sqrt(norms[row]) / loss_scale;
}
