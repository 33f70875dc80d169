"""The GPU models of gpus.toml, which users can extend, their MIG profiles, and the share that each is."""

import functools
import re
import tomllib
from collections.abc import Iterable
from importlib import resources

from pydantic import ConfigDict, Field

from models.sizes import Gpu, Share
from models.values import Value


class MigProfile(Value):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(pattern=r"^[0-9]+g\.[0-9]+gb$")
    compute_slices: int = Field(ge=1)
    memory_slices: int = Field(ge=1)
    sms: int = Field(ge=1)
    usable_mib: int = Field(ge=1)
    starts: tuple[int, ...] = Field(min_length=1)
    """The memory slices at which an instance may begin."""


class GpuModel(Value):
    model_config = ConfigDict(extra="forbid")

    id: str
    names: tuple[str, ...] = ()
    pci_ids: tuple[str, ...] = ()
    memory_mib: int = Field(ge=1)
    sms: int = Field(ge=1)
    bandwidth_gb_s: float | None = None
    fp16_tflops: float | None = None
    profiles: tuple[MigProfile, ...] = ()
    """Smallest first; the last is the whole card as one instance. Empty without MIG."""
    unlisted_mig: bool = False
    """It has MIG, but `profiles` is empty since their usable sizes are not known."""
    has_encoder: bool = True
    """False if it is known to have no video encoder (NVENC), so that its use need not be read."""

    def profile(self, name: str | None) -> MigProfile | None:
        """Finds a profile by name. A variant such as `1g.5gb+me` is sized like its base profile."""
        if not name:
            return None
        base = re.sub(r"(?<=gb).*", "", name)
        return next((profile for profile in self.profiles if profile.name == base), None)

    @property
    def compute_slices(self) -> int:
        return max((profile.compute_slices for profile in self.profiles), default=1)

    @property
    def memory_slices(self) -> int:
        return max((profile.memory_slices for profile in self.profiles), default=1)

    @property
    def shareable_mib(self) -> int:
        """What its fractions may add up to: all but the driver's part, or 4% where that is not known."""
        return self.profiles[-1].usable_mib if self.profiles else int(self.memory_mib * 0.96)

    def sm_share(self, profile: MigProfile | None) -> float:
        return 1.0 if profile is None else profile.sms / self.sms

    def bandwidth_share(self, profile: MigProfile | None) -> float:
        return 1.0 if profile is None else profile.memory_slices / self.memory_slices

    def usable_mib(self, profile: MigProfile | None) -> int:
        return self.memory_mib if profile is None else profile.usable_mib

    def card_share(self, profile: MigProfile | None) -> float:
        """Returns the part of the card that a slice takes: the larger of its compute and memory shares."""
        if profile is None:
            return 1.0
        return max(profile.compute_slices / self.compute_slices, self.bandwidth_share(profile))


class Catalog:
    """Finds a model by any of its spellings. A later model replaces an earlier one with the same id."""

    def __init__(self, models: Iterable[GpuModel]) -> None:
        by_id = {model.id: _smallest_first(model) for model in models}
        self.models = tuple(by_id.values())
        self._by_name = {
            plain_name(name): model for model in self.models for name in (model.id, *model.names)
        }

    def find(self, name: str | None) -> GpuModel | None:
        """Matches whole names only: A10 is a prefix of A100, and H200 is inside GH200."""
        return self._by_name.get(plain_name(name or ""))


def _smallest_first(model: GpuModel) -> GpuModel:
    profiles = sorted(model.profiles, key=lambda profile: (model.card_share(profile), profile.compute_slices))
    return model.model_copy(update={"profiles": tuple(profiles)})


def plain_name(name: str) -> str:
    """Normalises a card's name. DCGM uses spaces, labels add suffixes, and old drivers omit the maker."""
    hyphenated = re.sub(r"[\s_-]+", "-", name.strip().lower())
    return re.sub(r"^(nvidia-)?(tesla-)?|(-mig-.*|-shared)$", "", hyphenated)


def load_catalog(extra: Iterable[GpuModel] = ()) -> Catalog:
    return Catalog([*_built_in(), *extra])


@functools.cache
def _built_in() -> tuple[GpuModel, ...]:
    document = tomllib.loads(resources.files("models.devices").joinpath("gpus.toml").read_text("utf-8"))
    return tuple(map(GpuModel.model_validate, document["gpus"]))


def cards_held(gpu: Gpu, card: GpuModel | None) -> float | None:
    """Returns how many whole cards a request amounts to, or None where its share is not known."""
    device = slice_share(gpu.profile, card)
    part = 1.0 if gpu.share is None else _part_of_device(gpu.share, card)
    return None if device is None or part is None else gpu.count * device * part


def slice_share(profile: str | None, card: GpuModel | None) -> float | None:
    """Returns the part of a card that a slice is billed as, which is its share of the compute slices.

    The larger of its compute and memory shares would bill 3g.20gb (4/8) beside 4g.20gb (4/7) as 1.07 cards.
    """
    if profile is None:
        return 1.0
    known = card.profile(profile) if card else None
    return known.compute_slices / card.compute_slices if card and known else None


def _part_of_device(share: Share, card: GpuModel | None) -> float | None:
    memory = share.fraction
    if memory is None and share.memory_mib:
        if card is None:
            return None
        memory = min(share.memory_mib / card.memory_mib, 1.0)
    compute = min(share.compute_percent / 100, 1.0) if share.compute_percent else None
    # Whichever runs out first decides how many such pods fit on a card.
    return max((part for part in (memory, compute) if part is not None), default=None)
