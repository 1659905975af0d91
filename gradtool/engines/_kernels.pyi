from typing import Any

def instruction_sets() -> list[str]:
    """Those that this CPU has, the fastest first."""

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

    With a descriptor, the spans are read from that file, through `data`. A read that falls short gives [].
    """

def decode(instructions: str, format: bytes, data: Any, values: Any, /) -> None: ...
def encode(
    instructions: str, format: bytes, data: Any, values: Any, nearest: bool, keep: bool, /
) -> None: ...
def rescale(
    instructions: str, format: bytes, data: Any, steps: tuple[float, float, float, float], nearest: bool, /
) -> None: ...
