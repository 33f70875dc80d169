"""Where a container's GPU comes from under DRA, as a report records it."""

from pydantic import Field

from models.values import Json, Value


class GpuClaim(Value):
    """A template cannot be edited, so this holds all that `patch` needs to write a new one."""

    name: str | None = None
    """The entry under the pod's `resourceClaims`."""
    request: str | None = None
    template: str | None = None
    """The name of the ResourceClaimTemplate."""
    kept_because: str | None = None
    """Why no new template can be written. The fields below are then empty."""
    api_version: str | None = None
    spec: Json = Field(default_factory=dict)
    """The template's."""
    card_selectors: tuple[str, ...] = ()
    """The CEL terms of the request and its class that choose a model of card."""
    fallbacks: tuple[Json, ...] = ()
    """The alternatives under `firstAvailable` that are whole cards."""

    def kept(self, reason: str) -> "GpuClaim":
        return self.model_copy(update={"kept_because": reason})
