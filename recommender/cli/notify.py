"""`recommend notify`: one message for each namespace and owner."""

import argparse
import contextlib
import logging
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from models.errors import RightsizerError, UsageError
from recommender.formats.terminal import printable
from recommender.settings import Settings

if TYPE_CHECKING:
    from models.report import Report

GROUPS = ("scope", "store", "notify")
OUTPUTS = ()
USAGE = "%(prog)s --report R --store DIR [--yes] [options]"

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report", type=Path, metavar="R", help="saved with -o json (default: the store's latest)"
    )
    parser.add_argument("--yes", action="store_true", help="send; without it, the messages are only shown")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from recommender.notifying.messages import messages_of
    from recommender.notifying.routes import Routes
    from recommender.store.sent_notices import SentNotices

    routes = Routes(settings, os.environ)
    if arguments.yes and not routes:
        raise UsageError(
            "There is nowhere to send to.", "Set GPU_RIGHTSIZER_NOTIFY_URL, or [[notify_routes]] in --config."
        )
    if arguments.yes and not settings.store:
        raise UsageError("Without a store, every run would send everything again.", "Add --store DIR.")
    if (report := _report(arguments.report, settings)) is None:
        _log.warning("The store has no report yet, so there is nothing to send.")
        return 0
    if missing := report.not_covering(settings.namespaces):
        _log.warning("The report has nothing on %s, so nobody there is told.", ", ".join(missing))
    sent, now = SentNotices(settings.store) if settings.store else None, datetime.now(UTC)
    repeat_after, failed = timedelta(seconds=settings.notify_repeat_after), 0
    with sent.locked() if sent and arguments.yes else contextlib.nullcontext():
        recent = {key for key, at in (sent.delivered() if sent else {}).items() if now - at < repeat_after}
        messages = messages_of(report, settings.namespaces, recent)
        for message in messages:
            destination, body = (
                routes.destination(message.namespace, message.owner),
                message.body(report, now.date()),
            )
            whom = printable(f"{message.namespace}, {message.owner or 'no known owner'}"[:200])
            if not (arguments.yes and sent):
                print(f"To: {whom}, through {destination.name if destination else 'no route'}")
                print(f"Subject: {message.title}\n\n{body}\n")
            elif destination is None:
                _log.warning("%s: no route matches, so nothing was sent.", whom)
            elif destination.send(message.title, body):
                sent.record((notice.key for notice in message.notices), repeat_after)
                _log.info("%s: sent to %s.", whom, destination.name)
            else:
                _log.error("%s: could not send to %s.", whom, destination.name)
                failed += 1
    if failed:
        raise RightsizerError(
            f"{failed} of {len(messages)} messages were not delivered.",
            "Check that the server is up and takes the URL's credentials. The next run tries them again.",
        )
    if not (messages and arguments.yes):
        print("Nothing was sent. Add --yes to send." if messages else "Nobody has anything new to hear.")
    return 0


def _report(path: Path | None, settings: Settings) -> "Report | None":
    from collectors.documents import read_document
    from models.report import Report
    from recommender.store.documents import DocumentStore

    if path:
        report: Report | None = read_document(path, Report)
    elif settings.store:
        report = DocumentStore(settings.store).latest(Report, "cluster")
    else:
        raise UsageError("There is no report to tell of.", "Give --report R, or --store DIR.")
    if report and report.policy != "default":
        raise RightsizerError(
            "That report was made with --policy kruize, which is for comparison only.", "Make one without."
        )
    return report
