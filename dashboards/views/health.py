"""The latest result of `recommend doctor`, failures first, and what the report says of its own data."""

from collections import Counter

from dashboards.visits import Visit
from models.findings import FindingCode

ROWS = 50
_ORDER = ("failed", "warning", "skipped", "ok")


def show(visit: Visit) -> None:
    diagnosis, report = visit.contents.diagnosis, visit.contents.report
    checks = sorted(diagnosis.checks if diagnosis else (), key=lambda check: _ORDER.index(check.status))
    findings = [
        each for each in (report.findings if report else ()) if each.code != FindingCode.SYNTHETIC_DATA
    ]
    visit.show(
        "health",
        "checks",
        diagnosis=diagnosis,
        counts=Counter(check.status for check in checks),
        leaf=visit.leaf(checks, ROWS),
        remarks=visit.leaf(findings, ROWS, "findings"),
    )
