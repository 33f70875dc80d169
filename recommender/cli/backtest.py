"""`recommend backtest`: how our advice, and the peers', would have fared."""

import argparse
import sys
from datetime import UTC, datetime

from models.errors import RightsizerError, UsageError
from recommender.cli.arguments import length
from recommender.settings import Settings

GROUPS = ("scope", "window", "source", "prometheus", "kubernetes", "sizing", "store", "history")
OUTPUTS = ("table", "json", "yaml", "csv", "markdown")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    split = parser.add_argument_group(
        "split",
        "By default each workload is sized on its first 14 days and scored on the next 7, or on\n"
        "its two halves if it has no more than 20 days. The window is all of a file, or 21 days.",
    )
    split.add_argument("--size-on", type=length, metavar="LENGTH", help="size on its first LENGTH")
    split.add_argument(
        "--score-on", type=length, metavar="LENGTH", help="score on the next LENGTH; alone, on its last"
    )
    split.add_argument(
        "--min-coverage",
        type=_percentage,
        default=0,
        metavar="PERCENT",
        help="leave out workloads seen in less of either part (default: 0)",
    )


def _percentage(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent <= 100:
        raise argparse.ArgumentTypeError("give a percentage from 0 to 100, such as 85%")
    return percent / 100


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from models.backtest.splitting import Split
    from recommender.checking.backtest import run_backtest
    from recommender.formats.backtest import render_backtest
    from recommender.pipeline import exit_status

    if settings.policy != "default":
        raise UsageError("A back-test always shows Kruize's rules beside ours.", "Leave out --policy.")
    now = datetime.now(UTC)
    result = run_backtest(settings, Split(arguments.size_on, arguments.score_on, arguments.min_coverage), now)
    if not (result.workloads or result.run_by_run):
        reasons = "; ".join(f"{count:,} with {reason}" for reason, count in result.left_out.items())
        raise RightsizerError(
            f"No workload can be back-tested: {reasons or 'none was found'}.",
            "Each needs an hour to size on and some history after it. Check the window and the split.",
        )
    if settings.store:
        from recommender.store.persistence import save_result

        save_result(result, settings, now)
    sys.stdout.write(render_backtest(result, settings.output))
    return exit_status(result.findings, settings)
