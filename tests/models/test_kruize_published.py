"""`--policy kruize` against Kruize's own answers (kruize/kruize-demos, Apache-2.0)."""

import csv
import gzip
from dataclasses import replace
from datetime import datetime

import pytest

from collectors.files.rows import Hints
from collectors.files.source import read_files
from models.kube.kinds import load_kinds
from models.peers.kruize import size_like_kruize
from models.quantities import MIB
from models.report import TERM_DAYS
from models.sizes import MODEL_NAMES, Size
from models.sizing.policy import Options
from models.usage.buckets import DAY_SECONDS, Window

NAMES = ("advisor-frontend", "cert-manager-gpu")


def published(shared_data, name):
    with gzip.open(shared_data / "kruize" / f"{name}.expected.csv.gz", "rt") as file:
        return list(csv.DictReader(file))


def answers(size):
    return {
        "cpu_requests": size["cpu_request_cores"],
        "cpu_limits": size["cpu_limit_cores"],
        "memory_requests": size["memory_request_bytes"] and size["memory_request_bytes"] / MIB,
        "memory_limits": size["memory_limit_bytes"] and size["memory_limit_bytes"] / MIB,
        "accelerator_limits": size["gpu"] and size["gpu"]["resource"],
    }


COLUMNS = tuple(answers(Size().model_dump()))


def expected(row, model, term):
    cells = {name: row.get(f"{model}_{term}_term_{name}") or None for name in COLUMNS}
    return {
        name: cell if cell is None or "accelerator" in name else pytest.approx(float(cell), rel=1e-6)
        for name, cell in cells.items()
    }


@pytest.mark.parametrize("name", NAMES)
def test_every_interval_term_and_model_matches(shared_data, name):
    path = shared_data / "kruize" / f"{name}.input.csv.gz"
    [snapshot] = read_files([path], Hints(), load_kinds()).snapshots
    # With no current size, an answer that Kruize withholds shows as null.
    [workload] = [replace(each, current=Size(), pods=()) for each in snapshot.workloads]
    rows, options = published(shared_data, name), Options()
    assert len(rows) > 1400
    for row in rows:
        end = datetime.fromisoformat(row["timezone"]).timestamp()
        entry = size_like_kruize(
            workload, replace(snapshot, window=Window(end - 15 * DAY_SECONDS, end)), options
        )
        for term in TERM_DAYS:
            for model in MODEL_NAMES:
                size = getattr(entry.terms[term], model).model_dump()
                assert answers(size) == expected(row, model, term), (row["timezone"], term, model)


@pytest.mark.parametrize(
    ("term", "interval"), [("short", 1), ("short", 700), ("medium", 900), ("long", 1400)]
)
def test_the_command_gives_the_published_answer_at_an_end_and_a_term(recommend, shared_data, term, interval):
    row = published(shared_data, "cert-manager-gpu")[interval]
    path = shared_data / "kruize" / "cert-manager-gpu.input.csv.gz"
    flags = ("--policy", "kruize", "--term", term, "--end", row["timezone"], "-o", "json")
    report = recommend("--from", path, *flags).json
    [entry] = report["recommendations"]
    assert report["policy"] == "kruize"
    assert (entry["namespace"], entry["kind"]) == ("cert-manager", "Deployment")
    assert entry["current"]["cpu_request_cores"] == 0.05
    for model in MODEL_NAMES:
        assert answers(entry[model]) == expected(row, model, term)
