"""The policy as people write it, its windows, and what passes leave in the store."""

from datetime import UTC, datetime, timedelta

import pytest

from models.automation import Automation
from models.outcomes import Outcome, Pass, Phase
from models.report import Report
from recommender.cli.main import main
from recommender.formats.pass_text import render_pass
from recommender.reconciling.windows import closed_actions
from recommender.store.documents import DocumentStore
from recommender.store.passes import last_pass, report_of, save_pass

MONDAY = datetime(2027, 1, 4, tzinfo=UTC)
NIGHTS = {"schedule": "0 22 * * 1-5", "duration": "8h"}


@pytest.mark.parametrize(
    ("table", "arguments", "said"),
    [
        ('actions = ["stop_idle"]', (), "stop-idle"),
        ('action = ["resize"]', (), "action"),
        ("grace = 12", (), "with its unit"),
        ('stop_idle_after = "0s"', (), "stop_idle_after"),
        ("max_pods = 0", (), "max_pods"),
        ("max_pods = true", (), "max_pods"),
        ('accept = ["fraction"]', (), "lower-reservation"),
        ('windows = [{schedule = "at night"}]', (), "at night"),
        ('windows = [{schedule = "@daily"}]\ntime_zone = "Mars"', (), "Mars"),
        ('windows = [{schedule = "0 0 30 2 *"}]', (), "30 2"),
        ('actions = ["repartition"]', ("-n", "ml0"), "-A"),
        ('actions = ["resize"]', ("-A", "--yes"), "--store"),
        ("", ("--demo",), "--demo"),
    ],
)
def test_a_mistake_is_wrong_usage_before_any_server_is_asked(tmp_path, capsys, table, arguments, said):
    (tmp_path / "policy.toml").write_text(f"[automation]\n{table}\n")
    assert main(["reconcile", "--config", str(tmp_path / "policy.toml"), *arguments]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("window", "zone", "hour", "last_hour", "opens"),
    [
        (NIGHTS, "UTC", 21.9, None, 22),
        (NIGHTS, "UTC", 22, None, None),
        (NIGHTS, "UTC", 29.9, None, None),
        (NIGHTS, "UTC", 30, None, 46),
        (NIGHTS, "Europe/Berlin", 20, None, 21),
        ({"schedule": "0 3 * * *"}, "UTC", 6, 2, None),
        ({"schedule": "0 3 * * *"}, "UTC", 6, 3.1, 27),
        ({"schedule": "@every 1h"}, "UTC", 6, 5.9, None),
        ({"schedule": "@every 1h"}, "UTC", 6.2, 6, 7),
    ],
)
def test_a_window_is_open_for_its_duration_or_else_for_one_pass(window, zone, hour, last_hour, opens):
    def at(hours):
        return None if hours is None else MONDAY + timedelta(hours=hours)

    policy = Automation(windows=[window | {"actions": ["resize"]}], time_zone=zone)
    closed = closed_actions(policy, at(hour), at(last_hour))
    assert {action: why.retry_at for action, why in closed.items()} == (
        {"resize": at(opens)} if opens else {}
    )


def stop(phase, since, name="web"):
    return Outcome(
        action="stop-idle", namespace="ml0", kind="Deployment", name=name, phase=phase, since=since
    )


def test_the_store_keeps_each_pass_with_an_event_and_the_last_report_of_each_day(tmp_path):
    documents = DocumentStore(tmp_path)
    for hour in (0, 8, 16, 24, 32):
        now = MONDAY + timedelta(hours=hour)
        documents.save(report := Report(generated_at=now, recommendations=()), now)
        outcomes = [stop(Phase.DONE, now)] if hour == 8 else []
        save_pass(
            tmp_path,
            Pass(dry_run=False, outcomes=outcomes, started_at=now, report=report_of(tmp_path, report)),
        )

    def hours(shape):
        return [(each.saved_at - MONDAY) / timedelta(hours=1) for each in documents.saved(shape)]

    assert (hours(Pass), hours(Report)) == ([8, 32], [16, 32])
    assert last_pass(tmp_path).started_at == now


def test_an_action_is_stuck_after_an_hour_under_way_and_names_stay_text():
    now = MONDAY + timedelta(hours=1)
    outcomes = [
        stop(Phase.VERIFYING, MONDAY, "old\x1b[2J"),
        stop(Phase.VERIFYING, now, "new"),
        stop(Phase.WAITING, MONDAY, "in-its-grace"),
    ]
    record = Pass(dry_run=False, outcomes=outcomes, started_at=now)
    assert record.stuck == outcomes[:1]
    assert "\x1b" not in render_pass(record)
