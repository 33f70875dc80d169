"""How the values become the policy, the command line and the rights of the passes, without a cluster."""

import json
import shutil
import tomllib
from datetime import timedelta
from pathlib import Path

import pytest
import yaml
from pydantic.alias_generators import to_snake

from models.automation import Automation
from recommender.settings import Settings
from tests.deploy.gateway import rights_in
from tests.deploy.helm import CHART, NAME, RULES, HelmError, helm, pick, render, template_of

APPLIER = {"enabled": True, "schedule": "0 3 * * 1"}
RECLAIM = {"enabled": True}
NOTIFY = {"enabled": True, "secret": "urls"}
CONFIRM = {"confirm": True}
HUB = {"namespace": "jhub", "url": "https://hub.invalid", "tokenSecret": {"name": "hub-login"}}


class Passes:
    def __init__(self, objects):
        self.objects, self.cronjob = objects, pick(objects, "CronJob", "-reconcile")
        self.pod = template_of(self.cronjob)["spec"]
        (self.container,) = self.pod["containers"]
        self.args = self.container["args"]
        self.settings = Settings(
            **tomllib.loads(pick(objects, "ConfigMap", "-settings")["data"]["settings.toml"])
        )
        self.policy = self.settings.automation

    @property
    def for_real(self):
        return {*self.policy.actions, "notify"} - set(self.policy.dry_run) if "--yes" in self.args else set()

    def writes(self, namespace):
        """What the roles of its account let it change there."""
        roles = [
            each
            for each in self.objects
            if f":{self.pod['serviceAccountName']}:" in each["metadata"]["name"]
            and each["metadata"].get("namespace") in (None, namespace)
        ]
        return writes_in(rule for role in roles for rule in role.get("rules", []))


def passes(**values):
    return Passes(render(**values))


def writes_in(rules):
    return {right for right in rights_in(rules) if right.verb not in ("get", "list")}


@pytest.mark.parametrize(
    "values", [{}, {"automation": CONFIRM | {"namespaces": ["*"]}}, {"applier": {"enabled": True} | CONFIRM}]
)
def test_with_no_action_there_are_no_passes(values):
    assert "reconcile" not in str(render(**values))


def test_one_cronjob_does_it_all_and_leaves_the_reports_own_alone():
    objects = render(applier=APPLIER, reclaim=RECLAIM, notify=NOTIFY, automation={"actions": ["publish"]})
    cronjobs = {
        each["metadata"]["name"]: each["spec"]["schedule"] for each in objects if each["kind"] == "CronJob"
    }
    assert cronjobs == {NAME: "17 */6 * * *", f"{NAME}-reconcile": "*/10 * * * *"}
    assert "urls" not in str(pick(objects, "CronJob"))


@pytest.mark.parametrize(
    ("values", "for_real"),
    [
        ({}, set()),
        ({"applier": APPLIER | CONFIRM}, {"resize"}),
        ({"reclaim": RECLAIM | CONFIRM}, {"stop-idle"}),
        ({"notify": NOTIFY | CONFIRM}, {"notify"}),
        ({"automation": {"actions": ["publish"]} | CONFIRM}, {"publish"}),
        ({"automation": {"actions": ["publish"], "dryRun": ["publish"]} | CONFIRM}, set()),
        ({"automation": {"dryRun": ["resize"]}, "applier": APPLIER | CONFIRM}, set()),
        ({"notify": CONFIRM, "reclaim": RECLAIM | CONFIRM}, {"stop-idle"}),
    ],
)
def test_each_confirm_makes_only_its_own_part_real(values, for_real):
    unconfirmed = {
        "applier": APPLIER,
        "reclaim": RECLAIM,
        "notify": NOTIFY,
        "automation": {"actions": ["publish"]},
    }
    made = passes(**unconfirmed | values)
    assert (made.for_real, "--yes" in made.args) == (for_real, bool(for_real))
    assert made.policy.namespaces == ()


