"""What `recommend serve` answers. `record.py` runs this file under the release too."""

import contextlib

from prometheus_client.parser import text_string_to_metric_families

from tests.servers.processes import direct_session, free_port, wait_for


def routes_and_metrics(recommend):
    """Each route's status and type, and each metric's labels, after one run on the demo."""
    port = free_port()
    flags = ("--demo", "-n", "ml0", "--term=short", f"--port={port}", "--schedule=0 0 29 2 *")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(recommend.start("serve", *flags))
        stack.callback(server.terminate)
        session = stack.enter_context(direct_session())

        def get(route):
            return session.get(f"http://127.0.0.1:{port}{route}", timeout=60)

        def has_report():
            assert server.poll() is None, server.stderr.read()
            with contextlib.suppress(OSError):
                return get("/report").ok

        wait_for(has_report, "the first report", 240)
        replies = {route: get(route) for route in ("/", "/healthz", "/metrics", "/report")}
    families = text_string_to_metric_families(replies["/metrics"].text)
    return {
        route: [f"status {reply.status_code}", reply.headers["Content-Type"].partition(";")[0]]
        for route, reply in replies.items()
    } | {sample.name: sorted(sample.labels) for family in families for sample in family.samples}
