"""Exit 0 means that all output was written; and what a terminal shows of a long run."""

import errno
import fcntl
import logging
import os
import pty
import subprocess
import sys
import time

import pytest

from recommender.cli import logs
from tests.servers.command import SCRIPT

DEMO = ("--demo", "--term", "short", "-q")
MANIFEST = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: " + "x" * 300 + "}\n"
# As on a disk that fills up, the first write is short and the next fails.
ON_A_FULL_DISK = """
import resource, sys
sys.dont_write_bytecode = True  # the limit would leave truncated .pyc files behind
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
from recommender.cli.main import main
sys.exit(main())
"""


def launch(folder, words, stdout, unbuffered="1", command=(SCRIPT,), **options):
    environment = {"HOME": str(folder), "PYTHONUNBUFFERED": unbuffered}
    return subprocess.Popen(
        [*command, *words],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        cwd=folder,
        env=environment,
        **options,
    )


@pytest.mark.parametrize(
    ("words", "unbuffered"),
    [
        ((*DEMO, "-o", "json"), "1"),
        (("doctor",), ""),
        (("patch", "--report", "report.json", "-f", "app.yaml"), "1"),
        (("merge", "report.json", "-o", "json"), "1"),
        (("--help",), "1"),
    ],
)
def test_output_that_a_full_disk_cuts_short_is_a_failure(tmp_path, words, unbuffered):
    (tmp_path / "report.json").write_text('{"schema_version": 1, "recommendations": []}')
    (tmp_path / "app.yaml").write_text(MANIFEST)

    with (tmp_path / "out").open("wb") as output:
        process = launch(tmp_path, words, output, unbuffered, (sys.executable, "-c", ON_A_FULL_DISK))
        _, stderr = process.communicate(timeout=300)
    assert process.returncode == 1
    assert f"Cannot write to standard output: {os.strerror(errno.EFBIG)}" in stderr


def test_a_closed_stdout_is_a_failure_and_a_reader_that_wants_no_more_is_not(tmp_path):
    closed = launch(tmp_path, ["--version"], None, preexec_fn=lambda: os.close(1))
    assert "Cannot write to standard output" in closed.communicate(timeout=300)[1]
    piped = launch(tmp_path, ["--help"], subprocess.PIPE)
    piped.stdout.close()
    with piped:
        assert (piped.stderr.read(), piped.wait(), closed.returncode) == ("", 0, 1)


def test_a_non_blocking_pipe_gets_everything(tmp_path):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    process = launch(tmp_path, [*DEMO, "-o", "html"], writing)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        assert pipe.read().rstrip().endswith("</html>")
    assert (process.communicate(timeout=300)[1], process.returncode) == ("", 0)


def test_help_loads_no_heavy_library():
    code = """if True:
        import contextlib, sys
        from recommender.cli.main import COMMANDS, main
        heavy = {"pandas", "pyarrow", "scipy", "kubernetes", "streamlit"}
        for words in ([], *([name] for name in COMMANDS)):
            with contextlib.suppress(SystemExit):
                main([*words, "--help"])
            assert words or "numpy" not in sys.modules  # the first thing that a user types
        print("loaded:", *sorted(heavy & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "loaded:"


def shown_on_a_terminal(monkeypatch, bar_after_seconds, quiet=False):
    monkeypatch.setattr(logs, "BAR_AFTER_SECONDS", bar_after_seconds)
    monkeypatch.setenv("TERM", "xterm")
    for package in ("", "collectors", "recommender"):
        monkeypatch.setattr(logging.getLogger(package), "handlers", [])
    screen, terminal = pty.openpty()
    log = logging.getLogger("collectors.cluster")
    with os.fdopen(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        with logs.logging_to_stderr(quiet):
            for done in range(2):
                log.info("Reading [team-%d]", done, extra={"progress": (done, 2)})
                time.sleep(0.2)
            log.warning("Something is odd.")
            log.info("", extra={"progress": (2, 2)})
        print("The end.", file=stream, flush=True)
        text = ""
        while "The end." not in text:
            text += os.read(screen, 65536).decode(errors="replace")
    os.close(screen)
    return text


def test_a_long_run_has_a_progress_bar_on_a_terminal_and_warnings_still_show(monkeypatch):
    text = shown_on_a_terminal(monkeypatch, 0)
    assert "━" in text
    assert "Reading [team-1]" in text
    assert "warning: Something is odd." in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")  # the cursor is back


@pytest.mark.parametrize(("seconds", "quiet"), [(3600, False), (0, True)])
def test_a_short_or_quiet_run_has_no_bar(monkeypatch, seconds, quiet):
    assert shown_on_a_terminal(monkeypatch, seconds, quiet).split("\r\n")[:2] == [
        "warning: Something is odd.",
        "The end.",
    ]
