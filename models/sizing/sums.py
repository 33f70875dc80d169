"""A need as a sum of named terms. The rule takes the total and `explain` prints the terms: they agree."""

from typing import Literal

Unit = Literal["MiB", "cores", "%"]
_DECIMALS: dict[Unit, int] = {"MiB": 0, "cores": 3, "%": 1}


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
