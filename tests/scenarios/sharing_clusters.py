"""A `LivingCluster` of L40S nodes under the stand-in for HAMi or KAI, with the series that each leaves.

dcgm-exporter cannot map a fraction to its pod, so it has only each card's sum, with no pod named.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tests.scenarios.living_cluster import CARDS_PER_NODE, HISTORY_SECONDS, LivingCluster, workload_of
from tests.scenarios.signals import sample
from tests.scenarios.telemetry import MIB, Gpu
from tests.servers.hami import Hami, given_to
from tests.servers.kai import GROUP, SCHEDULER, Kai, memory_of
from tests.servers.nodes import gpu_node, hami_node

MODEL = "NVIDIA L40S"


class SharingCluster(LivingCluster):
    def __enter__(self):
        super().__enter__()
        self.api.delete(self.api.list("ClusterPolicy")[0])  # no GPU operator runs here, nor its MIG manager
        self.manager = None
        self.unmapped_work = {}  # by workload, the percent that shows on its card and not in its own series
        return self

    def cards(self):
        """The pods on each card that is in use, by its UUID."""
        cards = defaultdict(list)
        for pod in self.running():
            for uuid in self._cards_of(pod):
                cards[uuid].append(pod)
        return cards

    def cards_in_use(self):
        return len(self.cards())

    def _gpus_of(self, telemetry, pod, start, stop):
        metadata = pod["metadata"]
        for uuid in self._cards_of(pod):
            labels = {"namespace": metadata["namespace"], "pod": metadata["name"], "container": "app"}
            labels[self.CARD_LABEL] = uuid
            for name, reading, unit in ((self.ACTIVITY, "util", 1), (self.MEMORY, "fb_mib", MIB)):
                telemetry.raw(
                    name,
                    labels,
                    lambda t, r=reading, u=unit: self._used(pod, r, t) * u,
                    start=start,
                    stop=stop,
                )
        return []

    def _add_unheld_cards(self, telemetry):
        def hidden(pod, reading):
            return self.unmapped_work.get(workload_of(pod), 0) if reading == "util" else 0

        def summed(uuid, reading):
            lives = [
                (known["pod"], known["start"], known["stop"] or self.time) for known in self._pods.values()
            ]
            own = [life for life in lives if uuid in self._cards_of(life[0])]
            return lambda t: (
                np.zeros(len(t))
                + sum(
                    np.where(
                        (start <= t) & (t <= stop), self._used(pod, reading, t) + hidden(pod, reading), 0
                    )
                    for pod, start, stop in own
                )
            )

        for name in (node["metadata"]["name"] for node in self.api.list("Node")):
            for index in range(CARDS_PER_NODE):
                uuid = f"GPU-{name}-{index}"
                card = Gpu(MODEL, summed(uuid, "util"), fb_mib=summed(uuid, "fb_mib"), uuid=uuid, index=index)
                telemetry.unallocated_gpu(name, card, start=self.began - HISTORY_SECONDS)

    def _used(self, pod, reading, times):
        return sample(getattr(self.uses[workload_of(pod)], reading), times - self.began)


class HamiCluster(SharingCluster):
    ACTIVITY, MEMORY = "hami_container_device_utilization_ratio", "hami_vgpu_memory_used_bytes"
    CARD_LABEL = "device_uuid"

    def __enter__(self):
        super().__enter__()
        self._stack.enter_context(Hami(self.api))
        return self

    def _node_manifest(self, name, **options):
        return hami_node(name, gpus=CARDS_PER_NODE, **options)

    def _cards_of(self, pod):
        return [uuid for uuid, _, _ in given_to(pod)]


class KaiCluster(SharingCluster):
    """A pod with whole cards has dcgm-exporter's series, as under any scheduler."""

    ACTIVITY, MEMORY = "gpu_fractioning_gpu_sm_utilization_percent", "gpu_fractioning_gpu_memory_used_bytes"
    CARD_LABEL = "gpu_uuid"

    def __enter__(self):
        super().__enter__()
        self.kai = Kai(self.api)
        return self

    def node(self, name, **options):
        super().node(name, **options)
        self.kai.isolate(name)

    def service(self, name, use, **options):
        super().service(name, use, pod_spec={"schedulerName": SCHEDULER}, **options)

    def running(self):
        return [pod for pod in super().running() if pod["spec"]["schedulerName"] == SCHEDULER]

    def cards_in_use(self):
        return len(self.cards()) + sum(not memory_of(pod) for pod in self.running())

    def _node_manifest(self, name, **options):
        return gpu_node(name, "L40S", CARDS_PER_NODE, **options)

    def _cards_of(self, pod):
        return [pod["metadata"]["labels"][GROUP]] if memory_of(pod) else []

    def _gpus_of(self, telemetry, pod, start, stop):
        whole = LivingCluster._gpus_of(self, telemetry, pod, start, stop)
        return super()._gpus_of(telemetry, pod, start, stop) + [replace(gpu, model=MODEL) for gpu in whole]

    def _poll(self):
        self.kai.poll()
        super()._poll()
