"""The reports, plans, back-tests, diagnoses and passes in a store. Only `save` and `remove` write."""

import gzip
import logging
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from collectors.documents import MAX_DOCUMENT_MIB, Document, load_document
from collectors.text_files import DamagedFile, decode_text, gunzip
from models.findings import FindingCode
from models.report import NamespaceSummary, Report
from recommender.store import layout
from recommender.store.folders import Folder, names_in, read_file
from recommender.store.manifest import read_manifest, update_manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saved:
    """A stored document. Its file never changes, so this is a sound key for a cache."""

    path: Path
    saved_at: datetime
    source: str  # cluster, files or demo


class DocumentStore:
    """Saves and loads documents. A missing folder is an empty store; `damaged` names skipped files."""

    def __init__(self, path: Path) -> None:
        self._folder = Folder(path)
        self.damaged: dict[Path, str] = {}

    def save(self, document: BaseModel, now: datetime) -> Saved:
        """Stores the document. Saving it with the same time again changes nothing."""
        if getattr(document, "shard", None):
            raise ValueError("one shard's part is not a report: merge the parts first")
        update_manifest(self._folder, lambda manifest: manifest)
        for previous in self.saved(type(document))[-1:]:  # the one that readers have been stumbling on
            self._quarantine_if_damaged(previous)
        data, source = pack(document), getattr(document, "source", None) or "cluster"
        name = f"{layout.stamp(now)}-{source}-{layout.digest(data)}.json.gz"
        path = self._folder_of(type(document)) / name
        self._folder.write(path, data)
        if isinstance(document, Report):
            self._folder.write(_totals_path(path), pack(_totals_of(document)))
        return Saved(path, now, source)

    def remove(self, saved: Saved) -> None:
        saved.path.unlink(missing_ok=True)
        _totals_path(saved.path).unlink(missing_ok=True)

    def saved(self, shape: type[BaseModel], source: str | None = None) -> list[Saved]:
        """Lists the documents of one type, oldest first, from the names of the files alone."""
        read_manifest(self._folder.root)  # refuses a newer format
        folder, found = self._folder_of(shape), []
        for name in names_in(folder):
            match, moment = layout.DOCUMENT_NAME.fullmatch(name), layout.stamped(layout.DOCUMENT_NAME, name)
            if match and moment and not match[3] and source in (None, match[2]):
                found.append(Saved(folder / name, moment, match[2]))
        return found

    def load(self, saved: Saved, shape: type[Document]) -> Document | None:
        """Reads a document; None if it is damaged, or has expired since it was listed."""
        try:
            return unpack(saved.path, shape)
        except DamagedFile as damage:
            if saved.path not in self.damaged:
                self.damaged[saved.path] = f"{saved.path} is damaged: {damage}."
                log.warning("%s It was skipped.", self.damaged[saved.path])
            return None

    def latest(self, shape: type[Document], source: str | None = None) -> Document | None:
        """Returns the newest document of that type that is not damaged."""
        loaded = (self.load(saved, shape) for saved in reversed(self.saved(shape, source)))
        return next((document for document in loaded if document is not None), None)

    def totals(self, source: str | None = None, limit: int | None = None) -> list[Report]:
        """Returns past reports, oldest first, with only their window, prices, totals and failed namespaces.

        With a `limit`, it returns as many as that, spread evenly and with the newest among them.
        """
        saved = self.saved(Report, source)
        if limit and len(saved) > limit:
            saved = [saved[(index + 1) * len(saved) // limit - 1] for index in range(limit)]
        return [report for report in map(self.load_totals, saved) if report is not None]

    def _quarantine_if_damaged(self, saved: Saved) -> None:
        try:
            _unzip(saved.path)
        except DamagedFile as damage:
            with self._folder.locked(self._folder.root):
                if saved.path.exists():
                    place = self._folder.quarantine(saved.path)
                    log.warning("%s is damaged: %s. It was moved to %s.", saved.path, damage, place)

    def load_totals(self, saved: Saved) -> Report | None:
        try:
            totals = unpack(_totals_path(saved.path), Report)
        except DamagedFile:
            totals = None
        whole = totals or self.load(saved, Report)
        return whole and _totals_of(whole)

    def _folder_of(self, shape: type[BaseModel]) -> Path:
        return self._folder.root / layout.DOCUMENT_FOLDERS[shape.__name__]


def pack(document: BaseModel) -> bytes:
    """Returns what `-o json` prints, gzipped for gzip's checksum as well as for size."""
    return gzip.compress(document.model_dump_json().encode(), compresslevel=3, mtime=0)


def unpack(path: Path, shape: type[Document]) -> Document | None:
    """Returns the file's document, or None if there is no such file. Raises DamagedFile."""
    text = _unzip(path)
    return None if text is None else load_document(text, shape, path)


def _unzip(path: Path) -> str | None:
    data = read_file(path, MAX_DOCUMENT_MIB)
    return None if data is None else decode_text(gunzip(data, MAX_DOCUMENT_MIB))


def _totals_path(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(".json.gz") + ".totals.json.gz")


def _totals_of(report: Report) -> Report:
    namespaces = tuple(
        NamespaceSummary(namespace=summary.namespace, totals=summary.totals, covered=summary.covered)
        for summary in report.namespaces
    )
    failures = tuple(finding for finding in report.findings if finding.code == FindingCode.NAMESPACE_FAILED)
    return report.model_copy(
        update={
            "recommendations": (),
            "findings": failures,
            "nodes": None,
            "namespaces": namespaces,
            "waiting": (),
            "queued": None,
            "ledger": (),
        }
    )
