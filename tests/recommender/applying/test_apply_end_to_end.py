"""Report, plan, apply and undo, by the installed command and with only the documented permissions."""

from tests.deploy.helm import RULES
from tests.recommender.applying.rig import OPT_IN, WHOLE, ok, on_servers
from tests.scenarios.telemetry import GIB, Gpu, Telemetry
from tests.servers import mig_manager
from tests.servers.mig_manager import CONFIG, MigManager, install_operator


def documented_account(api):
    """Makes an account with the rules that docs/reference.md lists for `apply --plan`, and no others."""
    everywhere = [
        rule for name in ("workloads", "room", "layouts", "lease", "budget") for rule in RULES[name]
    ]
    return api.service_account(mig_manager.NAMESPACE, RULES["operator"], everywhere)


def record_light_use(rig, prometheus, names):
    telemetry = Telemetry(hours=72, step=120)
    for name in names:
        (pod,) = rig.pods(name)
        owners = [("ReplicaSet", pod["metadata"]["ownerReferences"][0]["name"]), ("Deployment", name)]
        telemetry.pod(
            rig.namespace,
            pod["metadata"]["name"],
            owners=owners,
            uid=pod["metadata"]["uid"],
            node=pod["spec"]["nodeName"],
            cpu=0.3,
            memory=GIB,
            gpus=[Gpu(util=4, fb_mib=2000)],
            **pod["spec"]["containers"][0]["resources"],
        )
    prometheus.write(telemetry)


@on_servers
def test_three_cards_become_one_and_undo_leaves_all_as_it_began(rig, prometheus, recommend):
    install_operator(rig.api)
    rig.node("busy", gpus=3)
    names = ["a", "b", "c"]
    services = [rig.service(name, gpu=WHOLE, annotations=OPT_IN) for name in names]
    rig.node("spare", gpus=1)
    record_light_use(rig, prometheus, names)
    nodes, policy = rig.api.list("Node"), rig.api.get(mig_manager.POLICY)
    report, plan = recommend.cwd / "report.json", recommend.cwd / "plan.json"
    reading = ("--prometheus-url", prometheus.url, "--kubeconfig", rig.api.kubeconfig)
    report.write_text(ok(recommend("-n", rig.namespace, *reading, "-o", "json")).stdout)
    planned = ok(recommend("plan", "--report", report, "-o", "json"))
    plan.write_text(planned.stdout)
    assert (planned.json["gpus_before"], planned.json["gpus_after"]) == (3, 1)

    access = ("--kubeconfig", documented_account(rig.api).kubeconfig, "--wait-timeout", "60")
    assert (
        '"not-offered"' in ok(recommend("apply", "--report", report, "--yes", "-o", "json", *access)).stdout
    )
    with MigManager(rig.api) as manager:
        result = ok(recommend("apply", "--plan", plan, "--yes", "--settle", "0", *access))
        assert "warning" not in result.stderr
        for name in names:
            (pod,) = rig.pods(name)
            assert pod["spec"]["nodeName"] == "spare"
            assert "nvidia.com/mig-1g.5gb" in pod["spec"]["containers"][0]["resources"]["limits"]
        ok(recommend("apply", "--report", report, "a", "--yes", "--settle", "0", *access))
        assert rig.resources(services[0])["requests"]["memory"] != "8Gi"
        ok(recommend("undo", "-n", rig.namespace, "b", "--yes", *access))
        assert rig.is_as(services[1])
        ok(recommend("undo", "--plan", plan, "--yes", *access))
    assert not manager.harms
    assert all(map(rig.is_as, (*services, *nodes, policy)))
    assert {node["metadata"]["labels"][CONFIG] for node in rig.api.list("Node")} == {"all-disabled"}
