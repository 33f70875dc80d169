"""Where messages are set up, nothing is stopped whose owner has not heard."""

import time

from recommender.cli.main import main
from tests.recommender.applying.test_reclaim import STOPPED, Team
from tests.servers.receivers import Receiver


def test_a_stop_waits_for_its_warning_to_be_delivered_and_then_for_the_grace_period(
    prometheus, control_plane, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    team, store = Team(prometheus, control_plane, tmp_path), ("--store", tmp_path / "store")
    team.annotate("namespace", {"openshift.io/requester": "lead"})
    team.notebook("nb", {"opendatahub.io/username": "ada"})
    team.notebook("busy", util=80)
    assert {name: entry["owner"] for name, entry in team.make_report().items()} == {
        "nb": "ada",
        "busy": "lead",
    }
    team.reclaim("--yes")
    team.make_due()
    team.make_report()

    with Receiver() as receiver:
        monkeypatch.setenv("GPU_RIGHTSIZER_NOTIFY_URL", receiver.apprise_url)
        assert "Add the --store" in team.reclaim("--yes", code=2).stderr
        notify, receiver.status = ["notify", "--report", str(team.report), *map(str, store), "--yes"], 503
        assert main(notify) == 1
        monkeypatch.delenv("GPU_RIGHTSIZER_NOTIFY_URL")  # the store alone shows that it is set up
        assert "has not been delivered" in team.reclaim("--yes", *store).outcomes["nb"]["waits_for"]
        monkeypatch.setenv("GPU_RIGHTSIZER_NOTIFY_URL", receiver.apprise_url)
        receiver.status = 200
        assert main(notify) == 0 and "will be stopped" in receiver.posts[0][1]["message"]

    assert "delivered late" in team.reclaim("--yes", *store).outcomes["nb"]["waits_for"]
    assert STOPPED not in team.annotations("nb")
    time.sleep(1)
    assert team.reclaim("--yes", "--grace=1s", *store).states == {"nb": "done"}
    assert {name for name, entry in team.make_report().items() if "reclaimed_at" in entry} == {"nb"}
