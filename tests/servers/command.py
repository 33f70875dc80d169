"""Runs the installed `recommend` as a user would, in an environment that points at nothing."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

SCRIPT = Path(sysconfig.get_path("scripts")) / "recommend"


class Result(NamedTuple):
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        try:
            return json.loads(self.stdout)
        except ValueError:
            raise AssertionError(
                f"no JSON on stdout; exit {self.code}:\n{self.stderr}{self.stdout}"
            ) from None


class Command:
    """`recommend("-n", "ml0", "-o", "json", env={"PROMETHEUS_URL": url}).json`.

    Arguments and variables may be paths or numbers. It runs in `cwd`, with `home` as HOME, and
    inherits nothing but PATH, so no test can reach the developer's own cluster.

    Given a `ForkServer`, a call runs in a fork of that where it can. `start` always runs the script.
    """

    def __init__(self, folder, fork_server=None):
        self._fork_server = fork_server
        self.cwd, self.home = folder / "cwd", folder / "home"
        self.cwd.mkdir()
        self.home.mkdir()
        self.env = {"PATH": os.environ["PATH"], "HOME": self.home, "LANG": "C.UTF-8", "COLUMNS": 100}

    def __call__(self, *arguments, env=None, stdin="", cwd=None, timeout_s=300):
        options = self._options(arguments, env, cwd)
        if self._fork_server and (
            ended := self._fork_server.run(**options, stdin=stdin, timeout_s=timeout_s)
        ):
            return Result(*ended)
        done = subprocess.run(
            **options, input=stdin, capture_output=True, timeout=timeout_s, encoding="utf-8"
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def start(self, *arguments, env=None, cwd=None):
        """A Popen with piped output, for a command that keeps running. The test must stop it."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(**self._options(arguments, env, cwd), **pipes, encoding="utf-8")

    def _options(self, arguments, env, cwd):
        return {
            "args": [SCRIPT, *map(str, arguments)],
            "env": {name: str(value) for name, value in (self.env | (env or {})).items()},
            "cwd": cwd or self.cwd,
        }
