import random
import struct

import numpy as np
import pytest

from gradtool.logs.decimals import parse_decimals


def read_plainly(texts):
    """Those that it reads, once they are checked against `float`, bit for bit."""
    values, is_plain = parse_decimals(np.array(texts, np.bytes_))
    plain = [text for text, flag in zip(texts, is_plain, strict=True) if flag]
    assert values[is_plain].tobytes() == np.array([float(text) for text in plain]).tobytes()
    return plain


@pytest.mark.parametrize("form", ["{!r}", "{:.4f}", "{:.6E}", "{:+.17e}", "{:.0f}", "{:.4g}"])
def test_printed_numbers_are_read_to_the_bit(form):
    generator = random.Random(0)
    numbers = [generator.gauss(0, 1) * 10 ** generator.randint(-30, 12) for _ in range(5000)]
    numbers += struct.unpack("5000f", struct.pack("5000f", *numbers))
    assert len(read_plainly([form.format(number) for number in numbers])) > 9900


def test_ties_and_overlong_numbers_are_left_to_float():
    ties = [str(2**53 + 1), str(2**60 + 128), "9007199254740993.0", "4503599627370497.5"]
    assert read_plainly([*ties, "1" * 20, "18446744073709551617", "0." + "0" * 40 + "1", "1e+400"]) == []


def test_any_text_is_read_rightly_or_not_at_all():
    generator = random.Random(0)
    texts = ["".join(generator.choices("00112959..eE+- x", k=generator.randint(0, 9))) for _ in range(50_000)]
    assert len(read_plainly(texts)) > 1000
    assert read_plainly(["-0", ".5", "5.", "+1e+05", ".", "-", "e+05", "1e+0.5"]) == [
        "-0",
        ".5",
        "5.",
        "+1e+05",
    ]
