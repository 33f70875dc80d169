"""Runs `recommend` in a fork of an interpreter that has already imported the product.

Starting Python, importing the libraries and building the pydantic validators is most of a short command's
cost. The server pays that once. Each call is still a process of its own, with its own variables, working
folder and pipes, and it ends as the installed script does. The server never runs a command itself, so no
call can leave anything behind for the next. All forks share one hash seed, so a test that output does not
depend on the order of a set gives one of its two calls `env={"PYTHONHASHSEED": 1}`.

`ForkServer` is the tests' side. The server is this same file, run as a script.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

PACKAGES = ("models", "collectors", "recommender")
# The product imports these inside functions, so importing its modules does not load them.
LATE_LIBRARIES = (
    "dotenv",
    "kubernetes.client.api_client",
    "kubernetes.config",
    "rich.cells",
    "scipy.optimize",
)
LANG = "C.UTF-8"
# The product reads these when it runs. Python or a library may read any other while it loads, too early
# for a fork to see it.
_READ_LATE = ("PATH", "HOME", "COLUMNS", "GPU_RIGHTSIZER_", "PROMETHEUS_", "KUBE")


class ForkServer:
    """`with ForkServer() as server: server.run(...)`. The server's process starts on the first call."""

    def __init__(self):
        self._process = None
        self._busy = threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def run(self, args, env, cwd, stdin, timeout_s):
        """Returns the exit status, stdout and stderr, or None if the call needs an interpreter of its own.

        It needs one if it sets a variable that is read at start-up, or while another call is running.
        """
        early = {name: value for name, value in env.items() if not name.startswith(_READ_LATE)}
        if early != {"LANG": LANG} or not self._busy.acquire(blocking=False):
            return None
        try:
            if self._process is None:
                self._start()
            return self._call({"args": list(map(str, args)), "env": env, "cwd": str(cwd)}, stdin, timeout_s)
        except BaseException:
            self._stop()  # A reply may be outstanding, so the next call gets a new server.
            raise
        finally:
            self._busy.release()

    def _start(self):
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                # With one thread for the linear algebra, no pool of threads is lost in a fork.
                env={"LANG": LANG, "HOME": "/nonexistent", "OPENBLAS_NUM_THREADS": "1"},
                # Python shapes its standard streams to what they are at start-up, so they are pipes here too.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                pass_fds=[theirs.fileno()],
            )

    def _stop(self):
        if self._process:
            self._replies.close()
            self._socket.close()
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _call(self, request, stdin, timeout_s):
        (its_stdin, feed), (stdout, its_stdout), (stderr, its_stderr) = os.pipe(), os.pipe(), os.pipe()
        with ThreadPoolExecutor(3) as threads:
            threads.submit(_write, feed, stdin)
            outputs = [threads.submit(_read, pipe) for pipe in (stdout, stderr)]
            try:
                socket.send_fds(self._socket, [b"\n"], [its_stdin, its_stdout, its_stderr])
                self._socket.sendall(json.dumps(request).encode() + b"\n")
            finally:
                for pipe in (its_stdin, its_stdout, its_stderr):
                    os.close(pipe)
            pid = self._reply(None)
            try:
                status = self._reply(timeout_s)
            except BaseException as error:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                if isinstance(error, TimeoutError):
                    raise subprocess.TimeoutExpired(request["args"], timeout_s) from None
                raise
            return status, *(output.result() for output in outputs)

    def _reply(self, timeout_s):
        self._socket.settimeout(timeout_s)
        with contextlib.suppress(ConnectionResetError):
            if line := self._replies.readline():
                return int(line)
        raise RuntimeError(f"the fork server exited:\n{self._process.stderr.read()}")


def _write(pipe, text):
    with contextlib.suppress(BrokenPipeError), os.fdopen(pipe, "w", encoding="utf-8") as stream:
        stream.write(text)


def _read(pipe):
    with os.fdopen(pipe, encoding="utf-8") as stream:
        return stream.read()


def _load_the_product():
    from pydantic import BaseModel

    names = list(LATE_LIBRARIES)
    for package in PACKAGES:
        found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        names += [module.name for module in found if not module.name.endswith("__main__")]
    for name in names:
        with contextlib.suppress(Exception):  # A broken module fails only the commands that import it.
            importlib.import_module(name)
    classes = [BaseModel]
    while classes:
        model = classes.pop()
        classes += model.__subclasses__()
        if model.__module__.partition(".")[0] in PACKAGES:
            model.model_rebuild(raise_errors=False)


def _fork_for_each_request(channel):
    """Returns only in a child, with that child's request and its three pipes."""
    while pipes := socket.recv_fds(channel, 1, 3)[1]:
        with channel.makefile() as lines:
            request = json.loads(lines.readline())
        if (pid := os.fork()) == 0:
            channel.close()
            return request, pipes
        for pipe in pipes:
            os.close(pipe)
        channel.sendall(b"%d\n" % pid)
        channel.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    sys.exit()


def _become(request, pipes):
    for number, pipe in enumerate(pipes):
        os.dup2(pipe, number)
        os.close(pipe)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.argv = request["args"]


def _leave(statuses):
    """Ends a command that returned, without taking the interpreter apart, which would copy all its pages."""
    if statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])


def _serve(channel):
    statuses = []
    atexit.register(_leave, statuses)  # The first to be registered runs last.
    gc.disable()
    _load_the_product()
    gc.freeze()
    gc.enable()
    _become(*_fork_for_each_request(channel))

    from recommender.cli.main import main

    statuses.append(main())


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
