"""Reads the manual's code blocks, and runs a page's commands in a real shell.

for step in steps_of(page):          # from its `sh` and `console` blocks, in order
    step.command, step.shown
outputs = run_in_one_shell(commands, folder, env)
assert not missing_from(outputs[0], step.shown)
"""

import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A line, with its continuation lines or its here-document.
_COMMAND = r"(?P<command>.*<<'(?P<end>\w+)'\n(?:.*\n)*?(?P=end)|(?:.*\\\n)*.+)\n"
_STEP = {
    "sh": re.compile(rf"^(?!#){_COMMAND}(?P<shown>)", re.MULTILINE),
    "console": re.compile(rf"^\$ {_COMMAND}(?P<shown>(?:(?!\$ ).*\n)*)", re.MULTILINE),
}


class Step(NamedTuple):
    command: str
    shown: str
    """The output that the page shows for it."""


def blocks_of(page, *languages):
    """Returns the page's blocks in those languages, or all of its blocks."""
    blocks = BLOCK.findall(PAGES[page].read_text("utf-8"))
    return [text for language, text in blocks if language in languages or not languages]


def steps_of(page, languages=_STEP):
    return steps_in(PAGES[page].read_text("utf-8"), languages)


def steps_in(markdown, languages=_STEP):
    blocks = (block for block in BLOCK.findall(markdown) if block[0] in languages)
    found = (step for language, text in blocks for step in _STEP[language].finditer(text))
    return [Step(step["command"], step["shown"]) for step in found]


def missing_from(output, shown):
    """Returns the lines of `shown` that `output` lacks, or has in another order.

    A page may leave lines out, wrap them elsewhere, and cut one between two words with `...`.
    """
    rest, missing = f" {' '.join(output.split())} ", []
    for part in filter(str.strip, re.split(r"\n|\.\.\.", shown)):
        _, found, after = rest.partition(f" {' '.join(part.split())} ")
        if found:
            rest = f" {after}"
        else:
            missing.append(part.strip())
    return missing


def run_in_one_shell(commands, folder, env):
    """Runs the commands in `folder`, and returns what each printed. Each must succeed."""
    logs = [folder.parent / f"output-{number}" for number in range(len(commands))]
    script = "\n".join(
        f"{{ {command}\n}} > {shlex.quote(str(log))} 2>&1"
        for command, log in zip(commands, logs, strict=True)
    )
    shell = [shutil.which("bash"), "-e", "-u", "-o", "pipefail", "-c", script]
    ended = subprocess.run(
        shell, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
    )
    outputs = [log.read_text("utf-8") for log in logs if log.exists()]
    if ended.returncode:
        last = "\n".join(["$ " + commands[len(outputs) - 1], outputs[-1]]) if outputs else ""
        raise AssertionError(f"exit status {ended.returncode}\n{last}{ended.stderr}")
    return outputs
