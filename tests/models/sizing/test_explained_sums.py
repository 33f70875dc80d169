"""Every sum that `explain` prints can be checked by hand, and is the one that the size came from."""

import re
from decimal import Decimal

import numpy as np
import pytest

from models.quantities import GIB, MIB, parse_bytes, parse_cores
from models.sizes import Size
from tests.models.sizing.builders import DAY, advise, card, pod, spike

NUMBER = r"([\d,]+(?:\.\d+)?)"


def sums(entry, resource, model):
    """The signed terms, the total and the rounded size of each sum."""
    for step in entry.steps:
        if (step.resource, step.model) == (resource, model) and " = " in step.text:
            left, right = step.text.split(" = ")
            terms = re.findall(rf"(?:^|: |At least | (?=[-+] ))([-+] )?{NUMBER}", left)
            amounts = [Decimal(sign.strip() + number.replace(",", "")) for sign, number in terms]
            rounded = re.search(r"rounded up to (\w+)", right)
            yield amounts, Decimal(re.match(NUMBER, right)[1].replace(",", "")), rounded and rounded[1]


def test_the_sums_of_a_plain_workload():
    entry = advise(pod(card(mib=np.tile([2820, 2820, 2820, 3000], DAY // 2)), gib=spike(3, 4)))
    assert [step.text for step in entry.steps if step.model == "cost" and " = " in step.text] == [
        "Memory: 3,000 peak + 150 (5%) + 256 for CUDA + 36 (20% of p95 less median) = 3,442 MiB.",
        "SMs, while active: 5.0% at p95 + 0.8% (15% of that) = 5.8%.",
        "1.000 mean + 0.100 (10% for a steady load) = 1.100 cores, rounded up to 1100m.",
        "4,096 peak + 205 (5%) + 256 cushion = 4,557 MiB, rounded up to 4608Mi.",
    ]


@pytest.mark.parametrize("seed", range(20))
def test_the_terms_add_up_to_the_total_that_was_used(seed):
    random = np.random.default_rng(seed)

    def varying(top):
        return random.uniform(0.1, 1) * top * random.uniform(random.uniform(0.3, 1), 1, 2 * DAY)

    gpu = card(varying(0.6), varying(20000), dram_peak=varying(0.15))
    roomy = Size(cpu_request_cores=64, memory_request_bytes=256 * GIB)
    entry = advise(pod(gpu, cores=varying(9), gib=varying(30)), current=roomy)
    for model in ("cost", "performance"):
        memory, sms, bandwidth = sums(entry, "gpu", model)
        (cpu,), (host,) = sums(entry, "cpu", model), sums(entry, "memory", model)
        for terms, total, _ in (memory, sms, bandwidth, cpu, host):
            assert sum(terms) == total
        need, size = entry.outcome(model).gpu_need, entry.size(model)
        assert memory[1] == need.memory_mib
        assert float(sms[1]) == pytest.approx(need.compute_share * 100, abs=0.06)
        assert float(cpu[1]) <= parse_cores(cpu[2]) <= size.cpu_request_cores
        assert host[1] * MIB <= parse_bytes(host[2]) == size.memory_limit_bytes


def test_the_increase_after_an_oom_kill_is_a_sum_too():
    killed = pod(gib=None, series={"oom_limit": spike(np.nan, 4 * GIB)})
    entry = advise(killed, current=Size(memory_limit_bytes=4 * GIB))
    assert list(sums(entry, "memory", "cost")) == [([4096, 1024], 5120, "5Gi")]
