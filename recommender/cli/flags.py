"""How a command declares its own flags: as the fields of a model, in the way that `Settings` does.

    class Flags(CommandFlags):
        names: tuple[str, ...] = positional("[KIND/]NAME", metavar="NAME")
        report: Path = flag("saved with -o json", ...)                     # required
        yes: bool = flag("make the change", False)                         # a switch
        on_conflict: Literal["stop", "keep"] = flag("default: stop", "stop")
        plan: str | None = flag("only this plan's", nargs="?", const="")   # the value is optional

A tuple may be repeated. A field that has the name of a setting also gives that setting its value.
"""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from models.durations import parse_duration
from models.errors import UsageError
from recommender.configuration import CONFIG_VARIABLE
from recommender.settings import Metavar, Settings


def flag(about: str, default: Any = None, **options: Any) -> Any:
    """Declares an option, which is spelt like its field unless `flags` lists the spellings.

    `group` and `group_about` head a section of the help. `metavar`, `nargs` and `const` are argparse's.
    """
    return Field(default, description=about, json_schema_extra={"group": None, **options})


def positional(about: str, default: Any = (), *, metavar: str) -> Any:
    """Declares any number of arguments without a flag, or exactly one if the default is `...`."""
    return flag(about, default, positional=True, flags=[metavar], metavar=metavar)


def _count(given: object) -> int:
    text = str(given)
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        raise ValueError("give a whole number from 1")
    return int(text)


def _seconds_or_zero(given: object) -> float:
    text = str(given)
    return 0.0 if text in ("0", "0s", "0.0") else parse_duration(text if text[-1:].isalpha() else f"{text}s")


Count = Annotated[int, BeforeValidator(_count), Metavar("N")]
Seconds = Annotated[float, BeforeValidator(_seconds_or_zero), Metavar("DURATION")]
"""A duration that may also be zero, or a bare number of seconds: `0`, `90`, `90s` or `10m`."""


class CommandFlags(BaseModel):
    """The flags that every command has. Defaults are validated too, so one may be written as `24h`."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)

    config: Path | None = flag(f"TOML settings [{CONFIG_VARIABLE}]")
    given_settings: dict[str, Any] = Field(default_factory=dict, repr=False)
    """The settings that were given on the command line, as they were typed."""

    def given(self, name: str) -> bool:
        """Tells whether this flag or setting was on the command line."""
        return name in self.model_fields_set or name in self.given_settings


def accepted_changes(flags: CommandFlags, settings: Settings) -> tuple[str, ...]:
    """Returns the types from `--accept`. A settings file may name `stop-idle` for `plan`; a flag may not."""
    if "stop-idle" in settings.accept and flags.given("accept"):
        raise UsageError(
            "--accept stop-idle is only for `plan`.", "`recommend reclaim` stops idle workloads."
        )
    return tuple(name for name in settings.accept if name != "stop-idle")
