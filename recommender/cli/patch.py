"""`recommend patch`: manifests with the new sizes."""

import argparse
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from models.errors import RightsizerError, UsageError
from recommender.cli.accepting import accepted_changes
from recommender.settings import Settings

if TYPE_CHECKING:
    from recommender.patching.manifests import PatchedManifest

GROUPS = ("model", "accept")
OUTPUTS = ()
USAGE = "%(prog)s --report FILE -f MANIFEST [options]"

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--report", type=Path, required=True, metavar="FILE", help="saved with -o json")
    add(
        "-f",
        "--filename",
        type=Path,
        required=True,
        action="extend",
        nargs="+",
        metavar="MANIFEST",
        help="YAML or JSON; - is stdin; several need --in-place or --kustomize",
    )
    add(
        "-n",
        "--namespace",
        metavar="NS",
        help="for objects that name none (default: wherever the report has them)",
    )
    add(
        "--like",
        metavar="NAME",
        help="use the sizes of this workload of the report, whatever the manifest is called",
    )
    add("--at", metavar="PATH", help="write one container's resources at this dotted path, as in Helm values")
    add("--container", metavar="[ROLE/]NAME", help="with --like or --at, where the workload has several")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("-i", "--in-place", action="store_true", help="rewrite the files and print nothing")
    how.add_argument("--kustomize", action="store_true", help="print a Kustomize component with the changes")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from collectors.documents import read_document
    from collectors.text_files import read_bytes
    from models.devices.catalog import load_catalog
    from models.kube.kinds import load_kinds
    from models.report import Report
    from recommender.patching.choosing import entries_like
    from recommender.patching.manifests import Patcher
    from recommender.patching.trees import MAX_MIB

    paths: list[Path] = list(dict.fromkeys(arguments.filename))
    _check(paths, arguments)
    accept = accepted_changes(arguments, settings)
    report = read_document(arguments.report, Report)
    if report.source == "demo" or report.policy != "default":
        what = "synthetic demo data" if report.source == "demo" else "Kruize's rules, for comparison only"
        _log.warning("The sizes in this report come from %s.", what)
    kinds, catalog = load_kinds(settings.kinds), load_catalog(settings.gpus)
    chosen = arguments.like or arguments.at
    like = (
        entries_like(report, arguments.like, arguments.namespace, arguments.container, kinds)
        if chosen
        else ()
    )
    patcher = Patcher(
        report, settings.model, kinds, catalog, arguments.namespace, like=like, at=arguments.at, accept=accept
    )
    # Every file is read and checked before any is written.
    outcomes = {
        path: patcher.patch(
            read_bytes(path, MAX_MIB),
            str(path),
            edit=not arguments.kustomize,
            overrides=_overrides(path, arguments),
        )
        for path in paths
    }
    for path, outcome in outcomes.items():
        _tell(outcome, f"{path}: " * (len(paths) > 1))
    if arguments.kustomize:
        sys.stdout.write(_component(list(outcomes.values())))
    elif arguments.in_place:
        for path in (path for path in paths if outcomes[path].changed):
            _overwrite(path, outcomes[path].data)
    else:
        sys.stdout.buffer.write(outcomes[paths[0]].data)
    changed = sum(len(outcome.changed) for outcome in outcomes.values())
    _log.info("%d container%s resized, by the %s model.", changed, "s" * (changed != 1), settings.model)
    return 0


def _overrides(path: Path, arguments: argparse.Namespace) -> bool:
    from recommender.patching.overrides import is_chart_default, is_kustomize_patch

    return not is_chart_default(path) if arguments.at else is_kustomize_patch(path)


def _check(paths: list[Path], arguments: argparse.Namespace) -> None:
    if arguments.at and arguments.kustomize:
        raise UsageError("--at cannot go with --kustomize.", "Add --in-place instead, or neither.")
    if arguments.container and not (arguments.like or arguments.at):
        raise UsageError("--container chooses within one workload.", "Add --like NAME.")
    if len(paths) > 1 and not (arguments.in_place or arguments.kustomize):
        raise UsageError("Only one manifest can go to stdout.", "Add --in-place or --kustomize.")
    if Path("-") in paths and (arguments.in_place or arguments.report == Path("-")):
        other = "--in-place" if arguments.in_place else "--report -"
        raise UsageError(f"-f - cannot go with {other}.", "Name the manifest's file.")
    if folder := next((path for path in paths if path.is_dir()), None):
        raise UsageError(f"{folder} is a folder.", f"Name its files, as in -f {folder}/*.yaml --in-place.")


def _tell(outcome: "PatchedManifest", prefix: str) -> None:
    for line in (*outcome.changed, *outcome.notes):
        _log.info("%s%s", prefix, line)
    for line in outcome.warnings:
        _log.warning("%s%s", prefix, line)


def _component(outcomes: list["PatchedManifest"]) -> str:
    from models.values import dig
    from recommender.patching.kustomize import component

    objects = [pair for outcome in outcomes for pair in outcome.objects]
    everything = [document for outcome in outcomes for document in outcome.read]
    named = [pair for pair in objects if dig(pair[0], "metadata", "name")]
    if len(named) < len(objects):
        _log.warning(
            "Kustomize cannot select an object that has only a generateName; patch its file instead."
        )
    return component(named, [new for outcome in outcomes for new in outcome.created], everything)


def _overwrite(path: Path, data: bytes) -> None:
    """Whole and by rename, so that an interruption leaves the old file."""
    real, temporary = path.resolve(), None
    try:
        handle, temporary = tempfile.mkstemp(dir=real.parent, prefix=f".{real.name}.")
        with os.fdopen(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(handle)
        shutil.copymode(real, temporary)
        Path(temporary).replace(real)
    except OSError as error:
        raise RightsizerError(
            f"Cannot write {path}: {error.strerror}.", "Check its folder, and rerun."
        ) from error
    finally:
        if temporary:
            Path(temporary).unlink(missing_ok=True)
