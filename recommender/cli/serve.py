"""`recommend serve`: the report on a schedule, with metrics."""

import argparse
import logging
import os
from datetime import UTC, datetime
from pathlib import Path

from models.errors import RightsizerError
from recommender.cli import report as report_command
from recommender.cli.arguments import length
from recommender.cli.tls_flags import add_tls_arguments, tls_of
from recommender.configuration import declared
from recommender.serving.access import HOW_TO_OPEN, TOKEN_VARIABLE, ReportAccess, is_loopback
from recommender.settings import Settings

GROUPS = report_command.GROUPS
OUTPUTS = ()
USAGE = "%(prog)s --schedule CRON [options]"
_LOG = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--schedule", required=True, metavar="CRON", help="as in a CronJob; the first run is at start")
    add("--time-zone", default="UTC", metavar="ZONE", help="of the schedule (default: UTC)")
    add(
        "--deadline",
        type=length,
        default="2h",
        metavar="LENGTH",
        help="stop a run that takes longer (default: 2h)",
    )
    add("--address", default="127.0.0.1", help="to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8080, help="default: 8080")
    about = f"the bearer token for /report, needed beyond loopback [{TOKEN_VARIABLE}]"
    add("--report-token-file", type=Path, metavar="FILE", help=about)
    add_tls_arguments(parser)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from recommender.serving.http import HttpServer
    from recommender.serving.routes import report_routes
    from recommender.serving.runs import REPORT_COMMAND, Runner
    from recommender.serving.schedules import parse_schedule
    from recommender.serving.service import serve
    from recommender.store.documents import DocumentStore
    from recommender.store.latest import report_like_a_run

    schedule = parse_schedule(arguments.schedule, arguments.time_zone)
    schedule.next_after(datetime.now(UTC))  # refuses 30 February
    access, namespaces = _access(arguments), _scope(settings)
    runner = Runner([*REPORT_COMMAND, *_report_flags(arguments)], arguments.deadline)
    routes = report_routes(access, lambda: runner.state)
    with HttpServer(routes, arguments.address, arguments.port, tls_of(arguments)) as server:
        try:
            if settings.store and (
                stored := report_like_a_run(DocumentStore(settings.store), settings, namespaces)
            ):
                runner.restore(stored)
        except RightsizerError as error:
            _LOG.warning("Starting without a stored report. %s", error)
        serve(schedule, runner, server)
    return 0


def _access(arguments: argparse.Namespace) -> ReportAccess:
    token_text = os.environ.get(TOKEN_VARIABLE) or None
    access = ReportAccess(is_loopback(arguments.address), arguments.report_token_file, token_text)
    if access.token() is None and not access.on_loopback:
        _LOG.warning("/report is closed, as %s is not loopback. %s", arguments.address, HOW_TO_OPEN)
    return access


def _report_flags(arguments: argparse.Namespace) -> list[str]:
    """The flags that were given for the report. Each run reads the variables and the files for itself."""
    flags = ["--output=json", *([f"--config={arguments.config}"] if arguments.config else [])]
    for name, given in vars(arguments).items():
        if name in Settings.model_fields:
            flag = declared(name)["flags"][-1]
            values = given if isinstance(given, list) else [given]
            flags += (flag if value is True else f"{flag}={value}" for value in values)
    return flags


def _scope(settings: Settings) -> tuple[str, ...]:
    """The namespaces that runs will read; empty is all. Refuses what no later run could mend."""
    from recommender import pipeline
    from recommender.sources.connections import named_namespaces, open_sources

    pipeline.options_of(settings)
    if settings.demo or settings.files:
        return settings.namespaces
    _, kube = open_sources(settings)
    return named_namespaces(settings, kube)
