"""`recommend dashboard`: checks what it was given, then runs the dashboard until it is stopped."""

import contextlib
import ipaddress
import logging
import os
import re
import tempfile
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator

from collectors.documents import read_document
from models.errors import RightsizerError, UsageError
from models.plan import Plan
from models.report import Report
from recommender import pipeline
from recommender.cli.flags import CommandFlags, flag
from recommender.dashboard_process.launch import STALE_AFTER_SECONDS, Launch, Login, run_server, until_stopped
from recommender.serving.listening import is_loopback, listen
from recommender.settings import Duration, Settings
from recommender.sources.connections import require_kube

GROUPS = ("store", "kubernetes")
OUTPUTS = ()
USAGE = "%(prog)s (--store DIR | --report R | --demo) [options]"

_LOG = logging.getLogger(__name__)


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise ValueError("give a number from 1 to 65535")
    return int(text)


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]")))
    except ValueError:
        raise ValueError("give an IP address, such as 127.0.0.1 or 0.0.0.0") from None


def _host(text: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[A-Za-z0-9._-]+|[0-9A-Fa-f]*(:[0-9A-Fa-f]*){2,7}", text):
        raise ValueError("give a name without a scheme or port, such as gpus.example.com")
    return text


def _header(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise ValueError("give a header's name, such as X-Forwarded-User")
    return text


Header = Annotated[str, AfterValidator(_header)]
_shown, _server = partial(flag, group="what to show"), partial(flag, group="server")
_login = partial(
    flag,
    group="behind a login proxy",
    group_about="each viewer sees only the namespaces where Kubernetes lets them list pods",
)


class Flags(CommandFlags):
    report: Path | None = _shown("a report saved with -o json; --store adds its charts", metavar="R")
    plan: Path | None = _shown("a plan saved with -o json (default: the store's latest)", metavar="P")
    demo: bool = _shown("a built-in synthetic cluster", False)
    namespaces: tuple[str, ...] = _shown(
        "only this namespace; repeat for more (default: all)", (), flags=["-n", "--namespace"], metavar="NS"
    )
    stale_after: Duration | None = _shown("warn of an older report (default: 36h)")

    port: Annotated[int, BeforeValidator(_port)] = _server("default: 8501", "8501", metavar="N")
    address: Annotated[str, AfterValidator(_address)] = _server(
        "default: 127.0.0.1", "127.0.0.1", metavar="IP"
    )
    allowed_host: tuple[Annotated[str, AfterValidator(_host)], ...] = _server(
        "a name that browsers use for it, besides localhost; repeat for more", (), metavar="HOST"
    )

    user_header: Header | None = _login("such as X-Forwarded-User", metavar="NAME")
    groups_header: Header | None = _login("such as X-Forwarded-Groups", metavar="NAME")
    user_prefix: str = _login("the API server's --oidc-username-prefix", "", metavar="TEXT")
    group_prefix: str = _login("the API server's --oidc-groups-prefix", "", metavar="TEXT")


def run(flags: Flags, settings: Settings) -> int:
    with until_stopped(), contextlib.ExitStack() as cleanup:
        _check_flags(flags, settings)
        listen(flags.address, flags.port).close()  # so that a port in use is named at once
        report, plan = _checked(flags.report, Report, cleanup), _checked(flags.plan, Plan, cleanup)
        store = _store(settings, cleanup)
        _warn_of_exposure(flags)
        launch = Launch(
            address=flags.address,
            port=flags.port,
            allowed_hosts=flags.allowed_host,
            store=store,
            report=report,
            plan=plan,
            namespaces=settings.namespaces,
            stale_after_seconds=flags.stale_after or STALE_AFTER_SECONDS,
            login=Login.model_validate(dict(flags)) if flags.user_header else None,
            flags=flags.given_settings,
            config=flags.config,
        )
        run_server(launch)
    return 0


def _check_flags(flags: Flags, settings: Settings) -> None:
    if not (settings.demo or settings.store or flags.report):
        raise UsageError("There is nothing to show.", "Pass --store DIR, --report R or --demo.")
    if settings.demo and (flags.report or flags.plan or flags.given("store")):
        raise UsageError("--demo excludes --store, --report and --plan.", "Drop one.")
    if flags.user_header:
        require_kube(settings)
    elif flags.groups_header or flags.user_prefix or flags.group_prefix:
        raise UsageError(
            "--groups-header and the prefixes have no effect without --user-header.",
            "Name the header in which the login proxy sends the user.",
        )


def _store(settings: Settings, cleanup: contextlib.ExitStack) -> Path | None:
    if settings.demo:
        from recommender.dashboard_process.demo_store import fill_demo_store

        pipeline.collect(settings, now := datetime.now(UTC))  # refuses a namespace that the demo lacks
        store = _temporary_folder(cleanup)
        _LOG.info("Building the demo from synthetic data.")
        fill_demo_store(store, now)
        return store
    if settings.store and not os.path.isdir(settings.store):  # noqa: PTH112 (Path.is_dir can raise)
        if os.path.lexists(settings.store):
            raise UsageError(f"{settings.store} is not a folder.", "For a saved report, use --report.")
        _LOG.warning("There is no %s yet; the dashboard is empty until a run fills it.", settings.store)
    return settings.store


def _checked(path: Path | None, shape: type[BaseModel], cleanup: contextlib.ExitStack) -> Path | None:
    """Checks a saved document, and returns a path from which the server can read it."""
    if path is None:
        return None
    document = read_document(path, shape)
    if path.is_file() and path.parent not in (Path("/dev"), Path("/dev/fd")):
        return path
    copy = _temporary_folder(cleanup) / "document.json"  # a pipe can be read only once, and only here
    copy.write_text(document.model_dump_json(), encoding="utf-8")
    return copy


def _temporary_folder(cleanup: contextlib.ExitStack) -> Path:
    try:
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpu-rightsizer-")))
    except OSError as error:
        raise RightsizerError("Cannot make a temporary folder.", "Set TMPDIR to a writable one.") from error


def _warn_of_exposure(flags: Flags) -> None:
    if is_loopback(flags.address):
        return
    if flags.user_header:
        _LOG.warning("Whoever reaches this port can claim to be anyone. Let only the login proxy reach it.")
    else:
        _LOG.warning("There is no login: whoever reaches this port sees every namespace shown.")
    if not flags.allowed_host:
        _LOG.warning("Pages stay blank under any name but localhost. Add yours with --allowed-host.")
