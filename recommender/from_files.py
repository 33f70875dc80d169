"""`--from`: turns the settings into a reading of files."""

from datetime import datetime

from collectors.files.rows import Hints
from collectors.files.source import read_files
from collectors.sources import Collection
from models.kinds import load_kinds
from models.report import TERM_DAYS
from models.usage import DAY_SECONDS
from recommender.settings import Settings


def collect_files(settings: Settings, now: datetime, *, whole: bool = False) -> Collection:
    """Files have a present of their own, their last sample. `whole` reads all of them if no length is set."""
    usual = None if whole and not settings.term else TERM_DAYS[settings.term or "long"] * DAY_SECONDS
    return read_files(
        settings.files,
        Hints(settings.columns, settings.gpu_model, settings.date_order, settings.decimal),
        load_kinds(settings.kinds),
        namespaces=settings.namespaces,
        seconds=settings.window or usual,
        end=settings.end.timestamp() if settings.end else None,
        by_default=not (settings.window or settings.term),
    )
