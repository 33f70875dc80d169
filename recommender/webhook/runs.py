"""How the resized runs ended. It is kept in a ConfigMap, to outlast a restart and the runs themselves.

That is a stored format. JOB is a digest of a job's namespace, kind and name; times are epoch seconds.

    v1.failed.JOB     when a resized run last failed
    v1.succeeded.JOB  when the run that then succeeded at the owner's size was submitted, and when it ended
    v1.relapsed.JOB   when a resized run was submitted that failed again after such a success
    v1.submitted.JOB  when it was last resized, and a digest of the sizes that its owner had asked for
    v1.running.UID    the kind and the JOB of a resized run that has not ended

Replicas see the same events and write all but the same values, so they need no leader.

Pods are not watched. A container that restarts in place is noticed only when its job fails or is deleted, or
when the next report finds it OOM-killed or crash-looping.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime

from collectors.kube.client import KubeClient
from collectors.kube.watching import Watch
from models.errors import RightsizerError
from models.kube.kinds import Kind
from models.kube.objects import controller_of, is_terminating
from models.kube.whole_spec import as_submitted
from models.resize.matching import Matcher, UnmatchedError
from models.resize.submissions import is_sized_at_submission, outcome_of, record_of
from models.values import Json, dig
from recommender.applying.writer import Conflict, Writer

_LOG = logging.getLogger(__name__)
_KEPT_SECONDS = 90 * 86400
_RETRY_SECONDS = 5


def job_key(namespace: str, kind: str, name: str) -> str:
    return hashlib.sha256(f"{namespace}/{kind}/{name}".encode()).hexdigest()[:16]


class RunLog:
    def __init__(
        self,
        client: KubeClient,
        config_map: tuple[str, str],
        kinds: Mapping[str, Kind],
        matcher: Callable[[], Matcher | None],
    ) -> None:
        self._writer = Writer(client, dry_run=False)
        self._namespace, self._name = config_map
        self._facts: dict[str, str] = {}
        self._unsaved: dict[str, str | None] = {}
        self._lock = threading.Lock()
        self._loaded, self._problem, self._next_try, self._day = False, "", 0.0, 0.0
        self._watches = {
            (kind.kind, kind.group): Watch(
                client, kind.group, kind.versions, kind.resource, _Runs(self, kind, matcher)
            )
            for kind in kinds.values()
            if is_sized_at_submission(kind) and not kind.runs_as
        }
        self.watches = list(self._watches.values())

    def can_follow(self, kind: Kind) -> bool:
        """Tells whether a failure of such a run would be seen, and remembered."""
        watch = self._watches.get((kind.kind, kind.group))
        return self._loaded and not self._problem and watch is not None and watch.is_current

    def is_paused(self, job: str) -> bool:
        """Tells whether a resized run failed, and none has succeeded at the owner's size since."""
        return self.time_of("failed", job) > self.time_of("succeeded", job)

    def why_not_resized(self, job: str, measured_until: datetime | None) -> str | None:
        """Says why the job stays at its owner's size, given the end of the report that would size it."""
        if self.is_paused(job):
            return "a resized run of it failed, and none has succeeded at your own size since"
        if self.time_of("relapsed", job):
            return "resized runs of it have failed twice"
        ended = self._facts.get(f"v1.succeeded.{job}", "").rpartition(" ")[2]
        if ended.isdecimal() and not (measured_until and measured_until.timestamp() >= int(ended)):
            return "a resized run of it failed, and no report has yet measured a later run at your own size"
        return None

    def paused_jobs(self) -> int:
        return sum(self.is_paused(job) or bool(self.time_of("relapsed", job)) for job in self.all("failed"))

    def submitted_sizes(self, job: str) -> str:
        """Returns the digest of what the owner asked for, the last time that the job was resized."""
        return self._facts.get(f"v1.submitted.{job}", "").partition(" ")[2]

    def time_of(self, what: str, job: str) -> int:
        text = self._facts.get(f"v1.{what}.{job}", "").partition(" ")[0]
        return int(text) if text.isdecimal() else 0

    def all(self, what: str) -> dict[str, str]:
        prefix = f"v1.{what}."
        return {
            key.removeprefix(prefix): text
            for key, text in self._facts.copy().items()
            if key.startswith(prefix)
        }

    def note(self, what: str, subject: str, value: str | None) -> None:
        """Records a fact for the next save, or forgets it if the value is None."""
        key = f"v1.{what}.{subject}"
        with self._lock:
            if self._facts.get(key) != value:
                self._unsaved[key] = value
                if value is None:
                    del self._facts[key]
                else:
                    self._facts[key] = value

    def note_time(self, what: str, job: str, seconds: int, detail: str = "") -> None:
        """Records a time unless a later one is known, since events may come twice or out of order."""
        if seconds >= self.time_of(what, job):
            self.note(what, job, f"{seconds} {detail}".strip())

    def sync(self) -> None:
        """Reads the ConfigMap once and starts the watches. From then on, writes what has changed."""
        if time.monotonic() < self._next_try:
            return
        collection = f"/api/v1/namespaces/{self._namespace}/configmaps"
        try:
            if not self._loaded:
                self._facts = dig(self._writer.find(f"{collection}/{self._name}"), "data") or {}
                self._loaded = True
                for watch in self.watches:
                    watch.start()
            self._forget_old_jobs()
            self._save(collection)
            self._problem = ""
        except RightsizerError as error:
            if error.cause != self._problem:
                where = f"ConfigMap {self._namespace}/{self._name}"
                _LOG.warning(
                    "Nothing is resized while failed runs cannot be kept in %s. %s", where, error.cause
                )
            self._problem, self._next_try = error.cause, time.monotonic() + _RETRY_SECONDS

    def _save(self, collection: str) -> None:
        if not (changes := self._unsaved.copy()):
            return

        path = f"{collection}/{self._name}"
        if self._writer.find(path) is None:
            self._writer.create(collection, {"metadata": {"name": self._name}, "data": self._facts.copy()})
        live = self._writer.get(path)
        merged = (live.get("data") or {}) | changes
        data = {key: value for key, value in merged.items() if value is not None}
        try:
            self._writer.patch(path, live, live | {"data": data})
        except Conflict:  # another replica was first; the next call merges with what that wrote
            return
        with self._lock:
            self._unsaved = dict(self._unsaved.items() - changes.items())

    def _forget_old_jobs(self) -> None:
        """Forgets, once a day, the jobs not seen for 90 days. A paused job is never forgotten."""
        now, facts = time.time(), ("failed", "succeeded", "relapsed", "submitted")
        if now // 86400 == self._day:
            return
        self._day = now // 86400
        for job in {job for what in facts for job in self.all(what)}:
            if (
                not self.is_paused(job)
                and max(self.time_of(what, job) for what in facts) < now - _KEPT_SECONDS
            ):
                for what in facts:
                    self.note(what, job, None)


