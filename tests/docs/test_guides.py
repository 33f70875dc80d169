"""The guides' commands run, in the order of each page, and print what the page shows.

freeing-cards.md and automation.md have their own stories in tests/e2e. With `pytest -s` this prints each
command and its output. Figures must match exactly. The demo's do not move with the clock, but its dates
and the lengths of its waits do, so a page cuts those with `...`.
"""

import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.docs.guides import PAGES, ROOT, blocks_of, missing_from, run_in_one_shell, steps_in, steps_of
from tests.scenarios.busy_cluster import BusyCluster
from tests.servers import binaries, nodes
from tests.servers.command import SCRIPT
from tests.servers.kubelet import Kubelet

WITHOUT_A_CLUSTER = ("reading-the-report", "files", "sizing", "following-up", "evidence")
ON_THE_CLUSTER = ("README", "getting-started", "running-in-a-cluster")
SKIPPED = {
    r"make ": "it installs packages, builds an image or runs these tests",
    r"\. \.venv/bin/activate": "the program is on PATH already",
    r"docker push ": "it needs an image and a registry",
    r"kubectl .* port-forward ": "it needs a real kubelet, and runs until it is stopped",
    r"recommend dashboard ": "it runs until it is stopped; tests/dashboards starts it",
}
CHANGED = {
    r"PROMETHEUS_URL=\S+": "PROMETHEUS_URL=$PROMETHEUS_URL",  # keeps the address of the test's own server
    r"^recommend apply ": "recommend apply --settle 0 ",  # spares a minute of watching healthy pods
}
SYSTEM_PROGRAMS = ("cat", "mkdir", "tail")


@pytest.fixture
def follow(recommend):
    """`follow(page)` checks a page in a scratch folder, and returns all that its commands printed.

    PATH has only the programs named here, so a page cannot come to need one that CI lacks.
    """
    (programs := recommend.home / "bin").mkdir()
    for name in SYSTEM_PROGRAMS:
        (programs / name).symlink_to(shutil.which(name))
    for program in (SCRIPT, binaries.binary("helm"), binaries.binary("kubectl")):
        (programs / program.name).symlink_to(program)
    (programs / "python").symlink_to(sys.executable)
    (recommend.cwd / "deploy").symlink_to(ROOT / "deploy")

    def follow(page, **variables):
        steps = [step for step in steps_of(page) if not any(re.match(rule, step.command) for rule in SKIPPED)]
        assert steps, "the page has no command to run"
        # Without a buffer, stdout and stderr come in the order in which a terminal shows them.
        env = recommend.env | {"PATH": programs, "PYTHONUNBUFFERED": 1} | variables
        commands = [as_tested(step.command) for step in steps]
        outputs = run_in_one_shell(commands, recommend.cwd, {name: str(env[name]) for name in env})
        for step, output in zip(steps, outputs, strict=True):
            print(f"$ {step.command}\n{output}")
            assert not missing_from(output, step.shown), step.command
        return "".join(outputs)

    return follow


def as_tested(command):
    for pattern, replacement in CHANGED.items():
        command = re.sub(pattern, replacement, command)
    return command


@pytest.fixture(scope="module")
def servers(own_control_plane, start_prometheus):
    """The variables that lead to the busy cluster."""
    own_control_plane.install_crds()
    with Kubelet(own_control_plane, every_seconds=0.3):
        cluster = BusyCluster(own_control_plane, start_prometheus())
        yield {"KUBECONFIG": own_control_plane.kubeconfig, "PROMETHEUS_URL": cluster.prometheus.url}


def test_every_page_with_commands_is_run_somewhere():
    run = {*WITHOUT_A_CLUSTER, *ON_THE_CLUSTER, "changing-workloads", "freeing-cards", "automation"}
    assert {page for page in PAGES if steps_of(page)} == run


def test_each_command_is_read_whole_with_the_output_shown_for_it():
    page = (
        "```sh\n# a comment\none \\\n  --more\n\ncat <<'END'\n# text\n\nEND\n```\n"
        "```text\nnot run\n```\n"
        "```console\n$ cat <<'EOF'\n$ text\nEOF\n$ two\nfirst\n\nsecond\n$ three\n```\n"
    )
    assert steps_in(page) == [
        ("one \\\n  --more", ""),
        ("cat <<'END'\n# text\n\nEND", ""),
        ("cat <<'EOF'\n$ text\nEOF", ""),
        ("two", "first\n\nsecond\n"),
        ("three", ""),
    ]


def test_shown_output_may_be_cut_or_wrapped_but_not_changed():
    output = "21 cards are\nfree today.\nMore.\nThe   end.\n"
    assert missing_from(output, "21 cards\nare ... today.\n...\nThe end.\n") == []
    assert missing_from(output, "1 cards\nThe end.\nMore.\n") == ["1 cards", "More."]


def test_a_command_that_fails_is_named_with_its_output(tmp_path):
    (folder := tmp_path / "cwd").mkdir()
    with pytest.raises(AssertionError, match=r"exit status 1\n\$ echo \$WHY; false \| true\nno room"):
        run_in_one_shell(["WHY='no room'", "echo $WHY; false | true", "echo not reached"], folder, {})


@pytest.mark.parametrize("page", WITHOUT_A_CLUSTER)
def test_a_page_that_needs_no_cluster(follow, page):
    printed = follow(page)
    if page == "reading-the-report":  # its other blocks quote more of the same reports
        assert [line for block in blocks_of(page, "text") for line in missing_from(printed, block)] == []


@pytest.mark.parametrize("page", ON_THE_CLUSTER)
def test_a_page_on_the_busy_cluster(follow, servers, page):
    follow(page, **servers)


def test_the_readme_shows_an_entry_of_the_demo(recommend):
    (block,) = blocks_of("README", "text")
    assert missing_from(recommend("--demo", "-n", "ml0").stdout, block) == []


def test_the_real_scheduler_accepts_the_settings_for_packing(own_control_plane, tmp_path):
    (block,) = blocks_of("reading-the-report", "yaml")
    head = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}
    head["clientConnection"] = {"kubeconfig": str(own_control_plane.kubeconfig)}
    (tmp_path / "given.yaml").write_text(yaml.safe_dump(head) + block)
    flags = ["--config=given.yaml", "--write-config-to=read.yaml", "--secure-port=0"]
    subprocess.run([binaries.binary("kube-scheduler"), *flags], cwd=tmp_path, check=True, timeout=120)
    assert "type: MostAllocated" in (tmp_path / "read.yaml").read_text()


def test_the_page_that_changes_a_workload(follow, servers, own_control_plane):
    """It comes last, since it adds cards and replaces pods that the other pages count."""
    own_control_plane.create(nodes.gpu_node("sliced", gpus=1, mig={"1g.5gb": 7}))
    follow("changing-workloads", **servers)
