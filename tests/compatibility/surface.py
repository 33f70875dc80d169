"""Describes what users can depend on, as `{name: [facts]}`, for whichever release is imported.

An addition only adds names and facts, so a release keeps its promise if its description is contained in
today's. `required()` runs the other way: today may demand no more than the release did.
`record.py` runs this file under the release too, so it uses nothing that the release lacks.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

from pydantic import BaseModel

import recommender
from models.backtest.results import Backtest
from models.plan import Plan
from models.report import Report
from recommender.cli.main import COMMANDS, main
from recommender.configuration import declared
from recommender.settings import Settings


def moved(name, today, released):
    """An internal name that bc62479 keeps in another module than today's code does."""
    module = today if (ROOT / f"{today.replace('.', '/')}.py").exists() else released
    return getattr(importlib.import_module(module), name)


ROOT = Path(recommender.__file__).parents[1]
Diagnosis = moved("Diagnosis", today="models.reporting.diagnosis", released="models.checks")
CHART = ROOT / "deploy" / "helm" / "gpu-rightsizer"
DOCUMENTS = {"report": Report, "plan": Plan, "backtest": Backtest, "diagnosis": Diagnosis}
PUBLIC_NAMES = ("recommender.cli.main.main", "recommender.pipeline.run", "recommender.settings.Settings")
PUBLIC_MODULES = ("models.report", "models.plan", "models.sizes", "models.errors")
USAGE_CSV = (
    "timestamp,namespace,workload,container,pod,gpu,cpu_cores,memory_mib,"
    "gpu_model,gpu_util_percent,gpu_memory_mib\n"
) + "".join(
    f"{1_790_000_000 + 300 * step},ml0,web,app,web-0,0,0.5,900,NVIDIA A100-SXM4-40GB,5,3000\n"
    for step in range(96)
)


def commands():
    """Each command's flags and arguments, with their choices and defaults."""
    facts = defaultdict(list)
    for command, action in _actions():
        for flag in action.option_strings or ["ARGUMENT"]:
            about = facts[f"{command} {flag}"]
            about += ["no value"] if action.nargs in (0, "?", "*") else []
            about += ["a value"] if action.nargs != 0 else []
            repeats = action.nargs in ("*", "+") or isinstance(action, argparse._AppendAction)
            about += ["many values"] if repeats else []
            about += [f"choice {choice}" for choice in action.choices or ()]
            if action.default and action.default != argparse.SUPPRESS:
                about.append(f"default {action.default}")
    return dict(facts)


def settings():
    """Each key of the settings file, with its types, variable and default."""
    facts = schema_fields(Settings.model_json_schema(), "")
    for name, field in Settings.model_fields.items():
        if variable := declared(name).get("variable"):
            facts[name].append(f"variable {variable}")
        if field.default and not field.default_factory:
            facts[name].append(f"default {field.default}")
    return facts


def json_fields():
    """Each field of each JSON document, with its types. `explain` has no schema, so its output is read."""
    facts = {}
    for name, shape in DOCUMENTS.items():
        facts |= schema_fields(shape.model_json_schema(), name)
    explained = json.loads(run_on_usage("explain", "web", "-o", "json"))
    return facts | {"explain": list(explained)}


def csv_columns():
    return {
        " ".join(["recommend", *words]): run_on_usage(*words, "-o", "csv").partition("\n")[0].split(",")
        for words in ([], ["backtest"])
    }


def chart_values():
    return schema_fields(json.loads((CHART / "values.schema.json").read_text()), "")


def python_names(reexported=True):
    """The public functions and classes, with their parameters, fields, methods and bases."""
    facts = {}
    for path, member in _public_members(reexported):
        facts[path] = [
            f"parameter {index} {parameter.name}" if _by_position(parameter) else f"keyword {parameter.name}"
            for index, parameter in enumerate(_parameters(member))
        ]
        if inspect.isclass(member):
            bases = (base.__name__ for base in member.__mro__[1:])
            facts[path] += [f"base {name}" for name in bases if name.endswith(("Error", "Exception"))]
    return facts


def required():
    """The flags that each command, and the parameters that each Python name, cannot do without."""
    facts = defaultdict(list)
    for command, action in _actions():
        needed = action.required and action.nargs != "*"
        facts[command] += [(action.option_strings or ["ARGUMENT"])[-1]] if needed else []
    for path, member in _public_members(reexported=True):
        facts[path] = [
            parameter.name
            for parameter in _parameters(member)
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
    return dict(facts)


def schema_fields(schema, prefix):
    """The path of each field in a JSON schema, with the types and constants that it takes."""
    facts = defaultdict(list)

    def visit(node, path):
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            _, section, name = node["$ref"].split("/")
            visit(schema[section][name], path)
        for option in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            visit(option, path)
        constants = node.get("enum", [node["const"]] if "const" in node else [])
        types = node.get("type", [])
        facts[path] += [f"= {constant}" for constant in constants] or (
            [types] if isinstance(types, str) else types
        )
        for name, field in node.get("properties", {}).items():
            visit(field, f"{path}.{name}".lstrip("."))
        visit(node.get("items"), f"{path}[]")
        visit(node.get("additionalProperties"), f"{path}.*")

    visit(schema, prefix)
    return {path: about for path, about in facts.items() if path}


def run_on_usage(*words):
    """The command's stdout, for a small synthetic usage file."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("usage.csv").write_text(USAGE_CSV)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert main([*map(str, words), "--from", "usage.csv", "--quiet"]) == 0
    return output.getvalue()


class _ParserBuilt(BaseException):
    """Stops `main` once it has built its parser."""


def _actions():
    def stop(parser, *_):
        raise _ParserBuilt(parser)

    for words in ([], *([name] for name in COMMANDS)):
        try:
            with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
                main(words)
        except _ParserBuilt as built:
            yield from ((" ".join(["recommend", *words]), action) for action in built.args[0]._actions)


def _public_members(reexported):
    """The path and value of each public name, and of each public attribute of those that are classes."""
    named = {}
    for path in PUBLIC_NAMES:
        module, _, name = path.rpartition(".")
        named[path] = getattr(importlib.import_module(module), name)
    for module in PUBLIC_MODULES:
        for name, value in inspect.getmembers(importlib.import_module(module), inspect.isclass):
            if value.__module__.startswith("models." if reexported else module) and name[0] != "_":
                named[f"{module}.{name}"] = value
    for path, value in named.items():
        yield path, value
        for base in getattr(value, "__mro__", ()):
            if base.__module__.startswith(("models.", "recommender.")):
                members = vars(base).items()
                yield from (
                    (f"{path}.{name}", member)
                    for name, member in members
                    if not name.startswith(("_", "model_"))
                )


def _parameters(member):
    if inspect.isclass(member) and issubclass(member, BaseModel):
        empty, keyword = inspect.Parameter.empty, inspect.Parameter.KEYWORD_ONLY
        return [
            inspect.Parameter(name, keyword, default=empty if field.is_required() else None)
            for name, field in member.model_fields.items()
        ]
    if inspect.isfunction(member) or (inspect.isclass(member) and issubclass(member, Exception)):
        return list(inspect.signature(member).parameters.values())
    return []


def _by_position(parameter):
    return parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
