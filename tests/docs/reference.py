"""Rewrites the marked regions of docs/reference.md from the code: `python -m tests.docs.reference`.

The rest of the page is written by hand, and is kept.
"""

import ast
import importlib
import inspect
import re
import textwrap
from collections import defaultdict
from datetime import timedelta
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from collectors.prometheus import names as metric_names
from models.actions.view import OVERRIDES
from models.automation import Automation
from models.findings import FindingCode
from models.kube.kinds import load_kinds
from models.refusals import Code
from recommender.cli import main
from recommender.cli.flags import CommandFlags
from recommender.configuration import VARIABLE_PREFIX, declared
from recommender.settings import Settings
from tests.deploy.helm import CHART, RULES

PAGE = Path(__file__).resolve().parents[2] / "docs" / "reference.md"
REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
WIDTH = 120
EFFECTS = {
    "rolls": "yes, with a rollout",
    "restarts": "yes, for its next start",
    "new-pods": "yes, for later pods",
    "never": "no",
}
MANY_KINDS = 5
"""A permission on this many workload kinds counts them instead of naming them."""
AMBIGUOUS = ("pods", "workloads", "configs")
"""A permission names these resources with their API group."""


class Undocumented(Exception):
    """The code lacks a text that the page is written from."""


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def wrapped(text, indent=""):
    return textwrap.fill(
        text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def bullet(term, text):
    return wrapped(f"- {term}: {text}", indent="  ")


def table(header, rows):
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows))
    return "\n".join((next(lines), "|---" * len(header) + "|", *lines))


def members(cls):
    """Yields the name and docstring of each attribute, with the last comment that stands above one."""
    source = inspect.getsource(cls)
    lines, heading = source.splitlines(), None
    for node, after in pairwise([*ast.parse(source).body[0].body, None]):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            name = (node.target if isinstance(node, ast.AnnAssign) else node.targets[0]).id
            if not isinstance(after, ast.Expr):
                raise Undocumented(f"Put a docstring under {cls.__name__}.{name}, to say what it means.")
            if (above := lines[node.lineno - 2].strip()).startswith("#"):
                heading = above.strip("# .")
            yield name, " ".join(after.value.value.split()), heading


def parsers():
    """Yields the name, module, model of flags and real parser of each command. The report has no name."""
    for name in (None, *main.COMMANDS):
        command = importlib.import_module(f"recommender.cli.{name or 'report'}")
        model = getattr(command, "Flags", CommandFlags)
        yield name, command, model, main._parser(name, command, model)


def spelling(action):
    value = "|".join(action.choices) if action.choices else action.metavar
    if not action.option_strings:
        return quoted([f"{value} ..." if action.nargs == "*" else value])
    *short, long = action.option_strings
    value = {0: "", "?": f" [{value}]", "+": f" {value} ..."}.get(action.nargs, f" {value}")
    return quoted([*short, long + value])


def help_of(action):
    return re.sub(r" \[([A-Z_]+)\]$", r" (or `\1`)", action.help.replace("%%", "%"))


def commands():
    """Describes each command. A flag that several of them inherit is stated once, after them."""
    users = defaultdict(list)
    for name, _, model, parser in parsers():
        for action in parser._actions:
            home = next((cls for cls in model.__mro__ if action.dest in inspect.get_annotations(cls)), None)
            if home not in (None, CommandFlags):
                users[home, bullet(spelling(action), help_of(action))].append(name)
    flags = defaultdict(list)
    for (_, line), names in users.items():
        flags[tuple(names)].append(line)
    for name, command, _, parser in parsers():
        usage = (parser.usage % {"prog": parser.prog}).replace(" [options]", "").replace(" [command]", "")
        about = main.COMMANDS.get(name, "the report")
        yield f"### {name or 'recommend'}"
        yield wrapped(f"`{usage}`: {about}. Settings: {', '.join(command.GROUPS)}.")
        formats = [f"- `-o {'|'.join(command.OUTPUTS)}`"] if command.OUTPUTS else []
        yield "\n".join(flags.pop((name,), []) + formats)
    for (*most, last), lines in flags.items():
        yield f"### Flags of {', '.join(most)} and {last}"
        yield "\n".join(lines)


def settings():
    """Describes each setting that has a variable, by group."""
    actions = {
        action.dest: action
        for _, _, model, parser in parsers()
        for action in parser._actions
        if action.dest not in model.model_fields
    }
    groups = defaultdict(list)
    for name, field in Settings.model_fields.items():
        if not (about := declared(name)):
            continue
        ways = [f"`{name}`"]
        if about["flags"]:  # the formats of -o are given with each command
            ways.append(quoted(about["flags"]) if name == "output" else spelling(actions[name]))
        if not about["flags"] or about["variable"] != VARIABLE_PREFIX + name.upper():
            ways.append(f"`{about['variable']}`")
        unstated = field.default not in (None, (), False, "default") and "default:" not in field.description
        default = f" (default: {field.default})" if unstated else ""
        groups[about["group"]].append(bullet(", ".join(ways), field.description + default))
    for group, lines in groups.items():
        yield f"**{group}**"
        yield "\n".join(lines)


