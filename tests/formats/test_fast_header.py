"""The quick reading of a header gives what the full parser gives, or nothing."""

import random

import numpy as np
import pytest
from safetensors.numpy import save

from gradtool.formats import fast_header, limits
from gradtool.formats.fast_header import parse_fast
from gradtool.formats.header import parse_full
from tests.formats.fuzzing import ODD_BYTES

SHAPES = {"a": (2, 3), "b": (), "é]},": (0, 4), "": (10,), "dtype": (1,)}


def header_by_the_library(shapes, metadata=None):
    raw = save(
        {name: np.zeros(shape, "f2" if len(shape) else "i8") for name, shape in shapes.items()}, metadata
    )
    return raw[8 : 8 + int.from_bytes(raw[:8], "little")]


@pytest.mark.parametrize("metadata", [None, {"format": "pt", "note": '"w":{"dtype":"F32"}'}])
def test_the_librarys_headers_are_read_quickly(metadata):
    raw = header_by_the_library({**SHAPES, **{f"layers.{at}.w": (at % 3, 2) for at in range(3000)}}, metadata)
    assert len(raw) > 2 * fast_header._BLOCK
    found = parse_fast(raw, parse_full)
    assert found == parse_full(raw)
    assert (found.metadata, len(found.names)) == (metadata or {}, 3005)


@pytest.mark.parametrize("block", [70, 1 << 16])
def test_no_damage_gets_past_it(monkeypatch, block):
    monkeypatch.setattr(fast_header, "_BLOCK", block)
    rng, read = random.Random(0), 0
    shapes = {name.replace("]},", ""): shape for name, shape in SHAPES.items()}
    sound = [header_by_the_library(shapes, metadata) for metadata in (None, {"k": "v"})]
    for _ in range(10_000):
        raw = rng.choice(sound)
        at = rng.randrange(len(raw) + 1)
        piece = rng.choice([b"", b"a", b"b", b"__metadata__", b"9" * 19, b",1" * 64, *ODD_BYTES])
        raw = raw[:at] + piece + raw[at + rng.choice([0, 1, 1, 2]) :]
        if found := parse_fast(raw, parse_full):
            read += 1
            assert found == parse_full(raw), raw
    assert read > 100


def test_a_header_over_the_limit_is_left_to_the_full_parser(monkeypatch):
    raw = header_by_the_library(SHAPES)
    assert parse_fast(raw, parse_full)
    monkeypatch.setattr(limits, "TENSORS", 4)
    assert parse_fast(raw, parse_full) is None
