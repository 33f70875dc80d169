"""Sends each owner what they have not heard lately, and remembers what was delivered."""

import contextlib
import logging
import time
from collections import defaultdict
from datetime import datetime, timedelta

from models.errors import RightsizerError
from models.report import Report
from recommender.formats.terminal import printable
from recommender.notifying.messages import messages_of
from recommender.notifying.routes import Routes
from recommender.settings import Settings
from recommender.store.sent_notices import SentNotices

SEND_SECONDS = 30.0  # for one message, in all its parts
FAILING_SECONDS = 60.0  # once a route has only failed for this long, its other messages wait for the next run

_LOG = logging.getLogger(__name__)


def deliver(report: Report, routes: Routes, settings: Settings, now: datetime, *, send: bool) -> int:
    """Sends the messages that are due and returns their number. Without `send` or a store, it prints them.

    A message that fails does not hold up the others: the error is raised after the last one. A delivery is
    recorded after it is made, so a run that is killed in between repeats that message and loses none.
    """
    if missing := report.not_covering(settings.namespaces):
        _LOG.warning("The report has nothing on %s, so nobody there is told.", ", ".join(missing))
    sent = SentNotices(settings.store) if settings.store else None
    repeat_after, failed = timedelta(seconds=settings.notify_repeat_after), 0
    failing_for: dict[str, float] = defaultdict(float)
    with sent.sending(repeat_after, now) if sent and send else contextlib.nullcontext():
        delivered = sent.delivered() if sent else {}
        recent = {key for key, at in delivered.items() if now - at < repeat_after}
        messages = messages_of(report, settings.namespaces, recent, delivered, settings)
        for message in messages:
            destination = routes.destination(message.namespace, message.owner)
            body = message.body(report, now.date())
            whom = printable(f"{message.namespace}, {message.owner or 'no known owner'}"[:200])
            if not (send and sent):
                print(f"To: {whom}, through {destination.name if destination else 'no route'}")
                print(f"Subject: {message.title}\n\n{body}\n")
            elif destination is None:
                _LOG.warning("%s: no route matches, so nothing was sent.", whom)
            elif failing_for[destination.route] >= FAILING_SECONDS:
                _LOG.error("%s: not tried, as %s keeps failing.", whom, destination.route)
                failed += 1
            else:
                started = time.monotonic()
                if destination.send(message.title, body, SEND_SECONDS):
                    sent.record((notice.key for notice in message.notices), now)
                    _LOG.info("%s: sent to %s.", whom, destination.name)
                    failing_for[destination.route] = 0
                else:
                    _LOG.error("%s: could not send to %s.", whom, destination.name)
                    failing_for[destination.route] += time.monotonic() - started
                    failed += 1
    if failed:
        raise RightsizerError(
            f"{failed} of {len(messages)} messages were not delivered.",
            f"Check that the server takes the URL's credentials, and answers within {SEND_SECONDS:g} seconds "
            "with no redirect. The next run tries them again.",
        )
    return len(messages)
