"""Both engines against mpmath and ml_dtypes."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradtool.dtypes import DTYPES
from gradtool.engines.base import Request
from gradtool.engines.native import NativeEngine
from gradtool.execution.chunks import spans_of
from gradtool.summary import SPAN, merge, summed_orders
from tests.conftest import with_and_without_triton
from tests.support import (
    FLOATS,
    INF,
    INTEGERS,
    NAMES,
    NAN,
    array,
    close,
    exact_norm,
    from_bytes,
    stored_bytes,
    wide,
)

ORDERS = (2, 1, 0, INF, -INF, 0.5, 2.5, 3, 64, -1, -100, 0.01)
NARROW = [name for name in FLOATS if DTYPES[name].bits <= 16]


def summaries(engine, values, orders, spans=None, portable=False):
    raw = stored_bytes(values)
    with engine.lane():
        buffer = engine.buffer(len(raw))
        buffer[:] = raw
        request = Request(summed_orders(orders), portable)
        return engine.summarize(
            engine.upload(buffer), DTYPES[NAMES[values.dtype]], spans or spans_of(values.size), request
        )


def summary(engine, values, orders, spans=None):
    return merge(summaries(engine, values, orders, spans), summed_orders(orders))


def tolerance(p):
    return 0 if p in (0, INF, -INF) else 1e-12 if p in (1, 2) else 1e-9


def every_code(name):
    bits = DTYPES[name].bits
    return np.arange(1 << bits, dtype=np.uint16 if bits == 16 else np.uint8).view(FLOATS[name])


@with_and_without_triton
@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("orders", [(2, 1), (-1,)])
def test_every_code_by_itself(engine, name, orders, request):
    codes = every_code(name)
    if request.node.callspec.params["engine"] == "triton" and len(codes) > 256:  # a span takes it 10 ms
        bits = codes.view(np.uint16)
        codes = codes[
            np.isin(
                bits & 0x7FFF,
                [
                    0,
                    1,
                    0x7F,
                    0x80,
                    0x3FF,
                    0x400,
                    0x3C01,
                    0x7BFF,
                    0x7C00,
                    0x7C01,
                    0x7F7F,
                    0x7F80,
                    0x7F81,
                    0x7FFF,
                ],
            )
        ]
    found = summaries(engine, np.repeat(codes, 2), orders, [2] * len(codes))
    values = wide(codes)
    magnitudes = np.where(np.isfinite(values), abs(values), 0)
    assert [summary.max_abs for summary in found] == magnitudes.tolist()
    counts = np.stack([np.isnan(values), values == INF, values == -INF, values == 0], axis=1) * 2
    assert [list(summary[1:5]) for summary in found] == counts.tolist()
    for p in orders:
        np.testing.assert_allclose(
            [summary.finite_norm(p) for summary in found], magnitudes * 2 ** (1 / p), rtol=1e-15
        )


@with_and_without_triton
@pytest.mark.parametrize("name", NARROW)
def test_every_code_in_a_span_long_enough_to_be_tallied(engine, name):
    codes = every_code(name)
    values = np.tile(codes, SPAN // len(codes))
    found, finite = summary(engine, values, (2.5, 2, -INF)), abs(wide(values)[np.isfinite(wide(values))])
    assert (found.nan, found.posinf) == (np.isnan(wide(values)).sum(), (wide(values) == INF).sum())
    assert found.finite_norm(-INF) == finite.min()
    for p in (2.5, 2):
        assert close(found.finite_norm(p), math.fsum(finite**p) ** (1 / p))


@st.composite
def finite_arrays(draw):
    name = draw(st.sampled_from([*FLOATS, "C64"]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    size = 2 * draw(st.integers(1, 60))
    if draw(st.booleans()):  # any bits at all: the whole range, subnormals too
        values = from_bytes(rng.bytes(DTYPES[name].nbytes(size)), name).copy()
    else:
        values = array(rng.normal(size=size) * 10.0 ** draw(st.integers(-3, 1)), name)
    values[~np.isfinite(wide(values))] = 1
    return values


@with_and_without_triton
@given(
    finite_arrays(),
    st.sampled_from(ORDERS) | st.floats(-200, 200).filter(lambda p: abs(p) > 1e-3),
    st.integers(0, 60),
)
def test_any_finite_values_split_anywhere(engine, values, p, cut):
    cut = min(2 * cut, len(values))
    found = summary(engine, values, [p], [count for count in (cut, len(values) - cut) if count])
    assert close(found.norm(p), exact_norm([values], p), max(tolerance(p), 3e-16 * np.iscomplexobj(values)))


@with_and_without_triton
@given(finite_arrays(), st.sampled_from([NAN, INF, -INF, 0.0]))
def test_portable_sums_have_the_same_bits_everywhere(engine, values, special):
    values[0] = array(special, NAMES[values.dtype])
    assert summaries(engine, values, ORDERS, portable=True) == summaries(
        NativeEngine(1, "baseline"), values, ORDERS
    )


@with_and_without_triton
@pytest.mark.parametrize("name", ["F32", "BF16", "F16", "F64", "C64", "F8_E4M3"])
def test_portable_sums_of_long_spans_too(engine, name):
    real, imaginary = np.random.default_rng(1).normal(size=(2, 2 * SPAN + 77))
    values = array(real + 1j * imaginary if name == "C64" else real, name)
    for orders in ((2,), (2, 1), (2.5, -1)):
        expected = summaries(NativeEngine(1, "baseline"), values, orders, portable=True)
        assert summaries(engine, values, orders, portable=True) == expected


@with_and_without_triton
@pytest.mark.parametrize("name", ["F32", "BF16", "F16"])
def test_quick_sums_of_long_spans(engine, name):
    values = array(np.random.default_rng(2).normal(size=SPAN + 45), name)
    values[::7] = 0
    found = summary(engine, values, (1, 2))
    assert found.zeros == (wide(values) == 0).sum()
    assert close(found.norm(1), math.fsum(abs(wide(values))))
    assert close(found.norm(2), math.sqrt(math.fsum(wide(values) ** 2)))
    if engine.name == "native":
        assert found == summary(NativeEngine(1, "baseline"), values, (1, 2))


def long_floats(kind):
    rng, size = np.random.default_rng(3), 20_011
    if kind == "any bits":
        return (
            rng.integers(0, 0x7F80_0000, size, np.uint32) | rng.integers(0, 2, size, np.uint32) << 31
        ).view("f4")
    if kind == "mostly subnormal":
        return array([2.0**-110, *rng.uniform(0, 1e-38, size)])
    if kind == "far from a bin's edge":
        return np.full(SPAN, 0x3F80_FFFF, np.uint32).view("f4")
    values = array(rng.normal(size=size) * {"sparse": 1e-3, "partly subnormal": 2e-35, "huge": 6e37}[kind])
    values[1000:9000] = values[::7] = 0
    return values


@with_and_without_triton
@pytest.mark.parametrize(
    "kind", ["any bits", "far from a bin's edge", "sparse", "partly subnormal", "mostly subnormal", "huge"]
)
def test_any_order_of_long_spans_of_floats(engine, kind):
    values, orders = long_floats(kind), (1 / 16, 0.5, 2, 2.5, 3, 8, 9, 0.05)
    found, magnitudes = summary(engine, values, orders), abs(wide(values))
    for p in orders:
        exact = math.fsum((magnitudes / magnitudes.max()) ** p) ** (1 / p) * magnitudes.max()
        assert close(found.norm(p), exact, 1e-12)
    assert found.norm(2.5) == summary(engine, values, (2.5, -1)).norm(2.5)
    if engine.name == "native":
        assert found == summary(NativeEngine(1, "baseline"), values, orders)


@pytest.mark.parametrize("p", [1 / 16, 0.5, 2.5, 8])
def test_the_edges_and_middle_of_every_bin(p):
    """Each span repeats one value, so that no errors cancel."""
    codes = 0x3F80_0000 + (np.arange(128)[:, None] << 16) + [0, 0x2800, 0x8000, 0xE800, 0xFFFF]
    values, count = codes.astype(np.uint32).view("f4").ravel(), 1 << 13
    found = summaries(NativeEngine(1), np.repeat(values, count), [p], [count] * len(values))
    np.testing.assert_allclose([one.norm(p) for one in found], wide(values) * count ** (1 / p), rtol=1e-12)


@with_and_without_triton
def test_a_lone_value_in_a_long_span_is_its_norm(engine):
    values = array([*[0] * 20_000, 12345.678])
    assert summary(engine, values, [2.5]).norm(2.5) == values[-1].item()


@pytest.mark.parametrize(
    ("values", "p"),
    [
        ([1.7e308, 1.7e308], 2),
        ([1e308, 1e308], 2),
        ([5e-324, 5e-324, 5e-324, 5e-324], 2),
        ([1e-300, 1e300], 0.01),
        ([1e-300, 1e-300], 0.0006),
        ([1e300, 1e300], -0.0006),
        ([1e-310, 1e308], -0.5),
        ([3, 4], 1e12),
        ([7], 1e-200),
    ],
)
def test_an_answer_that_fits_float64_is_given(engine, values, p):
    values = array(values, "F64")
    expected = 7.0 if len(values) == 1 else exact_norm([values], p)
    for spans in ([len(values)], [1] * len(values)):
        assert close(summary(engine, values, [p], spans).norm(p), expected, tolerance(p))


@pytest.mark.parametrize("name", INTEGERS)
def test_integers(engine, name):
    limits = (0, 1) if name == "BOOL" else (np.iinfo(INTEGERS[name]).min, np.iinfo(INTEGERS[name]).max)
    values = np.array([*limits, 1, 0], INTEGERS[name])
    assert close(summary(engine, values, [2]).norm(2), exact_norm([values], 2))


def test_complex_entries_count_by_modulus(engine):
    found = summary(
        engine, np.array([3 + 4j, complex(-INF, 0), complex(INF, NAN), 3e38 + 3e38j], np.complex64), [-INF]
    )
    assert (found.nan, found.posinf, found.neginf, found.finite_norm(-INF)) == (1, 1, 0, 5)
    assert close(found.max_abs, float(np.float32(3e38)) * math.sqrt(2))


@with_and_without_triton
@pytest.mark.parametrize(
    ("values", "p", "norm", "finite"),
    [
        ([NAN, 2], 0, 2, 1),
        ([INF, INF], -2, INF, 0),
        ([INF, -INF], -INF, INF, 0),
        ([INF, 0], -1, 0, 0),
        ([NAN, 0], -1, NAN, 0),
        ([-INF, 3], 2, INF, 3),
        ([INF, NAN, 3], 1, NAN, 3),
    ],
)
def test_nonfinite_entries_propagate_as_in_ieee(engine, values, p, norm, finite):
    found = summary(engine, array(values), [p])
    np.testing.assert_equal((found.norm(p), found.finite_norm(p)), (norm, finite))
