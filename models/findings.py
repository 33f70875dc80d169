"""A coded remark on a workload or a report. docs/findings.md lists each code with its remedy."""

from models.sizes import Resource
from models.values import Value


class Finding(Value):
    code: str
    message: str
    """What was seen and what to do about it."""
    keeps: tuple[Resource, ...] = ()
    """The resources that get no advice, or may not shrink, because of this finding."""
    namespace: str | None = None
    """Set on a report's own findings that concern one namespace."""
