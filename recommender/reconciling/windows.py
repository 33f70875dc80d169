"""Tells which actions the maintenance windows keep from beginning now."""

from datetime import datetime, timedelta

from models.automation import Automation, Disruptive
from models.errors import UsageError
from models.refusals import Code, Refusal
from models.wording import moment
from recommender.serving.schedules import Interval, parse_schedule

_BEFORE_THE_FIRST_PASS = timedelta(hours=1)


def closed_actions(
    policy: Automation, now: datetime, last_pass: datetime | None
) -> dict[Disruptive, Refusal]:
    opens: dict[Disruptive, list[datetime]] = {}
    for window in policy.windows:
        since = now - window.duration if window.duration else last_pass or now - _BEFORE_THE_FIRST_PASS
        try:
            schedule = parse_schedule(window.schedule, policy.time_zone)
            if isinstance(schedule, Interval):  # counted from the epoch, since a pass comes more often
                since -= timedelta(seconds=since.timestamp() % schedule.seconds)
            at = schedule.next_after(since)
        except UsageError as error:
            cause = f"Bad maintenance window {window.schedule[:80]!r} in {policy.time_zone[:80]!r}."
            fix = (
                'Give a schedule as in a CronJob, such as "0 22 * * 1-5", and a zone such as "Europe/Berlin".'
            )
            raise UsageError(cause, fix) from error
        for action in window.actions:
            opens.setdefault(action, []).append(at)
    return {
        action: Refusal(
            Code.OUTSIDE_WINDOW, f"Its next maintenance window opens at {moment(at)} UTC.", retry_at=at
        )
        for action, times in opens.items()
        if (at := min(times)) > now
    }
