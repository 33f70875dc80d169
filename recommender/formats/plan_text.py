"""A plan for the terminal: ASCII, within 100 columns."""

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from models.devices.catalog import Catalog
from models.plan import Card, IdleWorkload, Move, NodePlan, Plan, QuotaChange, describe_devices, devices_of
from recommender.formats import words
from recommender.formats.terminal import printable
from recommender.formats.yaml_text import to_yaml

WIDTH = 100
_CARD_WIDTH = 70  # seven compute slices of ten columns
_MAX_MOVES = 50


def render_plan(plan: Plan, catalog: Catalog) -> str:
    changed = [node for node in plan.nodes if node.changed]
    steps = (_wrap(step, f"{number:>3}. ") for number, step in enumerate(plan.steps, 1))
    sections = {
        "": ["Synthetic demo data."] * (plan.source == "demo") + list(_wrap(headline(plan))),
        "Nodes that change": list(_nodes(changed, catalog)),
        "Nodes that keep their layout": list(
            _nodes([node for node in plan.nodes if not node.changed], catalog)
        ),
        "Workloads to resize": list(_moves(plan.moves)),
        "Idle workloads that count as stopped": [
            line for idle in plan.idle for line in _wrap(_idle(idle), "  ")
        ],
        "Quotas to change (--only quotas)": list(_quota_changes(plan.quota_changes)),
        "Findings": [
            line for finding in plan.findings for line in _wrap(f"{finding.code}: {finding.message}", "- ")
        ],
        "Steps (or save the plan with -o json and use `recommend apply --plan`)": list(
            itertools.chain(*steps)
        ),
        "mig-parted file (--only mig-parted)": plan.mig_parted_config.splitlines() if changed else [],
        "Open Data Hub hardware profiles (--only hardware-profiles)": [
            f"  {profile['metadata']['name']}" for profile in plan.hardware_profiles
        ],
    }
    blocks = ("\n".join([title] * bool(title) + lines) for title, lines in sections.items() if lines)
    return printable("\n\n".join(blocks) + "\n", lines=True)


def headline(plan: Plan) -> str:
    freed = plan.gpus_before - plan.gpus_after
    gain = f"{freed:,} freed" if freed >= 0 else f"{-freed:,} more"
    changed = sum(node.changed for node in plan.nodes)
    nodes = f"{words.counted(changed, 'node')} to change" if changed else "No node changes"
    cards = f"{plan.gpus_before:,} before, {plan.gpus_after:,} after ({gain})"
    held = "" if plan.gpus_held in (None, plan.gpus_before) else f" Running pods hold {plan.gpus_held:,}."
    return f"Cards in use at the peak: {cards}, {plan.model} model.{held} {nodes}."


def plan_file(plan: Plan, name: str) -> str:
    """One of the files that `--only` names."""
    manifests = {
        "kueue": plan.kueue,
        "quotas": (*plan.resource_quotas, *plan.kueue),
        "hardware-profiles": plan.hardware_profiles,
    }
    if name == "mig-parted":
        return plan.mig_parted_config
    return "---\n".join(map(to_yaml, manifests[name]))


def _idle(idle: IdleWorkload) -> str:
    return f"{idle.kind} {idle.namespace}/{idle.name}" + f" on {', '.join(idle.nodes)}" * bool(idle.nodes)


def _quota_changes(changes: Iterable[QuotaChange]) -> Iterator[str]:
    for title, own in itertools.groupby(changes, lambda change: change.title):
        yield from _wrap(title, "  ")
        for change in own:
            yield from _wrap(change.describe(), "    ")


def _wrap(text: str, lead: str = "", hanging: int = 0) -> Iterator[str]:
    """A command in backticks gets a line of its own, so that it can be copied."""
    indent = " " * (len(lead) + hanging)
    for number, part in enumerate(re.split(r" `(kubectl [^`]*)`,? ?", printable(text))):
        if number % 2:
            pieces = textwrap.wrap(
                part, WIDTH - len(lead) - 4, break_long_words=False, break_on_hyphens=False
            )
            yield from (f"{indent}  " + f" \\\n{indent}  ".join(pieces)).splitlines()
        else:
            first = indent if number else lead
            yield from textwrap.wrap(
                part, WIDTH, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False
            )


