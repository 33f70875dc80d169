"""A command's `Flags` model, from the command line to the values that `run` gets."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest

from recommender.cli import main as entry
from recommender.cli.flags import CommandFlags, Count, Seconds, flag, positional


class Shared(CommandFlags):
    yes: bool = flag("make the change", False)
    wait: Seconds = flag("default: 10m", "10m")


class Flags(Shared):
    names: tuple[str, ...] = positional("workloads", metavar="NAME")
    plan: str | None = flag("only this plan's", nargs="?", const="", metavar="P")
    limit: Count | None = flag("at most")
    report: Path | None = flag("a report", flags=["-r", "--report"])
    on_conflict: Literal["stop", "keep"] = flag("default: stop", "stop")


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """Runs a command that only keeps its flags, and returns them, or else the exit status."""
    seen = []
    command = SimpleNamespace(
        GROUPS=("scope",), OUTPUTS=(), Flags=Flags, run=lambda flags, _: seen.append(flags) or 0
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(entry.COMMANDS, "probe", "keeps its flags")
    monkeypatch.setitem(sys.modules, "recommender.cli.probe", command)
    monkeypatch.setattr(entry, "logging_to_stderr", lambda _: pytest.MonkeyPatch.context())
    return lambda line: entry.main(["probe", *line.split()]) or seen.pop()


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("", "wait", 600),
        ("--wait 0", "wait", 0),
        ("--wait 90", "wait", 90),
        ("--wait 1h30m", "wait", 5400),
        ("", "yes", False),
        ("--yes", "yes", True),
        ("", "names", ()),
        ("a b --yes", "names", ("a", "b")),
        ("", "plan", None),
        ("--plan", "plan", ""),
        ("--plan p.json", "plan", "p.json"),
        ("--limit 3", "limit", 3),
        ("-r r.json", "report", Path("r.json")),
        ("--on-conflict keep", "on_conflict", "keep"),
    ],
)
def test_each_kind_of_flag_gives_its_value(parse, line, name, value):
    assert getattr(parse(line), name) == value


def test_a_flag_that_repeats_its_default_is_known_to_be_given(parse):
    flags = parse("--wait 10m -n ml0")
    assert [
        name for name in ("yes", "wait", "names", "plan", "namespaces", "quiet") if flags.given(name)
    ] == [
        "wait",
        "namespaces",
    ]


@pytest.mark.parametrize("line", ["--limit 0", "--limit 1.5", "--wait soon", "--wait=-1"])
def test_a_bad_value_is_wrong_usage_and_names_its_flag(parse, capsys, line):
    assert parse(line) == 2
    assert f"Bad value for {line.replace('=', ' ').split()[0]}: give a" in capsys.readouterr().err
