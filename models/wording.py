"""How times, durations and lists are put in findings and messages."""

from datetime import UTC, datetime


def length(seconds: float) -> str:
    """Spells a duration in full words: `15 days`, `36 hours`, `20 minutes`."""
    for unit, noun, least in ((86400, "day", 2), (3600, "hour", 1), (60, "minute", 0)):
        if seconds >= least * unit:
            count = round(seconds / unit, 1)
            return f"{count:g} {noun}{'' if count == 1 else 's'}"
    return "no time"


def moment(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%d %H:%M")
