"""What the `dashboard` command tells the server that it starts. It travels as an argument: no secrets."""

from pathlib import Path
from typing import Any

from pydantic import Field

from models.usage.buckets import HOUR_SECONDS
from models.values import Value

# A daily run may be half a day late before anyone needs to know.
STALE_AFTER_SECONDS = 36 * HOUR_SECONDS


class Login(Value):
    """Where a login proxy says who the viewer is."""

    user_header: str
    groups_header: str | None = None
    user_prefix: str = ""
    group_prefix: str = ""


class Launch(Value):
    address: str = "127.0.0.1"
    port: int = 8501
    allowed_hosts: tuple[str, ...] = ()
    store: Path | None = None
    report: Path | None = None
    """Shown in place of the store's latest, as is `plan`."""
    plan: Path | None = None
    namespaces: tuple[str, ...] = ()
    stale_after_seconds: float = STALE_AFTER_SECONDS
    login: Login | None = None
    flags: dict[str, Any] = Field(default_factory=dict)
    """With `config` and the environment, these give the server the command's own Settings."""
    config: Path | None = None
