"""Reads a report without its explanations, which are most of a large one and which planning never uses."""

from pathlib import Path
from typing import Any

from pydantic import model_validator

from collectors.documents import read_document
from models import report
from models.findings import FindingCode
from models.values import dig

_UNREAD = ("steps", "terms", "spend", "outcomes", "alternatives")


class Report(report.Report):
    @model_validator(mode="before")
    @classmethod
    def _drop_explanations(cls, content: Any) -> Any:
        entries = content.get("recommendations")
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict):
                found = entry.get("findings")
                if isinstance(found, list):  # an ignored workload keeps its node from being drained
                    entry["findings"] = [item for item in found if dig(item, "code") == FindingCode.IGNORED]
                for field in _UNREAD:
                    entry.pop(field, None)
                entry["observed"] = {"start_seen": dig(entry, "observed", "start_seen") is True}
        return content


def read_lean_report(path: Path) -> report.Report:
    return read_document(path, Report)
