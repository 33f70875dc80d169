"""The commands and flags that the manual names exist."""

import re
import shlex

import pytest

from tests.docs import reference
from tests.docs.guides import BLOCK, PAGES, blocks_of

PARSERS = {name: parser for name, _, _, parser in reference.parsers()}
# It ends with its line or sentence, or at a redirection, a pipe or a comment. In backticks it is only a name.
COMMAND = re.compile(r"(?<![\w`-])recommend (.*?)(?= [>|&#]|\.+(?:\s|$)|$)", re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
OTHER_PROGRAMS_FLAGS = {
    *("--set-file", "--skip-crds"),  # Helm
    "--build-arg",  # Docker
    "--metric-labels-allowlist",  # kube-state-metrics
    *("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--max-model-len"),  # vLLM
    *("--num-gpu-blocks-override", "--tensor-parallel-size"),  # vLLM
    *("--nproc-per-node", "--num-workers", "--x"),  # a user's training script
}


def is_accepted(arguments):
    words = shlex.split(arguments)
    name = words.pop(0) if words[0] in PARSERS else None
    try:
        PARSERS[name].parse_args(words)
    except SystemExit as ended:
        return not ended.code  # `--help` ends it too
    return True


def flags_in_prose(page):
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", PAGES[page].read_text("utf-8")))
    return {flag for span in spans for flag in FLAG.findall(span)}


def test_a_wrong_command_is_told_from_a_right_one():
    block = "$ recommend -A -o json > a\nRun recommend undo --no. See `recommend plan`.\nrecommend plan\n"
    assert [is_accepted(arguments) for arguments in COMMAND.findall(block)] == [True, False, False]


@pytest.mark.parametrize("page", PAGES)
def test_the_parser_accepts_each_command_in_a_code_block(page):
    commands = COMMAND.findall("".join(blocks_of(page)).replace("\\\n", ""))
    assert [arguments for arguments in commands if not is_accepted(arguments)] == []


@pytest.mark.parametrize("page", PAGES)
def test_each_flag_in_the_prose_is_known(page):
    ours = {flag for parser in PARSERS.values() for flag in parser._option_string_actions}
    assert flags_in_prose(page) - ours - OTHER_PROGRAMS_FLAGS == set()
