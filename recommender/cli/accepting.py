"""`--accept` for the commands that change workloads."""

import argparse

from models.errors import UsageError
from recommender.settings import Settings


def accepted_changes(arguments: argparse.Namespace, settings: Settings) -> tuple[str, ...]:
    """The accepted types. A settings file may name `stop-idle` for `plan`; the command line may not."""
    if "stop-idle" in settings.accept and getattr(arguments, "accept", None):
        raise UsageError(
            "--accept stop-idle is only for `plan`.", "`recommend reclaim` stops idle workloads."
        )
    return tuple(name for name in settings.accept if name != "stop-idle")
