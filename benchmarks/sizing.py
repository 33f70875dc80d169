"""CPU time to size synthetic workloads, all terms included: `python -m benchmarks.sizing`."""

import time

import numpy as np

from tests.models.sizing.builders import DAY, card, pod, size, workload

DISTINCT = 50  # sizing keeps nothing between workloads, so a few distinct ones stand for many


def synthetic(random, days, with_gpu):
    buckets = days * DAY

    def noisy(level):
        return level * random.uniform(0.6, 1, buckets)

    busy = noisy(random.uniform(0.03, 0.8))
    device = card(busy, noisy(random.uniform(1000, 30000)), gpu_peak=busy * 1.2, dram_peak=busy / 2)
    cores = noisy(random.uniform(0.1, 8))
    series = {"cpu_peak": cores * 1.2, "restarts": 0}
    cards = [device] if with_gpu else []
    return workload(pod(*cards, cores=cores, gib=noisy(8), buckets=buckets, series=series))


def main():
    for count, days, gpu_share in ((100, 14, 1.0), (10_000, 90, 0.2), (10_000, 90, 1.0)):
        random = np.random.default_rng(0)
        subjects = [synthetic(random, days, index < DISTINCT * gpu_share) for index in range(DISTINCT)]
        size(subjects[0], days=days)
        started = time.process_time()
        for index in range(count):
            size(subjects[index % DISTINCT], days=days)
        seconds = time.process_time() - started
        print(f"{count:,} containers, {days} days each, {gpu_share:.0%} with a GPU: {seconds:.2f} s of CPU")


if __name__ == "__main__":
    main()
