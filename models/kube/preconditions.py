"""What a kind's operator demands of an object before it follows a write. The values are in kinds.toml."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field, model_validator

from models.refusals import Code, Refusal
from models.values import Json, Value, dig

Write = Literal[
    "stop", "update", "gpu", "slice", "fraction", "nodeSelector", "tolerations", "podAntiAffinity"
]


class Condition(Value):
    """Holds where any test in `when` passes, or there is none, and no test in `unless` does."""

    model_config = ConfigDict(extra="forbid")

    when: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _has_sound_patterns(self) -> "Condition":
        for test in (*self.when, *self.unless):
            try:
                re.compile(test.partition("=")[2])
            except re.error as error:
                raise ValueError(f"what follows = in {test} is not a regular expression: {error}") from error
        return self

    def holds(self, document: Json, container_path: Sequence[str | int] = ()) -> bool:
        def passes_any(tests: Iterable[str]) -> bool:
            return any(_passes(test, document, container_path) for test in tests)

        return (not self.when or passes_any(self.when)) and not passes_any(self.unless)


class Precondition(Condition):
    """Some writes that the operator would not follow where the condition holds, and why."""

    of: tuple[Write, ...] = Field(min_length=1)
    cause: str
    fix: str = ""
    code: Code = Code.CANNOT_RESIZE
    only_warn: bool = False

    def refusal(self, gpu: str = "the advised GPU") -> Refusal:
        return Refusal(self.code, self.cause, self.fix.replace("{gpu}", gpu))


def _passes(test: str, document: Json, container_path: Sequence[str | int]) -> bool:
    """Tries `path` or `path=pattern`. After a dot, the path starts at any block around a container."""
    path, has_pattern, pattern = test.partition("=")
    depths = range(len(container_path) + 1) if path.startswith(".") else [0]
    values = (_at(dig(document, *container_path[:depth]), path.lstrip(".")) for depth in depths)
    stated = (value for value in values if value is not None)
    return any(re.fullmatch(pattern, str(value)) if has_pattern else value for value in stated)


def _at(block: Any, path: str) -> Any:
    """Follows a dotted path, in which the name of a label or an annotation may have dots of its own."""
    names_key = path.startswith(("metadata.labels.", "metadata.annotations."))
    return dig(block, *path.split(".", 2 if names_key else -1))
