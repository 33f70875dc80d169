"""Adds to a report of the first release the fields that later releases rely on.

Those reports have schema_version 1 too, so each migration goes by the field that is absent.
"""

from models.findings import FindingCode
from models.values import Json, dig

_MODEL_SERVER_KINDS = ("InferenceService", "LeaderWorkerSet", "RayService")


def with_model_servers(report: Json) -> Json:
    """Returns the report with `model_server` set on each entry that lacks it and may be one.

    Otherwise the owner of a quiet model server would be told to stop it. The report is not validated yet.
    """
    entries = report.get("recommendations")
    if not isinstance(entries, list):
        return report
    migrated = [
        entry | {"model_server": True} if _may_be_unmarked_server(entry) else entry for entry in entries
    ]
    return report | {"recommendations": migrated}


def _may_be_unmarked_server(entry: object) -> bool:
    if not isinstance(entry, dict) or "model_server" in entry:
        return False
    findings = entry.get("findings")
    reserves_card = isinstance(findings, list) and any(
        dig(finding, "code") == FindingCode.GPU_MEMORY_PREALLOCATED for finding in findings
    )
    is_service = entry.get("lifecycle", "service") == "service"
    return entry.get("kind") in _MODEL_SERVER_KINDS or (is_service and reserves_card)
