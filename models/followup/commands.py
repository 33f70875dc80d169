"""The command that takes one change of size back."""

from models.findings import FindingCode
from models.kube.owners import undo_command
from models.report import Recommendation
from models.size_changes import SizeChange


def restore_command(entry: Recommendation, change: SizeChange, *, by_apply: bool) -> str | None:
    """Returns the command for a change that is still in force, if there is one."""
    if by_apply:
        return undo_command(entry.namespace, entry.kind, entry.name)
    if change.verdict == "regressed" and not entry.has(FindingCode.IGNORED):
        # The entry's advice is the earlier size, unless it has opted out of advice.
        return "recommend patch --report report.json -f MANIFEST"
    return None
