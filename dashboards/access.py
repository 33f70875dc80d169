"""Who a viewer is, and which namespaces Kubernetes lets them see. Any doubt is an error, never a guess."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from collectors.kube.client import ApiError, KubeClient
from models.errors import RightsizerError
from models.values import dig
from recommender.dashboard_process.launch import Login

_LOG = logging.getLogger(__name__)

CACHE_SECONDS = 30  # so a right that is taken away is gone from the pages within this time
MAX_GROUPS = 2000
_AT_A_TIME = 8
_API = "/apis/authorization.k8s.io/v1"
_EVERYWHERE = ""  # how an access review spells every namespace


@dataclass(frozen=True)
class Viewer:
    user: str
    groups: tuple[str, ...] = ()


def identify(login: Login, header: Callable[[str], Iterable[str]]) -> Viewer:
    """Reads who the viewer is. `header` gives every value that the request has for a name."""
    users = [_decoded(value).strip() for value in header(login.user_header)]
    # Two values mean that the proxy added its own to one that the browser sent.
    if len(users) != 1 or not users[0]:
        raise RightsizerError(
            "The dashboard cannot tell who you are, so it shows nothing.",
            "Open it through the login proxy. If you did, ask an admin to check that the proxy sets "
            "the user's header, once, on WebSocket requests too.",
        )
    lines = header(login.groups_header) if login.groups_header else ()
    names = {name.strip() for line in lines for name in _decoded(line).split(",")} - {""}
    if len(names) > MAX_GROUPS:
        raise RightsizerError(
            f"You are in more than {MAX_GROUPS} groups, so the dashboard shows nothing.",
            "Ask an admin to have the login proxy send only the groups that Kubernetes uses.",
        )
    # The API server puts everyone whom it authenticates in this group; a review does not.
    groups = (*sorted(login.group_prefix + name for name in names), "system:authenticated")
    return Viewer(login.user_prefix + users[0], groups)


def _decoded(value: str) -> str:
    """Reads a header as the UTF-8 that proxies send. The HTTP server hands its bytes over as Latin-1."""
    return value.encode("latin-1").decode("utf-8", "backslashreplace")


class AccessReviewer(KubeClient):
    """Asks whether a viewer may list pods. A review is a question: the API server stores nothing."""

    def __init__(self, client: KubeClient, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(client.api_client, client.timeout_seconds)
        self._clock = clock
        self._lock = threading.Lock()
        self._answers: dict[Viewer, tuple[float, dict[str, bool | None]]] = {}

    def visible(self, viewer: Viewer, namespaces: Collection[str]) -> frozenset[str] | None:
        """Returns the namespaces in which the viewer may list pods, or None if they may in all."""
        answers = self._cached(viewer)
        try:
            if _EVERYWHERE not in answers:
                answers[_EVERYWHERE] = self._review(viewer, f"{_API}/subjectaccessreviews", _EVERYWHERE)
            if answers[_EVERYWHERE]:
                return None
            # An account that may not ask about the cluster may still ask inside its own namespaces.
            local = answers[_EVERYWHERE] is None
            unknown = [name for name in namespaces if name not in answers]
            with ThreadPoolExecutor(_AT_A_TIME) as pool:
                found = list(pool.map(lambda name: self._review_in(viewer, name, local), unknown))
            answers.update(zip(unknown, found, strict=True))
            if all(answers[name] is None for name in (_EVERYWHERE, *namespaces)):
                raise RightsizerError(
                    "This account may not create access reviews.",
                    "Grant it `create` on subjectaccessreviews, or on localsubjectaccessreviews.",
                )
        except RightsizerError as error:
            _LOG.warning("%s", error)
            raise RightsizerError(
                "The dashboard cannot ask Kubernetes what you may see, so it shows nothing.",
                "Reload in a moment. If this stays, an admin finds the cause in the dashboard's log.",
            ) from error
        return frozenset(name for name in namespaces if answers[name])

    def _cached(self, viewer: Viewer) -> dict[str, bool | None]:
        now = self._clock()
        with self._lock:
            self._answers = {key: kept for key, kept in self._answers.items() if kept[0] > now}
            return self._answers.setdefault(viewer, (now + CACHE_SECONDS, {}))[1]

    def _review_in(self, viewer: Viewer, namespace: str, local: bool) -> bool | None:
        if not local:
            return self._review(viewer, f"{_API}/subjectaccessreviews", namespace)
        if not namespace.replace("-", "").isalnum():  # a report made from files can hold any name
            return None
        return self._review(viewer, f"{_API}/namespaces/{namespace}/localsubjectaccessreviews", namespace)

    def _review(self, viewer: Viewer, path: str, namespace: str) -> bool | None:
        """Asks whether the viewer may list pods there. Returns None if this account may not ask."""
        attributes = {"namespace": namespace, "verb": "list", "group": "", "resource": "pods"}
        spec = {"user": viewer.user, "groups": list(viewer.groups), "resourceAttributes": attributes}
        try:
            return dig(self._send("POST", path, {}, {"spec": spec}), "status", "allowed") is True
        except ApiError as error:
            if error.status == 403:
                return None
            raise
