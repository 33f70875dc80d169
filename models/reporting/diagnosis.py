"""What `doctor` found. Its JSON form is a stored format."""

from typing import Literal

from pydantic import AwareDatetime

from models.values import Value


class Check(Value):
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None
    namespace: str | None = None
    """Set where the check concerns one namespace."""


class Diagnosis(Value):
    schema_version: Literal[1] = 1
    generated_at: AwareDatetime
    checks: tuple[Check, ...]
