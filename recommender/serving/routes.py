"""/healthz, /metrics and /report, which only read what the last run left, and who may read the report."""

import hmac
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from collectors.text_files import read_text
from models.errors import RightsizerError, UsageError
from recommender.serving.http import large_reply, text_reply
from recommender.serving.listening import is_loopback
from recommender.serving.metrics import CONTENT_TYPE, run_metrics
from recommender.serving.runs import State

TOKEN_VARIABLE = "GPU_RIGHTSIZER_REPORT_TOKEN"
HOW_TO_OPEN = f"Pass --report-token-file, or set {TOKEN_VARIABLE}."
_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportAccess:
    """Admits whoever has the token or, if there is none, only callers on loopback."""

    on_loopback: bool
    token_file: Path | None = None
    token_text: str | None = field(default=None, repr=False)

    def token(self) -> str | None:
        """Reads the token afresh each time, so that a rotated Secret counts at once."""
        text = read_text(self.token_file) if self.token_file else self.token_text
        if text is not None and not re.fullmatch(r"[!-~]{1,4096}", text.strip()):
            raise UsageError(
                f"{self.token_file or TOKEN_VARIABLE} does not hold a token.",
                "Give one word of up to 4096 ASCII characters, such as `openssl rand -hex 32` prints.",
            )
        return text and text.strip()

    def refusal(self, authorization: str, host: str) -> tuple[HTTPStatus, str] | None:
        """Says why a request with these headers may not have the report, or returns None if it may."""
        try:
            token = self.token()
        except RightsizerError as error:
            _LOG.error("%s", error)
            return HTTPStatus.SERVICE_UNAVAILABLE, "The server cannot read its token. See its log."
        if token is None:
            # A web page can point its own name at 127.0.0.1, but cannot choose the Host header.
            if self.on_loopback and _names_loopback(host):
                return None
            return HTTPStatus.FORBIDDEN, f"Beyond localhost the report needs a token. {HOW_TO_OPEN}"
        scheme, _, offered = authorization.strip().partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), token.encode()):
            return None
        return HTTPStatus.UNAUTHORIZED, "Send the token as `Authorization: Bearer TOKEN`."


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "localhost")
    except ValueError:
        return False


def report_routes(access: ReportAccess, state: Callable[[], State]) -> list[Route]:
    async def healthz(_: Request) -> Response:
        return text_reply("ok")  # alive, even if runs fail: a restart would not mend Prometheus

    async def metrics(_: Request) -> Response:
        now = state()
        return large_reply(CONTENT_TYPE, run_metrics(now.runs), now.report_metrics)

    def report(request: Request) -> Response:  # in a thread, as it reads the token's file
        if refusal := access.refusal(
            request.headers.get("Authorization", ""), request.headers.get("Host", "")
        ):
            status, reason = refusal
            challenge = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
            return text_reply(reason, status, challenge)
        if (document := state().report_json) is None:
            return text_reply(
                "No run has succeeded yet. See the server's log.", HTTPStatus.SERVICE_UNAVAILABLE
            )
        return large_reply("application/json", document)

    async def index(request: Request) -> Response:
        status = HTTPStatus.NOT_FOUND if request.path_params["path"] else HTTPStatus.OK
        return text_reply("The routes are /healthz, /metrics and /report.", status)

    return [
        Route("/healthz", healthz),
        Route("/metrics", metrics),
        Route("/report", report),
        Route("/{path:path}", index),
    ]