class _Runs:
    """Follows the objects of one kind."""

    def __init__(self, log: RunLog, kind: Kind, matcher: Callable[[], Matcher | None]) -> None:
        self._log, self._kind, self._matcher = log, kind, matcher
        self._name = f"{kind.kind}.{kind.group}"

    def replace(self, documents: Iterable[Json]) -> None:
        """Reads all runs afresh. A resized run that vanished unwatched counts as failed, as it may have."""
        vanished, successes = self._log.all("running"), []
        for document in documents:
            vanished.pop(document["metadata"]["uid"], None)
            successes += self._read(document, deleted=False)
        for uid, text in vanished.items():
            kind, _, job = text.partition(" ")
            if kind == self._name:
                self._fail(job, int(time.time()), self._log.time_of("submitted", job))
                self._log.note("running", uid, None)
        self._resume(successes)

    def change(self, document: Json, *, deleted: bool) -> None:
        self._resume(self._read(document, deleted=deleted))

    def _read(self, document: Json, *, deleted: bool) -> list[tuple[str, int]]:
        """Notes a resized run. Of one that succeeded at its owner's size, returns the job and its start."""
        with suppress(ValueError, TypeError, AttributeError):  # the server does not check every custom kind
            deleted = deleted or is_terminating(document)
            metadata, outcome = document["metadata"], outcome_of(self._kind, document, deleted=deleted)
            created = _seconds(metadata["creationTimestamp"])
            if (record := record_of(self._kind, document)) is None:
                self._log.note("running", metadata["uid"], None)  # its owner may have taken its sizes back
                job = self._job_of(document) if outcome == "succeeded" else None
                return [(job, created)] if job else []
            job = job_key(metadata["namespace"], record.kind, record.job)
            self._log.note_time("submitted", job, created, record.submitted)
            if outcome == "failed":
                conditions = dig(document, "status", "conditions") or ()
                times = filter(None, (dig(condition, "lastTransitionTime") for condition in conditions))
                given_up = deleted and metadata["uid"] in self._log.all("running")
                self._fail(
                    job, int(time.time()) if given_up else max([created, *map(_seconds, times)]), created
                )
            self._log.note("running", metadata["uid"], None if outcome or deleted else f"{self._name} {job}")
        return []

    def _fail(self, job: str, failed: int, created: int) -> None:
        if 0 < self._log.time_of("succeeded", job) < created:
            self._log.note_time("relapsed", job, created)
        self._log.note_time("failed", job, failed)

    def _resume(self, successes: Iterable[tuple[str, int]]) -> None:
        for job, created in successes:
            if self._log.is_paused(job) and self._log.time_of("failed", job) <= created:
                self._log.note_time("succeeded", job, created, str(int(time.time())))

    def _job_of(self, document: Json) -> str | None:
        namespace, matcher = document["metadata"]["namespace"], self._matcher()
        if parent := controller_of(document):
            return job_key(namespace, parent["kind"], parent["name"]) if parent["kind"] == "CronJob" else None
        document = as_submitted(document)
        containers = self._kind.containers(document)
        try:
            entries = matcher.entries(document, self._kind, containers, at_admission=True) if matcher else []
        except UnmatchedError:
            return None
        return job_key(namespace, entries[0].kind, entries[0].name) if entries else None


def _seconds(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp())
