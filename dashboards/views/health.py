"""The latest result of `recommend doctor`, failures first, and what the report says of its own data."""

from collections import Counter

from dashboards.page_context import PageContext
from models.findings import FindingCode

ROWS = 50
_ORDER = ("failed", "warning", "skipped", "ok")


def show(context: PageContext) -> None:
    diagnosis, report = context.contents.diagnosis, context.contents.report
    checks = sorted(diagnosis.checks if diagnosis else (), key=lambda check: _ORDER.index(check.status))
    findings = [
        finding
        for finding in (report.findings if report else ())
        if finding.code != FindingCode.SYNTHETIC_DATA
    ]
    context.show(
        "health",
        "checks",
        diagnosis=diagnosis,
        counts=Counter(check.status for check in checks),
        results=context.paginate(checks, ROWS),
        data_findings=context.paginate(findings, ROWS, "findings"),
    )
