"""The report that answers come from. It is read an entry at a time, so a large one never stalls them."""

import gc
import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from collectors.documents import MAX_DOCUMENT_MIB, first_problem
from collectors.text_files import read_text
from models.errors import RightsizerError
from models.findings import FindingCode
from models.kube.kinds import Kind, find_kind
from models.report import Recommendation, Report
from models.resize.matching import Matcher
from models.resize.submissions import is_sized_at_submission
from models.values import Json, dig
from recommender.applying.trust import require_trusted
from recommender.serving.file_versions import file_version
from recommender.store.documents import DocumentStore, Saved
from recommender.store.latest import choose_report
from recommender.store.packed import Document

_LOG = logging.getLogger(__name__)
_UNREAD = ("steps", "terms", "spend", "alternatives", "runs", "placement")
_FINDINGS_READ = (FindingCode.IGNORED, FindingCode.REGRESSED)
_SHARED = ("current", "cost", "performance", "outcomes", "findings")
_PUNCTUATION = re.compile(r"[ \t\r\n]*([{}\[\],:]?)[ \t\r\n]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class IndexedReport:
    report: Report
    matcher: Matcher


class Reports:
    """Follows a file or a store. While a new report cannot be read, the last stays until it is stale."""

    def __init__(
        self, file: Path | None, store: Path | None, kinds: Mapping[str, Kind], max_age_seconds: float
    ) -> None:
        self._file, self._kinds, self._max_age_seconds = file, kinds, max_age_seconds
        self._store = _LeanStore(store, kinds) if store and not file else None
        self._version: object = "not read yet"
        self._problem: str | None = None
        self.latest: IndexedReport | None = None

    def usable(self, now: datetime) -> IndexedReport | None:
        latest = self.latest
        return latest if latest and not self._distrust(latest.report, now) else None

    def refresh(self, now: datetime) -> None:
        """Reads the report if it has changed, and logs once why there is none to use."""
        try:
            version = self._store.saved(Report) if self._store else self._file and file_version(self._file)
            if version != self._version:
                self._version = version
                self._load()
            if self.latest is None:
                return
            problem = self._distrust(self.latest.report, now)
        except RightsizerError as error:
            problem = f"{error.cause} {error.fix}"
        if problem and problem != self._problem:
            _LOG.warning("%s", problem)
        self._problem = problem

    def _load(self) -> None:
        report = None
        if self._store:
            report, _ = choose_report(self._store, (), timedelta(seconds=self._max_age_seconds))
        elif self._file:
            report = read_for_admission(self._file, self._kinds)
        if report is None:
            raise RightsizerError("The store has no report yet.", "Objects pass unchanged until it has one.")
        if self.latest is None or report is not self.latest.report:
            self.latest = IndexedReport(report, Matcher(report, self._kinds, None))
            gc.freeze()  # a search for cycles among the entries would stall the answers
            _LOG.info("Loaded a report with %d entries of jobs and notebooks.", len(report.recommendations))

    def _distrust(self, report: Report, now: datetime) -> str | None:
        if report.generated_at is None:
            return "Refused: the report has no `generated_at`, so its age is unknown. Use it as it was saved."
        if self._file and report.source == "files":  # an admin named it; in a store it may be anyone's trial
            report = report.model_copy(update={"source": "cluster"})
        try:
            require_trusted(report, now, self._max_age_seconds)
        except RightsizerError as error:
            return f"{error.cause} {error.fix}"
        return None


class _LeanStore(DocumentStore):
    def __init__(self, path: Path, kinds: Mapping[str, Kind]) -> None:
        super().__init__(path)
        self._kinds = kinds
        self._last: dict[Saved, Report] = {}

    def load(self, saved: Saved, shape: type[Document]) -> Document | None:
        try:
            self._last = {saved: self._last.get(saved) or read_for_admission(saved.path, self._kinds)}
        except RightsizerError as error:
            _LOG.warning("%s It was skipped.", error.cause)
            return None
        return cast(Document, self._last[saved])


def read_for_admission(path: Path, kinds: Mapping[str, Kind]) -> Report:
    """A report's entries of jobs and notebooks, with only the fields that an answer needs."""
    cursor, fix = _Cursor(read_text(path, MAX_DOCUMENT_MIB)), "Pass a report saved with `-o json`."
    head: Json = {}
    shared: dict[str, Any] = {}

    def read_entry() -> None:
        content = cursor.value()
        entry = (
            _lean_entry(content, shared)
            if isinstance(content, dict)
            else Recommendation.model_validate(content)
        )
        if (kind := find_kind(kinds, entry.kind, entry.api_group)) and is_sized_at_submission(kind):
            head["recommendations"].append(entry)

    def read_field() -> None:
        name = str(cursor.value())
        cursor.expect(":")
        if name == "recommendations":
            head[name] = []
            cursor.each("[]", read_entry)
        elif name in ("nodes", "namespaces") and cursor.text.startswith("[", cursor.at):
            cursor.each("[]", cursor.value)
        else:
            head[name] = cursor.value()

    try:
        cursor.each("{}", read_field)
        if cursor.at < len(cursor.text):
            raise json.JSONDecodeError("more follows the report", cursor.text, cursor.at)
        if head.get("schema_version") != 1:
            raise RightsizerError(f"{path} is not a report with schema_version 1.", f"{fix} Or upgrade.")
        return Report.model_validate(head)
    except json.JSONDecodeError as error:
        raise RightsizerError(f"{path}, line {error.lineno}, is not a report: {error.msg}.", fix) from error
    except ValidationError as error:
        raise RightsizerError(f"{path} is not a report: {first_problem(error)}.", fix) from error
    except (ValueError, TypeError, RecursionError) as error:
        raise RightsizerError(f"{path} is not a report.", fix) from error


def _lean_entry(content: Json, shared: dict[str, Any]) -> Recommendation:
    """Values that an earlier entry has too are taken from `shared`, and so are held once."""
    for name in _UNREAD:
        content.pop(name, None)
    codes = [dig(finding, "code") for finding in content.get("findings") or ()]
    content["findings"] = [{"code": code, "message": ""} for code in _FINDINGS_READ if code in codes]
    content["outcomes"] = {
        model: {"availability": dig(content, "outcomes", model, "availability") or "unknown"}
        for model in content.get("outcomes") or ()
    }
    keys = {name: repr(content[name]) for name in _SHARED if name in content}
    entry = Recommendation.model_validate(
        content | {name: shared[key] for name, key in keys.items() if key in shared}
    )
    shared.update({key: getattr(entry, name) for name, key in keys.items() if key not in shared})
    return entry


class _Cursor:
    """A place in JSON text."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def value(self) -> Any:
        value, self.at = _DECODER.raw_decode(self.text, self.at)
        return value

    def skips(self, mark: str) -> bool:
        found = _PUNCTUATION.match(self.text, self.at)
        if found is None or found[1] != mark:
            return False
        self.at = found.end()
        return True

    def expect(self, mark: str) -> None:
        if not self.skips(mark):
            raise json.JSONDecodeError(f"expected {mark}", self.text, self.at)

    def each(self, brackets: str, read: Callable[[], object]) -> None:
        """Calls `read` at each member of the object or array that starts here."""
        self.expect(brackets[0])
        if not self.skips(brackets[1]):
            read()
            while self.skips(","):
                read()
            self.expect(brackets[1])
