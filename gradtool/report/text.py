"""Formats numbers, shapes and sizes for people to read."""

from __future__ import annotations

import math
from collections.abc import Sequence


def width_of(text: str) -> int:
    """Returns the text's width in terminal cells."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def exact(value: float) -> str:
    """Formats a number at full precision, as JSON output does."""
    return repr(value) if math.isfinite(value) else _nonfinite(value, "Infinity")


def _nonfinite(value: float, infinity: str) -> str:
    if math.isnan(value):
        return "NaN"
    return f"-{infinity}" if value < 0 else infinity


def number(value: float | None, digits: int = 6) -> str:
    """Formats a number to this many significant digits. None becomes a dash."""
    if value is None:
        return "-"
    if 1e-3 <= abs(value) < 10**digits or not value:
        return f"{value:.{digits}g}"
    if math.isfinite(value):
        return f"{value:.{digits - 1}e}"
    return _nonfinite(value, "Inf")


def norm_text(value: float, order: str) -> str:
    """Formats a norm. That of order 0 is a count."""
    return f"{value:,.0f}" if order == "0" else number(value)


def percent(share: float | None) -> str:
    """Formats a share as a percentage. It never rounds to 0% or 100%."""
    if share is None:
        return "-"
    if share in (0, 1):
        return f"{share:.0%}"
    if share < 0.001:
        return "<0.1%"
    return ">99.9%" if share > 0.999 else f"{share:.1%}"


def shape_text(shape: Sequence[int] | None) -> str:
    return "-" if shape is None else "x".join(map(str, shape)) or "scalar"


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def order_key(p: float) -> str:
    """Formats a norm's order as `2`, `0.5` or `inf`, for JSON keys and table headings."""
    return repr(p + 0.0).removesuffix(".0")
