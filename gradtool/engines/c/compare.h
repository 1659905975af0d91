/* The fields of a Difference, for one span. Squares are unscaled, so the caller checks their range. */
#pragma once

#include "codec.h"

enum { MOST_INDICES = 5 }; /* MAX_INDICES in difference.py */

typedef struct {
    const Format *format;
    const uint8_t *data;
    double loss_scale;
} Side;

typedef struct {
    double rtol, atol;
} Tolerance;

KERNEL bool is_exact(const Tolerance *tolerance) { return tolerance->rtol == 0 && tolerance->atol == 0; }

typedef struct {
    int64_t zeros;
    double largest, squares;
} Size;

typedef struct {
    Size sizes[3]; /* of a, b and a - b */
    double dot;
    int64_t beyond, mismatches, indices[MOST_INDICES];
} Difference;

/* The squares are added as scan_narrow adds them, so a side's norm has the bits that `norm` gives it. */
typedef struct {
    int64_t nonzeros[LANES];
    double largest[LANES], squares[LANES];
} SizeLanes;

KERNEL void add_sizes(const double *restrict values, size_t count, SizeLanes *restrict so_far) {
    SizeLanes lanes = *so_far;
    IN_LANES(count) {
        double value = values[row + lane];
        lanes.nonzeros[lane] = value != 0 ? lanes.nonzeros[lane] + 1 : lanes.nonzeros[lane];
        lanes.largest[lane] = GREATER(fabs(value), lanes.largest[lane]);
        lanes.squares[lane] += value * value;
    }
    *so_far = lanes;
}

KERNEL Size size_of(const SizeLanes *lanes, size_t count) {
    Size size = {count, 0, lane_total(lanes->squares)};
    for (int lane = 0; lane < LANES; lane++) {
        size.zeros -= lanes->nonzeros[lane];
        size.largest = GREATER(lanes->largest[lane], size.largest);
    }
    return size;
}

/* Returns the dot product. */
KERNEL double subtract(const double *restrict a, const double *restrict b, size_t count, double *restrict gaps) {
    double products[LANES] = {0};
    IN_LANES(count) {
        gaps[row + lane] = a[row + lane] - b[row + lane];
        products[lane] += a[row + lane] * b[row + lane];
    }
    return lane_total(products);
}

KERNEL int64_t count_beyond(const double *gaps, const double *b, size_t count, Tolerance tolerance) {
    double beyond[LANES] = {0};
    IN_LANES(count) {
        beyond[lane] += fabs(gaps[row + lane]) > fabs(b[row + lane]) * tolerance.rtol + tolerance.atol ? 1.0 : 0.0;
    }
    return (int64_t)lane_total(beyond);
}

KERNEL bool is_mismatch(double a, double b) { return !(is_finite(a) & is_finite(b)) & (a != b) & ((a == a) | (b == b)); }

/* Zeroes both sides where either is not finite, and notes where they differed there. */
KERNEL void blank_nonfinite(double *restrict a, double *restrict b, size_t at, size_t count, Difference *found) {
    int64_t mismatches = 0;
    for (size_t i = 0; i < count; i++) mismatches += is_mismatch(a[i], b[i]);
    int64_t noted = found->mismatches;
    for (size_t i = 0; mismatches && noted < MOST_INDICES && i < count; i++)
        if (is_mismatch(a[i], b[i])) found->indices[noted++] = at + i;
    found->mismatches += mismatches;
    for (size_t i = 0; i < count; i++) {
        bool finite = is_finite(a[i]) & is_finite(b[i]);
        a[i] = finite ? a[i] : 0;
        b[i] = finite ? b[i] : 0;
    }
}

KERNEL void compare_any(const Side *sides, size_t count, const Tolerance *tolerance, Difference *found) {
    const bool exact = is_exact(tolerance);
    _Alignas(64) double values[3][BLOCK];
    _Alignas(64) SizeLanes lanes[3] = {0};
    double *a = values[0], *b = values[1], *gaps = values[2];
    *found = (Difference){0};
    for (size_t at = 0; at < count; at += BLOCK) {
        size_t size = LESSER(count - at, BLOCK), padded = 0;
        double dot = NAN;
        /* Any NaN or Inf shows in the dot product, even beside a zero. The block is then recomputed. */
        for (int again = 0; again < 2 && !is_finite(dot); again++) {
            for (int k = 0; k < 2; k++) padded = decode_block(sides[k].format, sides[k].data, at, size, values[k]);
            if (again) blank_nonfinite(a, b, at, size, found);
            for (int k = 0; k < 2; k++) divide(values[k], padded, sides[k].loss_scale);
            dot = subtract(a, b, padded, gaps);
        }
        found->dot += dot;
        for (int k = 0; k < 3; k++) add_sizes(values[k], padded, &lanes[k]);
        if (!exact) found->beyond += count_beyond(gaps, b, padded, *tolerance);
    }
    for (int k = 0; k < 3; k++) found->sizes[k] = size_of(&lanes[k], count);
    if (exact) found->beyond = count - found->sizes[2].zeros;
}

