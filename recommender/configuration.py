"""Builds Settings from flags, then the environment, then `.env`, then one TOML file."""

import difflib
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ValidationError

from collectors.text_files import read_text, read_toml
from models.errors import RightsizerError, UsageError
from models.values import first_problem
from recommender.settings import Settings

VARIABLE_PREFIX = "GPU_RIGHTSIZER_"
CONFIG_VARIABLE = VARIABLE_PREFIX + "CONFIG"
Model = TypeVar("Model", bound=BaseModel)

# Settings that answer one question. A layer that sets either side hides the other side in lower layers.
_EXCLUSIVE = (
    ("namespaces", "all_namespaces"),
    ("term", "window"),
    ("demo", "files"),
    ("kubeconfig", "kube_server"),
    ("prometheus_token", "prometheus_token_file"),
)


def declared(name: str, model: type[BaseModel] = Settings) -> dict[str, Any]:
    """Returns a field's group, flags and variable, or nothing for a table that only the file can hold."""
    extra = cast("dict[str, Any] | None", model.model_fields[name].json_schema_extra)
    derived = {"flags": ["--" + name.replace("_", "-")], "variable": VARIABLE_PREFIX + name.upper()}
    return derived | extra if extra else {}


def load_settings(flags: Mapping[str, Any], environment: Mapping[str, str], config: Path | None) -> Settings:
    try:
        dotenv = _read_dotenv(Path(".env"))
        named = config or environment.get(CONFIG_VARIABLE) or dotenv.get(CONFIG_VARIABLE)
        layers = [
            _from_file(Path(named)) if named else {},
            _from_variables(dotenv),
            _from_variables(environment),
        ]
    except RightsizerError as error:
        raise UsageError(error.cause, error.fix) from error
    layers.append({name: (value, declared(name)["flags"][-1]) for name, value in flags.items()})
    chosen: dict[str, tuple[Any, str]] = {}
    for layer in layers:
        for pair in _EXCLUSIVE:
            _override_exclusive(pair, layer, chosen)
        chosen |= layer
    return validated(Settings, chosen)


def validated(model: type[Model], chosen: Mapping[str, tuple[Any, str]]) -> Model:
    """Builds the model from pairs of a value and where it was given, so that an error can name the place."""
    try:
        return model.model_validate({name: value for name, (value, _) in chosen.items()})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        # A list's position is left out, unless it leads to a key of one of several tables.
        problem = re.sub(r"^[0-9]+: ", "", first_problem(error).removeprefix(name).lstrip(".: "))
        raise UsageError(f"Bad value for {chosen[name][1]}: {problem}.") from None


def _override_exclusive(
    pair: tuple[str, str], layer: dict[str, tuple[Any, str]], lower: dict[str, Any]
) -> None:
    """Drops both settings of the pair from the lower layers if this layer sets one. Refuses both at once."""
    given = [name for name in pair if name in layer and layer[name][0] not in (False, "false", "0", [])]
    if len(given) == 2 and "kubeconfig" not in given:  # a shell often has KUBECONFIG set as well
        raise UsageError(f"{layer[given[0]][1]} and {layer[given[1]][1]} exclude each other.", "Drop one.")
    if given:
        for name in pair:
            lower.pop(name, None)


def _from_variables(variables: Mapping[str, str]) -> dict[str, tuple[Any, str]]:
    found = {}
    for name in Settings.model_fields:
        if about := declared(name):
            for variable in (about["variable"], VARIABLE_PREFIX + name.upper()):
                if variables.get(variable):
                    found[name] = (variables[variable], variable)
    return found


def _from_file(path: Path) -> dict[str, tuple[Any, str]]:
    found = {}
    for key, value in read_toml(path).items():
        name = {"namespace": "namespaces", "from": "files"}.get(key, key.replace("-", "_"))
        if name not in Settings.model_fields:
            close = difflib.get_close_matches(name.lower(), Settings.model_fields, n=1)
            fix = f"Did you mean {close[0]}?" if close else "docs/reference.md lists the keys."
            raise UsageError(f"Unknown key {key!r} in {path}.", fix)
        found[name] = (value, f"{key} in {path}")
    return found


def _read_dotenv(path: Path) -> dict[str, str]:
    if not path.is_file():  # a virtual environment is often called .env too
        return {}
    from dotenv import dotenv_values

    values = dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False)
    return {name: value for name, value in values.items() if value}
