"""Reading a runtime's settings from a container, and saying where each is spelt."""

import random

import pytest
from pydantic import ValidationError

from models.quantities import GIB, MIB
from models.runtimes.catalog import Runtime, load_runtimes
from models.runtimes.parsing import Location, detect_runtimes, find_settings
from models.usage.workloads import ContainerCommand

RUNTIMES = load_runtimes()
SHARE = "--gpu-memory-utilization"


def command(*arguments, **variables):
    return ContainerCommand(arguments=arguments, environment=variables)


def values(program, kind="Deployment"):
    detected = detect_runtimes(RUNTIMES.values(), kind, program)
    return {found.name: found.value for runtime in detected for found in runtime.values}


@pytest.mark.parametrize(
    ("program", "location"),
    [
        (command("vllm", SHARE, "0.85"), Location("argument", 2, 0, 4)),
        (command(f"{SHARE}=0.85"), Location("argument", 0, 25, 29)),
        (command("--gpu_memory_utilization=0.85"), Location("argument", 0, 25, 29)),
        (command("sh", "-c", f"vllm serve {SHARE} '0.85' \\\n --port 80"), Location("argument", 2, 37, 41)),
        (command("vllm", EXTRA=f"{SHARE} 0.85;"), Location("variable", "EXTRA", 25, 29)),
        (command(SHARE, "$(SHARE)", SHARE="0.85"), Location("variable", "SHARE", 0, 4)),
        (command(f'vllm {SHARE} "${{SHARE}}"', SHARE="0.85"), Location("variable", "SHARE", 0, 4)),
    ],
)
def test_it_says_where_a_value_is_spelt(program, location):
    (found,) = find_settings(RUNTIMES["vLLM"], program)
    assert (found.name, found.value, found.location) == (SHARE, 0.85, location)
    text = (program.arguments if location.source == "argument" else program.environment)[location.key]
    assert text[location.start : location.end] == "0.85"


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (command("java", "-Xms1g", "-Xmx8G"), {"-Xmx": 8 * GIB}),
        (command(ANY_NAME="-server -Xmx512m"), {"-Xmx": 512 * MIB}),
        (command("java -XX:MaxHeapSize=2147483648 -jar a.jar"), {"-XX:MaxHeapSize": 2 * GIB}),
        (command(JAVA_OPTS="-XX:MaxRAMPercentage=80.0"), {"-XX:MaxRAMPercentage": 0.8}),
        (command(NODE_OPTIONS="--max_old_space_size=4096"), {"--max-old-space-size": 4 * GIB}),
        (command(GOMEMLIMIT="6GiB", GOMAXPROCS="4"), {"GOMEMLIMIT": 6 * GIB, "GOMAXPROCS": 4}),
        (command(GOMEMLIMIT="off"), {}),
        (command(DOTNET_GCHeapHardLimit="200000000"), {"DOTNET_GCHeapHardLimit": 8 * GIB}),
        (command(DOTNET_GCHeapHardLimitPercent="0x32"), {"DOTNET_GCHeapHardLimitPercent": 0.5}),
        (command("dask", "worker", "--memory-limit", "6 GB"), {"--memory-limit": 6 * GIB}),
        (command("dask-worker --memory-limit=4e9"), {"--memory-limit": 4e9}),
        (command("sh", "-c", "export OMP_NUM_THREADS=8; python a.py"), {"OMP_NUM_THREADS": 8}),
        (command("vllm", "--kv-cache-memory-bytes", "4g", SHARE, "0.9"), {"--kv-cache-memory-bytes": 4e9}),
        (command("vllm", "--kv-cache-memory-bytes=4G"), {"--kv-cache-memory-bytes": 4 * GIB}),
        (command("train.py", "--memory-limit", "4G", "--workers-per-gpu=3", "--no--workers=2"), {}),
    ],
)
def test_each_runtime_is_read_in_its_own_units(program, expected):
    assert values(program) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text", ["", "$(UNSET)", "$((A*2))m", "lots", "-1g", "8", "0", "nan", "1e99", "9" * 5000]
)
def test_a_value_that_makes_no_sense_is_unknown(text):
    assert values(command("java", f"-XX:MaxHeapSize={text}")) == {"-XX:MaxHeapSize": None}


@pytest.mark.parametrize("seed", range(5))
def test_any_text_gives_a_real_location_and_none_of_itself(seed):
    chance = random.Random(seed)
    settings = [setting for runtime in RUNTIMES.values() for setting in runtime.settings]
    names = [name for setting in settings for name in (*setting.flags, *setting.variables)]
    noise = ["=", " ", "'", '"', "$", "$(A)", "8", "0.5", "g", "\n", "\\", "\u212a", "\u0663", "hunter2"]

    def text():
        return "".join(
            chance.choice(chance.choice([names, noise, noise])) for _ in range(chance.randrange(9))
        )

    for _ in range(40):
        program = command(text(), text(), **{"A": text(), chance.choice(names): text()})
        for found in (found for runtime in RUNTIMES.values() for found in find_settings(runtime, program)):
            source, key, start, end = found.location
            assert (
                0
                <= start
                <= end
                <= len((program.arguments if source == "argument" else program.environment)[key])
            )
            assert found.name in names and "hunter2" not in repr(found)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, "to know it by"),
        ({"pattern": "("}, "regular expression"),
        ({"settings": [{"sets": "memory"}]}, "flags, variables or fields"),
        ({"settings": [{"sets": "memory", "flags": ["--a"], "per": "--b"}]}, "no setting named --b"),
        ({"settings": [{"sets": "cpu", "flags": ["--a"], "default": 0.5}]}, "has a default"),
    ],
)
def test_a_description_that_cannot_work_is_refused(fields, said):
    with pytest.raises(ValidationError, match=said):
        Runtime(name="Mine", **fields)


@pytest.mark.parametrize(
    ("program", "found"),
    [
        (ContainerCommand(image="docker.io/library/node:22"), True),
        (command("/usr/bin/node", "server.js"), True),
        (command("sh", "-c", "cd /app && node dist/main.js"), True),
        (command("spark-submit", "--master", "yarn", "--role", "node", NODE="a"), False),
    ],
)
def test_the_word_node_alone_is_not_node_js(program, found):
    names = [detected.runtime.name for detected in detect_runtimes(RUNTIMES.values(), "Pod", program)]
    assert ("Node.js" in names) == found
