"""Fetches the servers' binaries from conda-forge into `.servers/`, so that tests need only Python.

`python -m tests.servers.binaries` fetches them ahead of time; `binary()` does it on first use.
TEST_PROMETHEUS_BINARY names another Prometheus to test against.
"""

import asyncio
import fcntl
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2] / ".servers"
PREFIX = ROOT / "env"
PROMETHEUS_VARIABLE = "TEST_PROMETHEUS_BINARY"
_STARTED_IN = Path.cwd()  # Tests change the working folder, and the variable may hold a relative path.
# Kubernetes is held to one minor release because what it allows (a Job's mutable fields) moves with it.
PACKAGES = (
    "prometheus",
    "etcd",
    "kubernetes-server 1.34.*",
    "kubernetes-client 1.34.*",
    "kubernetes-helm",
    "oauth2-proxy",
)


def binary(name):
    """The path of `prometheus`, `etcd`, `kube-apiserver`, `kubectl`, `helm` and so on."""
    fetch()
    if name == "prometheus" and (named := os.environ.get(PROMETHEUS_VARIABLE)):
        program = _STARTED_IN / named
        if not (program.is_file() and os.access(program, os.X_OK)):
            raise RuntimeError(f"{PROMETHEUS_VARIABLE} names {named}, which is not an executable file")
        return program
    return PREFIX / "bin" / name


def fetch():
    """Installs the packages once. The lock makes parallel test runs wait for one download."""
    ROOT.mkdir(exist_ok=True)
    stamp = ROOT / "installed"
    wanted = "\n".join(PACKAGES)
    with (ROOT / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            asyncio.run(_install())
            stamp.write_text(wanted)


async def _install():
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], list(PACKAGES), virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=PREFIX, show_progress=False)


if __name__ == "__main__":
    fetch()
    print(f"Test servers are in {PREFIX / 'bin'}")
