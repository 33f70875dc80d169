"""Runs on a store, each in a process of its own, that are killed, starved of disk or raced."""

import codecs
import itertools
import multiprocessing
import os
import resource
import signal
import sys

from models.errors import RightsizerError
from models.report import Report
from models.usage.history import PodRecord
from recommender.store.documents import DocumentStore
from recommender.store.histories import read_history
from recommender.store.manifest import Manifest
from tests.recommender.store.fake_source import DAY, HOUR, Source, at, plain, run, span

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "pytest"])  # each fork imports the main script again

NOW = 9 * DAY
WINDOW = span(0, 2 * DAY + HOUR)
REFUSED = 3

for shape in (Manifest, PodRecord, Report):  # once, and not again in each of the many forks
    shape.model_rebuild()


def start(target, *arguments):
    process = processes.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def finish(process):
    process.join(120)
    return process.exitcode


def whole_run(path):
    try:
        run(path, Source(now=NOW), WINDOW)
        DocumentStore(path).save(Report(recommendations=()), at(NOW))
    except RightsizerError as error:
        sys.exit(REFUSED if "Free some space" in error.fix else 1)


def killed_at_step(path, step):
    """SIGKILL just before the given one of its calls that may change the file system."""
    steps = itertools.count()

    def hook(event, arguments):
        # A kill before a read leaves the store as a kill before the next write does.
        writes = event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY
        calls = ("os.rename", "os.mkdir", "os.remove", "os.chmod", "fcntl.flock")
        if (writes or event in calls) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    whole_run(path)


def limited_to(path, size, killed):
    """A write past that many bytes fails half done, or kills the process there."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    whole_run(path)


def hourly(path, hours, barrier):
    barrier.wait(60)
    for hour in hours:
        run(path, Source(now=NOW), span(hour * HOUR, (hour + 1) * HOUR))


def as_cluster(path, name, barrier):
    def fetch(window):
        barrier.wait(60)
        return Source({f"{name}-0": (0, NOW)}, NOW)(window)

    fetch.now = NOW
    try:
        run(path, fetch, WINDOW, {"prometheus": f"http://{name}.example"})
    except RightsizerError:
        sys.exit(REFUSED)


def as_user(path, user, group, writes):
    plain(Source()(WINDOW)), Report(recommendations=()).model_dump_json()  # this user may not read modules
    codecs.lookup("utf-8-sig")
    os.setgroups([group])
    os.setgid(user)
    os.setuid(user)
    os.umask(0o077)
    if writes:
        run(path, Source(now=NOW), span(0, writes))
        DocumentStore(path).save(Report(recommendations=()), at(writes))
    assert read_history(path, "ml0", WINDOW).tracks
    assert DocumentStore(path).latest(Report)
