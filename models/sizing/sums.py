"""Adds a need up from named terms, which `explain` prints, and rounds it to what a person would type."""

import math
from typing import Literal

from models.quantities import MIB

Unit = Literal["MiB", "cores", "%"]
_DECIMALS: dict[Unit, int] = {"MiB": 0, "cores": 3, "%": 1}
SMALLEST_CORES = 0.01
_CORE_STEPS = ((0.1, 5), (1, 10), (10, 100), (math.inf, 500))  # up to so many cores: millicores


class Sum:
    def __init__(self, unit: Unit, *terms: tuple[float, str]) -> None:
        """Sums the terms, each of which is an amount and what it is for."""
        self.unit, self.terms, self.total = unit, terms, 0.0
        for amount, _ in terms:
            self.total += amount

    def __str__(self) -> str:
        """Writes `3,000 peak + 150 (5%) = 3,150 MiB`, rounding the running total so that terms add up."""
        decimals, scale = _DECIMALS[self.unit], 100 if self.unit == "%" else 1
        suffix, unit = ("%", "") if self.unit == "%" else ("", f" {self.unit}")
        text, exact, shown = "", 0.0, 0.0
        for amount, label in self.terms:
            exact += amount * scale
            term, shown = round(exact, decimals) - shown, round(exact, decimals)
            if term or not text:
                sign = "" if not text else " - " if term < 0 else " + "
                text += f"{sign}{abs(term):,.{decimals}f}{suffix} {label}"
        return f"{text} = {shown:,.{decimals}f}{suffix}{unit}"


def larger(first: Sum, second: Sum) -> Sum:
    return first if first.total >= second.total else second


def round_cores(cores: float, whole: bool = False) -> float:
    """Rounds up to an amount such as 15m, 370m, 2.3 or 12.5."""
    cores = max(cores, SMALLEST_CORES)
    step = 1000 if whole else next(step for top, step in _CORE_STEPS if cores <= top)
    return _steps(cores * 1000, step) * step / 1000


def round_bytes(size_bytes: float) -> int:
    """Rounds up in sixteen steps between powers of two (72Mi, 608Mi, 17Gi), or above 32Gi to whole Gi."""
    mib = max(size_bytes / MIB, 1)
    step = min(max((1 << int(math.log2(mib))) // 16, 8), 1024)
    return _steps(mib, step) * step * MIB


def _steps(amount: float, step: int) -> int:
    return math.ceil(round(amount / step, 6))  # 1.1 x 1000 must not become 1,200 through float noise