typedef struct {
    double squares[3][LANES], products[LANES], widest[LANES];
    int64_t beyond;
} HalfSums;

/* Several rows at once, which saves loading and storing the sums for each. */
KERNEL void add_rows(Storage storage, const uint8_t *restrict a, const uint8_t *restrict b, int rows,
                     const Tolerance *restrict tolerance, HalfSums *restrict sums) {
    const size_t row_bytes = LANES * (storage == F32 ? 4 : 2);
    int64_t beyond = 0;
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++)
#pragma GCC unroll 1
        for (size_t i = 0; i < HALF; i++)
#pragma GCC unroll 4
            for (int row = 0; row < rows; row++) {
                size_t lane = half * HALF + i;
                double x = value_in_half(storage, a + row * row_bytes, half, i);
                double y = value_in_half(storage, b + row * row_bytes, half, i), gap = x - y;
                sums->squares[0][lane] += x * x;
                sums->squares[1][lane] += y * y;
                sums->squares[2][lane] += gap * gap;
                sums->products[lane] += x * y;
                sums->widest[lane] = GREATER(sums->widest[lane], fabs(gap));
                if (tolerance) beyond += fabs(gap) > fabs(y) * tolerance->rtol + tolerance->atol;
            }
    sums->beyond += beyond;
}

enum { ROWS = 4 };

/* The hot loop: F32, F16 or BF16 on both sides, and a multiple of ROWS rows of lanes. Like scan_narrow, it reads what
   it can from the codes. Returns false, with invalid results, if an entry is not finite. */
KERNEL bool compare_narrow(Storage storage, const Side *sides, size_t count, const Tolerance *tolerance,
                           Difference *found) {
    int32_t tops32[2][LANES] = {0}, zeros32[3][LANES] = {0};
    int16_t tops16[2][LANES] = {0}, zeros16[3][LANES] = {0};
    _Alignas(64) HalfSums sums = {0};
    const size_t width = storage == F32 ? 4 : 2;
    for (size_t at = 0; at < count; at += ROWS * LANES) {
        const uint8_t *a = sides[0].data + at * width, *b = sides[1].data + at * width;
        IN_LANES(ROWS * LANES) {
#define READ_CODES(type, stored, mask, tops, zeros)                                          \
    type code_a = ((const stored *)a)[row + lane], code_b = ((const stored *)b)[row + lane]; \
    type size_a = code_a & mask, size_b = code_b & mask;                                     \
    tops[0][lane] = GREATER(tops[0][lane], size_a);                                          \
    tops[1][lane] = GREATER(tops[1][lane], size_b);                                          \
    zeros[0][lane] += size_a == 0;                                                           \
    zeros[1][lane] += size_b == 0;                                                           \
    zeros[2][lane] += (code_a == code_b) | ((type)(size_a | size_b) == 0);
            if (storage == F32) {
                READ_CODES(int32_t, any_i32, INT32_MAX, tops32, zeros32)
            } else {
                READ_CODES(int16_t, any_i16, INT16_MAX, tops16, zeros16)
            }
#undef READ_CODES
        }
        if (is_exact(tolerance))
            add_rows(storage, a, b, ROWS, NULL, &sums);
        else
            add_rows(storage, a, b, ROWS, tolerance, &sums);
    }
    *found = (Difference){.dot = total_of_halves(storage, sums.products)};
    int32_t tops[2] = {0};
    for (int lane = 0; lane < LANES; lane++) {
        for (int k = 0; k < 2; k++) tops[k] = GREATER(tops[k], tops32[k][lane] | tops16[k][lane]);
        for (int k = 0; k < 3; k++) found->sizes[k].zeros += zeros32[k][lane] + zeros16[k][lane];
        found->sizes[2].largest = GREATER(sums.widest[lane], found->sizes[2].largest);
    }
    for (int k = 0; k < 2; k++) found->sizes[k].largest = narrow_value(storage, (const uint8_t *)&tops[k], 0);
    for (int k = 0; k < 3; k++) found->sizes[k].squares = total_of_halves(storage, sums.squares[k]);
    found->beyond = is_exact(tolerance) ? (int64_t)count - found->sizes[2].zeros : sums.beyond;
    return GREATER(tops[0], tops[1]) <= sides[0].format->max_code;
}

KERNEL void compare(const Side *sides, size_t count, const Tolerance *tolerance, Difference *found) {
    bool plain = sides[0].format->storage == sides[1].format->storage && count % (ROWS * LANES) == 0 &&
                 sides[0].loss_scale == 1 && sides[1].loss_scale == 1;
#define CASE(own_storage)                                 \
    if (plain && sides[0].format->storage == own_storage) \
        if (compare_narrow(own_storage, sides, count, tolerance, found)) return;
    CASE(F32) CASE(F16) CASE(BF16)
#undef CASE
    compare_any(sides, count, tolerance, found);
}
