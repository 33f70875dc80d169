"""Reads a report without its explanations, which are most of a large one and which only people read.

Each entry is trimmed as soon as it has been parsed, so the whole report is never in memory.
"""

import json
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from collectors.documents import read_document
from models.errors import RightsizerError
from models.findings import FindingCode
from models.kube.kinds import Kind, find_kind
from models.report import Report
from models.resize.submissions import HARM, is_sized_at_submission
from models.values import Json, dig

_EXPLANATIONS = ("steps", "terms", "spend", "alternatives")


def read_lean_report(path: Path) -> Report:
    """Returns the report with only the fields that planning needs."""
    return _read(path, _trim_for_planning)


def read_submitted_entries(path: Path, kinds: Mapping[str, Kind]) -> Report:
    """Returns the report's entries of jobs and notebooks, with only the fields that the webhook needs."""
    report = _read(path, _trim_for_admission)
    shared: dict[str, object] = {}  # most entries have the same values as another, and those are held once
    entries = []
    for entry in report.recommendations:
        if (kind := find_kind(kinds, entry.kind, entry.api_group)) and is_sized_at_submission(kind):
            names = ("current", "cost", "performance", "outcomes")
            values = {name: getattr(entry, name) for name in names}
            same = {name: shared.setdefault(repr(value), value) for name, value in values.items()}
            entries.append(entry.model_copy(update=same))
    return report.model_copy(
        update={
            "recommendations": tuple(entries),
            "nodes": None,
            "namespaces": (),
            "waiting": (),
            "ledger": (),
        }
    )


def _read(path: Path, trim: Callable[[Json], None]) -> Report:
    def lean(value: Json) -> Json:
        if "confidence" in value and "performance" in value:  # only an entry has both
            for name in _EXPLANATIONS:
                value.pop(name, None)
            trim(value)
        return value

    return read_document(path, Report, partial(json.loads, object_hook=lean))


def _trim_for_planning(entry: Json) -> None:
    _keep_findings(entry, FindingCode.IGNORED, FindingCode.GPU_IDLE, FindingCode.CHANGE_RESTRICTED)
    _keep_of_outcomes(entry, "request_slowdown")
    seen = ("start_seen", "ended_idle", "sign_of_use", "works_on_cpu")
    entry["observed"] = {name: value for name in seen if (value := dig(entry, "observed", name))}


def _trim_for_admission(entry: Json) -> None:
    _keep_findings(entry, FindingCode.IGNORED, FindingCode.REGRESSED, FindingCode.DISTRIBUTED, *HARM)
    entry.pop("runs", None)
    entry.pop("placement", None)
    _keep_of_outcomes(entry, "availability")


def _keep_of_outcomes(entry: Json, field: str) -> None:
    outcomes = entry.get("outcomes")
    values = {model: dig(outcomes, model, field) for model in outcomes} if isinstance(outcomes, dict) else {}
    entry["outcomes"] = {model: {field: value} for model, value in values.items() if value}


def _keep_findings(entry: Json, *codes: FindingCode) -> None:
    if isinstance(findings := entry.get("findings"), list):
        entry["findings"] = [finding for finding in findings if dig(finding, "code") in codes]


if __name__ == "__main__":  # the webhook's child process, which takes and gives pickles on its pipes
    try:
        result: Report | RightsizerError = read_submitted_entries(*pickle.load(sys.stdin.buffer))
    except RightsizerError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
