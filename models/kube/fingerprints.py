"""Enough of what a container runs to tell that it changed, and too little to read it back.

Whoever can check a submission against a digest can check a guess against it, and a salt does not change that.
A slow hash would only delay the guess of a PIN. So a value that may be a secret is left out, and any other
keeps 12 bits.
"""

import hashlib
import json
import re
from collections.abc import Iterable

from pydantic import Field

from models.kube.arguments import Argument, argument, arguments_in, words_of
from models.kube.kinds import ContainerRef
from models.kube.whole_spec import Setting
from models.values import Json, Value, as_list, dig

HARMLESS = "h"
"""The first letter of the key of a setting that is known not to bear on the size. Any other's is `f`."""

_VALUE_DIGITS, _NAME_DIGITS = 3, 6  # hexadecimal
_SCRIPT_FILE = re.compile(r"(?i)\.(py|sh|r|jl|ipynb)$")
# A seed, a learning rate, a run's name, and where its results go.
_HARMLESS_NAME = re.compile(
    r"\b(?:seed|lr|learning rate|(?:run|job|exp|experiment|trial|wandb) (?:name|id))$"
    r"|\b(?:out|output|log|logs|logging|save|result|results) (?:dir|directory|folder|path|file|prefix)$"
    r"|^(?:variable |parameter )?(?:out|output|outdir|logdir)$"
)


class Fingerprint(Value):
    image: str
    command: str | None = None
    """Stands for the program and its scripts. Null if the container has no command or arguments."""
    arguments: dict[str, str] | None = None
    """A digest of each value, by a digest of its name; empty for a secret. Null if they were never seen."""
    spec: dict[str, str] | None = Field(default=None, exclude_if=lambda digests: digests is None)
    """The same for every setting in the whole spec of the container's owner. Null if that was never seen."""


def fingerprint_of(
    container: ContainerRef, owner: Json | None = None, spec: dict[str, str] | None = None
) -> Fingerprint:
    """Fingerprints what a container runs. Given its `owner`, variables and parameters count too."""
    arguments = arguments_of(container, owner)
    program = (
        value
        for name, value in arguments
        if name in ("argument 1", "-m", "-c")
        or (not name.startswith("variable") and _SCRIPT_FILE.search(value or ""))
    )
    return Fingerprint(
        image=canonical_image(str(container.spec.get("image") or "")),
        command="".join(map(_value_digest, program)) if _command_line(container, owner) else None,
        arguments=_joined((name_digest(name), _value_digest(value)) for name, value in arguments),
        spec=spec,
    )


def arguments_of(container: ContainerRef, owner: Json | None) -> list[Argument]:
    """Lists a container's arguments. Given its `owner`, variables and parameters count too."""
    inputs = () if owner is None else _inputs(container, owner)
    return [*arguments_in(_command_line(container, owner)), *inputs]


def spec_digests(settings: Iterable[Setting]) -> dict[str, str]:
    """Digests the settings of a whole spec, for a Fingerprint's `spec`."""
    return _joined((key_of(setting), _setting_digest(setting)) for setting in settings)


def key_of(setting: Setting) -> str:
    """Returns the key under which a setting's digest is kept."""
    is_harmless = setting.is_argument and _HARMLESS_NAME.search(words_of(setting.name))
    return (HARMLESS if is_harmless else "f") + name_digest(f"{setting.place} {setting.name}")


def name_digest(name: str) -> str:
    return _digest(name)[:_NAME_DIGITS]


def canonical_image(image: str) -> str:
    """Gives one spelling to `python`, as a manifest has it, and `docker.io/library/python:latest`."""
    name = re.sub(r"^(?:(?:index\.)?docker\.io/)?(?:library/)?", "", image)
    return name if not name or ":" in name.rpartition("/")[2] else f"{name}:latest"


def _setting_digest(setting: Setting) -> str:
    """Keeps more bits of an image or an object's name, which is no secret, so that two are not confused."""
    field, value = "" if setting.is_argument else setting.name.rpartition(".")[2], setting.value
    if value and field == "image":
        return name_digest(canonical_image(value))
    return name_digest(value) if value and field.endswith(("name", "Name")) else _value_digest(value)


def _command_line(container: ContainerRef, owner: Json | None) -> list[object]:
    spec = container.spec
    given = [*as_list(spec.get("command")), *as_list(spec.get("args"))]
    given += filter(None, (spec.get("runtime"), dig(spec, "modelFormat", "name")))  # KServe
    for script in (spec.get("source"), dig(owner, "spec", "entrypoint")):  # Argo's script; a RayJob's command
        given += ("-c", script) if isinstance(script, str) else ()
    return given


def _inputs(container: ContainerRef, owner: Json) -> Iterable[Argument]:
    """Yields what decides a run beside its command line."""
    parameters = dig(owner, "spec", "arguments", "parameters")  # an Argo Workflow's
    for noun, items in (("variable", container.spec.get("env")), ("parameter", parameters)):
        for item in as_list(items):
            yield argument(f"{noun} {dig(item, 'name')}", str(dig(item, "value") or ""))
    for field in filter(container.spec.get, ("envFrom", "workingDir")):
        yield argument(field, json.dumps(container.spec[field], sort_keys=True))


def _joined(digests: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Joins the digests of a name that is given several times, in their order."""
    joined: dict[str, str] = {}
    for key, digest in digests:
        joined[key] = joined.get(key, "") + digest
    return joined


def _value_digest(value: str | None) -> str:
    """Digests the value alone, so that every run and flag reveals the same 12 bits, which never add up."""
    return "" if value is None else _digest(value)[:_VALUE_DIGITS]


def _digest(text: str) -> str:
    return hashlib.blake2s(text.encode(errors="replace"), person=b"job-id").hexdigest()
