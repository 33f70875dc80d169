"""`recommend notify`, against a real SMTP server and an HTTP receiver."""

import time
from datetime import timedelta

import pytest
import yaml

from models.findings import Finding
from models.kube.opt_outs import owner_of
from models.kube.placement import Placement
from models.report import Alternative, FlagValue, Observed, Period, Report
from recommender.cli.main import main
from recommender.store.sent_notices import SentNotices, stop_key
from tests.recommender.formats.test_opening import CARD, END, SLICE, START, entry
from tests.servers.receivers import Mailbox, Receiver

WEB = entry("web", SLICE, owner="ada@example.org")


def elsewhere(name, namespace, **fields):
    return entry(name, SLICE, **fields).model_copy(update={"namespace": namespace})


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def notify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(url, entries, *arguments):
        monkeypatch.setenv("GPU_RIGHTSIZER_NOTIFY_URL", url)
        report = Report(window=Period(start=START, end=END), recommendations=entries)
        (tmp_path / "report.json").write_text(report.model_dump_json())
        status = main(["notify", "--report", "report.json", "--store", "store", *arguments])
        return status, "".join(capsys.readouterr())

    return run


def test_without_yes_it_shows_the_message_and_neither_sends_nor_writes(notify, receiver, tmp_path):
    status, shown = notify(receiver.apprise_url, [WEB])
    assert status == 0 and "Deployment/web" in shown and "Add --yes" in shown
    assert not receiver.posts and not (tmp_path / "store").exists()


def test_each_namespace_and_owner_gets_one_message_with_its_own_few_workloads(notify, receiver):
    many = [entry(f"small-{number}", SLICE, pods=number, owner="bo") for number in range(1, 6)]
    quiet = [entry("fine", owner="cy"), entry("snoozed", SLICE, codes=["ignored"], owner="di")]
    assert (
        notify(receiver.apprise_url, [WEB, *many, *quiet, elsewhere("far", "ml1", owner="bo")], "--yes")[0]
        == 0
    )
    ada, bo, far = (post["message"] for _, post in receiver.posts)
    pasted = ada[ada.index("    resources:") : ada.index("\n\nTo snooze")]
    assert yaml.safe_load(pasted) == {"resources": {"limits": {"nvidia.com/mig-1g.5gb": "1"}}}
    assert "ignore-until=" in ada and "small" not in ada
    assert [f"small-{number}" in bo for number in range(1, 6)] == [False, False, True, True, True]
    assert "ml1" not in bo and "ml0" not in far


def test_nobody_hears_the_same_thing_twice_until_it_changes_or_the_time_is_up(notify, receiver):
    drifted = WEB.model_copy(update={"performance": SLICE.model_copy(update={"cpu_request_cores": 1})})
    for entries in ([WEB], [WEB], [drifted]):
        notify(receiver.apprise_url, entries, "--yes")
    assert len(receiver.posts) == 1
    notify(receiver.apprise_url, [WEB, entry("new", SLICE, owner=WEB.owner)], "--yes")
    assert "Deployment/web" not in receiver.posts[1][1]["message"]
    time.sleep(0.02)
    notify(receiver.apprise_url, [WEB], "--yes", "--repeat-after", "0.01s")
    assert len(receiver.posts) == 3


def test_a_failed_send_is_an_error_hides_the_url_and_is_retried(notify, receiver, tmp_path):
    stopping = entry("lab", codes=["gpu-idle"], stop_at=END + timedelta(hours=12))
    key, sent = stop_key("ml0", "Deployment", "lab", stopping.stop_at), SentNotices(tmp_path / "store")
    url, receiver.status = f"{receiver.apprise_url}/hunter2", 500
    status, said = notify(url, [stopping], "--yes")
    assert status == 1 and "next run" in said and "hunter2" not in said
    assert key not in sent.delivered()
    receiver.status = 200
    assert notify(url, [stopping], "--yes")[0] == 0 and key in sent.delivered()
    assert "will be stopped, no sooner than 2026-12-01 12:00 UTC" in receiver.posts[0][1]["message"]
    assert b"hunter2" not in b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*.json"))


def test_mail_goes_to_an_owner_only_at_a_plain_address_in_an_allowed_domain(notify):
    others = [
        "eve@evil.example",
        "eve@example.org.evil.example",
        "a@example.org,b@example.org",
        "json://127.0.0.1:1",
    ]
    others.append("a@example.org\r\nBcc: eve@evil.example")
    entries = [WEB, *(entry(f"w{number}", SLICE, owner=owner) for number, owner in enumerate(others))]
    with Mailbox() as mailbox:
        assert notify(mailbox.url, entries, "--yes", "--email-domain", "Example.org")[0] == 0
    assert [to for to, _ in mailbox.mails] == [["ada@example.org"], *[["admins@example.org"]] * len(others)]
    assert not any(mail["Bcc"] for _, mail in mailbox.mails)
    assert "mig-1g.5gb" in mailbox.mails[0][1].get_body().get_content()


def test_users_text_cannot_mention_link_or_break_a_line(notify, receiver):
    text = "<!channel> @all [x](https://evil.example)\nSubject: y"
    harmed = entry(text, owner=text, findings=[Finding(code="regressed", message=text)])
    notify(receiver.apprise_url, [harmed.model_copy(update={"namespace": text})], "--yes")
    ((_, post),) = receiver.posts
    assert "got worse" in post["message"]
    assert not any(part in post["title"] + post["message"] for part in ("<", "@", "](", "://", "\nSubject"))


