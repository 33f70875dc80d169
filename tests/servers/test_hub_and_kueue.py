"""The hub and the stand-in for Kueue do what the tests of stops count on."""

from datetime import UTC, datetime

from tests.scenarios import manifests, queues
from tests.servers.jupyterhub import JupyterHub
from tests.servers.kueue import QUEUE, Kueue


def test_a_hub_makes_a_pod_for_a_server_and_deletes_it_at_a_stop(control_plane, namespace, tmp_path):
    long_ago = datetime(2020, 1, 1, tzinfo=UTC)
    with JupyterHub(control_plane, namespace, tmp_path) as hub:
        pod = hub.start("a.b@c", manifests.pod(namespace, "jupyter-ab"), "big", long_ago)
        assert pod["metadata"]["annotations"]["hub.jupyter.org/username"] == "a.b@c"
        assert datetime.fromisoformat(hub.servers("a.b@c")["big"]["last_activity"]) == long_ago
        hub.stop("a.b@c", "big")
        control_plane.wait_for(lambda: hub.servers("a.b@c")["big"]["stopped"])
        assert not control_plane.find(pod)


def test_kueue_gives_the_quota_of_a_deactivated_job_to_the_next(control_plane, namespace):
    api, kueue, card = control_plane, Kueue(control_plane, namespace), {"nvidia.com/gpu": 1}
    queue = api.create(queues.holder("ClusterQueue", namespace, {"any": card}))
    api.create(queues.local_queue(namespace, namespace))
    jobs = [
        api.create(manifests.job(namespace, name, suspend=True, labels={QUEUE: namespace}, limits=card))
        for name in "ab"
    ]
    kueue.poll()
    assert [api.get(job)["spec"]["suspend"] for job in jobs] == [False, True]
    api.patch(kueue.workload_of(jobs[0]), {"spec": {"active": False}})
    kueue.poll()
    assert [api.get(job)["spec"]["suspend"] for job in jobs] == [True, False]
    api.delete(queue)
