"""How fast the webhook answers over TLS, and in how much memory, with 10,000 synthetic entries.

    python -m benchmarks.webhook [--entries 10000] [--reviews 2000]

It follows a real API server. Each entry is a job, with the explanations of a demo entry. A third of the
reviews are warned, a third resized and a third given a slice, in turn on one connection. It also measures
while a child process reads a new report, and the memory is that of both processes. Linux only.
"""

import argparse
import contextlib
import http.client
import os
import ssl
import statistics
import tempfile
import time
from pathlib import Path

import orjson

from tests.recommender.webhook import sweep
from tests.servers import certificates, nodes, processes
from tests.servers.command import Command
from tests.servers.control_plane import ControlPlane

NAMESPACES, NODES = 50, 100
MODES = ("warn", "cpu-memory", "all")
LEFT_ALONE = ("ignored", "regressed")


def report_text(command, count):
    demo = command("--demo", "--namespace", "ml0", "-o", "json").json["recommendations"]
    bulk = [{key: entry[key] for key in ("steps", "terms", "spend", "runs", "findings")} for entry in demo]
    bulk = [
        fields | {"findings": [f for f in fields["findings"] if f["code"] not in LEFT_ALONE]}
        for fields in bulk
    ]
    job, entries = sweep.entry().model_dump(mode="json"), []
    for index in range(count):
        size = job["performance"] | {"memory_request_bytes": (1024 + index % 2000) * 2**20}
        own = {
            "namespace": f"team-{index % NAMESPACES}",
            "name": f"train{index}",
            "performance": size,
            "cost": size,
        }
        entries.append(job | bulk[index % len(bulk)] | own)
    return orjson.dumps(sweep.report().model_dump(mode="json") | {"recommendations": entries})


def reviews_of(entries, count):
    for turn in range(count):
        index, mode = turn * 7919 % entries, MODES[turn % len(MODES)]
        job = sweep.submission(f"team-{index % NAMESPACES}", mode=mode, generateName=f"train{index}-")
        yield mode, orjson.dumps(sweep.review(job))


def time_answer(connection, mode, body):
    started = time.perf_counter()
    connection.request("POST", "/mutate", body, {"Content-Type": "application/json"})
    text = connection.getresponse().read()
    seconds = time.perf_counter() - started
    response = orjson.loads(text)["response"]
    assert response["warnings"], response
    assert ("patch" in response, b"-> 1g.5gb" in text) == (mode != "warn", mode == "all"), response
    return seconds


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mib(pid):
    """The memory of the process and of its children, one of which reads each new report."""
    pages = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has just ended
            fields = path.read_text().rpartition(")")[2].split()
            if str(pid) in (path.parent.name, fields[1]):
                pages += int(fields[21])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def show(label, seconds, extra=""):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    median, high, worst = (1000 * value for value in (cuts[49], cuts[98], max(seconds)))
    print(f"{label:<24}{len(seconds):6} answers  p50 {median:.1f}  p99 {high:.1f}  max {worst:.0f} ms{extra}")


def measure(process, connection, report, reviews):
    for review in reviews[:30]:
        time_answer(connection, *review)
    before = cpu_seconds(process.pid)
    seconds = [time_answer(connection, *review) for review in reviews]
    show("steady", seconds, f"  {(cpu_seconds(process.pid) - before) / len(seconds) * 1000:.2f} CPU-ms each")
    os.utime(report)
    os.set_blocking(process.stderr.fileno(), False)
    seconds, log, together, started = [], b"", 0, time.monotonic()
    while b"Loaded" not in log:
        if len(seconds) % 5 == 0:
            together = max(together, resident_mib(process.pid))
        seconds.append(time_answer(connection, *reviews[len(seconds) % len(reviews)]))
        log += process.stderr.buffer.read() or b""
        time.sleep(0.01)
    show("taking up a new report", seconds, f"  for {time.monotonic() - started:.1f} s")
    peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"peak memory {max(int(peak) / 1024, together):.0f} MiB; load average {os.getloadavg()[0]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=10_000)
    parser.add_argument("--reviews", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ControlPlane() as api:
        folder, port = Path(name), processes.free_port()
        command, authority, report = Command(folder), certificates.Authority(folder), folder / "report.json"
        report.write_bytes(report_text(command, options.entries))
        print(
            f"{options.entries} entries in {report.stat().st_size / 2**20:.0f} MiB, {NODES} nodes", flush=True
        )
        for index in range(NAMESPACES):
            api.create_namespace(f"team-{index}")
        for index in range(NODES):
            api.create(nodes.gpu_node(f"gpu-{index}", mig={"1g.5gb": 7}))
        pair = authority.issue("webhook")
        flags = ("--tls-cert-file", pair.certificate, "--tls-key-file", pair.key, "--port", port)
        with command.start("webhook", "--report", report, "--kubeconfig", api.kubeconfig, *flags) as process:
            try:
                assert any("Serving" in line for line in process.stderr)
                context = ssl.create_default_context(cafile=authority.certificate)
                connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=60)
                measure(process, connection, report, list(reviews_of(options.entries, options.reviews)))
            finally:
                process.kill()


if __name__ == "__main__":
    main()
