import subprocess
import sys

import pytest
import yaml

from models.kube.nodes import UNFINISHED_PODS, bound_pod_of, read_node
from models.plan import Plan
from models.planning.planner import make_plan
from models.report import Observed, Run
from recommender.formats.plan_text import render_plan
from recommender.store.documents import DocumentStore
from tests.models.planning.fleets import CATALOG, HOURS, apart, at, node, plan_of, report, service
from tests.scenarios import manifests
from tests.servers.nodes import gpu_node
from tests.servers.processes import wait_for


@pytest.fixture
def saved(tmp_path):
    web = service("web", "1g.5gb", ["a"] * 8 + ["b"] * 6).model_copy(
        update={"observed": Observed(start_seen=True)}
    )
    (tmp_path / "report.json").write_text(report([node("a"), node("b")], web).model_dump_json())
    return tmp_path / "report.json"


def test_the_command_prints_a_plan_and_keeps_it(recommend, saved, tmp_path):
    result = recommend(
        "plan",
        "--report",
        saved,
        "-o",
        "json",
        "--store",
        tmp_path / "store",
        "--leave",
        "b",
        "--spare",
        "whole=1",
    )
    assert [result.json[key] for key in ("schema_version", "gpus_before", "gpus_after", "order")] == [
        1,
        14,
        2,
        ["a"],
    ]
    assert result.json["moves"][0]["start_seen"] and "2 in use, or 3 at the peak" in result.stderr
    assert DocumentStore(tmp_path / "store").latest(Plan) == Plan.model_validate(result.json)


def test_one_file_can_be_printed_alone(recommend, saved):
    result = recommend("plan", "--report", "-", "--only", "mig-parted", stdin=saved.read_text())
    assert yaml.safe_load(result.stdout)["version"] == "v1"


def test_accept_takes_a_list_with_commas_and_refuses_an_unknown_type(recommend, saved):
    result = recommend("plan", "--report", saved, "--accept", "stop-idle,fewer-gpus", "-o", "json")
    assert "stop-idle" in result.json["accepted"]
    result = recommend("plan", "--report", saved, "--accept", "stop-all")
    assert result.code == 2 and "stop-idle" in result.stderr


def test_a_spare_that_cannot_be_read_is_wrong_usage(recommend, saved):
    result = recommend("plan", "--report", saved, "--spare", "lots")
    assert result.code == 2 and "1g.5gb=4" in result.stderr


