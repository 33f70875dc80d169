"""What `notify` has delivered, and when. A stored format; it holds digests, and no names or addresses.

Each delivery is written at once to a small file of its own, so that its cost does not grow with the record.
The end of a run folds those receipts, and any that a killed run left, into `sent.json`.
"""

import contextlib
import secrets
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

import orjson
from pydantic import AwareDatetime, BaseModel

from collectors.documents import load_document
from collectors.text_files import DamagedFile, decode_text
from models.errors import RightsizerError
from recommender.store import layout
from recommender.store.folders import Folder, names_in, read_file
from recommender.store.manifest import update_manifest

_KEPT_FOR = timedelta(days=100)  # longer than `reclaim` lets a warning stand
_LIMIT_MIB = 64
_RECEIPT_PREFIX = "receipt-"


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

    @contextlib.contextmanager
    def sending(self, repeat_after: timedelta, now: datetime) -> Iterator[None]:
        """Holds a lock from reading to recording, so that two runs do not send the same message."""
        update_manifest(self._folder, lambda manifest: manifest)
        with self._folder.locked(self._path.parent):
            yield
            if receipts := self._receipts():
                oldest = now - max(_KEPT_FOR, repeat_after)
                self._write(self._path, {key: at for key, at in self.delivered().items() if at > oldest})
                for path in receipts:
                    with contextlib.suppress(OSError):  # one that stays is only read again
                        path.unlink()

    def delivered(self) -> dict[str, datetime]:
        """Returns when each notice was last delivered. It needs no lock."""
        latest: dict[str, datetime] = {}
        for path in (*self._receipts(), self._path):  # a receipt that has gone is by then in the last
            for key, at in _read(path).items():
                latest[key] = max(at, latest.get(key, at))
        return latest

    def record(self, keys: Iterable[str], now: datetime) -> None:
        receipt = self._path.with_name(f"{_RECEIPT_PREFIX}{secrets.token_hex(8)}.json")
        self._write(receipt, dict.fromkeys(keys, now))

    def _receipts(self) -> list[Path]:
        folder = self._path.parent
        return [folder / name for name in names_in(folder) if name.startswith(_RECEIPT_PREFIX)]

    def _write(self, path: Path, delivered: dict[str, datetime]) -> None:
        self._folder.write(path, _File(delivered=delivered).model_dump_json().encode())


def _read(path: Path) -> dict[str, datetime]:
    try:
        data = read_file(path, _LIMIT_MIB)
        return load_document(decode_text(data), _File, path).delivered if data else {}
    except DamagedFile as error:
        fix = "Remove it. Owners then hear their last messages once more."
        raise RightsizerError(f"{path} is damaged.", fix) from error
