"""Stand-ins for Amazon's, Google's and Azure's managed Prometheus, in front of a real one.

They enforce the documented rules on queries, and no login. Each refusal is noted in `broken`.

    with Managed(prometheus.url, "azure") as service:
        ...  # give the product service.url
        assert not service.broken
"""

import re
import time
from types import SimpleNamespace

from tests.servers.proxies import Proxy, prometheus_error
from tests.servers.tenancy import MATCHER, TOKEN

SERVICES = ("amazon", "google", "azure")
_DAY = 86400
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": _DAY}


class Managed(Proxy):
    def __init__(self, upstream, service, **options):
        super().__init__(upstream, **options)
        self.service, self.broken = service, []

    def _refusal(self, request):
        for rule in {"amazon": _amazon, "google": _google, "azure": _azure}[self.service](request):
            self.broken.append((rule, request.path, request.query[:200]))
            return prometheus_error(400, "bad_data", rule)
        return super()._refusal(request)

    def _forward(self, request):
        """Azure lists only a range's last 12 hours, ignores case, and here answers in lower case."""
        if self.service != "azure":
            return super()._forward(request)
        params = request.params
        if request.path.endswith("/series"):
            start, end = _range(request)
            params["start"] = [str(max(start, end - 12 * 3600))]
        for key in params.keys() & {"query", "match[]"}:
            params[key] = [text.lower() for text in params[key]]
        return super()._forward(SimpleNamespace(method=request.method, path=request.path, params=params))


def lower_case(telemetry):
    """The series as Azure's stand-in must hold them: names, labels and values in lower case."""
    for series in telemetry:
        yield series._replace(labels={key.lower(): value.lower() for key, value in series.labels.items()})


def _amazon(request):
    if _seconds_covered(request) > 32 * _DAY:
        yield "the time range exceeds 32 days"


def _google(request):
    for matchers in _selectors(request):
        if any(label == "__name__" and operator != "=" for label, operator, _ in matchers):
            yield "=~ is an unsupported matchtype for the __name__ label"


def _azure(request):
    yield from _amazon(request)
    yield from _google(request)
    for matchers in _selectors(request):
        if sum(label == "__name__" for label, _, _ in matchers) != 1:
            yield "a selector needs exactly one matcher on __name__"
        if request.path.endswith("/series") and any("~" in operator for _, operator, _ in matchers):
            yield "the series API takes no regular expression"
    if "/label/" in request.path and "/label/__name__/" not in request.path:
        yield "label values exist only for __name__"
    if request.path.endswith("_range"):
        start, end = _range(request)
        if end - start >= 2 * _DAY and float(request.params["step"][0]) < 60:
            yield "the step must be 60 s or more"


def _selectors(request):
    """The matchers of each selector, with its metric's name as one of them."""
    for token in TOKEN.finditer(request.query):
        if token["name"] or token["bare"]:
            named = [("__name__", "=", token["name"])] if token["name"] else []
            yield named + MATCHER.findall(token["matchers"] or token["bare"] or "")


def _range(request):
    end = float(request.params.get("end", [time.time()])[0])
    return float(request.params.get("start", [end])[0]), end


def _seconds_covered(request):
    """From start to end, and the longest range within the query."""
    start, end = _range(request)
    ranges = re.findall(r"\[((?:\d+(?:ms|[smhd]))+)[:\]]", request.query)
    lengths = (sum(int(n) * _UNITS[unit] for n, unit in re.findall(r"(\d+)(ms|\w)", text)) for text in ranges)
    return end - start + max(lengths, default=0)
