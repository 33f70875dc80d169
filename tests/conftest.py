"""Fixtures for every test. Servers start on first use; each module in tests/servers shows its use."""

import collections
import contextlib
import os
import secrets
from pathlib import Path

import hypothesis
import pytest

from tests.servers import binaries
from tests.servers.command import Command
from tests.servers.control_plane import ControlPlane
from tests.servers.fork_server import ForkServer
from tests.servers.lag import make_controllers_lag
from tests.servers.metrics_api import MetricsApi
from tests.servers.prometheus import Prometheus, VictoriaMetrics
from tests.servers.proxies import Proxy

pytest.register_assert_rewrite("tests.scenarios.cluster")
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

DATA_VARIABLE = "TEST_DATA_DIR"
# `--quick` leaves out each test that uses one of these, itself or through another fixture.
SLOW_FIXTURES = {
    *("prometheus", "start_prometheus", "victoria_metrics", "control_plane", "own_control_plane", "plane"),
    *("recommend", "module_recommend", "installed"),  # a process for each call, or a new environment
    *("demo_store", "browser"),  # the dashboard's server
    "shared_data",
    "world",
}
# It also leaves out these files, whose tests start interpreters of their own.
SLOW_FILES = {"test_output_streams.py", "test_store_durability.py"}
QUICK_EXAMPLES = 20  # for each property test; the full run tries as many as the test asks for
# A test that uses one of these waits for rollouts, pages or installs, and so takes several seconds.
LONG_FIXTURES = {"own_control_plane", "plane", "browser", "installed", "world"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out servers, subprocesses and public data")
    parser.addoption("--lagging", action="store_true", help="make controllers late, to find races in tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[test for test in items if _is_slow(test)])
        items[:] = [test for test in items if not _is_slow(test)]
        for test in filter(_is_property_test, items):
            _limit_examples(test.function)
    if hasattr(config, "workerinput"):  # in a parallel run
        _put_long_files_first(items)


def _put_long_files_first(tests):
    """Orders the files by their likely length, so that no worker starts a long one as the others finish."""
    seconds = collections.Counter()
    for test in tests:
        seconds[test.path] += _likely_seconds(test)
    tests.sort(key=lambda test: (-seconds[test.path], test.path))


def _likely_seconds(test):
    """A rough guess from the test's fixtures. Only the order that it gives matters."""
    if not LONG_FIXTURES.isdisjoint(test.fixturenames):
        return 10
    if _is_slow(test) or _is_property_test(test):
        return 1
    return 0.01


def _is_slow(test):
    return test.path.name in SLOW_FILES or not SLOW_FIXTURES.isdisjoint(test.fixturenames)


def _is_property_test(test):
    return hypothesis.is_hypothesis_test(test.function)


def _limit_examples(function):
    """A test's own `@settings` wins over any profile, so this replaces the settings that Hypothesis keeps."""
    own = function._hypothesis_internal_use_settings
    limit = min(own.max_examples, QUICK_EXAMPLES)
    function._hypothesis_internal_use_settings = hypothesis.settings(own, max_examples=limit)


@pytest.fixture(scope="session", autouse=True)
def no_servers_when_quick(request):
    """Under `--quick`, skips a test that reaches for a server by any other way, and downloads nothing."""
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("quick"):
            patch.setattr(binaries, "fetch", lambda: pytest.skip("it needs a server or a downloaded tool"))
        yield


@pytest.fixture(scope="session", autouse=True)
def late_controllers_when_lagging(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("lagging"):
            make_controllers_lag(patch)
        yield


@pytest.fixture(scope="session")
def prometheus():
    """One Prometheus for the whole run. Write only series that carry your own `namespace`."""
    with Prometheus() as server:
        yield server


@pytest.fixture(scope="session")
def control_plane():
    """One control plane for the whole run, with every CRD and no nodes. Stay in your own `namespace`."""
    with ControlPlane() as server:
        server.install_crds()
        yield server


@pytest.fixture(scope="module")
def own_control_plane():
    """An empty control plane for one module that needs nodes. Call `install_crds()` if it needs those."""
    with ControlPlane() as server:
        yield server


@pytest.fixture(scope="module")
def start_prometheus():
    """`start_prometheus(*flags)` gives an empty Prometheus that runs until the module ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(Prometheus(*flags))


@pytest.fixture(scope="module")
def victoria_metrics():
    """An empty VictoriaMetrics, or a skip where it is not installed."""
    with VictoriaMetrics() as server:
        yield server


@pytest.fixture
def start_proxy():
    """`start_proxy(prometheus.url, bearer="secret")` gives a Proxy that runs until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda upstream, **options: stack.enter_context(Proxy(upstream, **options))


@pytest.fixture
def world(tmp_path, monkeypatch):
    """An empty cluster on servers of its own, with a simulated clock."""
    from tests.scenarios.living_cluster import LivingCluster

    with LivingCluster(tmp_path, monkeypatch) as cluster:
        yield cluster


@pytest.fixture
def metrics_api(control_plane):
    """metrics.k8s.io on the shared control plane, for this test only."""
    with MetricsApi(control_plane) as server:
        yield server


@pytest.fixture
def namespace(request):
    """A name that no other test uses, created on each control plane that the test asks for."""
    name = f"test-{secrets.token_hex(4)}"
    for fixture in ("control_plane", "own_control_plane"):
        if fixture in request.fixturenames:
            request.getfixturevalue(fixture).create_namespace(name)
    return name


@pytest.fixture(scope="session")
def shared_data(request):
    """The folder of public data sets: TEST_DATA_DIR, or else the one beside the repository, or a skip.

    docs/evidence.md has the credits and terms. No script makes the files. What is marked "inferred" was not
    checked by rebuilding them, so another copy may give slightly different figures.

    bitbrains-cpu-memory.csv.gz
        GWA-T-12, August 2013, every third VM (vm-1, vm-4 ... vm-499), without the rows that repeat a
        timestamp or have no capacity. It keeps the 163 VMs with over 3,500 samples in the first 14 days and
        over 1,700 in the next 7. The columns are timestamp (epoch seconds), workload, cpu_cores and
        memory_mib. Inferred: cores are `CPU cores` x `CPU usage [%]` / 100, and MiB are
        `Memory usage [KB]` / 1,024.
    alibaba-genai-gpu.csv.gz
        61 pods of cluster-trace-v2026-GenAI in alibaba/clusterdata; the rule that chose them is not recorded.
        The columns are timestamp, workload (pod-N), gpu_model (NVIDIA A100-SXM4-80GB), gpu_util_percent and
        gpu_memory_mib. Inferred: it joins pod_gpu_duty_cycle_anon.csv and pod_gpu_memory_used_bytes_anon.csv
        on container_ip and timestamp_anon.
    mig-slowdown-miso.csv
        A row for each of 8 training models, 4 batch sizes and the A100 slices that boringlee24/socc22-miso
        measured. The tests read model, profile, full_gpu_util_pct, full_gpu_membw_util_pct and
        slowdown_vs_7g, which is the mean step time on the slice over that on 7g.40gb.
    crds.json.gz
        One JSON list of the CRDs of Kueue, Kubeflow, KServe, KubeRay, JobSet, LeaderWorkerSet, AppWrapper,
        Volcano, KEDA, Open Data Hub and NVIDIA's GPU operator, all Apache-2.0.
    kruize/NAME.input.csv.gz and NAME.expected.csv.gz
        The cost operator's rows, and Kruize's answer at each. Inferred: they lie in kruize/kruize-demos under
        monitoring/remote_monitoring_demo/recommendations_infra_demo/recommendations_demo/validateResults.
        cert-manager-gpu is cert-manager-gpu.csv and recommendations/cert-manager-openshift-routes-gpu.csv;
        advisor-frontend is advisor-frontend_norequestslimits.csv and recommendations/advisor-frontend.csv.
    telemetry-samples/
        Scrapes of dcgm-exporter (*.prom) and two replies of Prometheus (exported-*.json), from
        cncf/k8s-ai-conformance, NVIDIA/aicr and NVIDIA/cloud-native-docs; every field of nvidia-smi
        (all-fields-*.csv), from utkuozdemir/nvidia_gpu_exporter; and nvidia-smi-no-header.csv, from
        beam11221/plato.
    """
    if named := os.environ.get(DATA_VARIABLE):
        folder = (request.config.invocation_params.dir / named).resolve()
        if not folder.is_dir():
            pytest.fail(f"{DATA_VARIABLE} names {named}, which is not a folder", pytrace=False)
        return folder
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in ../shared/data; set {DATA_VARIABLE} (CONTRIBUTING.md)")
    return folder


@pytest.fixture(scope="session")
def fork_server():
    """An interpreter with the product imported, which `recommend` forks for each call."""
    with ForkServer() as server:
        yield server


@pytest.fixture(scope="module")
def module_recommend(tmp_path_factory, fork_server):
    """`recommend`, for a fixture whose one report serves all of a module's tests."""
    return Command(tmp_path_factory.mktemp("recommend"), fork_server)


@pytest.fixture
def recommend(tmp_path_factory, fork_server):
    """Runs the command in its own clean process; the result has code, stdout, stderr and json."""
    return Command(tmp_path_factory.mktemp("recommend"), fork_server)