def _nodes(nodes: Iterable[NodePlan], catalog: Catalog) -> Iterator[str]:
    """Nodes that would be drawn alike are drawn once."""
    alike = defaultdict(list)
    for node in nodes:
        facts = [node.gpu_model or "unknown card", *filter(None, [node.strategy])]
        facts.append(f"in use {_in_use(node.gpus_before)} -> {_in_use(node.gpus)} of {len(node.gpus)}")
        notes = [
            *(f"waits for {name}" for name in node.waits_for),
            f"now {describe_devices(devices_of(node.gpus_before))}",
            *(f"label {k}={v}" for k, v in node.labels.items()),
        ]
        model = catalog.find(node.gpu_model)
        drawn = _cards(node.gpus, model.compute_slices if model else 7)
        alike[", ".join(facts), "; ".join(notes) * node.changed, *drawn].append(node.name)
    for (summary, change, *cards), names in alike.items():
        yield from _wrap(f"{', '.join(names)}: {summary}", "  ")
        yield from _wrap(change, "    ")
        yield from cards


def _in_use(cards: Iterable[Card]) -> int:
    return sum(card.in_use for card in cards)


def _cards(cards: Iterable[Card], compute_slices: int) -> Iterator[str]:
    for (profiles, in_use), run in itertools.groupby(cards, lambda card: (card.profiles, card.in_use)):
        indexes = [card.index for card in run]
        which = f"GPU {indexes[0]}" + f"-{indexes[-1]}" * (len(indexes) > 1)
        yield f"    {which:<12}{_picture(profiles, compute_slices)}  {'in use' if in_use else 'free'}"


def _picture(profiles: dict[str, int], compute_slices: int) -> str:
    """Each slice is as wide as its compute, and dots are compute that no slice has."""
    if not profiles:
        return f"[{'whole card':^{_CARD_WIDTH - 1}}]"
    sizes = {name: int(found[1]) if (found := re.match(r"([1-7])[gc]", name)) else 1 for name in profiles}
    slices = [name for name in sorted(profiles, key=lambda name: -sizes[name]) for _ in range(profiles[name])]
    unit = max(_CARD_WIDTH // max(compute_slices, sum(sizes[name] for name in slices)), 2)
    cells = [f"{printable(name)[: sizes[name] * unit - 1]:^{sizes[name] * unit - 1}}" for name in slices]
    drawn = "|".join(cells)[: _CARD_WIDTH - 1]
    return (
        f"[{drawn + '|':.<{_CARD_WIDTH - 1}}]"
        if len(drawn) < _CARD_WIDTH - 4
        else f"[{drawn:<{_CARD_WIDTH - 1}}]"
    )


def _moves(moves: Sequence[Move]) -> Iterator[str]:
    for move in moves[:_MAX_MOVES]:
        name = " ".join(filter(None, (f"{move.namespace}/{move.name}", move.role, move.container)))
        where = f" on {', '.join(move.nodes[:3])}{' ...' * (len(move.nodes) > 3)}" if move.nodes else ""
        selector = "".join(f", selecting {key}={value}" for key, value in move.node_selector.items())
        also = f", with {move.flag.name} {move.flag.value}" if move.flag else ""
        also += ", scaling to zero" * bool(move.scale_to_zero)
        sizes = f"{words.gpu(move.current)} -> {words.gpu(move.planned)}"
        yield from _wrap(f"{name}: {sizes}{where}{selector}{also}", "  ", hanging=2)
    if len(moves) > _MAX_MOVES:
        yield f"  and {len(moves) - _MAX_MOVES:,} more; -o json lists them all"
