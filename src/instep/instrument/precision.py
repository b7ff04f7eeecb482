"""Rounding or fault? Rounding shrinks with the precision of the arithmetic, and a fault stays put."""

from typing import Literal

Nature = Literal["rounding", "negligible", "fault"]

FLOAT64_NOISE = 1e-11  # far above what float64 rounding gives a well-conditioned model
_SHRINKS = 1e-6  # float64 rounds 5e8 times more finely than float32
_FLOAT32_RESOLUTION = 2.0**-20  # a few ulps: as much as an epsilon in a denominator makes
MOST_ROUNDING = 0.25  # past this a result has no digit left, and the float64 run may be another program


def nature(float32: float, float64: float) -> Nature:
    """Of a relative difference that was measured in both precisions. NaN is a fault."""
    if float64 <= FLOAT64_NOISE or float64 <= min(float32, 1) * _SHRINKS:
        return "rounding"
    return "negligible" if float64 <= _FLOAT32_RESOLUTION else "fault"


def stays_put(float32: float, float64: float) -> bool:
    """What a fault must show where part of the float64 run was still rounded to float32."""
    return float64 > 1e-4 and not abs(float32 - float64) > 0.05 * float64
