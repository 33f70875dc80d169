"""Parses the command line, runs one command, and turns failures into short messages.

A command is a module here with `GROUPS` (the groups of settings it takes as flags), `OUTPUTS` (its
formats, the default first), a model `Flags` if it has flags of its own, and `run(flags, settings) -> int`.
Only the chosen one is imported. It imports pandas, scipy, kubernetes or streamlit only inside `run`.
"""

import argparse
import atexit
import gc
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from collectors.failures import DEBUG_FIX, DEBUG_VARIABLE
from models.errors import RightsizerError, UsageError
from recommender.cli.flags import CommandFlags
from recommender.cli.logs import logging_to_stderr
from recommender.cli.streams import require_written, whole_writes
from recommender.configuration import declared, load_settings, validated
from recommender.formats.terminal import printable
from recommender.settings import Metavar, Settings

COMMANDS = {
    "explain": "how each number for one workload came about",
    "doctor": "check access and telemetry; each failure comes with its fix",
    "backtest": "size on earlier history and score on later history",
    "reconcile": "one pass of all that the [automation] policy enables; with --yes, it acts",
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
        # Nothing here multiplies large matrices, and numpy's idle threads spin for 0.1 s on each core.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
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
    model: type[CommandFlags] = getattr(command, "Flags", CommandFlags)
    parser = _parser(name, command, model)
    unset = argparse.Namespace(**dict.fromkeys(model.model_fields))  # so that argparse fills in no default
    try:
        arguments, unknown = parser.parse_known_args(words, unset)
    except SystemExit:  # after --help or --version
        require_written()
        raise
    if unknown:
        misplaced = name is None and unknown[0] in COMMANDS
        hint = f"; options follow the command: recommend {unknown[0]} ..." if misplaced else ""
        parser.error(f"unrecognised: {printable(' '.join(unknown))}{hint}")
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    given_settings = {key: value for key, value in given.items() if key in Settings.model_fields}
    own = {key: (given[key], declared(key, model)["flags"][-1]) for key in model.model_fields if key in given}
    flags = validated(model, own).model_copy(update={"given_settings": given_settings})
    settings = load_settings(given_settings, os.environ, flags.config)
    if command.OUTPUTS and settings.output not in command.OUTPUTS:
        settings = settings.model_copy(update={"output": command.OUTPUTS[0]})
    if "history" in command.GROUPS and settings.shard_run and not settings.store:
        raise UsageError(
            "--shard-run needs --store, where the shards of a run find each other.",
            "Add --store, or drop --shard-run and give every shard the same --end.",
        )
    with logging_to_stderr(settings.quiet):
        return int(command.run(flags, settings))


def _parser(name: str | None, command: ModuleType, model: type[CommandFlags]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"recommend {name}" if name else "recommend",
        usage=getattr(command, "USAGE", "%(prog)s [options]" if name else "%(prog)s [command] [options]"),
        description=COMMANDS[name] if name else _ABOUT,
        epilog="Flags win over variables (GPU_RIGHTSIZER_<NAME>, also from .env), and those over --config.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    if command.OUTPUTS:
        about = f"default: {command.OUTPUTS[0]}"
        parser.add_argument("-o", "--output", choices=command.OUTPUTS, default=argparse.SUPPRESS, help=about)
    own = filter(None, (declared(field, model) for field in model.model_fields))
    for group in dict.fromkeys(field["group"] for field in own):
        _add_group(parser, model, group)
    for group in (*command.GROUPS, "general"):
        _add_group(parser, Settings, group)
    return parser


def _add_group(parser: argparse.ArgumentParser, model: type[BaseModel], group: str | None) -> None:
    """Adds the model's fields of one group as a section of the help, or among the options for None."""
    fields = {name: about for name in model.model_fields if (about := declared(name, model))}
    members = {name: about for name, about in fields.items() if about["group"] == group}
    secrets = [about["variable"] for about in members.values() if not about["flags"]]
    secrets = [variable for variable in secrets if not variable.startswith("GPU_")]
    note = f"also from {', '.join(secrets)}" if secrets else next(iter(members.values())).get("group_about")
    section = parser.add_argument_group(group, note) if group else parser
    for name, about in members.items():
        if about.get("positional"):
            section.add_argument(name, **_argparse_options(model, name))
        elif about["flags"]:
            required = model.model_fields[name].is_required()
            section.add_argument(
                *about["flags"], dest=name, required=required, **_argparse_options(model, name)
            )


def _argparse_options(model: type[BaseModel], name: str) -> dict[str, Any]:
    """Derives from a field's type how its flag is parsed and shown. The model validates the value."""
    field, about = model.model_fields[name], declared(name, model)
    variable = "" if about["variable"].startswith("GPU_") else f" [{about['variable']}]"
    has_default = model is not Settings and field.default and not field.is_required()
    options: dict[str, Any] = {
        "help": f"{field.description}{variable}".replace("%", "%%"),
        "default": field.default if has_default else argparse.SUPPRESS,
    }
    if field.annotation is bool:
        return options | {"action": "store_true"}
    parts = list(_parts_of(field.rebuild_annotation()))
    if get_origin(field.annotation) is not tuple and not about.get("repeats"):
        options["choices"] = next((get_args(part) for part in parts if get_origin(part) is Literal), None)
    elif about.get("positional"):
        options["nargs"] = "*"
    else:  # it has no choices for argparse, since a list may come as one word with commas
        options["action"] = "extend" if "nargs" in about else "append"
    if not options.get("choices"):
        named = (part.name for part in parts if isinstance(part, Metavar))
        options["metavar"] = next(named, "FILE" if Path in parts else "VALUE")
    return options | {key: about[key] for key in ("metavar", "nargs", "const") if key in about}


def _parts_of(annotation: object) -> Iterator[object]:
    """Yields a type, and every type and annotation within it."""
    yield annotation
    for part in get_args(annotation):
        yield from _parts_of(part)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"gpu-rightsizer {version('gpu-rightsizer')}")
        parser.exit()
