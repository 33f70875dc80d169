"""Parses the command line, runs one command, and turns failures into short messages.

A command is a module here with `GROUPS` (the groups of settings it takes as flags), `OUTPUTS` (its
formats, the default first), an optional `add_arguments(parser)`, and `run(arguments, settings) -> int`.
Only the chosen one is imported, and it imports heavy libraries inside `run`.
"""

import argparse
import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Literal, get_args, get_origin

from collectors.failures import DEBUG_FIX, DEBUG_VARIABLE
from models.errors import RightsizerError, UsageError
from recommender.cli.logs import logging_to_stderr
from recommender.cli.streams import require_written, whole_writes
from recommender.configuration import CONFIG_VARIABLE, declared, load_settings
from recommender.formats.terminal import printable
from recommender.settings import Settings

COMMANDS = {
    "explain": "how each number for one workload came about",
    "doctor": "check access and telemetry; each failure comes with its fix",
    "backtest": "size on earlier history and score on later history",
    "plan": "MIG layouts for the nodes, and the whole cards that they free",
    "patch": "a manifest with the new sizes",
    "apply": "a diff and a dry run; with --yes, the change",
    "reclaim": "warn the owners of idle GPUs; on a later run, stop the workloads",
    "undo": "put back what apply changed, or start what reclaim stopped",
    "status": "what came of each change of size, and the saving really made",
    "notify": "tell each owner what to change, in Slack, Teams or e-mail",
    "merge": "join the reports of several shards",
    "dashboard": "the dashboard, over a store, a report or the demo",
    "serve": "run on a schedule, and serve metrics and the latest report",
    "webhook": "warn of, or resize, jobs and notebooks as they are submitted",
}
_ABOUT = """Says what GPU, MIG slice, CPU and memory each container should ask for.

  recommend --demo                                 try it, with no cluster
  recommend --namespace ml0 --prometheus-url URL   the report

commands (each has its own --help):
""" + "\n".join(f"  {name:<11}{about}" for name, about in COMMANDS.items())


def main(argv: Sequence[str] | None = None) -> int:
    # A reply is millions of small lists with no cycles. Looking for cycles in them doubles the parsing time.
    gc.set_threshold(1_000_000, 5, 5)
    if argv is None:  # the process is ours
        atexit.register(gc.freeze)  # spares the search for cycles in a process that is ending anyway
    with whole_writes():
        try:
            status = _run(list(sys.argv[1:] if argv is None else argv))
            require_written()
        except RightsizerError as error:
            print(printable(f"error: {error.cause}\n{error.fix}".strip(), lines=True), file=sys.stderr)
            return error.exit_status
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 1
        except Exception as error:
            if os.environ.get(DEBUG_VARIABLE):
                raise
            print(printable(f"error: unexpected {type(error).__name__}: {str(error)[:300]}"), file=sys.stderr)
            print(DEBUG_FIX, file=sys.stderr)
            return 1
    return status


def _run(words: list[str]) -> int:
    name = words.pop(0) if words and words[0] in COMMANDS else None
    command = importlib.import_module(f"recommender.cli.{name or 'report'}")
    parser = _parser(name, command)
    try:
        arguments, unknown = parser.parse_known_args(words)
    except SystemExit:  # after --help or --version
        require_written()
        raise
    if unknown:
        misplaced = name is None and unknown[0] in COMMANDS
        hint = f"; options follow the command: recommend {unknown[0]} ..." if misplaced else ""
        parser.error(f"unrecognised: {printable(' '.join(unknown))}{hint}")
    flags = {key: value for key, value in vars(arguments).items() if key in Settings.model_fields}
    settings = load_settings(flags, os.environ, arguments.config)
    if command.OUTPUTS and settings.output not in command.OUTPUTS:
        settings = settings.model_copy(update={"output": command.OUTPUTS[0]})
    if "history" in command.GROUPS and settings.shard_run and not settings.store:
        raise UsageError(
            "--shard-run needs --store, where the shards of a run find each other.",
            "Add --store, or drop --shard-run and give every shard the same --end.",
        )
    with logging_to_stderr(settings.quiet):
        return int(command.run(arguments, settings))


def _parser(name: str | None, command: ModuleType) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"recommend {name}" if name else "recommend",
        usage=getattr(command, "USAGE", "%(prog)s [options]" if name else "%(prog)s [command] [options]"),
        description=COMMANDS[name] if name else _ABOUT,
        epilog="Flags win over variables (GPU_RIGHTSIZER_<NAME>, also from .env), and those over --config.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    parser.add_argument("--config", type=Path, metavar="FILE", help=f"TOML settings [{CONFIG_VARIABLE}]")
    if command.OUTPUTS:
        about = f"default: {command.OUTPUTS[0]}"
        parser.add_argument("-o", "--output", choices=command.OUTPUTS, default=argparse.SUPPRESS, help=about)
    if hasattr(command, "add_arguments"):
        command.add_arguments(parser)
    for group in (*command.GROUPS, "general"):
        _add_settings(parser, group)
    return parser


def _add_settings(parser: argparse.ArgumentParser, group: str) -> None:
    members = {
        name: about for name in Settings.model_fields if (about := declared(name)).get("group") == group
    }
    secrets = [about["variable"] for about in members.values() if not about["flags"]]
    secrets = [variable for variable in secrets if not variable.startswith("GPU_")]
    section = parser.add_argument_group(group, f"also from {', '.join(secrets)}" if secrets else None)
    for name, about in members.items():
        if not about["flags"]:
            continue
        field = Settings.model_fields[name]
        variable = "" if about["variable"].startswith("GPU_") else f" [{about['variable']}]"
        text = f"{field.description}{variable}".replace("%", "%%")
        common = {"dest": name, "default": argparse.SUPPRESS, "help": text}
        if field.annotation is bool:
            section.add_argument(*about["flags"], action="store_true", **common)  # type: ignore[arg-type]
            continue
        types = (field.annotation, *get_args(field.annotation))
        choices = next((get_args(member) for member in types if get_origin(member) is Literal), None)
        choices = None if field.default == () else choices  # a list may come as one word, with commas
        metavar = None if choices else about.get("metavar", "FILE" if Path in types else "VALUE")
        action = "append" if field.default == () or about.get("repeats") else "store"
        section.add_argument(*about["flags"], action=action, choices=choices, metavar=metavar, **common)  # type: ignore[arg-type]


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"gpu-rightsizer {version('gpu-rightsizer')}")
        parser.exit()
