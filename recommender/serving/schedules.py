"""Reads a schedule as a Kubernetes CronJob does.

APScheduler's own cron trigger reads the same text differently: its week starts on Monday, it wants the
day of the month and the weekday both to match, and it moves a time that a clock change skips.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from models.durations import parse_duration
from models.errors import UsageError

MAX_LENGTH = 1000
_LONGEST_GAP_DAYS = 8 * 366  # 29 February, across the year 2100
_EXAMPLE = "Give minute, hour, day, month and weekday in quotes, such as '0 6 * * 1-5', or @daily."
_SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_TERM = re.compile(r"(?:(?P<any>[*?])|(?P<low>\w+)(?:-(?P<high>\w+))?)(?:/(?P<step>[0-9]+))?", re.ASCII)


class _Field(NamedTuple):
    name: str
    low: int
    high: int
    names: str = ""


_WEEKDAY = _Field("weekday", 0, 6, "sun mon tue wed thu fri sat")
_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day", 1, 31),
    _Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    _WEEKDAY,
)


@dataclass(frozen=True)
class Interval:
    seconds: float

    def next_after(self, moment: datetime) -> datetime:
        return moment.astimezone(UTC) + timedelta(seconds=self.seconds)


@dataclass(frozen=True)
class Crontab:
    """Fires whenever the zone's clock shows a matching time: never in a skipped hour, twice in a repeat."""

    minutes: frozenset[int]
    hours: frozenset[int]
    days: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]  # Sunday is 0
    either_day: bool  # both day fields are restricted, so one match is enough
    zone: tzinfo

    def next_after(self, moment: datetime) -> datetime:
        today = moment.astimezone(self.zone).date()
        for day in (today + timedelta(days=ahead) for ahead in range(_LONGEST_GAP_DAYS)):
            if self._runs_on(day) and (later := [when for when in self._moments(day) if when > moment]):
                return min(later)
        raise UsageError("--schedule names a time that never comes.", "Check its day and month.")

    def _runs_on(self, day: date) -> bool:
        matches = (day.day in self.days, day.isoweekday() % 7 in self.weekdays)
        return day.month in self.months and (any(matches) if self.either_day else all(matches))

    def _moments(self, day: date) -> Iterator[datetime]:
        for clock in (time(hour, minute) for hour in self.hours for minute in self.minutes):
            for fold in (0, 1):
                moment = datetime.combine(day, clock.replace(fold=fold), self.zone).astimezone(UTC)
                if moment.astimezone(self.zone).time() == clock:
                    yield moment


Schedule = Crontab | Interval


def parse_schedule(text: str, zone_name: str = "UTC") -> Schedule:
    zone = _zone(zone_name)
    if len(text) > MAX_LENGTH:
        raise UsageError(f"--schedule is over the limit of {MAX_LENGTH} characters.", _EXAMPLE)
    normalised = " ".join(text.lower().split())
    if normalised.startswith(("tz=", "cron_tz=")):
        raise UsageError("--schedule cannot hold a time zone.", "Pass it as --time-zone.")
    if normalised.startswith("@every "):
        try:
            return Interval(max(1, int(parse_duration(normalised.removeprefix("@every ")))))
        except ValueError as error:
            raise UsageError(f"Bad --schedule {text!r}: {error}.") from None
    words = _SHORTHANDS.get(normalised, normalised).split()
    if len(words) != len(_FIELDS):
        raise UsageError(f"Bad --schedule {text!r}: it is neither five fields nor a shorthand.", _EXAMPLE)
    try:
        minutes, hours, days, months, weekdays = map(_values, _FIELDS, words)
    except ValueError as error:
        raise UsageError(f"Bad --schedule {text!r}: {error}.", _EXAMPLE) from None
    either_day = not (_unrestricted(words[2]) or _unrestricted(words[4]))
    return Crontab(minutes, hours, days, months, weekdays, either_day, zone)


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"Unknown --time-zone {name!r}.", "Give a name such as Europe/Berlin.") from None


def _unrestricted(word: str) -> bool:
    """Tells whether a field means any day. To a CronJob `*/2` does not, though it does to classic cron."""
    return any(re.fullmatch(r"[*?](/0*1)?", term) for term in word.split(","))


def _values(field: _Field, word: str) -> frozenset[int]:
    values: set[int] = set()
    for term in filter(None, word.split(",")):
        match = _TERM.fullmatch(term)
        if not match:
            raise ValueError(f"cannot read the {field.name} {term!r}")
        low = field.low if match["any"] else _number(field, match["low"])
        open_ended = match["any"] or match["step"]
        high = _number(field, match["high"]) if match["high"] else field.high if open_ended else low
        step = int(match["step"] or 1)
        if low > high or step == 0:
            raise ValueError(f"the {field.name} {term!r} must run upwards, in steps of 1 or more")
        values.update(range(low, high + 1, step))
    if not values:
        raise ValueError(f"the {field.name} is empty")
    return frozenset(value % 7 if field is _WEEKDAY else value for value in values)


def _number(field: _Field, word: str) -> int:
    names = field.names.split()
    if word in names:
        return field.low + names.index(word)
    # A CronJob refuses 7 for Sunday; every crontab takes it, and it can mean nothing else.
    if word.isdigit() and field.low <= int(word) <= field.high + (field is _WEEKDAY):
        return int(word)
    raise ValueError(f"the {field.name} {word!r} is not from {field.low} to {field.high}")
