"""A JupyterHub's REST API. No reply is ever quoted, since a gateway may repeat the request's token."""

import re
import ssl
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import orjson
import requests
import urllib3

from collectors.text_files import read_text
from models.errors import RightsizerError, caused_by
from models.kube.hubs import HubServer, HubServers, JupyterHub
from models.refusals import Code, Refusal
from models.values import Json

_PAGES = "application/jupyterhub-pagination+json"
_PAGE_SIZE = 200
_LIMIT_BYTES = 32 << 20
_SCOPES = "Give its token the scopes list:users, read:servers, admin:server_state and delete:servers."


class HubRefused(Refusal):
    """The hub answered that it would not, so the request had no effect."""


class HubClient:
    def __init__(self, hub: JupyterHub, timeout_seconds: float) -> None:
        self._hub, self._timeout_seconds = hub, timeout_seconds

    def servers(self) -> HubServers:
        """Lists the servers whose pods are in the hub's namespace, or says why that failed."""
        try:
            return HubServers([server for user in self._active_users() for server in self._servers_of(user)])
        except Refusal as why:
            return HubServers(unavailable=why)
        except (ValueError, TypeError, LookupError, AttributeError):
            why_not = self._unavailable("did not answer as a JupyterHub does", "Check its url.")
            return HubServers(unavailable=why_not)

    def request(self, method: str, path: str, deadline: float | None = None) -> bytes:
        """Returns the body of a successful reply, or raises a Refusal. `deadline` is a monotonic time."""
        deadline = deadline or time.monotonic() + self._timeout_seconds
        try:
            with requests.request(
                method,
                f"{self._hub.url}/hub/api/{path}",
                headers={"Accept": _PAGES, "User-Agent": "gpu-rightsizer"},
                auth=self._sign,
                verify=str(self._hub.ca_file) if self._hub.ca_file else True,
                timeout=max(deadline - time.monotonic(), 0.01),
                allow_redirects=False,
                stream=True,
            ) as reply:
                self._require_success(reply.status_code)
                body = bytearray()
                while chunk := reply.raw.read1(1 << 16, decode_content=True):
                    body += chunk
                    if time.monotonic() > deadline or len(body) > _LIMIT_BYTES:
                        raise TimeoutError
                return bytes(body)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            if caused_by(error, requests.exceptions.SSLError, ssl.SSLError):
                fix = "Give its CA as ca_file."
                raise self._unavailable("has a certificate that could not be verified", fix) from None
            fix = "Check its url, any ca_file, and that it is running."
            raise self._unavailable("could not be reached, or did not answer in time", fix) from None

    def _active_users(self) -> Iterator[Json]:
        deadline, offset = time.monotonic() + self._timeout_seconds, 0
        while True:
            query = f"state=active&limit={_PAGE_SIZE}&offset={offset}"
            page = orjson.loads(self.request("GET", f"users?{query}", deadline))
            yield from page["items"]
            following = page["_pagination"]["next"]
            if not following or following["offset"] <= offset:
                return
            offset = int(following["offset"])

    def _servers_of(self, user: Json) -> Iterator[HubServer]:
        if "servers" not in user or any("state" not in server for server in user["servers"].values()):
            raise self._unavailable("does not show this token which pod each server has", _SCOPES)
        for name, server in user["servers"].items():
            state = server["state"] or {}
            # A name of dots alone would turn the server's URL into another.
            if state.get("namespace") == self._hub.namespace and not {user["name"], name} & {".", ".."}:
                active_at = _time(server["last_activity"] or server["started"])
                yield HubServer(str(user["name"]), name, state["pod_name"], bool(server["ready"]), active_at)

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        try:
            token = read_text(self._hub.token_file).strip()
        except RightsizerError as error:
            raise self._unavailable("has no token", error.cause, HubRefused) from None
        if not re.fullmatch(r"[!-~]+", token):
            raise self._unavailable("has no token", f"Put it, alone, in {self._hub.token_file}.", HubRefused)
        request.headers["Authorization"] = f"token {token}"
        return request

    def _require_success(self, status: int) -> None:
        if status >= 500:
            raise self._unavailable(f"failed ({status})", "See its log.")
        if status >= 400:  # it answers 404 for what a token may not see
            fix = f"Check its url and token_file. {_SCOPES}"
            raise self._unavailable(f"refused the request ({status})", fix, HubRefused)
        if status >= 300:
            fix = "Give the address of its API as url."
            raise self._unavailable(f"answered with a redirect ({status})", fix, HubRefused)

    def _unavailable(self, what: str, fix: str, sort: type[Refusal] = Refusal) -> Refusal:
        return sort(Code.HUB_UNAVAILABLE, f"The JupyterHub at {self._hub.url} {what}.", fix)


def _time(text: Any) -> datetime | None:
    at = datetime.fromisoformat(text) if text else None
    return at and (at if at.tzinfo else at.replace(tzinfo=UTC))
