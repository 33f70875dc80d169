"""A plan for the terminal: ASCII, within 100 columns."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from models.devices.catalog import Catalog
from models.plan import Card, IdleWorkload, Move, NodePlan, Plan, describe_devices, devices_of
from models.wording import listed
from recommender.formats import words
from recommender.formats.blocks import Block, Code, Item, Section, to_terminal
from recommender.formats.cards import count_line
from recommender.formats.terminal import Page, printable
from recommender.formats.yaml_text import to_yaml

_CARD_WIDTH = 70  # seven compute slices of ten columns
_MAX_MOVES = 50


def render_plan(plan: Plan, catalog: Catalog) -> str:
    changed = [node for node in plan.nodes if node.changed]
    quotas = [
        Section(title, [change.describe() for change in own])
        for title, own in itertools.groupby(plan.quota_changes, lambda change: change.title)
    ]
    steps = [Item(step, marker=f"{number}. ") for number, step in enumerate(plan.steps, 1)]
    profiles = [profile["metadata"]["name"] for profile in plan.hardware_profiles]
    # Not under a title, which would indent the file.
    config: list[Block] = ["mig-parted file (--only mig-parted)", Code(plan.mig_parted_config.splitlines())]
    document = [
        Section("", ["Synthetic demo data." if plan.source == "demo" else "", headline(plan)]),
        Section("Nodes that change", _nodes(changed, catalog)),
        Section("Nodes that keep their layout", _nodes([n for n in plan.nodes if not n.changed], catalog)),
        Section("Workloads to resize", list(_moves(plan.moves))),
        Section("Idle workloads that count as stopped", [_idle(idle) for idle in plan.idle]),
        Section("Quotas to change (--only quotas)", quotas),
        Section("Findings", [Item(finding.message, finding.code) for finding in plan.findings]),
        Section("Steps (or save the plan with -o json and use `recommend apply --plan`)", steps),
        Section("", config if changed else []),
        Section("Open Data Hub hardware profiles (--only hardware-profiles)", profiles),
    ]
    return to_terminal(document, Page())


def headline(plan: Plan) -> str:
    changed = sum(node.changed for node in plan.nodes)
    nodes = f"{words.counted(changed, 'node')} to change" if changed else "No node changes"
    peak = f", or {plan.gpus_at_peak:,} at the peak" if (plan.gpus_at_peak or 0) > plan.gpus_after else ""
    after = f" After the whole plan: {plan.gpus_after:,} in use{peak}." if plan.gain else ""
    return f"{count_line(plan)}{after} {nodes}, by the {plan.model} model."


def plan_file(plan: Plan, name: str) -> str:
    """Returns the file that `--only` names."""
    manifests = {
        "kueue": plan.kueue,
        "quotas": (*plan.resource_quotas, *plan.kueue),
        "hardware-profiles": plan.hardware_profiles,
    }
    if name == "mig-parted":
        return plan.mig_parted_config
    return "---\n".join(map(to_yaml, manifests[name]))


def _idle(idle: IdleWorkload) -> str:
    where = f" on {', '.join(idle.nodes)}" if idle.nodes else ""
    return f"{idle.kind} {idle.namespace}/{idle.name}{where}"


def _nodes(nodes: Iterable[NodePlan], catalog: Catalog) -> list[Section]:
    """Draws the cards of each node. Nodes that would look alike are drawn once."""
    alike = defaultdict(list)
    for node in nodes:
        model = catalog.find(node.gpu_model)
        strategy = None if model and not model.profiles else node.strategy
        facts = [node.gpu_model or "unknown card", *filter(None, [strategy])]
        facts.append(f"in use {_in_use(node.gpus_before)} -> {_in_use(node.gpus)} of {len(node.gpus)}")
        notes = [
            *(f"waits for {name}" for name in node.waits_for),
            f"now {describe_devices(devices_of(node.gpus_before))}",
            *(f"label {k}={v}" for k, v in node.labels.items()),
        ]
        drawn = _cards(node.gpus, model.compute_slices if model else 7)
        alike[", ".join(facts), "; ".join(notes) if node.changed else "", *drawn].append(node.name)
    return [
        Section(f"{', '.join(names)}: {summary}", [change, Code(cards)])
        for (summary, change, *cards), names in alike.items()
    ]


def _in_use(cards: Iterable[Card]) -> int:
    return sum(card.in_use for card in cards)


def _cards(cards: Iterable[Card], compute_slices: int) -> Iterator[str]:
    for like, run in itertools.groupby(cards, lambda card: card.model_copy(update={"index": 0})):
        indexes = [card.index for card in run]
        which = f"GPU {indexes[0]}-{indexes[-1]}" if len(indexes) > 1 else f"GPU {indexes[0]}"
        yield f"{which:<12}{_picture(like, compute_slices)}  {'in use' if like.in_use else 'free'}"


def _picture(card: Card, compute_slices: int) -> str:
    """Draws a card. Each slice is as wide as its compute, and dots are compute that no slice has."""
    if not (profiles := card.profiles):
        what = words.counted(card.fractions, "fraction") if card.fractions else "whole card"
        return f"[{what:^{_CARD_WIDTH - 1}}]"
    sizes = {name: int(found[1]) if (found := re.match(r"([1-7])[gc]", name)) else 1 for name in profiles}
    slices = [name for name in sorted(profiles, key=lambda name: -sizes[name]) for _ in range(profiles[name])]
    unit = max(_CARD_WIDTH // max(compute_slices, sum(sizes[name] for name in slices)), 2)
    cells = [f"{printable(name)[: sizes[name] * unit - 1]:^{sizes[name] * unit - 1}}" for name in slices]
    drawn = "|".join(cells)[: _CARD_WIDTH - 1]
    if len(drawn) < _CARD_WIDTH - 4:
        return f"[{drawn + '|':.<{_CARD_WIDTH - 1}}]"
    return f"[{drawn:<{_CARD_WIDTH - 1}}]"


def _moves(moves: Sequence[Move]) -> Iterator[Block]:
    for move in moves[:_MAX_MOVES]:
        name = " ".join(filter(None, (f"{move.namespace}/{move.name}", move.role, move.container)))
        where = f" on {listed(move.nodes, 3)}" if move.nodes else ""
        selector = "".join(f", selecting {key}={value}" for key, value in move.node_selector.items())
        also = f", with {move.flag.name} {move.flag.value}" if move.flag else ""
        also += ", scaling to zero" if move.scale_to_zero else ""
        also += f"; {words.slower_requests(move.request_slowdown)}" if move.request_slowdown else ""
        sizes = f"{words.gpu(move.current)} -> {words.gpu(move.planned)}"
        yield Item(f"{sizes}{where}{selector}{also}", name, marker="")
    if len(moves) > _MAX_MOVES:
        yield f"and {len(moves) - _MAX_MOVES:,} more; -o json lists them all"
