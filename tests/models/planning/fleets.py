"""Reports for the planner, made by hand or at random, and checks that share no code with it.

report([node("gpu-0")], service("web", "1g.5gb", on=["gpu-0"] * 3), job("nightly", None, (2, 5)))
"""

import itertools
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from functools import cache

import yaml

from models.devices.catalog import load_catalog
from models.kube.nodes import BoundPod, read_node
from models.kube.owners import Target
from models.kube.placement import Placement
from models.planning.planner import make_plan
from models.quantities import GIB
from models.report import Period, Recommendation, Report, Run
from models.sizes import Gpu, Size
from tests.servers.nodes import gpu_node

CATALOG = load_catalog()
START = datetime(2026, 12, 1, tzinfo=UTC)
HOURS = 15 * 24
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def at(hours):
    return START + timedelta(hours=hours)


def node(name, *arguments, maker=gpu_node, others=(), **options):
    """`others` has the GPU requests of pods outside the report."""
    made = read_node(maker(name, *arguments, **options))
    return made.model_copy(update={"occupants": tuple(BoundPod(gpus=each) for each in others)})


def size(profile=None, count=1, cores=1, gib=1, single=False):
    resource = f"nvidia.com/mig-{profile}" if profile and not single else "nvidia.com/gpu"
    gpu = Gpu(resource=resource, count=count, profile=profile)
    return Size(cpu_request_cores=cores, memory_request_bytes=int(gib * GIB), gpu=gpu)


