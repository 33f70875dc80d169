"""The settings, chart values and usage files that the manual shows are accepted by what reads them."""

import tomllib
from datetime import UTC, datetime

import pytest
import yaml

from recommender import pipeline
from recommender.configuration import load_settings
from tests.deploy.helm import pick, render
from tests.docs.guides import PAGES, blocks_of

# The other TOML blocks are price files, which tests/collectors/test_price_files.py loads.
SETTINGS = [
    pytest.param(block, id=f"{page}-{number}")
    for page in PAGES
    for number, block in enumerate(blocks_of(page, "toml"))
    if "billing" not in tomllib.loads(block)
]


@pytest.mark.parametrize("block", SETTINGS)
def test_each_settings_file_loads(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # away from a developer's .env
    table = "[automation]\n" if "windows" in tomllib.loads(block) else ""  # the page names it in the prose
    (path := tmp_path / "settings.toml").write_text(table + block)
    pipeline.options_of(load_settings({}, {}, path))


def test_the_chart_makes_what_the_page_says_of_its_values():
    blocks = blocks_of("running-in-a-cluster", "yaml")
    schedule, login, rules = (render(**yaml.safe_load(block)) for block in blocks)
    assert pick(rules, "PrometheusRule", "-buckets")["metadata"]["labels"]["release"]
    assert pick(schedule, "CronJob", "-reconcile")["spec"]["schedule"] == "*/10 * * * *"
    assert "--groups-header=X-Forwarded-Groups" in str(pick(login, "Deployment", "-dashboard"))


def test_every_column_of_the_usage_file_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (block,) = blocks_of("files", "csv")
    (path := tmp_path / "usage.csv").write_text(block)
    report = pipeline.run(load_settings({"files": [path]}, {}, None), datetime.now(UTC))
    assert [entry.name for entry in report.recommendations] == ["embedder"]
    assert report.findings == ()
