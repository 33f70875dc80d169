"""The annotations by which owners name themselves, opt out of advice, or opt in to automatic changes."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta

from models.automation import Automation
from models.values import Json, dig
from models.wording import counted

IGNORE_ANNOTATION = "gpu-rightsizer/ignore"
IGNORE_UNTIL_ANNOTATION = "gpu-rightsizer/ignore-until"
APPLY_ANNOTATION = "gpu-rightsizer/apply"
STOP_IDLE_AFTER_ANNOTATION = "gpu-rightsizer/stop-idle-after"
STOP_AT_ANNOTATION = "gpu-rightsizer/stop-at"
OWNER_KEYS = (
    "gpu-rightsizer/owner",
    "opendatahub.io/username",
    "hub.jupyter.org/username",
    "owner",  # Kubeflow puts it on a profile's namespace
    "openshift.io/requester",
)
_LONGEST = 254  # as long as an e-mail address can be


def opt_out_of(
    documents: Iterable[Json | None], today: date | None = None, max_snooze: timedelta | None = None
) -> str | None:
    """Quotes the annotation that opts out, if a workload, its templates, pods or namespace has one.

    A snooze includes its last day, in UTC. One that is miswritten holds until it is corrected: its owner
    meant to be left alone, and we cannot tell for how long. One that ends over `max_snooze` ahead does not.
    """
    today = today or datetime.now(UTC).date()
    return next((found for document in documents for found in _opt_outs(document, today, max_snooze)), None)


def max_snooze_in(policy: Automation, namespace: str) -> timedelta | None:
    """Returns how far ahead a snooze may end and still hold off a stop, or None where any may."""
    return policy.max_snooze if policy.covers(namespace) and "stop-idle" in policy.actions else None


def snooze_words(max_snooze: timedelta | None) -> str:
    """Spells the annotation that holds off a stop."""
    cap = "" if max_snooze is None else f", at most {counted(max_snooze.days, 'day')} ahead"
    return f"{IGNORE_UNTIL_ANNOTATION}: YYYY-MM-DD{cap}"


def is_opted_in(document: Json) -> bool:
    return annotation_text(document, APPLY_ANNOTATION).lower() == "true"


def annotation_text(document: Json | None, annotation: str) -> str:
    """Reads an annotation as trimmed text, empty if unset. A manifest may hold YAML's `true` or a date."""
    value = dig(document, "metadata", "annotations", annotation)
    return "" if value is None else str(value).strip()


def annotation_time(document: Json | None, annotation: str) -> datetime | None:
    """Reads an annotation as a UTC time; None if it is unset, or neither a date nor an RFC 3339 time."""
    try:
        time = datetime.fromisoformat(annotation_text(document, annotation).upper())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def _opt_outs(document: Json | None, today: date, max_snooze: timedelta | None) -> Iterator[str]:
    ignore = annotation_text(document, IGNORE_ANNOTATION)
    if ignore.lower() == "true":
        yield f'{IGNORE_ANNOTATION}: "true"'
    elif ignore[:4].isdigit() or ignore.count("/") == 2:
        yield f'{IGNORE_ANNOTATION}: "{ignore[:40]}" (a mistake: a date goes in {IGNORE_UNTIL_ANNOTATION})'
    if text := annotation_text(document, IGNORE_UNTIL_ANNOTATION):
        spelt = f'{IGNORE_UNTIL_ANNOTATION}: "{text[:40]}"'
        if (until := annotation_time(document, IGNORE_UNTIL_ANNOTATION)) is None:
            yield f"{spelt} (a mistake: give a date as YYYY-MM-DD)"
        elif today <= until.date() and (max_snooze is None or until.date() - today <= max_snooze):
            yield spelt


def owner_of(documents: Iterable[Json | None], keys: Sequence[str] = ()) -> str | None:
    """Returns the person that the first such document names. Give the nearest first, the namespace last."""
    for document in documents:
        for key in keys or OWNER_KEYS:
            for section in ("annotations", "labels"):
                value = dig(document, "metadata", section, key)
                if isinstance(value, str) and value.strip():
                    return value.strip()[:_LONGEST]
    return None
