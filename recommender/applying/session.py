"""What one run of `apply` or `undo` may do, and how it waits and speaks."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from models.devices.catalog import Catalog
from models.errors import RightsizerError
from models.kube.kinds import Kind
from models.resize.guards import Refusal
from recommender.applying.writer import Writer
from recommender.formats.terminal import printable

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 3.0


class StopRun(RightsizerError):
    """A change went wrong. Nothing more is tried in this run."""


@dataclass(frozen=True)
class Session:
    client: Writer
    kinds: Mapping[str, Kind]
    catalog: Catalog
    now: datetime
    allowed: frozenset[str] = frozenset()  # what follows `--allow-` in each override that was given
    wait: bool = True
    timeout_seconds: float = 600
    settle_seconds: float = 10
    in_place: bool = False

    def refuse_unless(self, override: str, cause: str, fix: str) -> None:
        if override not in self.allowed:
            raise Refusal(cause, f"{fix} To go on regardless, add --allow-{override}.")


def polls(seconds: float) -> Iterator[None]:
    """Yields at once, and then at growing intervals until the time is up."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while True:
        yield
        if (left := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(pause, left))
        pause = min(pause * 1.3, _LONGEST_PAUSE_SECONDS)


def say(text: str, indent: int = 1) -> None:
    """One line on stdout, flushed so that it survives a kill."""
    print("  " * indent + printable(text), flush=True)
