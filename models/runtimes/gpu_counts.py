"""Settings by which a program counts on a number of GPUs, and would not start with fewer."""

import re

from models.usage.workloads import ContainerCommand

_GPU_COUNTS = re.compile(
    r"(?<![\w-])(?:--?)?(nproc[-_]?per[-_]?node|pet_nproc_per_node|tensor[-_]parallel[-_]size|tp|tp[-_]size"
    r"|num[-_](?:gpus|shard|processes))[= ]+['\"]?(\d{1,4})\b",
    re.IGNORECASE,
)
_GPU_INDEXES = re.compile(r"(CUDA_VISIBLE_DEVICES=|cuda:)['\"]?((?:\d{1,3},){0,64}\d{1,3})\b")


def setting_for_more_gpus(command: ContainerCommand, count: int) -> str | None:
    """Returns the name of a setting that counts on more than `count` GPUs, if there is one."""
    variables = (f"{name}={value}" for name, value in command.environment.items())
    of_owner = f"nprocPerNode={command.owner_fields.get('nprocPerNode')}"
    text = " ".join((*command.arguments, *variables, of_owner))
    counts = [(name, int(number)) for name, number in _GPU_COUNTS.findall(text)]
    for name, indexes in _GPU_INDEXES.findall(text):
        counts.append((name.replace(":", ":N").rstrip("="), max(map(int, indexes.split(","))) + 1))
    return next((name for name, needed in counts if needed > count), None)
