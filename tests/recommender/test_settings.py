"""Flags, then the environment, then `.env`, then one TOML file."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.durations import parse_duration
from models.errors import UsageError
from recommender.configuration import load_settings


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_file(content, flags=None, environment=None):
    Path("settings.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(flags or {}, environment or {}, Path("settings.toml"))


def test_each_layer_beats_the_next():
    Path(".env").write_text("GPU_RIGHTSIZER_CONCURRENCY=3\nGPU_RIGHTSIZER_TIMEOUT=3\nPROMETHEUS_URL=3\n")
    environment = {"GPU_RIGHTSIZER_CONCURRENCY": "2", "GPU_RIGHTSIZER_TIMEOUT": "2"}
    file = 'concurrency = 4\ntimeout = 4\nprometheus_url = "4"\nmax-query-points = 400'
    found = from_file(file, {"concurrency": "1"}, environment)
    assert (found.concurrency, found.timeout, found.prometheus_url, found.max_query_points) == (
        1,
        2,
        "3",
        400,
    )


def test_a_flag_hides_its_rival_in_a_lower_layer():
    assert from_file('window = "90d"', {"term": "short"}).window is None
    with pytest.raises(UsageError, match="exclude each other"):
        load_settings({"term": "short", "window": "9d"}, {}, None)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('prometheus_uri = "x"', "Did you mean prometheus_url"),
        ("window = 90", "with its unit"),
        ("concurrency = 0", "concurrency in settings.toml"),
        ("[[gpus]]\nid = 'x'\nmemory_mib = 1\nsms = 1\ncolour = 'red'", "unknown key"),
        ("a = = 1", "line 1"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_the_cause(content, words):
    with pytest.raises(UsageError, match=words):
        from_file(content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding):
    assert from_file('namespace = "ml0"\r\n'.encode(encoding)).namespaces == ("ml0",)


def test_a_token_is_never_shown():
    assert "hunter2" not in repr(load_settings({}, {"PROMETHEUS_TOKEN": "hunter2"}, None))
    with pytest.raises(UsageError) as raised:
        load_settings({}, {"PROMETHEUS_TOKEN": "hunter2 hunter2"}, None)
    assert "hunter2" not in str(raised.value)


@given(st.integers(0, 100), st.integers(0, 100), st.integers(1, 100))
def test_durations_add_up(days, hours, minutes):
    assert parse_duration(f"{days}d{hours}h{minutes}m") == ((days * 24 + hours) * 60 + minutes) * 60
