"""Storing float64 in each format, against a search among the format's own values."""

import numpy as np
import pytest

from gradtool.dtypes import DTYPES
from gradtool.strategies import Scale
from tests.conftest import with_and_without_triton
from tests.engines.test_norms import NARROW, every_code
from tests.support import INF, NAN, array, from_bytes, stored_bytes, wide


def changed(engine, name, raw, change):
    with engine.lane():
        buffer = engine.buffer(len(raw))
        buffer[:] = raw
        data = engine.upload(buffer)
        change(data)
        engine.download(data, buffer)
        return from_bytes(bytes(buffer), name)


def encoded(engine, values, name, **options):
    dtype = DTYPES[name]
    return changed(
        engine,
        name,
        bytes(dtype.nbytes(len(values))),
        lambda data: engine.encode(engine.from_host(values), dtype, data, **options),
    )


def magnitudes_of(name):
    values = wide(every_code(name))
    return np.unique(abs(values[np.isfinite(values)]))


@pytest.mark.parametrize("name", NARROW)
def test_one_rounding_around_every_value_and_tie(engine, name):
    grid = magnitudes_of(name)
    low, high = grid[:-1], grid[1:]
    tie = (low + high) / 2
    # A cast through float32 would round the neighbours of a tie onto it.
    probes = np.concatenate(
        [low, np.nextafter(tie, 0), tie, np.nextafter(tie, INF), np.nextafter(high, 0), high]
    )
    even = high if name == "F8_E8M0" else np.where(np.arange(len(low)) % 2, high, low)
    for sign in (1,) if name == "F8_E8M0" else (1, -1):
        nearest, truncated = (
            wide(encoded(engine, sign * probes, name, nearest=nearest)) for nearest in (True, False)
        )
        np.testing.assert_array_equal(nearest, sign * np.concatenate([low, low, even, high, high, high]))
        np.testing.assert_array_equal(truncated, sign * np.concatenate([low, low, low, low, low, high]))


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "F8_E5M2", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2FNUZ"])
def test_overflow_and_nonfinite_values(engine, name):
    values = np.array([1e300, -1e300, INF, -INF, NAN, -1e-300, 1e-300, -0.0])
    np.testing.assert_array_equal(
        wide(encoded(engine, values, name, nearest=True)), wide(array(values, name))
    )


def test_float32(engine):
    rng = np.random.default_rng(0)
    values = rng.normal(size=5000) * 2.0 ** rng.integers(-155, 120, 5000)
    nearest = values.astype(np.float32)
    assert encoded(engine, values, "F32", nearest=True).tobytes() == nearest.tobytes()
    truncated = np.where(abs(nearest) > abs(values), np.nextafter(nearest, np.float32(0)), nearest)
    assert encoded(engine, values, "F32", nearest=False).tobytes() == truncated.tobytes()


@with_and_without_triton
@pytest.mark.parametrize("name", ["F32", "BF16", "F16", "F8_E4M3"])
@pytest.mark.parametrize("nearest", [False, True])
def test_rescaling_in_one_step_equals_scaling_then_storing(engine, name, nearest):
    values = from_bytes(np.random.default_rng(3).bytes(8000), name).copy()
    values[~np.isfinite(wide(values))] = 0
    steps = Scale(0.001, 7.0).steps(DTYPES[name])
    found = changed(
        engine,
        name,
        stored_bytes(values),
        lambda data: engine.rescale(data, DTYPES[name], steps, nearest=nearest),
    )
    assert found.tobytes() == encoded(engine, wide(values) * 0.001 / 7.0, name, nearest=nearest).tobytes()


@pytest.mark.parametrize("name", NARROW)
def test_bounds_move_inward_to_storable_values(name):
    grid, encoding = magnitudes_of(name), DTYPES[name].float_format
    for low, high in zip(grid[:-1:7].tolist(), grid[1::7].tolist(), strict=True):
        between = (low + high) / 2
        assert (encoding.at_most(between), encoding.at_least(between), encoding.at_most(high)) == (
            low,
            high,
            high,
        )
        assert not encoding.signed or encoding.at_least(-between) == -low
