"""JupyterHub's single-user servers, which are bare pods that only their hub can stop and start again."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict

from models.errors import UsageError
from models.refusals import Code, Refusal
from models.values import Value

_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[\w.~%/-]*)?", re.ASCII)
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def _base_url(text: str) -> str:
    if not _URL.fullmatch(text):
        raise ValueError("give it as https://HOST[:PORT][/PREFIX], with no user, password or query")
    return text.rstrip("/").removesuffix("/hub/api")


def _namespace(text: str) -> str:
    if not text:
        raise ValueError("it is empty; name the namespace in which the hub's servers run")
    if not _NAMESPACE.fullmatch(text):
        raise ValueError(
            "a namespace's name has at most 63 lower-case letters, digits and hyphens, "
            "with no hyphen at either end"
        )
    return text


_BaseUrl = Annotated[str, AfterValidator(_base_url)]


class JupyterHub(BaseModel):
    """One table of `[[jupyterhubs]]` in the settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    namespace: Annotated[str, AfterValidator(_namespace)]
    url: _BaseUrl
    token_file: Path
    ca_file: Path | None = None
    public_url: _BaseUrl | None = None
    """The address that its users know, where `url` is one inside the cluster."""

    @property
    def home_page(self) -> str:
        return f"{self.public_url or self.url}/hub/home"


def hub_of(hubs: Sequence[JupyterHub], namespace: str) -> JupyterHub | None:
    """Finds the hub whose servers run in the namespace."""
    found = [hub for hub in hubs if hub.namespace == namespace]
    if len(found) > 1:
        raise UsageError(f"Two tables of [[jupyterhubs]] name the namespace {namespace}.", "Keep one.")
    return next(iter(found), None)


class HubServer(NamedTuple):
    """A server as its hub describes it. Only this tells whose a pod is, since anyone can label a pod."""

    user: str
    name: str  # empty for the user's default server
    pod: str
    ready: bool
    last_activity: datetime | None


@dataclass(frozen=True)
class HubServers:
    """The servers that one hub runs in its namespace, or why it could not be asked."""

    servers: Sequence[HubServer] = ()
    unavailable: Refusal | None = None

    def server_in(self, pod: str) -> HubServer | None:
        """Finds the one server that is ready in the pod. Some templates give two servers one pod's name."""
        found = [server for server in self.servers if server.pod == pod]
        return found[0] if len(found) == 1 and found[0].ready else None

    def last_activity(self, pod: str) -> datetime | None:
        return server.last_activity if (server := self.server_in(pod)) else None

    def objection(self, pod: str) -> Refusal | None:
        """Says why the hub cannot be asked to stop this pod."""
        if self.unavailable or self.server_in(pod):
            return self.unavailable
        return Refusal(Code.UNKNOWN_TO_HUB, "The hub does not name it as the pod of one running server.")


class ServerStop(Value):
    """Our stop of a hub's server. The store keeps it, since a journal would go with the pod."""

    namespace: str
    pod: str
    uid: str
    at: AwareDatetime
    deadline: AwareDatetime | None
    """Null once the pod has been seen to be gone."""
    owner: str | None = None
    gpu_model: str | None = None
