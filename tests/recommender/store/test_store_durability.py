"""Kills, full disks, races and permissions, with real processes."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from models.errors import RightsizerError
from models.report import Report
from recommender.store import folders
from recommender.store.documents import DocumentStore
from recommender.store.histories import read_history
from tests.recommender.store import writers
from tests.recommender.store.fake_source import DAY, HOUR, Source, at, plain, run, span
from tests.recommender.store.writers import NOW, REFUSED, WINDOW, finish, start

EARLIER = span(0, DAY + HOUR)
PROJECT = Path(__file__).parents[3]


@pytest.fixture
def store(tmp_path):
    run(tmp_path / "store", Source(now=NOW), EARLIER)
    DocumentStore(tmp_path / "store").save(Report(recommendations=()), at(DAY))
    return tmp_path / "store"


def assert_whole(path):
    """What was stored is there, nothing is damaged, and the next run completes it."""
    assert plain(read_history(path, "ml0", EARLIER)) == plain(Source()(EARLIER))
    assert read_history(path, "ml0", WINDOW).findings == ()
    documents = DocumentStore(path)
    assert len(documents.totals()) == len(documents.saved(Report)) >= 1
    assert plain(run(path, Source(now=NOW), WINDOW)) == plain(Source()(WINDOW))


def test_a_kill_at_any_step_loses_nothing(store, tmp_path):
    for step in itertools.count():
        copy = shutil.copytree(store, tmp_path / str(step))
        status = finish(start(writers.killed_at_step, copy, step))
        assert_whole(copy)
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert step > 8


def test_a_kill_at_any_step_of_the_first_run_leaves_a_store_that_works(tmp_path):
    for step in itertools.count():
        status = finish(start(writers.killed_at_step, tmp_path / str(step), step))
        assert plain(run(tmp_path / str(step), Source(now=NOW), WINDOW)) == plain(Source()(WINDOW))
        if status != -signal.SIGKILL:
            break
    assert status == 0


def test_a_kill_halfway_through_a_file_loses_nothing_and_is_cleared_up(store):
    assert finish(start(writers.limited_to, store, 1000, True)) == -signal.SIGXFSZ
    assert_whole(store)
    (half,) = store.rglob(".writing-*")
    os.utime(half, (0, 0))
    assert_whole(store)
    assert not half.exists()


def test_a_write_that_fails_halfway_is_explained_and_leaves_nothing(store):
    assert finish(start(writers.limited_to, store, 1000, False)) == REFUSED
    assert not list(store.rglob(".writing-*"))
    assert_whole(store)


def with_own_mounts(script, *arguments):
    """Runs a shell script in a mount namespace that nothing else sees."""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    words = [*command, script, sys.executable, *map(str, arguments)]
    return subprocess.run(words, cwd=PROJECT, capture_output=True, text=True, timeout=120)


def test_a_full_disk_is_explained_and_loses_nothing(store, tmp_path):
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=256k none "$2"
        cp -r "$1" "$2/store"
        cat /dev/zero > "$2/filler" || true
        "$0" -c "$4" "$2/store" || echo "status $?"
        cp -r "$2/store" "$3"
    """
    code = "import pathlib, sys, tests.recommender.store.writers as w; w.whole_run(pathlib.Path(sys.argv[1]))"
    done = with_own_mounts(script, store, tmp_path / "disk", tmp_path / "after", code)
    assert done.stdout == f"status {REFUSED}\n", done.stderr
    assert_whole(tmp_path / "after")


def test_a_read_only_mount_can_be_read_even_with_a_damaged_file(store):
    (store / "history/ml0/2026-09-02.parquet").write_bytes(b"")
    code = """if True:
        import pathlib, sys
        from tests.recommender.store.writers import *
        path = pathlib.Path(sys.argv[1])
        history = read_history(path, "ml0", WINDOW)
        print(history.tracks[0].usage.length, history.findings[0].code, len(DocumentStore(path).totals()))
    """
    done = with_own_mounts(
        'mount --bind "$1" "$1"; mount -o remount,bind,ro "$1"; "$0" -c "$2" "$1"', store, code
    )
    assert done.stdout == "96 store-damaged 1\n", done.stderr


def test_runs_that_write_one_day_at_once_all_count_and_readers_see_whole_files(tmp_path):
    barrier = writers.processes.Barrier(3)
    running = [start(writers.hourly, tmp_path, range(first, 24, 3), barrier) for first in range(3)]
    seen = 0
    while any(process.is_alive() for process in running):
        history = read_history(tmp_path, "ml0", span(0, DAY))
        assert history.findings == ()
        length = sum(track.usage.length for track in history.tracks)
        assert length >= seen
        seen = length
        running[0].join(0.005)
    assert [finish(process) for process in running] == [0, 0, 0]
    assert plain(read_history(tmp_path, "ml0", span(0, DAY))) == plain(Source()(span(0, DAY)))


def test_of_two_clusters_that_start_one_store_at_once_only_one_gets_it(tmp_path):
    barrier = writers.processes.Barrier(2)
    running = [start(writers.as_cluster, tmp_path, name, barrier) for name in ("east", "west")]
    assert sorted(map(finish, running)) == [0, REFUSED]
    assert len(read_history(tmp_path, "ml0", WINDOW).records) == 1


def test_a_run_gives_up_on_a_writer_that_never_ends(store, monkeypatch):
    monkeypatch.setattr(folders, "LOCK_WAIT_SECONDS", 0)
    with (
        folders.Folder(store).locked(store / "history/ml0"),
        pytest.raises(RightsizerError, match="Another run"),
    ):
        run(store, Source(now=NOW), WINDOW)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as other users")
def test_other_users_of_the_group_can_read_and_write_whatever_the_umask():
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 0, 3000)
        Path(folder).chmod(0o770)
        for user, writes in ((1001, HOUR), (1002, 0), (1003, 2 * HOUR), (1001, 0)):
            assert finish(start(writers.as_user, Path(folder), user, 3000, writes)) == 0


def test_a_file_in_the_place_of_the_store_is_explained(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(RightsizerError, match="must be a folder"):
        run(tmp_path / "file", Source(), WINDOW)
    assert (tmp_path / "file").read_text() == "mine"
