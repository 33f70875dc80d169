"""The MIG plan: each card before and after, and the workloads that move."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import streamlit as st

from dashboards.page_context import PageContext
from models.devices.catalog import GpuModel
from models.plan import Card, NodePlan
from models.report import Report
from models.sizes import ModelName

NODES, MOVES = 12, 25
_MOST_SLICES = 8  # on any card; a damaged plan must not draw a million


class Slice(NamedTuple):
    profile: str
    share: float  # of the card's width
    size: int  # compute slices, which pick the colour
    spare: bool


class Drawing(NamedTuple):
    number: int
    before: Card | None
    after: Card
    freed: bool
    taken: bool  # it was free before
    spare: Mapping[str, int]  # slices that no pod needs, by profile


def show(context: PageContext) -> None:
    contents = context.contents
    plan = contents.plan
    if plan:
        place = {name: number for number, name in enumerate(plan.order)}
        nodes = sorted(
            plan.nodes, key=lambda node: (place.get(node.name, len(place)), node.gpus == node.gpus_before)
        )
        results = context.paginate(nodes, NODES)
        context.show("plan", "cards", plan=plan, results=results, drawings=drawings, slices=slices)
    else:
        context.show("plan", "none", demand=demand(contents.report, context.model) if contents.report else [])
    if contents.moves:
        context.show("plan", "moves", results=context.paginate(contents.moves, MOVES, "moves"))
    if plan and any(node.changed for node in plan.nodes):
        with st.expander("The configuration for NVIDIA's MIG manager"):
            context.show("plan", "configuration", text=plan.mig_parted_config)


def drawings(node: NodePlan) -> list[Drawing]:
    before = {card.index: card for card in node.gpus_before}
    needed, found = Counter(node.slices_needed), []
    for now in node.gpus:
        then, spare = before.get(now.index), Counter[str]()
        if now.in_use and node.slices_needed is not None:
            spare = Counter(now.profiles) - needed
            needed -= Counter(now.profiles)
        turned = then is not None and then.in_use != now.in_use
        found.append(Drawing(now.index, then, now, turned and not now.in_use, turned and now.in_use, spare))
    return found


def slices(card: Card, model: GpuModel | None, spare: Mapping[str, int]) -> list[Slice]:
    """Lists a card's slices, largest first, each as wide as its share of the card's memory."""
    found: list[Slice] = []
    for name, count in card.profiles.items():
        profile = model.profile(name) if model else None
        text = re.match(r"[1-7](?=g\.)", name)
        size = profile.compute_slices if profile else int(text[0]) if text else 1
        share = profile.memory_slices / model.memory_slices if model and profile else size / 7
        found += (
            Slice(name, share, size, place >= count - spare.get(name, 0))
            for place in range(min(count, _MOST_SLICES))
        )
    return sorted(found, key=lambda piece: (-piece.share, -piece.size))


def demand(report: Report, model: ModelName) -> list[tuple[tuple[str | None, str], int]]:
    """Counts the slices that the advice asks for, by GPU type and profile. Batch work counts once."""
    wanted: Counter[tuple[str | None, str]] = Counter()
    for entry in report.recommendations:
        gpu = entry.size(model).gpu
        if gpu and gpu.profile:
            wanted[entry.gpu_model, gpu.profile] += gpu.count * (entry.placement.replicas or 1)
    return wanted.most_common()