def test_the_values_of_reclaim_keep_their_meaning():
    rule = {"apiGroups": ["example.org"], "resources": ["runs"], "verbs": ["patch"]}
    values = {
        "schedule": "5 4 * * *",
        "grace": "2d",
        "maxChanges": 30,
        "warnByEvent": True,
        "allowGitops": True,
    }
    made = passes(reclaim=RECLAIM | CONFIRM | values | {"extraRules": [rule]}, timeZone="Europe/Berlin")
    assert made.policy == Automation(
        actions="stop-idle",
        dry_run="notify",
        grace="2d",
        max_changes=30,
        warn_by_event=True,
        stop_gitops=True,
        windows=[{"schedule": "5 4 * * *", "actions": "stop-idle"}],
        time_zone="Europe/Berlin",
    )
    assert made.writes("ml0") == writes_in([*RULES["stop"], rule])
    assert "example.org" not in str(render(applier=APPLIER, reclaim={"extraRules": [rule]}))


def test_the_values_of_the_applier_keep_their_meaning():
    made = passes(applier=APPLIER | CONFIRM | {"model": "cost", "undoRegressed": False})
    assert made.policy == Automation(
        actions="resize",
        dry_run="notify",
        restart_annotated=True,
        undo_regressed=False,
        max_changes=10,
        windows=[{"schedule": "0 3 * * 1", "actions": "resize"}],
        time_zone="Etc/UTC",
    )
    assert "--model=cost" in made.args


@pytest.mark.parametrize(("of_reclaim", "limit"), [(3, 3), (30, 10)])
def test_the_shared_limit_raises_neither_the_appliers_nor_reclaims(of_reclaim, limit):
    assert passes(applier=APPLIER, reclaim=RECLAIM | {"maxChanges": of_reclaim}).policy.max_changes == limit


def test_messages_alone_keep_the_reports_schedule_and_account():
    made = passes(
        notify=NOTIFY | CONFIRM | {"emailDomains": ["example.org"], "repeatAfter": "3d"}, schedule="@daily"
    )
    assert (made.cronjob["spec"]["schedule"], made.pod["serviceAccountName"]) == ("@daily", NAME)
    assert writes_in(rule for each in made.objects for rule in each.get("rules", [])) == set()
    assert made.container["envFrom"] == [{"secretRef": {"name": "urls"}}]
    assert {"--email-domain=example.org", "--repeat-after=3d"} <= set(made.args)


def test_the_values_offer_every_key_of_the_policy_and_show_its_default():
    keys = json.loads((CHART / "values.schema.json").read_text())["properties"]["automation"]["properties"]
    assert set(Automation.model_fields) - set(map(to_snake, keys)) == {"time_zone", "operator_namespace"}
    comments = (CHART / "values.yaml").read_text().partition("with their defaults:\n")[2].partition("\n\n")[0]
    shown = yaml.safe_load("\n".join(line.removeprefix("  # ") for line in comments.splitlines()))
    made = passes(automation=shown | {"actions": ["resize"]} | CONFIRM, timeZone="UTC")
    assert made.policy == Automation(actions="resize", dry_run="notify")
    assert set(keys) == {*shown, *yaml.safe_load((CHART / "values.yaml").read_text())["automation"]}


def test_the_policy_follows_the_operators_own_settings_and_its_text_stays_text():
    odd = ['a"]\\', "{{.Values}}<&>#", "$(HOME)"]
    window = {"schedule": "0 2 * * 6", "duration": "4h"}
    automation = {"actions": ["repartition"], "leaveNodes": odd, "maxPods": 2_000_000, "windows": [window]}
    config = "# [automation] is in the values\n[cost]\ncpu_percentile = 50"
    made = passes(automation=automation, config=config, mig={"operatorNamespace": "nvidia"})
    assert (list(made.policy.leave_nodes), made.policy.max_pods) == (odd, 2_000_000)
    assert (made.policy.windows[0].duration, made.policy.operator_namespace) == (timedelta(hours=4), "nvidia")
    assert made.settings.cost == {"cpu_percentile": 50}


@pytest.mark.parametrize(
    ("action", "names"),
    [
        ("publish", ["publish"]),
        ("stop-idle", ["stop"]),
        ("resize", ["workloads"]),
        ("repartition", ["workloads", "layouts"]),
    ],
)
def test_an_action_brings_its_own_rights_and_no_others(action, names):
    made = passes(automation={"actions": [action], "jupyterhubs": [HUB]})
    expected = [rule for name in names for rule in RULES[name]]
    assert made.writes("ml0") == writes_in(expected)
    assert made.writes("jhub") == writes_in(expected + RULES["hub"] * (action == "stop-idle"))
    assert ("hub-login" in str(made.objects)) == (action == "stop-idle")