def apart(app, key="kubernetes.io/hostname"):
    return {
        "podAntiAffinity": {REQUIRED: [{"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}]}
    }


def entry(name, advised, runs, *, now=None, kind="Deployment", card="A100-40GB", replicas=None, **options):
    """`advised` and `now` are profiles, or None for a whole card. A run is (from hour, to hour, node)."""
    sizing = {key: options.pop(key) for key in ("count", "cores", "gib", "single") if key in options}
    advice = size(advised, **sizing)
    return Recommendation(
        namespace=options.pop("namespace", "ml0"),
        kind=kind,
        name=name,
        container="app",
        confidence="high",
        current=size(now, **sizing),
        cost=advice,
        performance=advice,
        gpu_model=card,
        lifecycle="batch" if kind == "Job" else "service",
        target=Target(api_version="batch/v1" if kind == "Job" else "apps/v1"),
        placement=Placement(replicas=replicas, labels={"app": name}, **options),
        runs=tuple(
            Run(start=at(first), end=at(last), pod=f"{name}-{number}", node=where)
            for number, (first, last, where) in enumerate(runs)
        ),
    )


def service(name, advised, on, **options):
    return entry(name, advised, [(0, HOURS, where) for where in on], replicas=len(on), **options)


def job(name, advised, *hours, **options):
    return entry(name, advised, [(*each, None) for each in hours], kind="Job", replicas=0, **options)


def report(nodes, *entries, **fields):
    """Each pod that runs to the end becomes an occupant of its node."""
    residents = defaultdict(list)
    for each in entries:
        for run in each.runs:
            if run.end == at(HOURS) and each.current.gpu:
                gpu = each.current.gpu
                holds = {"gpus": {gpu.resource: gpu.count}}
                holds = {"fraction": gpu.share.fraction} if gpu.resource == "gpu-fraction" else holds
                residents[run.node].append(BoundPod(namespace=each.namespace, pod=run.pod, **holds))
    nodes = nodes and [
        each
        if each.occupants is None
        else each.model_copy(update={"occupants": (*each.occupants, *residents[each.name])})
        for each in nodes
    ]
    return Report(window=Period(start=at(0), end=at(HOURS)), recommendations=entries, nodes=nodes, **fields)


def plan_of(nodes, *entries, **options):
    plan = make_plan(report(nodes, *entries), "performance", CATALOG, **options)
    check_config(plan)
    return plan


def layouts(plan):
    return {each.name: [card.profiles for card in each.gpus] for each in plan.nodes}


def said(plan, code):
    return " ".join(finding.message for finding in plan.findings if finding.code == code)


@cache
def legal_layouts(card):
    """Every layout, found by trying each set of placements."""
    model = CATALOG.find(card)
    places = [(profile, start) for profile in model.profiles for start in profile.starts]
    found = set()

    def extend(chosen, first, taken):
        if sum(profile.compute_slices for profile in chosen) <= model.compute_slices:
            found.add(tuple(sorted(profile.name for profile in chosen)))
            for index, (profile, start) in enumerate(places[first:], first):
                cells = set(range(start, start + profile.memory_slices))
                if not cells & taken:
                    extend([*chosen, profile], index + 1, taken | cells)

    extend([], 0, set())
    return frozenset(found)


def check_config(plan):
    """mig-parted's own rules, and that the file says what the plan says."""
    config = yaml.safe_load(plan.mig_parted_config)
    assert config.keys() == {"version", "mig-configs"} and config["version"] == "v1"
    assert "all-disabled" in config["mig-configs"]
    for each in plan.nodes:
        assert bool(each.labels) == each.changed
        if each.changed:
            covered = []
            for part in config["mig-configs"][each.labels["nvidia.com/mig.config"]]:
                assert part.keys() <= {"devices", "mig-enabled", "mig-devices"}
                assert part["mig-enabled"] == bool(part.get("mig-devices"))
                indexes = range(len(each.gpus)) if part["devices"] == "all" else part["devices"]
                covered += [(index, part.get("mig-devices", {})) for index in indexes]
            assert sorted(covered, key=lambda pair: pair[0]) == [(c.index, c.profiles) for c in each.gpus]
            for card in each.gpus:
                assert tuple(sorted(Counter(card.profiles).elements())) in legal_layouts(each.gpu_model)


def fleet(
    random,
    nodes,
    replicas=(1, 1, 1, 2, 3, 6),
    counts=(*[1] * 57, 2, 4, 8),
    filled=(3, 5, 7, 8, 8, 8),
    jobs=0.25,
):
    """A synthetic cluster of 8-card nodes: three models, four pools, and workloads of many shapes."""
    cards = {"A100-40GB": "A100-40GB", "A100-80GB": "A100-80GB-SXM", "H100-80GB": "H100-80GB-SXM"}
    made, free = [], defaultdict(list)
    for number in range(nodes):
        name, model, pool = f"gpu-{number:04}", random.choice(list(cards)), f"pool-{number % 4}"
        others = [{"nvidia.com/gpu": random.choice([1, 2])}] * (random.random() < 0.15)
        made.append(node(name, model, cpu="128", memory="1Ti", labels={"pool": pool}, others=others))
        free[cards[model], pool].append([name, random.choice(filled) - 2 * len(others)])
    entries, names = [], itertools.count()
    for (card, pool), room in sorted(free.items()):
        profiles = [profile.name for profile in CATALOG.find(card).profiles[:-1]]
        while room := [each for each in room if each[1] > 0]:
            name = f"app-{next(names)}"
            count = random.choice(counts)
            hosts = [each for each in room if each[1] >= count]
            hosts = random.sample(hosts, min(random.choice(replicas), len(hosts)))
            if not hosts:
                continue
            for each in hosts:
                each[1] -= count
            advised = random.choices([*profiles, None], [8, 3, 4, 3, 1, 5])[0] if count == 1 else None
            options = {
                "card": card,
                "count": count,
                "namespace": f"team-{random.randrange(40)}",
                "cores": count * random.randrange(2, 60) / 10,
                "gib": count * random.randrange(1, 32),
                "node_selector": {"pool": pool} if random.random() < 0.2 else {},
                "affinity": apart(name) if len(hosts) > 1 and random.random() < 0.2 else {},
            }
            if random.random() < jobs:
                starts = sorted(random.sample(range(0, HOURS - 24, 24), 4))
                hours = [
                    (start + (at := random.randrange(12)), start + at + random.randint(1, 12))
                    for start in starts
                ]
                entries.append(job(name, advised, *hours, **options))
            else:
                entries.append(service(name, advised, [each[0] for each in hosts], **options))
    return report(made, *entries)


def carried_out(before, plan):
    """The report that follows a plan: nodes cut, workloads resized, and no pod's node known yet."""
    models = {"A100-40GB": "A100-40GB", "A100-80GB-SXM": "A100-80GB", "H100-80GB-SXM": "H100-80GB"}
    old = {each.name: each for each in before.nodes}
    nodes = []
    for each in plan.nodes:
        cut = node(
            each.name,
            models[each.gpu_model],
            mig=[card.profiles for card in each.gpus],
            strategy=each.strategy,
        )
        own = {
            key: value for key, value in old[each.name].labels.items() if not key.startswith("nvidia.com/")
        }
        others = tuple(occupant for occupant in old[each.name].occupants if occupant.pod is None)
        update = {"labels": cut.labels | own | each.labels, "gpus": cut.gpus, "occupants": others}
        nodes.append(old[each.name].model_copy(update=update))
    moves = {(move.namespace, move.name): move for move in plan.moves}
    entries = []
    for each in before.recommendations:
        update = {"runs": tuple(run.model_copy(update={"node": None}) for run in each.runs)}
        if move := moves.get((each.namespace, each.name)):
            new = each.performance.model_copy(update={"gpu": move.planned})
            selector = each.placement.node_selector | move.node_selector
            placement = each.placement.model_copy(update={"node_selector": selector})
            update |= {"current": new, "cost": new, "performance": new, "placement": placement}
        entries.append(each.model_copy(update=update))
    return report(nodes, *entries)
