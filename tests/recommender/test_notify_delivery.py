"""A notice counts as delivered only if the server accepted the whole of it, in time, from a fresh report."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from apprise.plugins.custom_json import NotifyJSON

from models.report import Period, Report
from recommender.cli.main import main
from recommender.notifying import delivery
from recommender.notifying.routes import Destination
from recommender.store.folders import Folder
from recommender.store.sent_notices import SentNotices
from tests.recommender.formats.test_opening import SLICE, entry
from tests.servers.loopback import Reply
from tests.servers.receivers import Receiver, Trickler

ARGUMENTS = ["notify", "--report", "report.json", "--store", "store"]


class BehindLogin(Receiver):
    """Sends every caller to a login page, which answers 200 to anything."""

    def answer(self, request):
        if request.path == "/login":
            return Reply(200, "<form>")
        return Reply(self.status, headers={"Location": "/login"})


class ShortMessagesOnly(Receiver):
    """Refuses a long message, as Discord does, and any that holds `unwelcome`."""

    limit, unwelcome = 400, None

    def answer(self, request):
        reply = super().answer(request)
        text = self.posts[-1][1]["message"]
        if len(text) > self.limit or (self.unwelcome and self.unwelcome in text):
            self.posts.pop()
            return Reply(400)
        return reply


@pytest.fixture
def sent(tmp_path):
    return SentNotices(tmp_path / "store")


@pytest.fixture
def write_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(owners="a", made_ago=timedelta(), data_ago=timedelta(), **fields):
        now = datetime.now(UTC)
        window = Period(start=now - data_ago - timedelta(days=15), end=now - data_ago)
        entries = [entry(f"web-{who}{index}", SLICE, owner=who, **fields) for index, who in enumerate(owners)]
        report = Report(generated_at=now - made_ago, window=window, recommendations=entries)
        (tmp_path / "report.json").write_text(report.model_dump_json())

    write()
    return write


@pytest.fixture
def notify(write_report, monkeypatch, capsys):
    def run(url, *arguments):
        monkeypatch.setenv("GPU_RIGHTSIZER_NOTIFY_URL", url)
        return main([*ARGUMENTS, *arguments]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("redirect", [301, 302, 303, 307, 308])
def test_a_redirect_to_a_login_page_is_no_delivery(notify, sent, redirect):
    with BehindLogin() as server:
        server.status = redirect
        status, said = notify(server.apprise_url, "--yes")
    assert status == 1 and "no redirect" in said and not sent.delivered()


@pytest.mark.parametrize("option", ["redirect=yes", "optional=yes", "overflow=truncate"])
def test_an_option_under_which_a_lost_notice_would_pass_for_delivered_is_refused(notify, option):
    with Receiver() as server:
        status, said = notify(f"{server.apprise_url}/hunter2?{option}", "--yes")
    assert status == 2 and f"Remove {option}" in said and "hunter2" not in said and not server.posts


def test_a_service_that_drops_lines_is_refused(notify):
    with Receiver() as server:
        status, said = notify(f"kodi://127.0.0.1:{server.port}", "--yes")
    assert status == 2 and "only the first 2 lines" in said and not server.posts


def test_a_long_message_is_split_and_counts_only_once_every_part_is_accepted(
    notify, write_report, sent, monkeypatch
):
    write_report("aaa")
    monkeypatch.setattr(NotifyJSON, "body_maxlen", ShortMessagesOnly.limit)
    with ShortMessagesOnly() as server:
        assert notify(f"{server.apprise_url}?overflow=upstream", "--yes")[0] == 1 and not server.posts
        server.unwelcome = "web-a2"
        assert notify(server.apprise_url, "--yes")[0] == 1 and server.posts and not sent.delivered()
        server.unwelcome, server.posts = None, []
        assert notify(server.apprise_url, "--yes")[0] == 0
    whole = "".join(post["message"] for _, post in server.posts)
    assert len(server.posts) > 1 and len(sent.delivered()) == 3
    assert all(part in whole for part in ("web-a0", "web-a1", "web-a2", "ignore-until"))


@pytest.mark.parametrize(
    ("url", "start"),
    [
        ("json://127.0.0.1:{}", b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n"),
        ("mailto://127.0.0.1:{}?from=bot@example.org&to=admins@example.org", b"220 "),
    ],
    ids=["http", "smtp"],
)
def test_the_command_ends_although_a_receiver_trickles_for_ever(write_report, sent, monkeypatch, url, start):
    """It runs as a process, since a thread that was given up on could still keep that from ending."""
    program = (
        "import sys; from recommender.notifying import delivery; from recommender.cli.main import main; "
        "delivery.SEND_SECONDS = 0.5; sys.exit(main(sys.argv[1:]))"
    )
    with Trickler(start) as server:
        monkeypatch.setenv("GPU_RIGHTSIZER_NOTIFY_URL", url.format(server.port))
        command = [sys.executable, "-c", program, *ARGUMENTS, "--yes"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "1 of 1 messages were not delivered" in done.stderr
    assert not sent.delivered()


def test_a_route_that_keeps_failing_is_left_and_the_others_go_on(
    notify, write_report, sent, tmp_path, monkeypatch
):
    write_report("abcd")
    monkeypatch.setattr(delivery, "FAILING_SECONDS", 1e-9)
    with Receiver() as broken, Receiver() as sound:
        broken.status = 500
        (tmp_path / "routes.toml").write_text(
            f'[[notify_routes]]\nowners = ["[abc]"]\nurl = "{broken.apprise_url}"\n'
        )
        status, said = notify(sound.apprise_url, "--yes", "--config", "routes.toml")
    assert status == 1 and "3 of 4 messages" in said and said.count("not tried") == 2
    assert len(sound.posts) == len(sent.delivered()) == 1


@pytest.mark.parametrize("old", ["made_ago", "data_ago"])
def test_an_old_report_is_shown_but_not_sent(notify, write_report, old):
    write_report(**{old: timedelta(days=120)})
    with Receiver() as server:
        status, said = notify(server.apprise_url, "--yes")
        assert status == 1 and "is stale" in said and "--max-age" in said
        status, said = notify(server.apprise_url)
        assert status == 0 and "would not be sent" in said and "web-a0" in said and not server.posts
        assert notify(server.apprise_url, "--yes", "--max-age", "121d")[0] == 0 and len(server.posts) == 1


def test_a_stop_is_announced_once_so_that_no_repeat_restarts_its_grace(notify, write_report, sent):
    write_report(codes=["gpu-idle"], stop_at=datetime.now(UTC) + timedelta(hours=12))
    with Receiver() as server:
        notify(server.apprise_url, "--yes")
        first = sent.delivered()
        assert notify(server.apprise_url, "--yes", "--repeat-after", "0.001s")[0] == 0
    assert len(server.posts) == len(first) == 1 and sent.delivered() == first


def test_a_run_that_is_cut_short_keeps_what_it_delivered(notify, write_report, sent, tmp_path, monkeypatch):
    write_report("abc")
    send = Destination.send

    def interrupted(self, title, body, seconds):
        if "web-c2" in body:
            raise KeyboardInterrupt
        return send(self, title, body, seconds)

    with Receiver() as server:
        with monkeypatch.context() as patched:
            patched.setattr(Destination, "send", interrupted)
            assert notify(server.apprise_url, "--yes")[0] != 0
        before = sent.delivered()
        assert len(before) == 2 and notify(server.apprise_url, "--yes")[0] == 0
    assert len(server.posts) == 3 and before.items() < sent.delivered().items()
    assert [path.name for path in (tmp_path / "store/notices").glob("*.json")] == ["sent.json"]


def test_the_bytes_written_grow_in_step_with_the_deliveries(tmp_path, monkeypatch):
    written = {}
    write = Folder.write

    def counted(self, path, data):
        written[self.root.name] = written.get(self.root.name, 0) + len(data)
        write(self, path, data)

    monkeypatch.setattr(Folder, "write", counted)
    for name, count in (("few", 5), ("many", 50)):
        sent = SentNotices(tmp_path / name)
        with sent.sending(timedelta(days=7), now := datetime.now(UTC)):
            for number in range(count):
                sent.record([f"{number:024}"], now)
        assert len(sent.delivered()) == count
    assert written["many"] <= 10 * written["few"]
