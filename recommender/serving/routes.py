"""/healthz, /metrics and /report. They only read what the last run left."""

from collections.abc import Callable
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from recommender.serving.access import ReportAccess
from recommender.serving.http import large_reply, text_reply
from recommender.serving.metrics import CONTENT_TYPE, run_metrics
from recommender.serving.runs import State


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
