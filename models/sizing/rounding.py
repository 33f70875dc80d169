"""Rounds up to values that a person would type. A step costs a few percent at most, except near zero."""

import math

from models.quantities import MIB

SMALLEST_CORES = 0.01
_CORE_STEPS = ((0.1, 5), (1, 10), (10, 100), (math.inf, 500))  # up to so many cores: millicores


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
