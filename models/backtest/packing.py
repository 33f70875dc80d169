"""Scores the two ways to divide cards, by giving the planner what was known after the earlier part."""

from collections.abc import Sequence
from typing import NamedTuple

from models.backtest.results import Division, PackingScore, Trial
from models.backtest.scoring import score_gpu
from models.devices.catalog import Catalog
from models.kube.placement import Placement
from models.planning.planner import make_plan
from models.report import Recommendation, Report
from models.resize.sharing import SHARE, UNENFORCED
from models.sizes import MODEL_NAMES, ModelName


class Candidate(NamedTuple):
    """A trial and, for a service on one whole card, its advice under each way to divide cards."""

    trial: Trial
    advice: dict[Division, Recommendation]


def score_packing(candidates: Sequence[Candidate], catalog: Catalog) -> tuple[PackingScore, ...]:
    """Plans one replica of each workload, all running at once, on example nodes."""
    divisions: tuple[Division, ...] = ("mig", "fractions") if candidates else ()
    return tuple(_score(candidates, model, each, catalog) for model in MODEL_NAMES for each in divisions)


def _score(
    candidates: Sequence[Candidate], model: ModelName, division: Division, catalog: Catalog
) -> PackingScore:
    entries = {each.trial.key: each.advice[division] for each in candidates}
    always = (
        entry.model_copy(
            update={
                "runs": (),
                "placement": Placement(replicas=1, scheduler=entry.placement.scheduler),
            }
        )
        for entry in entries.values()
    )
    accept = [SHARE, UNENFORCED] if division == "fractions" else []
    plan = make_plan(Report(recommendations=tuple(always)), model, catalog, accept=accept)
    trials = {each.trial.key: each.trial for each in candidates}
    scores = (
        score_gpu(move.planned, catalog.find(entries[move.key].gpu_model), trial.earlier, trial.later)
        for move in plan.moves
        if (trial := trials[move.key])
    )
    return PackingScore(
        model=model,
        division=division,
        cards=plan.gpus_before,
        cards_freed=plan.gpus_before - plan.gpus_after,
        moved=len(plan.moves),
        overruns=sum(score.overruns for score in scores if score),
    )
