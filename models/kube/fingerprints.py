"""Enough of what a container runs to tell that it changed, and too little to read it back.

Whoever can check a submission against a digest can check a guess against it, and a salt does not change that.
So a value that may be a secret is left out, and any other keeps 12 bits. docs/jobs.md has the reasoning.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from models.kube.kinds import ContainerRef
from models.values import Json, Value, dig

_VALUE_DIGITS, _NAME_DIGITS = 3, 6  # hexadecimal
_NAME = r"[A-Za-z_][\w.-]{0,79}"
_FLAG = re.compile(rf"--{_NAME}|-[A-Za-z]|-[a-z][a-z_-]{{1,39}}")
_ASSIGNMENT = re.compile(rf"(?s)([-+]{{0,2}}{_NAME})=([^=].*)")
_SCRIPT_FOLLOWS = re.compile(r"-[a-z]{0,4}c")
_SHELL_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_SCRIPT_FILE = re.compile(r"(?i)\.(py|sh|r|jl|ipynb)$")
_SECRET_WORD = re.compile(
    r"(?i)(?:password|passwd|passphrase|secrets?|token|credentials?|(?:api|access|private)key|authorization"
    r"|(?<![a-z])(?:key|pass|pwd?|pin|auth|creds?|cookie|bearer|dsn|sig|signature|login))(?![a-z])"
)
_USER_AND_PASSWORD = re.compile(r"://[^/@\s]{1,500}@|^[^:/@\s]+:[^:/@\s]+@")


class Fingerprint(Value):
    image: str
    command: str | None = None
    """Stands for the program and its scripts. Null if the container has no command or arguments."""
    arguments: dict[str, str] | None = None
    """A digest of each value, by a digest of its name; empty for a secret. Null if they were never seen."""


class Argument(NamedTuple):
    name: str  # "--seed", "variable SEED" or "argument 2"
    value: str | None  # None where it may be a secret


def fingerprint_of(container: ContainerRef, owner: Json | None = None) -> Fingerprint:
    """Fingerprints what a container runs. Given its `owner`, variables and parameters count too."""
    values: dict[str, str] = {}
    arguments = arguments_of(container, owner)
    for name, value in arguments:
        values[name_digest(name)] = values.get(name_digest(name), "") + _value_digest(value)
    program = (
        value
        for name, value in arguments
        if name in ("argument 1", "-m", "-c")
        or (not name.startswith("variable") and _SCRIPT_FILE.search(value or ""))
    )
    return Fingerprint(
        image=canonical_image(str(container.spec.get("image") or "")),
        command="".join(map(_value_digest, program)) if _words(container, owner) else None,
        arguments=values,
    )


def arguments_of(container: ContainerRef, owner: Json | None) -> list[Argument]:
    found = list(_parsed(_words(container, owner)))
    if owner is not None:
        parameters = dig(owner, "spec", "arguments", "parameters")  # an Argo Workflow's
        for noun, items in (("variable", container.spec.get("env")), ("parameter", parameters)):
            found += (
                _argument(f"{noun} {dig(item, 'name')}", str(dig(item, "value") or ""))
                for item in _listed(items)
            )
        # These decide what runs too. A ConfigMap is known only by its name.
        found += (
            _argument(field, json.dumps(container.spec[field], sort_keys=True))
            for field in ("envFrom", "workingDir")
            if container.spec.get(field)
        )
    return found


def name_digest(name: str) -> str:
    return _digest(name)[:_NAME_DIGITS]


def canonical_image(image: str) -> str:
    """Gives one spelling to `python`, as a manifest has it, and `docker.io/library/python:latest`."""
    name = re.sub(r"^(?:(?:index\.)?docker\.io/)?(?:library/)?", "", image)
    return name if not name or ":" in name.rpartition("/")[2] else f"{name}:latest"


def _listed(items: object) -> list[object]:
    return items if isinstance(items, list) else []


def _words(container: ContainerRef, owner: Json | None) -> list[str]:
    """Returns the command line, with a shell's script split into its words."""
    spec = container.spec
    given = [*_listed(spec.get("command")), *_listed(spec.get("args"))]
    given += filter(None, (spec.get("runtime"), dig(spec, "modelFormat", "name")))  # KServe
    for script in (spec.get("source"), dig(owner, "spec", "entrypoint")):  # Argo's script; a RayJob's command
        given += ("-c", script) if isinstance(script, str) else ()
    words: list[str] = []
    for word in map(str, given):
        if words and _SCRIPT_FOLLOWS.fullmatch(words[-1]):
            words += (re.sub(r"""["']""", "", part) for part in _SHELL_WORD.findall(word) if part != "\\")
        else:
            words.append(word)
    return words


def _parsed(words: Sequence[str]) -> Iterator[Argument]:
    index = position = 0
    while index < len(words):
        word, after = words[index], words[index + 1] if index + 1 < len(words) else "--"
        index += 1
        if assignment := _ASSIGNMENT.fullmatch(word):
            yield _argument(assignment[1], assignment[2])
        elif word.startswith("-p") and word != "-p":  # mysql's way to give a password
            yield Argument("-p", None)
        elif _FLAG.fullmatch(word):
            another = after.startswith("--") or (_FLAG.fullmatch(after) and not _may_be_secret(word))
            index += not another
            yield _argument(word, "" if another else after)
        else:
            position += 1
            follows_secret = index > 1 and words[index - 2].isalpha() and _may_be_secret(words[index - 2])
            name = f"argument {position}"
            yield Argument(name, None) if follows_secret else _argument(name, word)


def _argument(name: str, value: str) -> Argument:
    # A path such as /data/key-frames holds no secret; a header, a query or a JSON object may.
    structured = any(mark in value for mark in " =:")
    secret = _may_be_secret(name) or (
        structured and (_may_be_secret(value) or _USER_AND_PASSWORD.search(value))
    )
    login = name in ("-u", "--user") and ":" in value  # curl's
    return Argument(name, None if secret or login else value)


def _may_be_secret(text: str) -> bool:
    return text == "-p" or bool(_SECRET_WORD.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)))


def _value_digest(value: str | None) -> str:
    """Digests the value alone, so that every run and flag reveals the same 12 bits, which never add up."""
    return "" if value is None else _digest(value)[:_VALUE_DIGITS]


def _digest(text: str) -> str:
    return hashlib.blake2s(text.encode(errors="replace"), person=b"job-id").hexdigest()
