"""Our stops of hubs' servers, the last of each pod. A stored format."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from collectors.documents import load_document
from collectors.text_files import DamagedFile, decode_text
from models.kube.hubs import ServerStop
from recommender.store.folders import Folder, read_file
from recommender.store.manifest import update_manifest

_LOG = logging.getLogger(__name__)
_LIMIT_MIB = 64

ServerStops = dict[tuple[str, str], ServerStop]
"""By namespace and pod."""


class _File(BaseModel):
    schema_version: Literal[1] = 1
    stops: tuple[ServerStop, ...] = ()


def read_server_stops(store: Path) -> ServerStops:
    path = _path(store)
    try:
        data = read_file(path, _LIMIT_MIB)
        stops = load_document(decode_text(data), _File, path).stops if data else ()
    except DamagedFile as damage:
        _LOG.warning("%s is damaged: %s. Stops that the ledger lacks so far are not counted.", path, damage)
        return {}
    return {(stop.namespace, stop.pod): stop for stop in stops}


def change_server_stops(store: Path, add: Iterable[ServerStop], remove: Iterable[ServerStop]) -> None:
    folder, path = Folder(store), _path(store)
    update_manifest(folder, lambda manifest: manifest)
    with folder.locked(path.parent):
        gone = set(remove)
        stops = {key: stop for key, stop in read_server_stops(store).items() if stop not in gone}
        stops |= {(stop.namespace, stop.pod): stop for stop in add}
        folder.write(path, _File(stops=tuple(stops.values())).model_dump_json().encode())


def _path(store: Path) -> Path:
    return store / "hubs" / "stops.json"