def test_only_the_passes_get_a_hubs_token_and_they_share_the_store_with_serve():
    made = passes(
        automation={"actions": ["stop-idle"], "jupyterhubs": [HUB]}, serve={"enabled": True}, notify=NOTIFY
    )
    (hub,), served = (
        made.settings.jupyterhubs,
        template_of(pick(made.objects, "Deployment", "-serve"))["spec"],
    )
    assert hub.token_file.parent == Path(made.container["volumeMounts"][-1]["mountPath"])
    secret = {"name": "hub-login", "items": [{"key": "token", "path": hub.token_file.name}]}
    assert {"secret": secret} in made.pod["volumes"][-1]["projected"]["sources"]
    assert [each["kind"] for each in made.objects if "hub-login" in str(each)] == ["CronJob"]
    assert (served["serviceAccountName"], served["affinity"]) == (NAME, made.pod["affinity"])


def test_a_hub_may_have_a_private_ca_and_another_address_for_its_users():
    given = HUB | {"publicUrl": "https://public.invalid", "caConfigMap": {"name": "trust"}}
    made = passes(automation={"actions": ["stop-idle"], "jupyterhubs": [given]})
    (hub,) = made.settings.jupyterhubs
    assert None not in dict(hub).values() and hub.public_url == given["publicUrl"]
    ca = {"name": "trust", "items": [{"key": "ca.crt", "path": hub.ca_file.name}]}
    assert {"configMap": ca} in made.pod["volumes"][-1]["projected"]["sources"]


@pytest.mark.parametrize("release", ["19f67eb", "bc62479"])
def test_an_upgrade_that_reuses_old_values_needs_none_of_the_new_defaults(tmp_path, release):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(Path(__file__).parents[1] / "compatibility" / release / "values.yaml", chart)
    values = {"prometheus": {"url": "https://prometheus.invalid"}, "applier": APPLIER | CONFIRM}
    for more, actions in (
        ({}, {"resize"}),
        ({"automation": {"actions": ["publish"]}}, {"resize", "publish"}),
    ):
        text, _ = helm("template", NAME, chart, values=values | more)
        made = Passes(list(filter(None, yaml.safe_load_all(text))))
        assert (set(made.policy.actions), made.for_real, made.policy.undo_regressed) == (
            actions,
            {"resize"},
            False,
        )
        assert made.cronjob["spec"]["schedule"] == "*/10 * * * *"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"config": 'term = "short"\n[automation]\nactions = ["resize"]'}, "Move those tables"),
        ({"config": ' automation.actions = ["resize"]'}, "Move those tables"),
        ({"config": '[[ "jupyterhubs" ]]'}, "Move those tables"),
        ({"notify": NOTIFY, "extraArgs": ["--config=/own.toml"]}, "another settings file"),
        ({"reclaim": RECLAIM, "extraEnv": [{"name": "GPU_RIGHTSIZER_CONFIG"}]}, "another settings file"),
        ({"automation": {"actions": ["stop"]}}, "actions"),
        ({"automation": {"max_pods": 1}}, "max_pods"),
        ({"automation": {"actions": ["stop-idle"]}, "reclaim": RECLAIM}, "Keep only one"),
        ({"automation": {"actions": ["resize"]}, "applier": APPLIER}, "Keep only one"),
        ({"automation": {"namespaces": ["*"]}, "reclaim": RECLAIM}, "would widen"),
        ({"automation": {"alerts": {"enabled": True}}}, "no action is on"),
        (
            {"automation": {"actions": ["repartition"]}, "rbac": {"clusterWide": False}},
            "take repartition out",
        ),
        ({"automation": {"jupyterhubs": [HUB | {"tokenSecret": {}}]}}, "tokenSecret"),
        ({"automation": {"actions": ["repartition"]}, "namespaces": ["ml0"]}, "take repartition out"),
        ({"automation": {"jupyterhubs": [HUB, HUB]}, "reclaim": RECLAIM}, "twice"),
        ({"automation": {"jupyterhubs": [HUB]}, "reclaim": RECLAIM, "namespaces": ["ml0"]}, "outside"),
    ],
)
def test_values_that_cannot_work_or_would_widen_the_older_ones_are_refused(values, message):
    with pytest.raises(HelmError, match=message):
        render(**values)