def test_the_first_matching_route_wins_and_a_bad_one_stops_everything(
    notify, receiver, tmp_path, monkeypatch
):
    (tmp_path / "routes.toml").write_text('[[notify_routes]]\nnamespaces = ["ml1*"]\nurl_variable = "TEAM"\n')
    arguments = (
        f"{receiver.apprise_url}/all",
        [WEB, elsewhere("far", "ml10")],
        "--yes",
        "--config",
        "routes.toml",
    )
    for url, phrase in (
        ("", "has no URL"),
        ("nope://hunter2", "not one that Apprise"),
        ("jsons://127.0.0.1?verify=no", "TLS"),
    ):
        monkeypatch.setenv("TEAM", url)
        status, said = notify(*arguments)
        assert status == 2 and phrase in said and "hunter2" not in said and not receiver.posts
    monkeypatch.setenv("TEAM", f"{receiver.apprise_url}/team")
    notify(*arguments)
    assert [path for path, _ in receiver.posts] == ["/all", "/team"]


@pytest.mark.parametrize(("content", "phrase"), [("{", "is damaged"), ('{"schema_version": 2}', "newer")])
def test_a_record_that_cannot_be_read_is_left_and_nothing_is_sent(
    notify, receiver, tmp_path, content, phrase
):
    notify(receiver.apprise_url, [], "--yes")
    (record := tmp_path / "store/notices/sent.json").write_text(content)
    status, said = notify(receiver.apprise_url, [WEB], "--yes")
    assert status == 1 and phrase in said and not receiver.posts and record.read_text() == content


def test_the_nearest_object_names_the_owner():
    namespace = {"metadata": {"annotations": {"openshift.io/requester": "lead"}}}
    notebook = {
        "metadata": {"annotations": {"opendatahub.io/username": " ada "}, "labels": {"team": "vision"}}
    }
    assert [owner_of([nearest, namespace]) for nearest in (notebook, {}, None)] == ["ada", "lead", "lead"]
    assert owner_of([notebook, namespace], ["team"]) == "vision" and owner_of([namespace], ["team"]) is None


def test_a_regression_comes_with_the_earlier_size_to_paste(notify):
    shown = notify("", [entry("web", CARD, current=SLICE, codes=["regressed"])])[1]
    pasted = shown[shown.index("    resources:") : shown.index("\n\nTo snooze")]
    assert yaml.safe_load(pasted) == {"resources": {"limits": {"nvidia.com/gpu": "1"}}}


@pytest.mark.parametrize("code", ["no-start-observed", "shared-memory"])
def test_lines_that_lower_memory_come_with_what_could_go_wrong(notify, code):
    risky = entry("web", SLICE, findings=[Finding(code=code, message="It may need more.")])
    assert "It may need more." in notify("", [risky])[1]


def test_an_alternative_that_a_finding_already_gives_is_said_once(notify):
    finding = Finding(code="gpu-memory-preallocated", message="It reserves. Lower it.", keeps=("gpu",))
    lower = Alternative(type="lower-reservation", message="Lower it.", gpu_hours_saved=50)
    assert notify("", [entry("llm", findings=[finding], alternatives=[lower])])[1].count("Lower it.") == 1


def test_a_namespace_that_is_not_in_the_report_is_named(notify):
    shown = notify("", [WEB], "-n", "ml0", "-n", "typo")[1]
    assert "nothing on typo" in shown and "Deployment/web" in shown


POLICY = '[automation]\nactions = ["resize", "repartition"]\nnamespaces = ["ml*"]\n'


@pytest.mark.parametrize(
    ("policy", "fields", "by_itself"),
    [
        (POLICY, {}, True),
        (POLICY.replace("ml*", "other"), {}, False),
        (POLICY.replace(', "repartition"', ""), {}, False),
        (POLICY + 'dry_run = ["repartition"]', {}, False),
        (POLICY, {"changed_by": "git"}, False),
        (POLICY, {"changed_by": "owner"}, False),
        (POLICY, {"lifecycle": "batch"}, False),
        (POLICY, {"availability": "blocked"}, False),
    ],
)
def test_a_move_that_the_policy_makes_comes_with_no_manual_steps(notify, tmp_path, policy, fields, by_itself):
    (tmp_path / "policy.toml").write_text(policy)
    web = entry("web", SLICE, **{"availability": "repartition"} | fields)
    shown = notify("", [web], "--config", "policy.toml")[1]
    assert ("We plan to change it to 1g.5gb" in shown) == by_itself
    assert ("ask an admin" in shown) == ("resources:" in shown) == (not by_itself)


def test_an_accepted_alternative_is_not_left_to_the_owner(notify, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY + 'accept = ["lower-reservation"]')
    flag = FlagValue(name="--gpu-memory-utilization", value="0.9")
    lower = Alternative(
        type="lower-reservation", message="Lower it.", gpu=SLICE.gpu, flag=flag, gpu_hours_saved=50
    )
    shown = notify("", [entry("llm", alternatives=[lower])], "--config", "policy.toml")[1]
    assert "We plan to change it to 1g.5gb" in shown and "Lower it." not in shown


def test_what_was_given_up_idle_is_advised_no_size(notify):
    stopped = entry("web", SLICE, observed=Observed(ended_idle=True), placement=Placement(replicas=0))
    assert "Nobody has anything new" in notify("", [stopped])[1]


@pytest.mark.parametrize(
    ("name", "cause"), [("", "is empty"), *((name, "lower-case") for name in ("Hub", "a-*", "-a", "a" * 64))]
)
def test_a_hub_in_an_impossible_namespace_is_refused(notify, tmp_path, name, cause):
    table = f'[[jupyterhubs]]\nnamespace = "{name}"\nurl = "http://hub.invalid"\ntoken_file = "t"\n'
    (tmp_path / "hub.toml").write_text(table)
    status, said = notify("", [WEB], "--config", "hub.toml")
    assert status == 2 and "namespace" in said and cause in said
