"""The command runs apart from the developer's own settings, and a fork behaves as the script does."""

import os
import subprocess

import pytest

from tests.servers.command import Command

DEMO = ("--demo", "--end", "2026-09-01T00:00:00Z", "-o", "json")


def test_nothing_that_points_at_a_cluster_is_inherited(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", "mine")
    recommend = Command(tmp_path)
    assert set(recommend.env) == {"PATH", "HOME", "LANG", "COLUMNS"}
    assert list(recommend.home.iterdir()) == list(recommend.cwd.iterdir()) == []


def test_a_failure_shows_its_stderr_where_json_was_expected(recommend):
    result = recommend("--no-such-option")
    assert result.code == 2
    with pytest.raises(AssertionError, match="no-such-option"):
        _ = result.json


@pytest.mark.parametrize(
    ("words", "options", "code"),
    [
        (("--help",), {"env": {"COLUMNS": 60}}, 0),
        (("--no-such-option",), {}, 2),
        (("merge", "-", "-o", "json"), {"stdin": "界" * 100_000}, 1),  # more than a pipe holds
        (("--demo",), {"env": {"GPU_RIGHTSIZER_TERM": "never"}}, 2),
    ],
)
def test_a_fork_answers_as_the_script_does(recommend, tmp_path, words, options, code):
    forked = recommend(*words, **options)
    assert forked == Command(tmp_path)(*words, **options)
    assert forked.code == code


def test_the_report_and_the_plan_do_not_depend_on_the_hash_seed(recommend):
    """All forks share one seed, so only a new interpreter shows an order that was taken from a set."""
    (recommend.cwd / "report.json").write_text(recommend(*DEMO).stdout)
    for words in (DEMO, ("plan", "--report", "report.json", "-o", "json")):
        forked, fresh = recommend(*words).json, recommend(*words, env={"PYTHONHASHSEED": 1}).json
        assert forked | {"generated_at": None} == fresh | {"generated_at": None}


def test_a_call_leaves_nothing_for_the_next(recommend, tmp_path):
    (tmp_path / ".env").write_text("GPU_RIGHTSIZER_TERM=never")
    assert recommend(*DEMO, "-n", "ml0", cwd=tmp_path).code == 2
    assert recommend(*DEMO, "-n", "ml0", env={"GPU_RIGHTSIZER_TERM": "never"}).code == 2
    assert recommend(*DEMO, "-n", "ml0").code == 0


def test_a_variable_that_python_reads_at_start_up_takes_effect(recommend):
    assert "import time:" in recommend("--version", env={"PYTHONPROFILEIMPORTTIME": 1}).stderr


def test_a_call_that_hangs_is_killed_and_the_next_one_runs(recommend):
    os.mkfifo(recommend.cwd / "report.json")  # Nobody writes to it, so opening it never returns.
    with pytest.raises(subprocess.TimeoutExpired):
        recommend("merge", "report.json", timeout_s=0.5)
    assert recommend("--version").code == 0
