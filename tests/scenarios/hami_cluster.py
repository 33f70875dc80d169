"""A `LivingCluster` of L40S nodes under the stand-in for HAMi, with the series that HAMi leaves.

dcgm-exporter cannot map HAMi's devices to pods, so it has only each card's sum, with no pod named.
"""

from collections import defaultdict

import numpy as np

from tests.scenarios.living_cluster import CARDS_PER_NODE, HISTORY_SECONDS, LivingCluster, workload_of
from tests.scenarios.signals import sample
from tests.scenarios.telemetry import MIB, Gpu
from tests.servers.hami import Hami, given_to
from tests.servers.nodes import hami_node

MODEL = "NVIDIA L40S"


class HamiCluster(LivingCluster):
    def __enter__(self):
        super().__enter__()
        self._stack.enter_context(Hami(self.api))
        self.api.delete(self.api.list("ClusterPolicy")[0])  # no GPU operator runs here, nor its MIG manager
        self.manager = None
        return self

    def _node_manifest(self, name, **options):
        return hami_node(name, gpus=CARDS_PER_NODE, **options)

    def cards(self):
        """The pods on each card that is in use, by its UUID."""
        cards = defaultdict(list)
        for pod in self.running():
            for uuid, _, _ in given_to(pod):
                cards[uuid].append(pod)
        return cards

    def cards_in_use(self):
        return len(self.cards())

    def _gpus_of(self, telemetry, pod, start, stop):
        metadata = pod["metadata"]
        for uuid, _, _ in given_to(pod):
            labels = {"namespace": metadata["namespace"], "pod": metadata["name"], "container": "app"}
            labels |= {"device_uuid": uuid, "vdevice_index": "0"}
            for name, reading, unit in (
                ("hami_container_device_utilization_ratio", "util", 1),
                ("hami_vgpu_memory_used_bytes", "fb_mib", MIB),
            ):
                telemetry.raw(
                    name,
                    labels,
                    lambda t, r=reading, u=unit: self._used(pod, r, t) * u,
                    start=start,
                    stop=stop,
                )
        return []

    def _add_unheld_cards(self, telemetry):
        def summed(uuid, reading):
            lives = [
                (known["pod"], known["start"], known["stop"] or self.time) for known in self._pods.values()
            ]
            own = [life for life in lives if uuid in (card[0] for card in given_to(life[0]))]
            return lambda t: (
                np.zeros(len(t))
                + sum(
                    np.where((start <= t) & (t <= stop), self._used(pod, reading, t), 0)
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
