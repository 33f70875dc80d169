"""Follows a kind across the cluster: one list, and then a watch."""

import logging
import threading
from collections.abc import Iterable, Sequence
from typing import Protocol

from collectors.kube.client import ApiError, KubeClient
from models.errors import RightsizerError
from models.values import Json, dig

_LOG = logging.getLogger(__name__)
_RETRY_SECONDS, _NOT_INSTALLED_SECONDS = 5, 30


class Follower(Protocol):
    def replace(self, documents: Iterable[Json]) -> None:
        """Takes everything that exists. Reading `documents` may raise."""

    def change(self, document: Json, *, deleted: bool) -> None: ...


class Watch(threading.Thread):
    """Tells a follower of each change, for as long as the process lives. A kind not installed is empty."""

    def __init__(
        self, client: KubeClient, group: str, versions: Sequence[str], plural: str, follower: Follower
    ) -> None:
        super().__init__(name=f"{plural}.{group}".rstrip("."), daemon=True)
        self._client, self._follower = client, follower
        self._paths = [
            f"/apis/{group}/{version}/{plural}" if group else f"/api/{version}/{plural}"
            for version in versions
        ]
        self._version = ""
        self._problem: str | None = None
        self.is_current = False  # whether the follower has been told all that there is
        self.tried = threading.Event()  # set once the first list has ended, well or not
        self.stopping = threading.Event()

    def run(self) -> None:
        while not self.stopping.is_set():
            try:
                pause = self._list_and_watch()
            except Exception as error:  # only the type of an unexpected one, whose text could quote an object
                problem = error.cause if isinstance(error, RightsizerError) else f"{type(error).__name__}."
                if problem != self._problem:
                    _LOG.warning("Cannot follow %s. %s", self.name, problem)
                self.is_current, self._problem, pause = False, problem, _RETRY_SECONDS
                self.tried.set()
            self.stopping.wait(pause)

    def _list_and_watch(self) -> float:
        """Returns, with the seconds to wait, when it has to list again."""
        path = next(filter(self._is_served, self._paths), None)
        self._follower.replace(self._client.list(path) if path else ())
        self.is_current = True
        self.tried.set()
        while path and not self.stopping.is_set():
            for event in self._client.watch(path, self._version):
                if event["type"] == "ERROR":  # the server no longer has that version
                    return 1
                self._version = dig(event, "object", "metadata", "resourceVersion")
                if event["type"] != "BOOKMARK":
                    self._follower.change(event["object"], deleted=event["type"] == "DELETED")
            self._problem = None
            self.stopping.wait(0.1)
        return _NOT_INSTALLED_SECONDS

    def _is_served(self, path: str) -> bool:
        """Says whether the path exists, and starts the watch before the list, so that nothing is missed."""
        try:
            self._version = dig(self._client.get(path, limit=1), "metadata", "resourceVersion")
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True