def test_what_a_library_prints_from_c_never_reaches_stdout():
    script = (
        "import ctypes\nfrom recommender.formats.render import solver_silenced\n"
        "with solver_silenced():\n    ctypes.CDLL(None).printf(b'noise')\nprint('data')"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "data\n"


def test_the_picture_shows_each_card_within_100_columns_and_keeps_names_as_text():
    name = "node-" + "x" * 40
    workloads = service("evil\x1b[2J" + "y" * 200, "1g.5gb", [name] * 4), service("mid", "3g.20gb", [name])
    text = render_plan(plan_of([node(name)], *workloads), CATALOG)
    assert (
        "GPU 0       [           3g.20gb           | 1g.5gb  | 1g.5gb  | 1g.5gb  | 1g.5gb  ]  in use" in text
    )
    assert "GPU 1-7" in text and "Cards in use: 5 of 8." in text and "40gb-mig-3g-20gb" in text
    assert max(map(len, text.splitlines())) <= 100 and "\x1b" not in text


def crowded(strategy):
    """Five nodes of two models, and workloads with every kind of constraint."""
    hosts = {f"{strategy}-{number}": "A100-40GB" if number < 4 else "H100-80GB" for number in range(5)}
    options = {
        name: {
            "model": model,
            "gpus": 4,
            "strategy": strategy,
            "cpu": "24",
            "labels": {"case": strategy, "pool": name[-1]},
        }
        for name, model in hosts.items()
    }
    a, b, c, d, h = hosts
    single = strategy == "single"
    shared = {"single": single, "node_selector": {"case": strategy}}
    whole = {"case": strategy, "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}
    return options, [
        service("many", "1g.5gb", [a, a, b, b, b, c, c], cores=4, **shared),
        service("spread", "1g.5gb", [a, b], affinity=apart("spread"), **shared),
        service("pinned", "3g.20gb", [d, d], single=single, node_selector={"case": strategy, "pool": "3"}),
        service("kept", None, [c], count=2, node_selector=whole),
        service("hopper", "2g.20gb", [h] * 3, card="H100-80GB-SXM", **shared),
    ]


def manifest_of(entry, namespace):
    size, placement = entry.current, entry.placement
    return manifests.deployment(
        namespace,
        entry.name,
        placement.replicas,
        requests={"cpu": str(size.cpu_request_cores), "memory": str(size.memory_request_bytes)},
        limits={size.gpu.resource: size.gpu.count},
        pod_spec={"nodeSelector": placement.node_selector, "affinity": placement.affinity},
    )


def cut_by_the_file(plan, name, options):
    """The node as the MIG manager would leave it, knowing only the file and the node's label."""
    (labels,) = (each.labels for each in plan.nodes if each.name == name)
    cards = [{}] * options["gpus"]
    for part in yaml.safe_load(plan.mig_parted_config)["mig-configs"][
        labels.get("nvidia.com/mig.config", "all-disabled")
    ]:
        for index in range(len(cards)) if part["devices"] == "all" else part["devices"]:
            cards[index] = part.get("mig-devices", {})
    return gpu_node(name, mig=cards, **options | {"labels": options["labels"] | labels})


@pytest.mark.parametrize("strategy", ["mixed", "single"])
def test_the_real_scheduler_places_every_resized_pod(
    strategy, own_control_plane, namespace, recommend, tmp_path
):
    api, (options, entries) = own_control_plane, crowded(strategy)
    entries = [each.model_copy(update={"namespace": namespace}) for each in entries]
    before = report([node(name, **each) for name, each in options.items()], *entries)
    plan = make_plan(before, "performance", CATALOG)
    assert len(plan.moves) == 4 and (plan.gpus_before, plan.gpus_after < 16) == (16, strategy == "mixed")
    nodes = [api.create(cut_by_the_file(plan, name, each)) for name, each in options.items()]
    moves = {move.name: move for move in plan.moves}
    entries.sort(key=lambda each: ["kept", *moves].index(each.name))
    (tmp_path / "report.json").write_text(before.model_dump_json())
    originals = yaml.safe_dump_all(manifest_of(each, namespace) for each in entries)
    patched = recommend("patch", "--report", tmp_path / "report.json", "-f", "-", stdin=originals).stdout
    after = []
    for entry, manifest in zip(entries, yaml.safe_load_all(patched), strict=True):
        api.create(manifest)

        def placed(entry=entry):
            pods = api.list("Pod", namespace, labelSelector=f"app={entry.name}")
            return sum("nodeName" in pod["spec"] for pod in pods) == entry.placement.replicas and pods

        pods = wait_for(placed, f"a node for every pod of {entry.name}")
        offering = {each["metadata"]["name"] for each in nodes if read_node(each).offers(entry.cost.gpu)}
        assert {pod["spec"]["nodeName"] for pod in pods} <= offering
        runs = [
            Run(start=at(0), end=at(HOURS), pod=pod["metadata"]["name"], node=pod["spec"]["nodeName"])
            for pod in pods
        ]
        placement = entry.placement.model_copy(update={"node_selector": pods[0]["spec"]["nodeSelector"]})
        after.append(entry.model_copy(update={"current": entry.cost, "runs": runs, "placement": placement}))
    live = []
    for each in map(read_node, nodes):
        held = api.list("Pod", namespace, fieldSelector=f"spec.nodeName={each.name},{UNFINISHED_PODS}")
        live.append(
            each.model_copy(update={"occupants": tuple(bound_pod_of(pod, [namespace]) for pod in held)})
        )
    second = make_plan(
        before.model_copy(update={"nodes": live, "recommendations": after}), "performance", CATALOG
    )
    assert (second.order, second.moves, second.gpus_after) == ((), (), plan.gpus_after)