def as_written(value):
    """Spells a default as the settings file would."""
    if isinstance(value, timedelta):
        seconds = int(value.total_seconds())
        units = ({"d": 86400} if value.days > 1 else {}) | {"h": 3600, "m": 60, "s": 1}
        return next(f"{seconds // size}{unit}" for unit, size in units.items() if seconds % size == 0)
    return str(value).lower() if isinstance(value, bool) else str(value)


def automation():
    lines = []
    for name, meaning, _ in members(Automation):
        field = Automation.model_fields[name]
        literals = (part for part in main._parts_of(field.annotation) if get_origin(part) is Literal)
        choices = quoted(chain.from_iterable(map(get_args, literals)))
        term = f"`{name}`" if field.default in ((), None) else f"`{name}` (`{as_written(field.default)}`)"
        lines.append(bullet(term, f"{meaning} Any of {choices}." if choices else meaning))
    yield "\n".join(lines)


def codes(enum, overrides):
    """Describes each code of an enum, under the comments that group them."""
    groups = defaultdict(list)
    for name, meaning, heading in members(enum):
        flag = overrides.get(enum[name])
        text = f"{meaning} `{flag}` overrides this." if flag else meaning
        groups[heading].append(bullet(f"`{enum[name].value}`", text))
    for heading, lines in groups.items():
        yield f"### {heading}"
        yield "\n".join(lines)


def stopped_by(kind):
    if not kind.stop:
        return f"`{' '.join(kind.stop_command[:3])}`" if kind.stop_command else ""
    is_annotation = kind.stop.path[:2] == ("metadata", "annotations")
    field = kind.stop.path[-1] if is_annotation else ".".join(kind.stop.path)
    return f"{'annotation ' * is_annotation}`{field}`{', for good' * kind.stop.final}"


def works_together(kind):
    if kind.distributed_roles:
        return "with " + " or ".join(f"`{role}`" for role in kind.distributed_roles)
    if kind.pod_group_size:
        return f"with a `{kind.pod_group_size.rpartition('.')[2]}` above 1"
    return "yes" if kind.distributed else ""


def kinds():
    """Describes the built-in kinds. Those that are treated alike share a row."""
    rows, seen = defaultdict(list), set()
    for kind in load_kinds().values():
        name = f"{kind.kind} ({kind.group})" if kind.kind in seen else kind.kind
        seen.add(kind.kind)
        rows[EFFECTS[kind.live_patch], stopped_by(kind), works_together(kind)].append(name)
    header = ("Kinds", "`apply`", "Stopped by", "GPU pods work together")
    yield table(header, [(", ".join(names), *cells) for cells, names in rows.items()])


def metrics():
    """Lists the names that are asked for. Of DCGM's three names for each metric, it gives the first."""
    known = (*metric_names.DCGM, *metric_names.CADVISOR, *metric_names.KUBE_STATE)
    sources = {
        "dcgm-exporter": [next(iter(names)) for names in metric_names.DCGM],
        "cAdvisor": chain(*metric_names.CADVISOR),
        "kube-state-metrics": (name for name in chain(*metric_names.KUBE_STATE) if "_init_" not in name),
        "HAMi, KAI, model servers and Kueue": chain(
            *(names for names in metric_names.ALL if names not in known),
            metric_names.REQUEST_TIME.values(),
            metric_names.HAMI_CARD_ACTIVITY,
            metric_names.HAMI_CARD_MEMORY,
            [metric_names.KUEUE_PENDING],
        ),
    }
    yield "\n".join(bullet(source, quoted(names)) for source, names in sources.items())


def rights(rules):
    """Says what some RBAC rules allow, by verbs."""
    workloads = {(kind.group, kind.resource) for kind in load_kinds().values() if kind.group}
    allowed = defaultdict(dict)
    for rule in rules:
        pairs = ((group, resource) for group in rule["apiGroups"] for resource in rule["resources"])
        allowed[", ".join(rule["verbs"])] |= dict.fromkeys(pairs)
    for verbs, resources in allowed.items():
        names, named = [], list(resources)
        if (count := len(workloads & resources.keys())) >= MANY_KINDS:
            names, named = [f"{count} workload kinds"], [pair for pair in named if pair not in workloads]
        names += [f"{name}.{group}" if group and name in AMBIGUOUS else name for group, name in named]
        yield f"**{verbs}** {', '.join(dict.fromkeys(names))}"


def permissions():
    text = (CHART / "rules.yaml").read_text("utf-8")
    purposes = {name: purpose for purpose, name in re.findall(r"^# (.*)\n(\w+):", text, re.MULTILINE)}
    if missing := [name for name in RULES if name not in purposes]:
        raise Undocumented(f"Put a comment above {quoted(missing)} in rules.yaml, to say who needs it.")
    rows = [(f"`{name}`", purposes[name], "; ".join(rights(rules))) for name, rules in RULES.items()]
    yield table(("Rules", "Needed by", "Allow"), rows)


REGIONS = {
    "commands": commands,
    "settings": settings,
    "automation": automation,
    "findings": lambda: codes(FindingCode, {}),
    "refusals": lambda: codes(Code, OVERRIDES),
    "kinds": kinds,
    "metrics": metrics,
    "permissions": permissions,
}


def rewritten(page):
    """Returns the page with each marked region written anew."""

    def fill(region):
        blocks = filter(None, REGIONS[region[2]]())
        return "\n\n".join((region[1].strip(), *blocks, region[3]))

    return REGION.sub(fill, page)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8", newline="\n")
