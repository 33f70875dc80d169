"""Fills a store from the synthetic cluster, as five weeks of scheduled runs would have."""

from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from collectors.demo.cluster import collect_demo, diagnosis_of, history_of
from models.backtest.trials import backtest
from models.planning.planner import make_plan
from recommender import pipeline
from recommender.settings import Settings
from recommender.store.documents import DocumentStore
from recommender.store.histories import HistoryStore

_PAST_DAYS = (35, 28, 21, 14, 7)


def fill_demo_store(path: Path, now: datetime) -> None:
    """Fills the store with default settings, so that the dashboard agrees with `recommend --demo`."""
    settings, documents = Settings(demo=True), DocumentStore(path)
    for days in _PAST_DAYS:
        then = now - timedelta(days=days)
        past = collect_demo((), pipeline.window_of(settings, then), days)
        documents.save(pipeline.build_report(past, settings, then), then)

    collection = collect_demo((), pipeline.window_of(settings, now))
    snapshots, options = tuple(collection.snapshots), pipeline.options_of(settings)
    report = pipeline.build_report(replace(collection, snapshots=snapshots), settings, now)
    scores = backtest(snapshots, options).model_copy(update={"source": "demo", "generated_at": now})
    for document in (
        report,
        make_plan(report, settings.model, options.catalog),
        scores,
        diagnosis_of(snapshots, now),
    ):
        documents.save(document, now)

    histories = HistoryStore(path, {"prometheus": "synthetic"})
    for snapshot in snapshots:
        histories.history(snapshot.namespace, collection.window, now, partial(history_of, snapshot))
