"""/healthz, /metrics and /report, which only read what the last run and the last pass left."""

from collections.abc import Callable
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from models.outcomes import Pass
from recommender.serving.access import ReportAccess
from recommender.serving.http import large_reply, text_reply
from recommender.serving.metrics import (
    CONTENT_TYPE,
    nameless_pass_metrics,
    pass_metrics,
    run_metrics,
    withheld_metric,
)
from recommender.serving.runs import State


def report_routes(
    access: ReportAccess, state: Callable[[], State], last_pass: Callable[[], Pass | None]
) -> list[Route]:
    async def healthz(_: Request) -> Response:
        return text_reply("ok")  # alive, even if runs fail: a restart would not mend Prometheus

    def metrics(request: Request) -> Response:  # these two run in a thread, as they read a token's file
        refusal = access.metrics_refusal(request)
        if refusal and "Authorization" in request.headers:
            return refusal  # so that a scraper with the wrong token shows as down
        now, last = state(), last_pass()
        if refusal:
            parts = [now.nameless_metrics, withheld_metric(), nameless_pass_metrics(last) if last else b""]
        else:
            parts = [now.report_metrics, pass_metrics(last) if last else b""]
        return large_reply(CONTENT_TYPE, run_metrics(now.runs), *parts)

    def report(request: Request) -> Response:
        if refusal := access.report_refusal(request):
            return refusal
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
