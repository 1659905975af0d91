"""The dtypes that a safetensors file can hold, and the range and precision of the floating-point ones."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple


class FloatFormat(NamedTuple):
    """A binary floating-point encoding. A "code" is a value's bit pattern as an integer, without the sign bit."""

    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    max_code: int  # of the largest finite value
    inf_code: int | None
    nan_code: int | None  # the NaN that gradtool writes; in the FNUZ types, the sign bit alone
    signed: bool = True  # F8_E8M0 has no sign, no zero and no subnormals

    def value_of(self, code: int) -> float:
        """Decodes a finite code to its magnitude."""
        if not self.signed:
            return math.ldexp(1, code + self.min_exponent)
        field, fraction = divmod(code, 1 << self.mantissa_bits)
        significand = fraction + (1 << self.mantissa_bits if field else 0)
        return math.ldexp(significand, max(field - 1, 0) + self.min_exponent - self.mantissa_bits)

    @property
    def largest(self) -> float:
        return self.value_of(self.max_code)

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return math.ldexp(1, self.min_exponent - self.mantissa_bits)

    def spacing(self, value: float) -> float:
        """The distance between adjacent representable values at this magnitude (one ulp)."""
        exponent = math.frexp(value)[1] - 1 if value else self.min_exponent
        return math.ldexp(1, max(exponent, self.min_exponent) - self.mantissa_bits)

    def overflows(self, magnitudes: Any) -> Any:
        """Whether each magnitude overflows when rounded to nearest, ties to even. Takes a number or an array."""
        tie = self.largest + self.spacing(self.largest) / 2
        return magnitudes >= tie if self.max_code % 2 else magnitudes > tie

    def at_most(self, bound: float) -> float:
        """Rounds `bound` down to a finite value of this format; -inf if there is none."""
        if bound >= self.largest:
            return self.largest
        if bound < (-self.largest if self.signed else self.smallest):
            return -math.inf
        return math.floor(bound / self.spacing(bound)) * self.spacing(bound)

    def at_least(self, bound: float) -> float:
        """Rounds `bound` up to a finite value of this format; inf if there is none."""
        if bound > self.largest:
            return math.inf
        lowest = -self.largest if self.signed else self.smallest
        return lowest if bound <= lowest else math.ceil(bound / self.spacing(bound)) * self.spacing(bound)


class DType(NamedTuple):
    """A dtype under its safetensors name. Values of an "opaque" dtype can be copied but not decoded."""

    name: str
    bits: int
    kind: Literal["float", "complex", "integer", "opaque"]
    torch_name: str | None
    encoding: FloatFormat | None = None  # for a complex dtype, that of its real part

    @property
    def parts(self) -> int:
        """Real numbers per element."""
        return 2 if self.kind == "complex" else 1

    @property
    def float_format(self) -> FloatFormat:
        if self.encoding is None:
            raise TypeError(f"{self.name} is not a floating-point type")
        return self.encoding

    def nbytes(self, numel: int) -> int:
        return (numel * self.bits + 7) // 8


_DOUBLE = FloatFormat(52, -1022, 0x7FEF_FFFF_FFFF_FFFF, 0x7FF0 << 48, 0x7FF8 << 48)
_SINGLE = FloatFormat(23, -126, 0x7F7F_FFFF, 0x7F80_0000, 0x7FC0_0000)

DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("F64", 64, "float", "float64", _DOUBLE),
        DType("F32", 32, "float", "float32", _SINGLE),
        DType("F16", 16, "float", "float16", FloatFormat(10, -14, 0x7BFF, 0x7C00, 0x7E00)),
        DType("BF16", 16, "float", "bfloat16", FloatFormat(7, -126, 0x7F7F, 0x7F80, 0x7FC0)),
        DType("F8_E5M2", 8, "float", "float8_e5m2", FloatFormat(2, -14, 0x7B, 0x7C, 0x7E)),
        DType("F8_E4M3", 8, "float", "float8_e4m3fn", FloatFormat(3, -6, 0x7E, None, 0x7F)),
        DType("F8_E5M2FNUZ", 8, "float", "float8_e5m2fnuz", FloatFormat(2, -15, 0x7F, None, 0x80)),
        DType("F8_E4M3FNUZ", 8, "float", "float8_e4m3fnuz", FloatFormat(3, -7, 0x7F, None, 0x80)),
        DType("F8_E8M0", 8, "float", "float8_e8m0fnu", FloatFormat(0, -127, 0xFE, None, 0xFF, signed=False)),
        DType("F4", 4, "float", "float4_e2m1fn_x2", FloatFormat(1, 0, 0x7, None, None)),
        DType("C64", 64, "complex", "complex64", _SINGLE),
        DType("F6_E2M3", 6, "opaque", None),
        DType("F6_E3M2", 6, "opaque", None),
        DType("BOOL", 8, "integer", "bool"),
        *(DType(f"I{bits}", bits, "integer", f"int{bits}") for bits in (8, 16, 32, 64)),
        *(DType(f"U{bits}", bits, "integer", f"uint{bits}") for bits in (8, 16, 32, 64)),
    )
}
F64, F32, U8 = DTYPES["F64"], DTYPES["F32"], DTYPES["U8"]


def code_values(dtype: DType) -> list[float]:
    """The decoding table of a floating-point dtype of 8 bits or fewer, indexed by bit pattern."""
    encoding = dtype.float_format

    def magnitude(code: int) -> float:
        if code <= encoding.max_code:
            return encoding.value_of(code)
        return math.inf if code == encoding.inf_code else math.nan

    values = [magnitude(code) for code in range(1 << (dtype.bits - encoding.signed))]
    if encoding.signed:
        values += [-value for value in values]
    if encoding.nan_code is not None:
        values[encoding.nan_code] = math.nan
    return values
