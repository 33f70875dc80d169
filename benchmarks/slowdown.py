"""Refits the slowdown estimate on the MISO table and scores it.

    python -m benchmarks.slowdown ../shared/data/mig-slowdown-miso.csv

Data: Li et al., "MISO", SoCC 2022 (boringlee24/socc22-miso, MIT).
"""

import csv
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.devices.catalog import load_catalog
from models.sizing.gpu.slowdown import Fit, terms


class Table(NamedTuple):
    models: np.ndarray
    terms: np.ndarray
    measured: np.ndarray


def read_table(path, with_bandwidth):
    card = load_catalog().find("A100-40GB")
    with Path(path).open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["profile"] != card.profiles[-1].name]

    def terms_of(row):
        bandwidth = float(row["full_gpu_membw_util_pct"]) / 100 if with_bandwidth else None
        return terms(float(row["full_gpu_util_pct"]) / 100, bandwidth, card, card.profile(row["profile"]))

    return Table(
        np.array([row["model"] for row in rows]),
        np.array([terms_of(row) for row in rows]),
        np.array([float(row["slowdown_vs_7g"]) for row in rows]),
    )


def rows_of(table, chosen):
    return Table(*(column[chosen] for column in table))


def weights_of(table):
    """Least squares on the relative error."""
    return np.linalg.lstsq(table.terms / table.measured[:, None], 1 - 1 / table.measured, rcond=None)[0]


def fit(table):
    """The range comes from errors on models that the weights had not seen."""
    errors = np.zeros(len(table.measured))
    for model in set(table.models):
        own = table.models == model
        errors[own] = table.measured[own] / (1 + table.terms[own] @ weights_of(rows_of(table, ~own)))
    low, high = np.percentile(errors, [5, 95]).round(2).tolist()
    return Fit(tuple(weights_of(table).round(3).tolist()), low, high)


def score(table):
    """Mean relative error and the share of rows in range; a model is left out of its weights and range."""
    errors, held = [], []
    for model in sorted(set(table.models)):
        own, others = rows_of(table, table.models == model), fit(rows_of(table, table.models != model))
        expected = 1 + own.terms @ others.weights
        errors += list(abs(expected / own.measured - 1))
        low, high = np.maximum(expected * others.low, 1), expected * others.high
        held += list((low <= own.measured) & (own.measured <= high))
    return float(np.mean(errors)), float(np.mean(held))


def main(path):
    for with_bandwidth in (True, False):
        table = read_table(path, with_bandwidth)
        error, held = score(table)
        print(f"{'With' if with_bandwidth else 'Without'} memory-bandwidth activity: {fit(table)}")
        print(f"  {len(table.measured)} rows, mean error {error:.1%}, {held:.0%} inside the range")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "../shared/data/mig-slowdown-miso.csv")
