from typing import Any

def instruction_sets() -> list[str]:
    """The instruction sets that this CPU supports, the fastest first."""

def summarize(
    instructions: str,
    format: bytes,
    data: Any,
    spans: list[int],
    orders: tuple[float, ...],
    portable: bool,
    descriptor: int = -1,
    offset: int = 0,
    /,
) -> list[tuple[Any, ...]]:
    """The fields of a Summary for each span.

    With a descriptor, it reads the spans from that file, using `data` as a buffer. A short read gives [].
    """

def decode(instructions: str, format: bytes, data: Any, values: Any, /) -> None: ...
def encode(
    instructions: str, format: bytes, data: Any, values: Any, nearest: bool, keep: bool, /
) -> None: ...
def rescale(
    instructions: str, format: bytes, data: Any, steps: tuple[float, float, float, float], nearest: bool, /
) -> None: ...
def combine(
    instructions: str,
    format: bytes,
    out: Any,
    terms: list[tuple[bytes, Any, float]],
    divisor: float,
    spans: list[int],
    /,
) -> list[tuple[int, int]]:
    """`Engine.combine` of (format, data, weight) terms. Returns each span's overflow and underflow counts."""

def describe(
    instructions: str,
    format: bytes,
    data: Any,
    loss_scale: float,
    limits: tuple[float, ...],
    spans: list[tuple[int, bool, int, int]],
    norms: Any,
    /,
) -> list[tuple[Any, ...]]:
    """The statistics of each span, given as (length, is all finite, first column, row width or 0).

    Returns for each span: the mean, the sum of squared deviations, the minimum, the maximum, the count of negatives,
    the count of magnitudes above each limit, the lowest exponent field that occurs, and the histogram from that
    field on as packed float64. The spans' row norms are written to `norms`, which must start as zeros.
    """

def compare(
    instructions: str,
    format_a: bytes,
    data_a: Any,
    loss_scale_a: float,
    format_b: bytes,
    data_b: Any,
    loss_scale_b: float,
    spans: list[int],
    rtol: float,
    atol: float,
    /,
) -> list[tuple[Any, ...]]:
    """The fields of a Difference per span, with each Summary as (zeros, largest magnitude, sum of squares)."""

def summarize_memory(
    instructions: str, format: bytes, spans: Any, threads: int, orders: Any, portable: bool, rows: Any, /
) -> None:
    """Fills one SummaryTable row per span. `spans` holds an int64 address and element count for each."""

def rescale_memory(
    instructions: str, format: bytes, spans: Any, threads: int, steps: tuple[float, float, float, float], /
) -> None: ...
def clamp_memory(
    instructions: str, format: bytes, spans: Any, threads: int, bounds: tuple[float, float], /
) -> None: ...
