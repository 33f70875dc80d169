"""One back-test: collect enough history from the source, then size and score it."""

from datetime import datetime

from collectors.sources import Collection
from models.backtest.results import Backtest
from models.backtest.splitting import Split
from models.backtest.trials import backtest
from recommender import pipeline
from recommender.settings import Settings


def run_backtest(settings: Settings, split: Split, now: datetime) -> Backtest:
    collection = _collect(settings, split, now)
    result = backtest(collection.snapshots, pipeline.options_of(settings), split)
    return result.model_copy(
        update={
            "generated_at": now.replace(microsecond=0),
            "source": collection.source,
            "findings": (*collection.findings, *result.findings),
        }
    )


def _collect(settings: Settings, split: Split, now: datetime) -> Collection:
    if settings.files and not settings.demo:
        from recommender.from_files import collect_files

        return collect_files(settings, now, whole=True)
    if not settings.window and not settings.term:
        settings = settings.model_copy(update={"window": split.seconds})
    return pipeline.collect(settings, now)
