"""What `notify` has delivered, and when. A stored format; it holds digests, and no names or addresses."""

import contextlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

import orjson
from pydantic import AwareDatetime, BaseModel

from collectors.documents import load_document
from collectors.text_files import DamagedFile, decode_text
from models.errors import RightsizerError
from recommender.store import layout
from recommender.store.folders import Folder, read_file
from recommender.store.manifest import update_manifest

_KEPT_FOR = timedelta(days=100)  # longer than `reclaim` lets a warning stand
_LIMIT_MIB = 64


class _File(BaseModel):
    schema_version: Literal[1] = 1
    delivered: dict[str, AwareDatetime] = {}


def notice_key(*facts: object) -> str:
    return layout.digest(
        orjson.dumps(facts, default=lambda value: value.model_dump(mode="json", exclude_defaults=True)), 24
    )


def stop_key(namespace: str, kind: str, name: str, stop_at: datetime) -> str:
    return notice_key(namespace, kind, name, "stop", int(stop_at.timestamp()))


class SentNotices:
    def __init__(self, store: Path) -> None:
        self._folder, self._path = Folder(store), store / "notices" / "sent.json"

    @property
    def in_use(self) -> bool:
        """Says whether `notify --yes` has ever run on this store, even if nothing got through."""
        return self._path.parent.is_dir()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds a lock from reading to recording, so that two runs do not send the same message."""
        update_manifest(self._folder, lambda manifest: manifest)
        with self._folder.locked(self._path.parent):
            yield

    def delivered(self) -> dict[str, datetime]:
        try:
            data = read_file(self._path, _LIMIT_MIB)
            return load_document(decode_text(data), _File, self._path).delivered if data else {}
        except DamagedFile as error:
            fix = "Remove it. Owners then hear their last messages once more."
            raise RightsizerError(f"{self._path} is damaged.", fix) from error

    def record(self, keys: Iterable[str], repeat_after: timedelta) -> None:
        now = datetime.now(UTC)
        kept = {key: at for key, at in self.delivered().items() if now - at < max(_KEPT_FOR, repeat_after)}
        self._folder.write(
            self._path, _File(delivered=kept | dict.fromkeys(keys, now)).model_dump_json().encode()
        )
