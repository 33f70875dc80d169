"""On the real servers, `reclaim` leaves what shows any sign of use."""

import numpy as np

from tests.recommender.applying.test_reclaim import HOUR, STOPPED, Team, stamp
from tests.scenarios import manifests
from tests.scenarios.cluster import ONE_GPU
from tests.scenarios.telemetry import Gpu, spike

ACTIVITY = "notebooks.kubeflow.org/last-activity"


def front(team, name):
    spec = {"selector": {"app": name}, "ports": [{"port": 80}]}
    team.api.create(manifests.custom("Service", team.namespace, name, spec))


def test_what_shows_a_sign_of_use_is_never_warned_of_a_stop(prometheus, control_plane, tmp_path):
    team = Team(prometheus, control_plane, tmp_path, hours=23)

    def notebook(name, *lives):
        spec = {"template": manifests.template(limits=ONE_GPU)}
        team.objects[name] = team.api.create(manifests.custom("Notebook", team.namespace, name, spec))
        for life in lives:
            details = {"cpu": 0.01, "gpus": [Gpu(util=0)], "labels": {"notebook-name": name}} | life
            team.scene.pod(f"{name}-0", owners=[("StatefulSet", name), ("Notebook", name)], **details)

    team.notebook("idle")
    team.notebook("typing", {ACTIVITY: stamp(0.01)}, cpu=0.15)
    team.notebook("typed", {ACTIVITY: stamp(7)})
    notebook("cells", {"gpus": [Gpu(util=0, engine=spike(0, 0.1, at=team.now - HOUR, seconds=60))]})
    started = team.now - 7 * HOUR
    notebook("resumed", {"stop": started - 2 * HOUR}, {"start": started})
    notebook("bounced", {"stop": started - 60}, {"start": started})
    team.deployment("called")
    front(team, "called")

    def every_11_hours(times):
        ago = np.maximum(team.now - times, 0)  # the samples run ahead, and the next spell must not begin
        return np.where(ago % (11 * HOUR) > 10 * HOUR, 50, 0)

    team.deployment("periodic", util=every_11_hours)

    entries = team.make_report()
    assert {name for name, entry in entries.items() if "stop_command" in entry} == {
        "idle",
        "typed",
        "resumed",
        "bounced",
    }
    assert all(6.7 < entries[name]["observed"]["gpu_idle_hours"] < 7.3 for name in ("resumed", "bounced"))
    left = dict.fromkeys(("typing", "typed", "resumed", "bounced", "called", "periodic"), "in-use")
    assert team.reclaim("--yes").states == left | {"idle": "announced"}
    assert team.marked() == {"idle"}


def test_a_sign_of_use_that_is_newer_than_the_report_cancels_the_stop(prometheus, control_plane, tmp_path):
    team = Team(prometheus, control_plane, tmp_path)
    team.notebook("idle")
    team.notebook("typing")
    team.deployment("called")
    team.deployment("cells", gpu=Gpu(util=0, engine=spike(0, 0.1, at=team.now - HOUR, seconds=60)))
    team.make_report(hours_ago=2)
    assert set(team.reclaim("--yes").states.values()) == {"announced"}
    team.annotate("typing", {ACTIVITY: stamp(0.01)})
    front(team, "called")
    team.make_due()
    assert team.reclaim("--yes").states == dict.fromkeys(("typing", "called", "cells"), "in-use") | {
        "idle": "done"
    }
    assert team.marked() == set()

    team.annotate("idle", {STOPPED: None})  # its owner presses Start, and no metric shows that yet
    assert team.reclaim("--yes").states["idle"] == "in-use" and "idle" not in team.marked()


def test_the_command_to_stop_a_pool_names_only_the_ray_jobs_that_kuberay_would_suspend(
    prometheus, control_plane, tmp_path
):
    team = Team(prometheus, control_plane, tmp_path)
    workers = {"workerGroupSpecs": [{"groupName": "gpu", "template": manifests.template(limits=ONE_GPU)}]}
    for name, shuts_down in (("infer-b7k2p", True), ("infer-m4q9z", False), ("infer-x2c4d", True)):
        spec = {"rayClusterSpec": workers, "shutdownAfterJobFinishes": shuts_down}
        owners = [("RayCluster", f"{name}-bcdfg"), ("RayJob", name)]
        team.add(
            manifests.custom("RayJob", team.namespace, name, spec), f"{name}-bcdfg-gpu-worker-bcdfg", owners
        )
    assert " rayjob infer-b7k2p infer-x2c4d --type" in team.make_report()["infer"]["stop_command"]
    assert team.reclaim("--yes").states["infer-m4q9z"] == "cannot-stop"


def test_the_runs_of_a_pool_are_stopped_by_their_own_gpus(prometheus, control_plane, tmp_path):
    team = Team(prometheus, control_plane, tmp_path)
    for name, asked, reporting in (("hung-0", 1, 1), ("hung-1", 3, 2), ("hung-2", 2, 2)):
        limits, gpus = {"nvidia.com/gpu": asked}, [Gpu(util=0) for _ in range(reporting)]
        team.objects[name] = team.api.create(manifests.job(team.namespace, name, limits=limits))
        team.scene.pod(f"{name}-bcdfg", owners=[("Job", name)], cpu=0.01, gpus=gpus, limits=limits)
    assert team.make_report()["hung"]["current"]["gpu"]["count"] == 2
    assert team.reclaim("--yes").states == {"hung-0": "announced", "hung-2": "announced"}
    team.make_due()
    assert team.reclaim("--yes").states == {"hung-0": "done", "hung-2": "done"}
