"""Puts GPU-hours, money and availability on one namespace's advice. No size is altered here."""

from collections.abc import Mapping, Sequence
from itertools import chain

from models.costs.namespace_defaults import suggest_limit_range, suggest_notebook_sizes, suggest_quota
from models.costs.other_gpus import cheaper_gpu, offers_of
from models.costs.prices import PriceList
from models.costs.spending import EntryCosts, Rates, Saving, costs_of
from models.costs.totals import totals_of
from models.devices.catalog import GpuModel, cards_held
from models.findings import Finding, FindingCode
from models.kube.node_index import NodeIndex
from models.kube.obstacles import describe
from models.kube.owners import WorkloadKey
from models.report import Alternative, NamespaceSummary, Outcome, Recommendation
from models.resize.advice import why_not_taken
from models.resize.availability import AdmissionCheck, Verdict
from models.resize.pods import owners_of
from models.sizes import MODEL_NAMES, ModelName
from models.sizing.policy import Options
from models.usage.workloads import Snapshot

Evaluated = tuple[list[Recommendation], NamespaceSummary]


class CostEvaluator:
    """Evaluates the namespaces of one report, and indexes the nodes that they share only once."""

    def __init__(self, options: Options, prices: PriceList) -> None:
        self._rates, self._kinds = Rates(prices, options.catalog), options.kinds
        self._node_index: NodeIndex | None = None
        self._offers = offers_of(self._rates, None)

    def evaluate(self, snapshot: Snapshot, recommendations: Sequence[Recommendation]) -> Evaluated:
        """Returns the entries in the order given, and their namespace's summary."""
        nodes = snapshot.nodes or None  # a list of no nodes says as little as no list
        if nodes is not (self._node_index.nodes if self._node_index else None):
            self._node_index = NodeIndex(nodes, self._rates.catalog) if nodes else None
            self._offers = offers_of(self._rates, self._node_index)
        node_index, offers = self._node_index, self._offers
        check = AdmissionCheck(snapshot.constraints, node_index, self._kinds)
        owners = owners_of(snapshot, recommendations)
        done: dict[WorkloadKey, Recommendation] = {}
        for owner in owners:
            verdicts = {model: check.verdicts(owner, model) for model in MODEL_NAMES}
            for pod in owner:
                for entry, costs in costs_of(pod, snapshot.window, self._rates):
                    own = {model: verdicts[model].get(entry.key, Verdict()) for model in verdicts}
                    update = _update(entry, costs, own)
                    if other := cheaper_gpu(entry, offers, self._rates):
                        update["alternatives"] = (*entry.alternatives, other)
                    card = self._rates.cards.get(entry.gpu_model or "")
                    done[entry.key] = _with_alternative_hours(entry.model_copy(update=update), card)
        entries = [done[entry.key] for entry in recommendations]
        notebooks = suggest_notebook_sizes(chain(*owners), self._rates.cards)
        return entries, NamespaceSummary(
            namespace=snapshot.namespace,
            totals=totals_of(entries, node_index),
            resource_quota=suggest_quota(owners, snapshot.window, self._kinds, notebooks),
            limit_range=suggest_limit_range(entries),
            notebook_sizes=tuple(dict.fromkeys(notebooks.values())),
            queries=snapshot.queries,
        )


def _update(
    entry: Recommendation, costs: EntryCosts, verdicts: Mapping[ModelName, Verdict]
) -> dict[str, object]:
    outcomes = {
        model: entry.outcome(model).model_copy(
            update={
                "gpu_hours_saved": saving.gpu_hours,
                "money_saved": saving.money,
                "run_cost": saving.run_cost,
                "availability": verdicts[model].availability,
                "obstacles": verdicts[model].obstacles,
            }
        )
        for model, saving in costs.savings.items()
    }
    found = (_not_schedulable(verdicts), _no_saving(outcomes), _slice_not_cheaper(costs.savings))
    findings = (*entry.findings, *filter(None, found))
    return {"spend": costs.spend, "outcomes": outcomes, "findings": findings, "changes": costs.changes}


def _not_schedulable(verdicts: Mapping[ModelName, Verdict]) -> Finding | None:
    refused = {model: describe(verdict.obstacles) for model, verdict in verdicts.items() if verdict.obstacles}
    if not refused:
        return None
    if len(refused) == len(verdicts) and len(set(refused.values())) == 1:
        sentences = [f"The advice cannot run today: {refused['cost']}."]
    else:
        sentences = [f"The {model} size cannot run today: {why}." for model, why in refused.items()]
    met = {verdict.availability for verdict in verdicts.values()}
    if "blocked" in met:
        sentences.append("Ask an admin to make room; the advice has not been cut to fit.")
    if "repartition" in met:
        sentences.append("`recommend plan` gives an admin the MIG layout.")
    return Finding(code=FindingCode.NOT_SCHEDULABLE, message=" ".join(sentences))


def _slice_not_cheaper(savings: Mapping[ModelName, Saving]) -> Finding | None:
    sentences = [
        f"The {model} size is {prices[0]:.2f} an hour, against {prices[1]:.2f} on today's GPU."
        for model, saving in savings.items()
        if (prices := saving.not_cheaper)
    ]
    if not sentences:
        return None
    advice = "At these prices the smaller GPU frees capacity but saves no money."
    return Finding(code=FindingCode.SLICE_NOT_CHEAPER, message=" ".join([*sentences, advice]))


def _no_saving(outcomes: Mapping[ModelName, Outcome]) -> Finding | None:
    """Warns where a smaller GPU makes a run so much longer that it may cost no less."""
    sentences = []
    for model, outcome in outcomes.items():
        cost, slowdown = outcome.run_cost, outcome.slowdown
        if cost and slowdown and cost[0] < slowdown.low and cost[1] >= 1:
            sure = cost[0] / slowdown.low * slowdown.expected >= 1
            sentences.append(
                f"The {model} size {'saves' if sure else 'may save'} nothing: a run takes "
                f"{slowdown.low:.2f} to {slowdown.high:.2f} times as long, and so costs {cost[0]:.0%} to "
                f"{cost[1]:.0%} of what it does now."
            )
    message = " ".join([*sentences, "Time one run on it before you switch."])
    return Finding(code=FindingCode.NO_SAVING_PER_RUN, message=message) if sentences else None


def _with_alternative_hours(entry: Recommendation, card: GpuModel | None) -> Recommendation:
    """Sets the GPU-hours saved on each alternative that can be taken. The entry needs its `spend`."""
    if not entry.alternatives:
        return entry
    options = (
        option.model_copy(update={"gpu_hours_saved": _hours_freed_by(entry, option, card)})
        for option in entry.alternatives
    )
    return entry.model_copy(update={"alternatives": tuple(options)})


def _hours_freed_by(entry: Recommendation, option: Alternative, card: GpuModel | None) -> float | None:
    held, gpu = entry.spend.gpu_hours_held, entry.current.gpu
    if held is None or gpu is None or why_not_taken(entry, option):
        return None
    if option.scale_to_zero:
        return min(option.scale_to_zero.gpu_hours_saved, held)
    before, after = cards_held(gpu, card), cards_held(option.gpu or gpu, card)
    if before is None or after is None:
        return None
    return round(min((before - after) * entry.observed.running_hours, held), 4)
