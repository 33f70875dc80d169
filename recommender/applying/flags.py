"""The flags that `apply` and `undo` share, and the session that they describe."""

import argparse
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from recommender.settings import Settings, parse_duration

if TYPE_CHECKING:
    from recommender.applying.session import Session


def length(text: str) -> float:
    """Seconds, from `90`, `90s` or `10m`."""
    try:
        return 0.0 if text in ("0", "0s") else parse_duration(text if text[-1:].isalpha() else f"{text}s")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError("give a whole number from 1")
    return int(text)


def add_shared(parser: argparse.ArgumentParser, overrides: Mapping[str, str]) -> None:
    parser.add_argument(
        "--yes", action="store_true", help="make the change; without it, a diff and a dry run"
    )
    parser.add_argument("--no-wait", action="store_true", help="do not watch rollouts")
    parser.add_argument(
        "--wait-timeout",
        type=length,
        default=600.0,
        metavar="LENGTH",
        help="how long a rollout, an eviction or a MIG manager may go without progress (default: 10m)",
    )
    parser.add_argument(
        "--operator-namespace", metavar="NS", help="with --plan: the GPU operator's, if it is not found"
    )
    section = parser.add_argument_group("overrides")
    for name, about in overrides.items():
        section.add_argument(f"--allow-{name}", dest="allowed", action="append_const", const=name, help=about)


def open_session(arguments: argparse.Namespace, settings: Settings) -> "Session":
    from models.devices.catalog import load_catalog
    from models.kube.kinds import load_kinds
    from recommender.applying.session import Session
    from recommender.applying.writer import Writer
    from recommender.sources.connections import require_kube

    client = Writer(require_kube(settings), dry_run=not arguments.yes)
    client.get("/version")  # a wrong address or token is said once, not for each workload
    if arguments.yes:  # a change that was begun must be watched to its end
        client.wait_out_outages(arguments.wait_timeout)
    return Session(
        client=client,
        kinds=load_kinds(settings.kinds),
        catalog=load_catalog(settings.gpus),
        now=datetime.now(UTC),
        allowed=frozenset(arguments.allowed or ()),
        wait=not arguments.no_wait,
        timeout_seconds=arguments.wait_timeout,
        settle_seconds=getattr(arguments, "settle", 0),
        in_place=getattr(arguments, "in_place", False),
    )
