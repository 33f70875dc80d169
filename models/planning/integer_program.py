"""An integer program with ranked objectives. It alone uses scipy, which it loads only to solve."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Terms = list[tuple[int, float]]
"""A sum of variables, each with its factor."""

# The limit on branching keeps an answer the same from run to run. The time limit is only a last resort.
_BRANCHES = 200
_SECONDS = 30
_TOLERANCE = 1e-6


def minus(terms: Iterable[tuple[int, float]]) -> Terms:
    return [(variable, -factor) for variable, factor in terms]


class IntegerProgram:
    def __init__(self) -> None:
        self.proved = True  # whether each objective so far was solved to within its gap
        self._highest: list[float] = []
        self._rows: list[tuple[Terms, float, float]] = []

    def variable(self, highest: float) -> int:
        """Adds a variable that is a whole number from 0 to `highest`, and returns its index."""
        self._highest.append(highest)
        return len(self._highest) - 1

    def at_most(self, terms: Terms, bound: float = 0) -> None:
        self._rows.append((terms, -math.inf, bound))

    def exactly(self, terms: Terms, value: float) -> None:
        self._rows.append((terms, value, value))

    def minimise(
        self, objectives: Sequence[tuple[Terms, float]], zero: Iterable[int] = ()
    ) -> list[int] | None:
        """Minimises each objective in turn, to within its relative gap, with no earlier one getting worse.

        The variables in `zero` are held at 0. None if there is no solution, or none was found.
        """
        highest = np.array(self._highest, dtype=float)
        highest[list(zero)] = 0
        rows = list(self._rows)
        best = None
        for terms, gap in objectives:
            if best is None or _value(terms, best) > 0:  # no objective can go below 0
                found = self._solve(terms, gap, rows, highest)
                if found is None and best is None:
                    return None
                if found is not None and (best is None or _value(terms, found) <= _value(terms, best)):
                    best = found
            assert best is not None
            rows.append((terms, -math.inf, _value(terms, best)))
        return best

    def _solve(
        self, terms: Terms, gap: float, rows: list[tuple[Terms, float, float]], highest: np.ndarray
    ) -> list[int] | None:
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array

        costs = np.zeros(len(highest))
        for variable, factor in terms:
            costs[variable] += factor
        cells = [(row, *term) for row, (sums, _, _) in enumerate(rows) for term in sums]
        row_of, column_of, factors = zip(*cells, strict=True)
        matrix = csr_array((factors, (row_of, column_of)), shape=(len(rows), len(highest)), dtype=float)
        low, high = (np.array([row[side] for row in rows], dtype=float) for side in (1, 2))
        result = milp(
            costs,
            constraints=LinearConstraint(matrix, low, high),
            integrality=np.ones(len(highest)),
            bounds=Bounds(0, highest),
            options={"mip_rel_gap": gap, "node_limit": _BRANCHES, "time_limit": _SECONDS},
        )
        self.proved &= result.status in (0, 2)
        if result.x is None:
            return None
        # The solver's whole numbers are only nearly whole, so the rounded answer is checked again.
        values = np.rint(result.x)
        sums = matrix @ values
        if (sums < low - _TOLERANCE).any() or (sums > high + _TOLERANCE).any():
            self.proved = False
            return None
        return [int(value) for value in values]


def _value(terms: Terms, values: Sequence[int]) -> float:
    return sum(values[variable] * factor for variable, factor in terms)
