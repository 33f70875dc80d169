from datetime import UTC, datetime

import pytest

from models.report import Report
from recommender.dashboard_process.demo_store import fill_demo_store
from recommender.store.documents import DocumentStore
from tests.dashboards.clients import chromium
from tests.servers.command import Command


@pytest.fixture(scope="session")
def demo_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo-store")
    fill_demo_store(path, datetime.now(UTC))
    return path


@pytest.fixture(scope="session")
def demo_report(demo_store):
    return DocumentStore(demo_store).latest(Report)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return Command(tmp_path_factory.mktemp("dashboard"))


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started
