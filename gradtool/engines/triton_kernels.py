"""The Triton kernels, for F32, F16 and BF16. Each program handles one span (tensor slice) of a `SpanTable`.

Values are read and written as integer bit patterns ("codes"), so no result depends on how a GPU treats subnormals.
No sum uses atomics, so results are deterministic. The power sums repeat power_sums.py operation by operation, and
must be compiled without fused multiply-add.
"""

from __future__ import annotations

import triton
import triton.language as tl

from gradtool.engines import power_sums, summary_table

NUMEL, NAN, POSINF, NEGINF, ZEROS, MAX_ABS, SUMS = map(tl.constexpr, range(summary_table.SUMS + 1))
_ROUNDER, _LN2 = tl.constexpr(power_sums.ROUNDER), tl.constexpr(power_sums.LN2)
_ONE_LESS_SQRT_HALF = tl.constexpr(power_sums.ONE_BITS - power_sums.SQRT_HALF_BITS)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _f64(constant: tl.constexpr) -> tl.tensor:
    """A float64 constant. Triton would round a bare Python number to float32."""
    return tl.full((), constant, tl.float64)


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _pointers(
    address: tl.tensor, places: tl.tensor, BITS: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """Pointers to the values at `places`, as integers. The alignment hint lets the compiler move 16 bytes at once."""
    start = address.to(tl.pointer_type(tl.int32 if BITS == 32 else tl.int16))
    return tl.multiple_of(start, ALIGNMENT) + places


@triton.jit
def _load(
    address: tl.tensor, size: tl.tensor, at: tl.tensor, block: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Loads the bit patterns at `at + block` as int32, with zeros past the end."""
    if (address % 16 == 0) & (at + block.numel <= size):
        codes = tl.load(_pointers(address, at + block, BITS, 16))
    else:
        codes = tl.load(_pointers(address, at + block, BITS, BITS // 8), mask=at + block < size, other=0)
    return codes.to(tl.int32)


@triton.jit
def _store(
    address: tl.tensor,
    size: tl.tensor,
    at: tl.tensor,
    codes: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = at + tl.arange(0, BLOCK)
    if (address % 16 == 0) & (at + BLOCK <= size):
        tl.store(_pointers(address, places, BITS, 16), codes)
    else:
        tl.store(_pointers(address, places, BITS, BITS // 8), codes, mask=places < size)


@triton.jit
def _unsigned(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return codes & (0x7FFFFFFF >> (32 - BITS))


@triton.jit
def _inf_code(BITS: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    return (0x7FFFFFFF >> (32 - BITS + MANTISSA)) << MANTISSA


@triton.jit
def _decoded(magnitudes: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    if MANTISSA == 10:
        values = magnitudes.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = (magnitudes << (32 - BITS)).to(tl.float32, bitcast=True)
    return values.to(tl.float64)


@triton.jit
def _encoded(
    values: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, NEAREST: tl.constexpr
) -> tl.tensor:
    """Encodes float64 magnitudes with one rounding. They must be within the format's range."""
    # float64's exponent field at the format's smallest normal value
    lowest: tl.constexpr = 1025 - (1 << (BITS - MANTISSA - 2))
    bits = values.to(tl.int64, bitcast=True)
    exponent = (bits >> 52).to(tl.int32)
    significand = (bits & ((1 << 52) - 1)) | (1 << 52)
    shift = tl.minimum(52 - MANTISSA + tl.maximum(lowest - exponent, 0), 62).to(tl.int64)
    if NEAREST:
        significand += (tl.full((), 1, tl.int64) << (shift - 1)) - 1 + ((significand >> shift) & 1)
    return (tl.maximum(exponent - lowest, 0) << MANTISSA) + (significand >> shift).to(tl.int32)


@triton.jit
def _plain_sums(
    address: tl.tensor,
    size: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    FINITE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns a slice's largest magnitude as bits, its count of nonzeros, and its sums of |x| and x².

    With FINITE, NaN and Inf count as nonzero and are left out of the rest. DEPTH blocks are loaded at once to hide
    memory latency.
    """
    blocks = tl.arange(0, DEPTH)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    largest, nonzero = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    sums, squares = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    at = 0
    while at < size:
        magnitudes = _unsigned(_load(address, size, at, blocks, BITS), BITS)
        nonzero += tl.sum(tl.minimum(magnitudes, 1), 0)
        if FINITE:
            magnitudes = tl.where(magnitudes < _inf_code(BITS, MANTISSA), magnitudes, 0)
        largest = tl.maximum(largest, tl.max(magnitudes, 0))
        values = _decoded(magnitudes, BITS, MANTISSA)
        sums += tl.sum(values, 0)
        squares += tl.sum(values * values, 0)
        at += DEPTH * BLOCK
    return tl.max(largest), tl.sum(nonzero), tl.sum(sums), tl.sum(squares)


@triton.jit
def _nonfinite_counts(
    address: tl.tensor, size: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    nan, inf, neginf = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    at = 0
    while at < size:
        codes = _load(address, size, at, tl.arange(0, BLOCK), BITS)
        beyond = _unsigned(codes, BITS) - _inf_code(BITS, MANTISSA)
        nan += (beyond > 0).to(tl.int32)
        inf += (beyond == 0).to(tl.int32)
        neginf += ((beyond == 0) & (codes < 0)).to(tl.int32)
        at += BLOCK
    return tl.sum(nan), tl.sum(inf - neginf), tl.sum(neginf)


@triton.jit
def _smallest(
    address: tl.tensor, size: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The smallest magnitude above 0."""
    smallest = tl.full([BLOCK], 0x7FFFFFFF, tl.int32)
    at = 0
    while at < size:
        magnitudes = _unsigned(_load(address, size, at, tl.arange(0, BLOCK), BITS), BITS)
        smallest = tl.where(magnitudes > 0, tl.minimum(smallest, magnitudes), smallest)
        at += BLOCK
    return _decoded(tl.min(smallest), BITS, MANTISSA)


@triton.jit
def _log2(x: tl.tensor) -> tuple[tl.tensor, ...]:
    bits = x.to(tl.int64, bitcast=True)
    exponent = ((bits + _ONE_LESS_SQRT_HALF) >> 52) - 1023
    mantissa = _from_bits(bits - (exponent << 52))
    s = (mantissa - 1) / (mantissa + 1)
    z = s * s
    series = z * _f64(1 / 17) + _f64(1 / 15)
    for odd in tl.static_range(13, 0, -2):
        series = series * z + _f64(1 / odd)
    return exponent.to(tl.int32).to(tl.float64), series * s * _f64(2 / _LN2)


@triton.jit
def _exp2(t: tl.tensor) -> tl.tensor:
    t = tl.minimum(tl.maximum(t, _f64(-100.0)), _f64(0.0))
    rounded = t + _f64(_ROUNDER)
    t = (t - (rounded - _f64(_ROUNDER))) * _f64(_LN2)
    series = t * _f64(1 / 39916800) + _f64(1 / 3628800)  # the coefficients are 1/k!, from k = 11 down
    series = (((series * t + _f64(1 / 362880)) * t + _f64(1 / 40320)) * t + _f64(1 / 5040)) * t + _f64(
        1 / 720
    )
    series = (((series * t + _f64(1 / 120)) * t + _f64(1 / 24)) * t + _f64(1 / 6)) * t + _f64(1 / 2)
    series = (series * t + 1) * t + 1
    return series * _from_bits(((rounded.to(tl.int64, bitcast=True) + 1023) & 0x7FF) << 52)


@triton.jit
def _ratio_powers(values: tl.tensor, scale: tl.tensor, p: tl.tensor) -> tl.tensor:
    """(values / scale) ** p, for results of at most 1."""
    exponents, fractions = _log2(values)
    base_exponent, base_fraction = _log2(scale)
    powers = ((exponents - base_exponent) + (fractions - base_fraction)) * p
    return _exp2(tl.where(values > 0, powers, _f64(-100.0)))


@triton.jit
def _power_sum(
    address: tl.tensor,
    size: tl.tensor,
    largest: tl.tensor,
    p: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The sum of (|x| / scale) ** p over a tensor slice, and its scale. The largest finite magnitude must be over 0."""
    scale, total = largest, _f64(1.0)
    if (p == 1) | (p == 2):
        scale = _from_bits(largest.to(tl.int64, bitcast=True) & (0x7FF << 52))
    if p < 0:
        scale = _smallest(address, size, BITS, MANTISSA, BLOCK)
    if p != -_INF:
        coarse_sums, fine_sums = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
        at = 0
        while at < size:
            magnitudes = _unsigned(_load(address, size, at, tl.arange(0, BLOCK), BITS), BITS)
            values = _decoded(tl.where(magnitudes < _inf_code(BITS, MANTISSA), magnitudes, 0), BITS, MANTISSA)
            if (p == 1) | (p == 2):
                terms = values * (1 / scale)
                terms = tl.where(p == 2, terms * terms, terms)
            else:
                terms = _ratio_powers(values, scale, p)
            coarse = (terms + _f64(_ROUNDER / (1 << 32))) - _f64(_ROUNDER / (1 << 32))
            coarse_sums += coarse
            fine_sums += ((terms - coarse) + _f64(_ROUNDER / (1 << 66))) - _f64(_ROUNDER / (1 << 66))
            at += BLOCK
        total = tl.sum(coarse_sums) + tl.sum(fine_sums)
    return scale, total


@triton.jit(do_not_specialize=["count"])
def summarize(
    spans: tl.tensor,
    count: tl.int32,
    rows: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    """Fills one `SummaryTable` row per tensor slice. In `spans`, the bit patterns of `count` orders follow the table.

    With PLAIN, every order is 1 or 2, and its scale is 1.
    """
    span = tl.program_id(0).to(tl.int64)
    address, size = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1).to(tl.int32)
    row = rows + span * (SUMS + 2 * count)
    code, nonzero, sums, squares = _plain_sums(address, size, BITS, MANTISSA, BLOCK, DEPTH, False)
    nan, posinf, neginf = 0, 0, 0
    if code >= _inf_code(BITS, MANTISSA):
        nan, posinf, neginf = _nonfinite_counts(address, size, BITS, MANTISSA, BLOCK)
        code, nonzero, sums, squares = _plain_sums(address, size, BITS, MANTISSA, BLOCK, DEPTH, True)
    largest = _decoded(code, BITS, MANTISSA)
    tl.store(row + NUMEL, size)
    tl.store(row + NAN, nan)
    tl.store(row + POSINF, posinf)
    tl.store(row + NEGINF, neginf)
    tl.store(row + ZEROS, size - nonzero)
    tl.store(row + MAX_ABS, largest)
    at = 0
    while at < count:
        p, scale, total = _from_bits(tl.load(spans + 2 * tl.num_programs(0) + at)), _f64(1.0), _f64(0.0)
        if PLAIN:
            total = tl.where(p == 2, squares, sums)
        elif code > 0:
            scale, total = _power_sum(address, size, largest, p, BITS, MANTISSA, BLOCK)
        tl.store(row + SUMS + 2 * at, scale)
        tl.store(row + SUMS + 2 * at + 1, total)
        at += 1


@triton.jit(do_not_specialize=["length", "width", "p_bits"])
def joint_norm(
    rows: tl.tensor, length: tl.int32, width: tl.int32, p_bits: tl.int64, norm: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Stores the joint p-norm of all `rows` in `norm`, for p >= 1. Rows for p = 1 or 2 must come from PLAIN."""
    p = _from_bits(p_bits)
    nans, infs, largests = (
        tl.zeros([BLOCK], tl.float64),
        tl.zeros([BLOCK], tl.float64),
        tl.zeros([BLOCK], tl.float64),
    )
    at = 0
    while at < length:
        places = at + tl.arange(0, BLOCK)
        row, is_row = rows + places.to(tl.int64) * width, places < length
        nans += tl.load(row + NAN, mask=is_row, other=0)
        infs += tl.load(row + POSINF, mask=is_row, other=0) + tl.load(row + NEGINF, mask=is_row, other=0)
        largests = tl.maximum(largests, tl.load(row + MAX_ABS, mask=is_row, other=0))
        at += BLOCK
    result = tl.max(largests)
    if (p < _INF) & (result > 0):
        totals = tl.zeros([BLOCK], tl.float64)
        at = 0
        while at < length:
            places = at + tl.arange(0, BLOCK)
            row, is_row = rows + places.to(tl.int64) * width, places < length
            terms = tl.load(row + SUMS + 1, mask=is_row, other=0)
            if (p != 1) & (p != 2):
                terms *= _ratio_powers(tl.load(row + SUMS, mask=is_row, other=0), result, p)
            totals += terms
            at += BLOCK
        total = tl.sum(totals)
        result = tl.where(
            p == 1, total, tl.where(p == 2, tl.sqrt(total), result * tl.exp2(tl.log2(total) / p))
        )
    result = tl.where(tl.sum(infs) > 0, _f64(_INF), result)
    tl.store(norm, tl.where(tl.sum(nans) > 0, _from_bits(tl.full((), 0x7FF8 << 48, tl.int64)), result))


@triton.jit(do_not_specialize=["limit_bits"])
def clip(
    spans: tl.tensor,
    limit_bits: tl.int64,
    norm: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    NEAREST: tl.constexpr,
) -> None:
    """Scales finite values by limit / norm, if the norm is finite and over the limit. Otherwise it touches nothing.

    PARTS programs share each tensor slice. The limit comes as bits, since Triton passes a Python float as float32.
    """
    limit, divisor = _from_bits(limit_bits), tl.load(norm)
    if (divisor > limit) & (divisor < _INF):
        span = (tl.program_id(0) // PARTS).to(tl.int64)
        address, size = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1).to(tl.int32)
        at = tl.program_id(0) % PARTS * BLOCK
        while at < size:
            codes = _load(address, size, at, tl.arange(0, BLOCK), BITS)
            magnitudes = _unsigned(codes, BITS)
            scaled = _encoded(_decoded(magnitudes, BITS, MANTISSA) * limit / divisor, BITS, MANTISSA, NEAREST)
            _store(address, size, at, codes - magnitudes + scaled, BITS, BLOCK)
            at += PARTS * BLOCK


@triton.jit(do_not_specialize=["limit_bits"])
def copy_if_over(
    spans: tl.tensor, targets: tl.tensor, limit_bits: tl.int64, norm: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Copies each slice of 16-bit values to its target address, if the norm is NaN or over the limit."""
    if (tl.load(norm) <= _from_bits(limit_bits)) == 0:
        span = tl.program_id(0).to(tl.int64)
        address, size = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1).to(tl.int32)
        target, at = tl.load(targets + 2 * span), 0
        while at < size:
            _store(target, size, at, _load(address, size, at, tl.arange(0, BLOCK), 16), 16, BLOCK)
            at += BLOCK
