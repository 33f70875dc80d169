"""Runtimes and frameworks, described as data. runtimes.toml explains the fields; users can extend it."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache, cached_property
from importlib import resources
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from models.values import Value

Sets = Literal["memory", "memory-share", "cpu", "gpu-memory", "gpu-memory-share", "count"]
_Word = Annotated[str, StringConstraints(pattern=r"^\S+$")]


class Setting(Value):
    """One thing that a program can be told, with every way of spelling it."""

    model_config = ConfigDict(extra="forbid")

    sets: Sets
    flags: tuple[_Word, ...] = ()
    variables: tuple[_Word, ...] = ()
    fields: tuple[_Word, ...] = ()
    carried_by: tuple[_Word, ...] = ()
    unit: Literal["bytes", "MiB", "GiB", "percent"] | None = None
    hexadecimal: bool = False
    lowercase_is_decimal: bool = False
    unset: tuple[str, ...] = ()
    default: float | None = Field(default=None, gt=0, le=1)
    otherwise: tuple[Literal["cpu", "cpu-without-limit", "gpu-name", "file"], ...] = ()
    overridden_by: tuple[str, ...] = ()
    per: str | None = None
    beside_process: bool = False
    usable: float = Field(default=1, gt=0, le=1)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.flags or self.variables or self.fields):
            raise ValueError("give the flags, variables or fields that hold the setting")
        if self.default and self.sets != "memory-share":
            raise ValueError('only a setting with sets = "memory-share" has a default')
        return self

    @property
    def name(self) -> str:
        return (*self.fields, *self.flags, *self.variables)[0]

    @cached_property
    def flag_pattern(self) -> re.Pattern[str] | None:
        """Matches any flag up to its value, with the flag's place in `flags` as the group's number."""
        spellings = []
        for flag in self.flags:
            joined = "" if flag.startswith("--") else r"|(?=[\d$])"  # as in -Xmx8g
            colon = "" if flag.startswith("-") else r"|:\s*"
            either = "[-_]".join(map(re.escape, re.split(r"(?<=\w)[-_]", flag)))
            spellings.append(rf"({either}(?:=|\s+|\Z{joined}{colon}))")
        return re.compile(rf"""(?<![^\s'"=])(?:{"|".join(spellings)})""") if spellings else None


class Runtime(Value):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1)
    pattern: re.Pattern[str] | None = None
    when_variables: dict[str, re.Pattern[str]] = Field(default_factory=dict)
    unless_variables: dict[str, re.Pattern[str]] = Field(default_factory=dict)
    settings: tuple[Setting, ...] = ()
    overhead: float = Field(default=0.1, ge=0, le=3)
    reserves_gpu_memory: Literal["always", "by-default"] | None = None
    remedy: str | None = None
    serves_models: bool = False
    needs: Literal["graphics", "video"] | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = {setting.name for setting in self.settings}
        for setting in self.settings:
            if unknown := set(filter(None, (*setting.overridden_by, setting.per))) - names:
                raise ValueError(f"{self.name} has no setting named {', '.join(sorted(unknown))}")
        if not (self.pattern or self.when_variables or self.settings):
            raise ValueError(f"give {self.name} a pattern, when_variables or settings, to know it by")
        return self


@cache
def _built_in() -> tuple[Runtime, ...]:
    document = tomllib.loads(resources.files("models.runtimes").joinpath("runtimes.toml").read_text("utf-8"))
    return tuple(map(Runtime.model_validate, document["runtimes"]))


def load_runtimes(extra: Iterable[Runtime] = ()) -> dict[str, Runtime]:
    """Returns the runtimes by name. A user's replaces the built-in one of the same name."""
    return {runtime.name: runtime for runtime in (*_built_in(), *extra)}
