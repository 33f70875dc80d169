"""A raw-JSON client for the API server, with timeouts, paging and errors that name their fix.

The generated typed API is not used: it is 20 times slower, and one odd object fails a whole list.
"""

import logging
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

import orjson
import urllib3

from models.errors import RightsizerError, caused_by
from models.values import Json, dig

PAGE_SIZE = 500
BRIEF_OUTAGE_SECONDS = 5.0  # long enough for a load balancer to fail over

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4.0
_BLIP_SECONDS = 0.5  # any call is repeated for this long, which allows for three tries
_WATCH_SECONDS = 60
_OUTAGE_STATUSES = (429, 500, 502, 503, 504)
_ADD_ON_PATH = re.compile(r"/apis/[^/]*\.")
_LOG = logging.getLogger(__name__)


class ApiError(RightsizerError):
    """The API server answered, and refused."""

    def __init__(self, status: int, cause: str, fix: str = "", body: Json | None = None) -> None:
        super().__init__(cause, fix)
        self.status = status
        self.body = body or {}


class _NoAnswer(RightsizerError):
    def __init__(self, cause: str, fix: str, *, unsent: bool = False) -> None:
        super().__init__(cause, fix)
        self.unsent = unsent


class KubeClient:
    """Reads from the API server. The applier has the one subclass that writes."""

    def __init__(self, api_client: Any, timeout_seconds: float, namespace: str | None = None) -> None:
        self.api_client = api_client
        self.timeout_seconds = timeout_seconds
        self.namespace = namespace  # the context's or the service account's
        self.server: str = api_client.configuration.host.rstrip("/")
        self._outage_seconds = 0.0  # until its first answer, a silent server may just be a wrong address
        self._watching = False
        self._down_since: float | None = None

    def wait_out_outages(self, seconds: float) -> None:
        """Waits that long from now on for a server that is down, as a command that watches a change must."""
        self._outage_seconds, self._watching = max(seconds, BRIEF_OUTAGE_SECONDS), True

    def get(self, path: str, **query: str | int) -> Json:
        return self._send("GET", path, query)

    def find(self, path: str) -> Json | None:
        """Returns the object, or None if it does not exist."""
        try:
            return self.get(path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def list(self, path: str, **query: str | int) -> Iterator[Json]:
        """Yields every item, a page at a time, with the `kind` and `apiVersion` that lists leave out."""
        query["limit"] = PAGE_SIZE
        while True:
            page = self.get(path, **query)
            kind, version = page.get("kind", "").removesuffix("List"), page.get("apiVersion")
            yield from ({"kind": kind, "apiVersion": version} | item for item in page.get("items") or ())
            if not (token := dig(page, "metadata", "continue")):
                return
            query["continue"] = token

    def try_list(self, path: str, **query: str | int) -> tuple[Json, ...] | None:
        """Returns the items: none for a kind that is not installed, and None if listing is forbidden."""
        try:
            return tuple(self.list(path, **query))
        except ApiError as error:
            if error.status in (403, 404):
                return () if error.status == 404 else None
            raise

    def watch(self, path: str, resource_version: str) -> Iterator[Json]:
        """Yields the events after that version, until the server ends the call after a minute."""
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": resource_version}
        url = self._url(path, query | {"timeoutSeconds": str(_WATCH_SECONDS)})
        timeouts = (self.timeout_seconds, self.timeout_seconds + _WATCH_SECONDS)
        try:
            with self.api_client.call_api(
                "GET", url, self._headers(), None, None, timeouts
            ).response as reply:
                if reply.status >= 400:
                    raise self._api_error(reply.status, f"watch {path}", {})
                yield from map(orjson.loads, reply)
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error) from error

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str | int],
        body: Any = None,
        content_type: str = "application/json",
    ) -> Json:
        """Makes the call, and repeats it through an outage. All calls share the time that one may last."""
        pause, began = _FIRST_PAUSE_SECONDS, time.monotonic()
        while True:
            try:
                content = self._send_once(method, path, query, body, content_type)
            except RightsizerError as error:
                if not self._can_repeat(error, method):
                    self._down_since = None if isinstance(error, ApiError) else self._down_since
                    raise
                if not self._waits_for(error, path, began) and time.monotonic() - began >= _BLIP_SECONDS:
                    raise
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._down_since, self._outage_seconds = None, self._outage_seconds or BRIEF_OUTAGE_SECONDS
                return content

    def _can_repeat(self, error: RightsizerError, method: str) -> bool:
        """Says whether the call may succeed later. A write is repeated only if it was surely not taken."""
        if not isinstance(error, ApiError):
            return isinstance(error, _NoAnswer) and (method == "GET" or error.unsent)
        if method == "GET":
            return error.status in _OUTAGE_STATUSES
        # The API server's own 503 comes as a Status. A proxy's may come after it has passed the write on.
        return self._watching and error.status == 503 and error.body.get("kind") == "Status"

    def _waits_for(self, error: RightsizerError, path: str, began: float) -> bool:
        """Notes an outage, and says whether any time is left to wait for its end."""
        if isinstance(error, ApiError) and error.status == 429:  # it is the right server, and asks for time
            self._outage_seconds = self._outage_seconds or BRIEF_OUTAGE_SECONDS
        elif isinstance(error, ApiError) and _ADD_ON_PATH.match(path) and not self._watching:
            return False  # an add-on, such as metrics-server, may be down for days; a report does without it
        is_new, self._down_since = self._down_since is None, self._down_since or began
        waits = time.monotonic() - self._down_since < self._outage_seconds
        if is_new and waits:
            _LOG.warning("%s Trying again for up to %g s.", error.cause, self._outage_seconds)
        return waits

    def _send_once(
        self, method: str, path: str, query: Mapping[str, str | int], body: Any, content_type: str
    ) -> Json:
        from kubernetes.client.exceptions import ApiException

        url, headers = self._url(path, query), self._headers(content_type)
        try:
            response = self.api_client.call_api(method, url, headers, body, None, self.timeout_seconds)
            data = response.read()
        except (urllib3.exceptions.HTTPError, ApiException) as error:
            raise self._unreachable(error) from error
        try:
            content = orjson.loads(data)
        except orjson.JSONDecodeError:
            content = None
        if response.status >= 400:
            raise self._api_error(response.status, path, content if isinstance(content, dict) else {})
        if not isinstance(content, dict):
            raise RightsizerError(
                f"{self.server} answered with a login page or other text, not the Kubernetes API.",
                "Use the API server's own address, as `kubectl cluster-info` shows it.",
            )
        return content

    def _url(self, path: str, query: Mapping[str, str | int]) -> str:
        return self.server + quote(path, safe="/:") + (f"?{urlencode(query)}" if query else "")

    def _headers(self, content_type: str = "application/json") -> dict[str, str]:
        headers = {"Accept": "application/json", "Content-Type": content_type, "User-Agent": "gpu-rightsizer"}
        for setting in self.api_client.configuration.auth_settings().values():
            if setting["value"]:
                headers[setting["key"]] = setting["value"]
        return headers

    def _unreachable(self, error: Exception) -> RightsizerError:
        reason = getattr(error, "reason", None) or error
        where = f"the Kubernetes API server at {self.server}"
        hung_up = caused_by(error, ssl.SSLEOFError, ssl.SSLZeroReturnError)  # as a load balancer does
        if caused_by(error, urllib3.exceptions.SSLError, ssl.SSLError) and not hung_up:
            return _NoAnswer(
                f"The TLS connection to {where} could not be verified.",
                "Give its CA in the kubeconfig or in KUBE_CA_DATA.",
            )
        refused = isinstance(reason, urllib3.exceptions.NewConnectionError)
        if isinstance(reason, urllib3.exceptions.TimeoutError) and not refused:
            return _NoAnswer(
                f"Timed out after {self.timeout_seconds:g} s waiting for {where}.",
                "Retry, or raise --timeout.",
            )
        return _NoAnswer(
            f"Cannot reach {where}.",
            "Check --kubeconfig and --context. A report can do without it: add --prometheus-only.",
            unsent=refused,
        )

    def _api_error(self, status: int, path: str, body: Json) -> ApiError:
        if status == 401:
            return ApiError(
                status,
                f"The Kubernetes API server at {self.server} rejected the credentials (401).",
                "Log in again or renew the token. If the kubeconfig has a credential plugin, check it.",
            )
        # A refused patch is quoted with the whole object, between the start of the message and its reason.
        message = re.sub(r'"\{.*\}"', "(the object)", str(body.get("message") or path))[:600].rstrip(".")
        fix = "Ask an admin for that permission." if status == 403 else ""
        if status >= 500:
            fix = "Retry later. If it lasts, an admin can see why with `kubectl get --raw '/readyz?verbose'`."
        elif status == 429:
            fix = "It is limiting this account's requests. Retry later, or ask an admin about its FlowSchema."
        return ApiError(status, f"The Kubernetes API server refused ({status}): {message}.", fix, body)
