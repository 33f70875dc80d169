"""One back-test: collect enough history from the source, then size and score it."""

from datetime import datetime

from collectors.sources import Collection
from models.backtest.results import Backtest
from models.backtest.splitting import Split
from models.backtest.trials import backtest
from models.errors import UsageError
from recommender import pipeline
from recommender.settings import Settings


def run_backtest(settings: Settings, split: Split, now: datetime) -> Backtest:
    if settings.shard:
        raise UsageError(
            "A back-test cannot be sharded: its parts could not be merged.",
            "Drop --shard. To test fewer namespaces, name them with -n.",
        )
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
        from recommender.sources.files import collect_files

        return collect_files(settings, now, whole=True)
    if not settings.window and not settings.term:
        settings = settings.model_copy(update={"window": split.seconds})
    return pipeline.collect(settings, now)
