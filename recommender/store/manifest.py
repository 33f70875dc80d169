"""store.json: the format of a store, the cluster whose history it holds, and how long it keeps things.

An address does not prove which cluster is behind it, so a new one is accepted only on the operator's word.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field

from collectors.documents import NoVersion, load_document
from collectors.text_files import DamagedFile, decode_text
from models.errors import RightsizerError
from models.usage.buckets import DAY_SECONDS
from models.values import Value
from recommender.store.folders import Folder, names_in, read_file
from recommender.store.layout import days_in, namespace_folders

FORMAT_VERSION = 1
MANIFEST_NAME = "store.json"

_LONGEST_RETENTION_SECONDS = 1100.0 * DAY_SECONDS  # the most that --retention takes
_SAME_CLUSTER_FIX = (
    "If it is the same cluster, run the report once with --same-cluster. If not, pass another --store."
)

log = logging.getLogger(__name__)


class MetricsSource(Value):
    """One way in which the cluster's metrics were read."""

    prometheus: str
    cluster_label: str | None = None
    tenant: str | None = None

    def __str__(self) -> str:
        details = [self.cluster_label, self.tenant and f"tenant {self.tenant}"]
        return self.prometheus + "".join(f" ({detail})" for detail in details if detail)


class Manifest(Value):
    model_config = ConfigDict(extra="allow")  # what a later release added survives our rewriting it

    gpu_rightsizer_store: int = Field(ge=1)
    """The version of the format."""
    sources: tuple[MetricsSource, ...] = ()
    api_servers: tuple[str, ...] = ()
    retention_seconds: float | None = Field(default=None, gt=0)


def address(url: str) -> str:
    """Returns the URL without credentials, and without what differs between spellings of one address."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        return url.rpartition("@")[2]
    host = parts.netloc.rpartition("@")[2].lower()
    host = host.removesuffix({"http": ":80", "https": ":443"}.get(parts.scheme, ""))
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}" if host else url.rpartition("@")[2]


def source_of(identity: Mapping[str, str]) -> MetricsSource | None:
    if not identity.get("prometheus"):
        return None
    label, tenant = identity.get("cluster_label") or None, identity.get("tenant") or None
    return MetricsSource(prometheus=address(identity["prometheus"]), cluster_label=label, tenant=tenant)


def read_manifest(root: Path) -> Manifest:
    """Reads store.json. If it is lost, the history is no known cluster's, and gets the longest retention."""
    with contextlib.suppress(DamagedFile):
        if manifest := _parse(root / MANIFEST_NAME):
            return manifest
    retention_seconds = _LONGEST_RETENTION_SECONDS if _holds_history(root) else None
    return Manifest(gpu_rightsizer_store=FORMAT_VERSION, retention_seconds=retention_seconds)


def update_manifest(folder: Folder, change: Callable[[Manifest], Manifest]) -> None:
    """Applies the change, and creates the store if need be. `change` may be called twice."""
    path = folder.root / MANIFEST_NAME
    known = read_manifest(folder.root)
    if change(known) == known and MANIFEST_NAME in names_in(folder.root):
        return
    with folder.locked(folder.root):
        changed = change(read_manifest(folder.root))
        try:
            _parse(path)
        except DamagedFile as damage:
            log.warning("%s is damaged: %s. It was moved to %s.", path, damage, folder.quarantine(path))
        folder.write(path, changed.model_dump_json(indent=2, exclude_none=True).encode() + b"\n")


def register_cluster(
    manifest: Manifest, root: Path, identity: Mapping[str, str], same_cluster: bool
) -> Manifest:
    """Returns the manifest with the identity's addresses in it. Raises if they may be another cluster's."""
    source = source_of(identity)
    server = address(identity["api_server"]) if identity.get("api_server") else None
    label = identity.get("cluster_label")
    _refuse_other_label(manifest, root, label, source)
    if not same_cluster:
        known = " or ".join(map(str, manifest.sources))
        labels = {_label_parts(stored.cluster_label or "") for stored in manifest.sources}
        if label and not source and labels and _label_parts(label) not in labels:
            fix = "Leave out --cluster-label to read it as it is, or pass another --store."
            raise RightsizerError(f"{root} holds history from {known}, not that of {label}.", fix)
        # It is read again, since another run may have just created the store.
        if source and not known and _holds_history(root) and not read_manifest(root).sources:
            cause = (
                f"{root / MANIFEST_NAME} is missing or damaged, so it is not known whose history is there."
            )
            raise RightsizerError(cause, _SAME_CLUSTER_FIX)
        if source and known and source not in manifest.sources:
            raise RightsizerError(f"{root} holds history from {known}, not from {source}.", _SAME_CLUSTER_FIX)
        if server and manifest.api_servers and server not in manifest.api_servers:
            cause = f"{root} belongs to the cluster at {' or '.join(manifest.api_servers)}, not at {server}."
            raise RightsizerError(cause, _SAME_CLUSTER_FIX)
    sources = dict.fromkeys(filter(None, (*manifest.sources, source)))
    servers = dict.fromkeys(filter(None, (*manifest.api_servers, server)))
    return manifest.model_copy(update={"sources": tuple(sources), "api_servers": tuple(servers)})


def _refuse_other_label(
    manifest: Manifest, root: Path, label: str | None, source: MetricsSource | None
) -> None:
    """Refuses another value of the stored label, or its omission, even with --same-cluster."""
    for known in (stored for stored in manifest.sources if stored.cluster_label):
        holds = f"{root} holds the history of {known.cluster_label}"
        (name, value), (known_name, known_value) = map(_label_parts, (label or "", known.cluster_label or ""))
        if label and name == known_name and value != known_value:
            raise RightsizerError(f"{holds}, not of {label}.", "Give each cluster its own --store.")
        if not label and source and source.prometheus == known.prometheus:
            raise RightsizerError(
                f"{holds}. Without that label, {source.prometheus} may show other clusters too.",
                "Give the same --cluster-label, or pass another --store.",
            )


def _label_parts(label: str) -> tuple[str, str]:
    """Returns the name and the value, whether it is spelt as on the command line or as in PromQL."""
    name, _, value = label.partition("=")
    return name.strip(), value.strip().strip('"')


def _holds_history(root: Path) -> bool:
    return any(map(days_in, namespace_folders(root)))


def _parse(path: Path) -> Manifest | None:
    if (data := read_file(path, limit_mib=1)) is None:
        return None
    try:
        return load_document(decode_text(data), Manifest, path, version_field="gpu_rightsizer_store")
    except NoVersion as error:
        fix = "Give --store a folder of its own."
        raise RightsizerError(f"{path} is not gpu-rightsizer's.", fix) from error
