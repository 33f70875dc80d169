"""How far back a run reads."""

from models.report import TERM_DAYS
from models.usage.buckets import DAY_SECONDS
from recommender.settings import Settings


def window_length(settings: Settings) -> float:
    """Returns the window's seconds: --window, or else --term, or else the long term."""
    return settings.window or TERM_DAYS[settings.term or "long"] * DAY_SECONDS
