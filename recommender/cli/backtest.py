"""`recommend backtest`: how our advice, and the peers', would have fared."""

import sys
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator

from collectors.sources import Collection
from models.backtest.results import Backtest
from models.backtest.splitting import Split
from models.backtest.trials import backtest
from models.errors import RightsizerError, UsageError
from recommender import pipeline
from recommender.cli.flags import CommandFlags, flag
from recommender.formats.backtest import render_backtest
from recommender.settings import Duration, Settings
from recommender.store.persistence import save_result

GROUPS = ("scope", "window", "source", "prometheus", "kubernetes", "sizing", "store", "history")
OUTPUTS = ("table", "json", "yaml", "csv", "markdown")

_split = partial(
    flag,
    group="split",
    group_about="By default each workload is sized on its first 14 days and scored on the next 7, or on\n"
    "its two halves if it has no more than 20 days. The window is all of a file, or 21 days.",
)


def _percentage(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent <= 100:
        raise ValueError("give a percentage from 0 to 100, such as 85%")
    return percent / 100


class Flags(CommandFlags):
    size_on: Duration | None = _split("size on the history's first DURATION")
    score_on: Duration | None = _split("score on the next DURATION; alone, on the history's last")
    min_coverage: Annotated[float, BeforeValidator(_percentage)] = _split(
        "leave out workloads seen in less of either part (default: 0)", "0", metavar="PERCENT"
    )


def run(flags: Flags, settings: Settings) -> int:
    if settings.policy != "default":
        raise UsageError("A back-test always shows Kruize's rules beside ours.", "Leave out --policy.")
    now = datetime.now(UTC)
    result = run_backtest(settings, Split(flags.size_on, flags.score_on, flags.min_coverage), now)
    if not (result.workloads or result.run_by_run):
        reasons = "; ".join(f"{count:,} with {reason}" for reason, count in result.left_out.items())
        raise RightsizerError(
            f"No workload can be back-tested: {reasons or 'none was found'}.",
            "Each needs an hour to size on and some history after it. Check the window and the split.",
        )
    if settings.store:
        save_result(result, settings, now)
    sys.stdout.write(render_backtest(result, settings.output))
    return pipeline.exit_status(result.findings, settings)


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

        return collect_files(settings, whole=True)
    if not settings.window and not settings.term:
        settings = settings.model_copy(update={"window": split.seconds})
    return pipeline.collect(settings, now)
